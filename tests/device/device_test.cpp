#include <fcntl.h>
#include <sys/stat.h>

#include <algorithm>
#include <thread>
#include <type_traits>

#include "base/digest.h"
#include "device/support.h"
#include "pellucid/device/disk_cache.h"
#include "pellucid/device/host_allocator.h"
#include "pellucid/device/reuse.h"

namespace pellucid::testing {
namespace {

/// Holds 4096 bytes, and has a queue that moves only when a test says so.
struct SmallDevice final : HostAllocator, ReusingAllocator::Queue {
  Allocation allocate(std::size_t bytes, const BufferSpec& spec) override {
    if (used + bytes > 4096) throw MemoryError("full");
    used += bytes;
    return HostAllocator::allocate(bytes, spec);
  }
  void free(const Allocation& memory) noexcept override {
    used -= memory.bytes;
    freed.push_back(memory.bytes);
    HostAllocator::free(memory);
  }
  [[nodiscard]] void* host_pointer(const Allocation& memory) const override {
    return memory.spec.host ? memory.handle : nullptr;
  }
  std::uint64_t mark() override { return ++marked; }
  [[nodiscard]] bool reached(std::uint64_t mark) const override { return mark <= done; }

  std::size_t used = 0;
  std::vector<std::size_t> freed;
  std::uint64_t marked = 0;
  std::uint64_t done = 0;
};

struct Reuse : ::testing::Test {
  void* touch(std::size_t bytes, const BufferSpec& spec = {}) {
    const Allocation memory = reuse.allocate(bytes, spec);
    reuse.free(memory);
    return memory.handle;
  }

  SmallDevice inner;
  ReusingAllocator reuse{"SMALL", inner, inner};
};

TEST_F(Reuse, HandsMemoryBackBySizeClassAndSpec) {
  void* first = touch(100);
  EXPECT_EQ(touch(120), first);
  EXPECT_NE(touch(200), first);
  EXPECT_NE(touch(100, {.uncached = true}), first);
  touch(100, {.no_reuse = true});
  EXPECT_EQ(inner.freed, std::vector<std::size_t>{100});
  EXPECT_EQ(reuse.stats().active, 0);
  EXPECT_EQ(reuse.stats().cached, 128 + 256 + 128);
  EXPECT_EQ(reuse.stats().peak, 256);
  reuse.trim();
  EXPECT_EQ(inner.used, 0);
}

TEST_F(Reuse, WastesAtMostAnEighth) {
  for (std::size_t bytes = 512; bytes < std::size_t{1} << 40; bytes += bytes / 3 + 1) {
    const std::size_t rounded = ReusingAllocator::size_class(bytes);
    EXPECT_GE(rounded, bytes);
    EXPECT_LE(rounded - bytes, std::min<std::size_t>(bytes / 8, 2 << 20));
    EXPECT_EQ(ReusingAllocator::size_class(rounded), rounded);
  }
}

TEST_F(Reuse, HoldsBackHostMemoryUntilTheQueueHasPassedIt) {
  void* first = touch(64, {.host = true});
  EXPECT_NE(touch(64, {.host = true}), first);
  inner.done = 1;
  EXPECT_EQ(touch(64, {.host = true}), first);
}

TEST_F(Reuse, EvictsTheLeastRecentlyUsedPastItsCap) {
  reuse.set_cap(700);
  for (const std::size_t bytes : {128, 192, 256, 128, 320}) touch(bytes);
  EXPECT_EQ(inner.freed, (std::vector<std::size_t>{192, 256}));
}

TEST_F(Reuse, EmptiesItselfBeforeGivingUpAndStaysUsable) {
  touch(3072);
  const Allocation held = reuse.allocate(2048, {});
  EXPECT_EQ(inner.freed, std::vector<std::size_t>{3072});
  const std::string message = message_of<MemoryError>([&] { reuse.allocate(3 << 20, {}); });
  EXPECT_TRUE(has(message, "SMALL is out of memory: cannot allocate 3.0 MiB with 0.0 MiB active"));
  EXPECT_EQ(reuse.stats().active, 2048);
  touch(1024);
  reuse.set_limit(2560);
  EXPECT_THROW(touch(1024), MemoryError);
  touch(512);
  reuse.free(held);
}

TEST_F(Reuse, KeepsOneArenaThatGrows) {
  const Allocation first = reuse.take_arena(1024);
  reuse.return_arena(first);
  const Allocation smaller = reuse.take_arena(100);
  EXPECT_EQ(smaller.handle, first.handle);
  reuse.return_arena(smaller);
  reuse.return_arena(reuse.take_arena(3584));
  EXPECT_EQ(inner.used, 3584);
}

TEST(Registry, NamesAreCanonical) {
  EXPECT_EQ(&device("cpu:0"), &device("CPU"));
  EXPECT_EQ(device("Cpu").name(), "CPU");
  EXPECT_EQ(device("interp:sm_90a").name(), "INTERP:sm_90a");
  EXPECT_EQ(canonical_device_name("cuda:10"), "CUDA:10");
}

TEST(Registry, OpensOnceWhenThreadsRace) {
  static std::atomic<int> opened = 0;
  register_backend("Racy", [](std::string_view) -> std::unique_ptr<Backend> {
    struct Idle final : Backend {
      const BackendTraits& traits() const override { return described; }
      Allocator& allocator() override { return host; }
      std::vector<Renderer*> renderers() override { return {}; }
      std::unique_ptr<LoadedModule> load(const Binary&) override { return nullptr; }
      void synchronize() override {}
      BackendTraits described;
      HostAllocator host;
    };
    ++opened;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    return std::make_unique<Idle>();
  });
  std::vector<Device*> found(8);
  run_in_parallel(8, 8, [&](std::size_t i) { found[i] = &device(i % 2 == 0 ? "racy" : "RACY:0"); });
  EXPECT_EQ(opened, 1);
  EXPECT_EQ(found, std::vector<Device*>(8, found[0]));
  EXPECT_THROW(register_backend("rACY", [](std::string_view) { return nullptr; }), ValueError);

  // It has no renderer, so nothing can be found out about it, and what is unknown is not permitted.
  EXPECT_EQ(found[0]->matrix_verdict({}).status, Verdict::Status::Unknown);
  EXPECT_EQ(first_refusal(ir::Program{}, *found[0])->status, Verdict::Status::Unknown);
}

TEST(Registry, AnErrorListsWhatExists) {
  register_backend("broken", [](std::string_view) -> std::unique_ptr<Backend> { throw DeviceError("no cable"); });
  EXPECT_TRUE(has(message_of<DeviceError>([] { device("tpu"); }), "The back ends are CUDA, VULKAN, CPU, INTERP"));
  EXPECT_TRUE(
      has(message_of<DeviceError>([] { device("broken"); }), "cannot open BROKEN: no cable. The back ends are"));
  EXPECT_EQ(missing_devices().back().reason, "no cable");
  EXPECT_EQ(std::ranges::count(devices(), "BROKEN"), 0);
  EXPECT_EQ(std::ranges::count(devices(), "CPU"), 1);
}

static_assert(!std::is_default_constructible_v<AdmittedKernel> && !std::is_default_constructible_v<DeviceProgram> &&
              !std::is_constructible_v<AdmittedKernel, std::shared_ptr<const CompiledKernel>, Device&> &&
              !std::is_constructible_v<AdmittedGraph, ir::Node>);

ir::Program matrix_program(DType operand, DType accumulator, int n) {
  const auto at = [](ir::Op space, DType type) {
    return ir::address(ir::Node(space, type, {}, ir::StorageInfo{.size = 4096}), 0);
  };
  const ir::Node issue = ir::statement(
      ir::Op::MmaIssue,
      {at(ir::Op::Register, accumulator), at(ir::Op::Local, operand), at(ir::Op::Local, operand), ir::boolean(true)},
      ir::MmaInfo{.instruction = "wgmma", .m = 64, .n = n, .k = 16});
  return {.name = "product", .instructions = {issue}, .blocks = ir::index(1)};
}

TEST(Gate, RefusesWhatIsPastALimit) {
  Device& hopper = device("INTERP:sm_90a");
  EXPECT_FALSE(first_refusal(ir::Program{.threads = 1024, .cluster = 2, .local_bytes = 227 << 10}, hopper));
  EXPECT_EQ(first_refusal(ir::Program{.threads = 1025}, hopper)->capability, "1025 threads in a group");
  EXPECT_EQ(first_refusal(ir::Program{.local_bytes = 1 << 20}, hopper)->capability, "1048576 bytes of shared memory");
  EXPECT_EQ(first_refusal(ir::Program{.cluster = 2}, device("INTERP:sm_80"))->capability, "2 blocks in a cluster");
  EXPECT_EQ(first_refusal(ir::tuple({}), device("CPU"))->kind, Verdict::Kind::Structural);
}

TEST(Gate, TheStrictInterpreterRefusesAnOpenOrderOfAdditionByPolicy) {
  const auto kernel =
      std::make_shared<CompiledKernel>(CompiledKernel{.program = matrix_program(DType::BFloat16, DType::Float32, 64)});
  const auto refusal = first_refusal(kernel->program, device("INTERP"));
  ASSERT_TRUE(refusal);
  EXPECT_EQ(refusal->kind, Verdict::Kind::Policy);
  EXPECT_EQ(message_of<DeviceError>([&] { admit(kernel, device("INTERP")); }),
            refusal_message(*refusal, "INTERP", "product"));
  EXPECT_FALSE(first_refusal(kernel->program, device("INTERP:sm_90a")));
  EXPECT_FALSE(first_refusal(matrix_program(DType::Int8, DType::Int32, 3), device("INTERP")));
  EXPECT_EQ(first_refusal(kernel->program, device("CPU"))->kind, Verdict::Kind::DeviceOptional);
}

struct Cache : ::testing::Test {
  static std::string key(int i) { return digest({std::to_string(i)}); }
  [[nodiscard]] std::string path(int i) const { return cold.kernels() + "/" + key(i) + ".entry"; }

  ColdCache cold;
  DiskCache cache{cold.kernels(), 2500};
};

TEST_F(Cache, ADamagedEntryIsMissing) {
  const std::string value("a\0b", 3);
  ASSERT_EQ(cache.write(key(0), value), std::nullopt);
  EXPECT_EQ(cache.read(key(0)), value);
  const std::string whole = *posix::read_file(path(0));
  for (std::size_t i = 0; i < 2 * whole.size(); ++i) {
    std::string damaged = whole.substr(0, i);
    if (i >= whole.size()) damaged[i - whole.size()] ^= 1;
    std::remove(path(0).c_str());
    posix::write_new_file(path(0), damaged);
    EXPECT_EQ(cache.read(key(0)), std::nullopt) << i;
  }
  posix::write_new_file(path(1), whole);
  EXPECT_EQ(cache.read(key(1)), std::nullopt) << "an entry under another's name";
  EXPECT_THROW(std::ignore = cache.read("../../etc"), ValueError);
}

TEST_F(Cache, TrimmingKeepsWhatWasUsedLastAndLeavesOtherFiles) {
  for (int i = 0; i < 4; ++i) {
    ASSERT_EQ(cache.write(key(i), std::string(1000, 'x')), std::nullopt);
    const timespec times[] = {{.tv_sec = 1000 + i}, {.tv_sec = 1000 + i}};
    utimensat(AT_FDCWD, path(i).c_str(), times, 0);
  }
  posix::write_new_file(cold.kernels() + "/notes.txt", "mine");
  ASSERT_TRUE(cache.read(key(0)));
  cache.trim();
  for (int i = 0; i < 4; ++i) EXPECT_EQ(cache.read(key(i)).has_value(), i == 0 || i == 3) << i;
  EXPECT_EQ(cache.usage().entries, 2);
  cache.clear();
  EXPECT_EQ(posix::list_folder(cold.kernels()), std::vector<std::string>{"notes.txt"});
}

TEST_F(Cache, TrimmingRemovesWhatAKilledWriterLeftLongAgo) {
  ASSERT_EQ(cache.write(key(0), "code"), std::nullopt);
  const std::string old = cold.kernels() + "/.pellucid-1-0-0.tmp";
  posix::write_new_file(old, "half");
  posix::write_new_file(cold.kernels() + "/.pellucid-2-0-0.tmp", "half");
  const timespec times[] = {{.tv_sec = 1000}, {.tv_sec = 1000}};
  utimensat(AT_FDCWD, old.c_str(), times, 0);
  cache.trim();
  EXPECT_EQ(posix::list_folder(cold.kernels()), (std::vector<std::string>{".pellucid-2-0-0.tmp", key(0) + ".entry"}));
}

TEST_F(Cache, IsPrivateAndDistrustsAFolderThatIsNot) {
  ASSERT_EQ(cache.write(key(0), "code"), std::nullopt);
  struct stat status{};
  stat(cold.kernels().c_str(), &status);
  EXPECT_EQ(status.st_mode & 0777, 0700);
  stat(path(0).c_str(), &status);
  EXPECT_EQ(status.st_mode & 0777, 0600);
  chmod(cold.kernels().c_str(), 0777);
  const DiskCache shared(cold.kernels(), 2500);
  EXPECT_TRUE(has(shared.problem(), "other users can write"));
  EXPECT_EQ(shared.read(key(0)), std::nullopt);
}

}  // namespace
}  // namespace pellucid::testing

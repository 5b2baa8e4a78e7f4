#include <fmt/core.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>

#include "backends/cpu/backend.h"
#include "backends/cpu/pool.h"
#include "device/support.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/counters.h"

namespace pellucid::testing {
namespace {

/// Adds 1 to each block's counter, or 1000 if its local memory is misaligned or is another thread's too.
void count_blocks(void* const* buffers, const std::int64_t*, std::int64_t first, std::int64_t end, void* local) {
  for (std::int64_t block = first; block < end; ++block) {
    *static_cast<volatile std::int64_t*>(local) = block;
    if (block % 64 == 0) sched_yield();
    const bool own =
        *static_cast<volatile std::int64_t*>(local) == block && reinterpret_cast<std::uintptr_t>(local) % 1024 == 0;
    static_cast<int*>(buffers[0])[block] += own ? 1 : 1000;
  }
}

bool runs_each_block_once(std::int64_t blocks) {
  std::vector<int> counts(blocks);
  void* buffer = counts.data();
  cpu::run_blocks({count_blocks, &buffer, nullptr, blocks, static_cast<std::size_t>(blocks) * 1024});
  return counts == std::vector<int>(blocks, 1);
}

/// Whether `work` returns true in each of `count` child processes that run at once.
bool in_children(int count, const std::function<bool()>& work) {
  std::vector<pid_t> children;
  for (int i = 0; i < count; ++i) {
    if (children.emplace_back(fork()) != 0) continue;
    alarm(120);
    try {
      _exit(work() ? 0 : 1);
    } catch (const std::exception& error) {
      std::fputs(error.what(), stderr);
      _exit(2);
    }
  }
  return std::ranges::count_if(children, [](pid_t child) {
           int status = -1;
           return waitpid(child, &status, 0) == child && status == 0;
         }) == count;
}

TEST(Pool, RunsEachBlockOnceAtAnySizeAndThreadCount) {
  for (const int threads : {1, 5, 3, 2}) {
    set_threads(threads);
    for (std::int64_t blocks = 1; blocks < 300; blocks += 1 + blocks / 8)
      EXPECT_TRUE(runs_each_block_once(blocks)) << blocks;
    usleep(2000);
    EXPECT_TRUE(runs_each_block_once(50)) << "after the workers fell asleep";
  }
  EXPECT_THROW(set_threads(0), ValueError);
}

TEST(Pool, ServesSeveralCallersAndAForkedChild) {
  set_threads(2);
  run_in_parallel(4, 4, [](std::size_t caller) {
    for (int i = 0; i < 200; ++i) EXPECT_TRUE(runs_each_block_once(2 + i % 9));
    if (caller == 0) {
      EXPECT_TRUE(in_children(1, [] { return runs_each_block_once(100); }));
    }
  });
}

/// Scales n floats in place. Each factor makes another source, and so a kernel that no other test has in memory.
AdmittedKernel scaling(double factor, Device& on = device("CPU")) {
  const ir::Node n = ir::symbol("n", 0, 1000);
  CompiledKernel kernel;
  kernel.program = {.name = fmt::format("scale_{}", static_cast<int>(factor * 100)),
                    .buffers = {ir::param(0, DType::Float32, {n})},
                    .blocks = n};
  kernel.source = fmt::format(
      "void {}(void* const* b, const long* s, long first, long end, void* local) {{\n"
      "  for (long i = first; i < end; ++i) ((float*)b[0])[i] *= (float){};\n}}\n",
      kernel.program.name, factor);
  return admit(std::make_shared<CompiledKernel>(kernel), on);
}

std::vector<float> applied(const DeviceProgram& program, const std::vector<float>& values) {
  const BufferPtr buffer = floats(program.admitted().device(), values);
  program({&buffer, 1}, bind("n", buffer->size()));
  return download(buffer);
}

bool scales(int factor) {
  return applied(compile_program(scaling(factor)), {1, 2}) == std::vector<float>{1.F * factor, 2.F * factor};
}

std::uint64_t compiled_by(const std::function<bool()>& work) {
  const std::uint64_t before = counters().kernels_compiled;
  return work() ? counters().kernels_compiled - before : UINT64_MAX;
}

struct CpuKernels : ::testing::Test {
  ColdCache cache;
};

TEST_F(CpuKernels, AreCompiledInFewBatchesAndOnlyOnce) {
  set_threads(2);
  std::vector<AdmittedKernel> kernels;
  for (const int factor : {2, 3, 4, 5, 6, 2}) kernels.push_back(scaling(factor));
  const std::uint64_t before = counters().kernels_compiled;
  const std::vector<DeviceProgram> programs = compile_programs(kernels);
  EXPECT_EQ(applied(programs[3], {1, 2, 3}), (std::vector<float>{5, 10, 15}));
  EXPECT_EQ(compile_program(kernels[1]).native_handle(), programs[1].native_handle());
  EXPECT_EQ(counters().kernels_compiled - before, 5);
  EXPECT_EQ(posix::list_folder(cache.kernels()).size(), 5 + 2) << "an entry for each kernel and each batch";
  EXPECT_TRUE(programs[0].stats().stack_bytes);
  EXPECT_EQ(pipeline_stats().back().kernel, "scale_600");
}

TEST_F(CpuKernels, EightProcessesShareAColdCacheAndTheNextCompilesNothing) {
  EXPECT_TRUE(in_children(8, [] { return scales(7); }));
  EXPECT_EQ(compiled_by([] { return scales(7); }), 0);
}

TEST_F(CpuKernels, AreCompiledAgainWhenAnEntryIsCutShort) {
  ASSERT_TRUE(in_children(1, [] { return scales(8); }));
  for (const std::string& name : posix::list_folder(cache.kernels())) {
    ASSERT_TRUE(in_children(1, [&] {
      return truncate((cache.kernels() + "/" + name).c_str(), 60) == 0 && compiled_by([] { return scales(8); }) == 1;
    }));
  }
  EXPECT_EQ(compiled_by([] { return scales(8); }), 0);
}

TEST_F(CpuKernels, RunWithoutACacheFolderAndSaySo) {
  ASSERT_TRUE(posix::write_new_file(cache.kernels(), "a file in the folder's way"));
  record_decisions();
  EXPECT_TRUE(scales(9));
  EXPECT_TRUE(has(describe(decisions().back()), "slow path, cache of CPU"));
  stop_recording_decisions();
}

TEST_F(CpuKernels, CompileInAHostThatIgnoresItsChildren) {
  EXPECT_TRUE(in_children(1, [] { return std::signal(SIGCHLD, SIG_IGN) != SIG_ERR && scales(10); }));
}

#ifdef __x86_64__
TEST_F(CpuKernels, KeepSubnormalsInAHostThatFlushesThem) {
  const DeviceProgram half = compile_program(scaling(0.5));
  const unsigned usual = __builtin_ia32_stmxcsr();
  __builtin_ia32_ldmxcsr(usual | 0x8040);
  const std::vector<float> result = applied(half, {0x1p-126F, 0x1p-130F});
  EXPECT_EQ(__builtin_ia32_stmxcsr() & 0x8040, 0x8040);
  __builtin_ia32_ldmxcsr(usual);
  EXPECT_EQ(result, (std::vector<float>{0x1p-127F, 0x1p-131F}));
}
#endif

TEST_F(CpuKernels, ACompilersErrorIsShown) {
  CompiledKernel broken = scaling(11).kernel();
  broken.source += "#error left unfinished\n";
  const auto load = [&] { compile_program(admit(std::make_shared<CompiledKernel>(broken), device("CPU"))); };
  EXPECT_TRUE(has(message_of<DeviceError>(load), "left unfinished"));
}

TEST_F(CpuKernels, TheSwitchPicksACompilerByItsPath) {
  const posix::TemporaryFolder folder;
  const std::string odd = folder.path() + "/my 'cc; é";
  ASSERT_EQ(symlink(posix::find_program(device("CPU").renderer().name())->c_str(), odd.c_str()), 0);
  const ScopedSwitch chosen("PELLUCID_CC", odd);
  register_backend("chosen", cpu::open_backend);
  EXPECT_EQ(device("chosen").renderer().name(), odd);
  EXPECT_EQ(applied(compile_program(scaling(12, device("chosen"))), {2}), std::vector<float>{24});
}

TEST_F(CpuKernels, WithoutACompilerTheErrorSaysHowToGetOne) {
  EXPECT_TRUE(in_children(1, [] {
    const ScopedSwitch path("PATH", "/nonexistent");
    const ScopedSwitch chosen("PELLUCID_CC", "");
    register_backend("bare", cpu::open_backend);
    const std::string message = message_of<DeviceError>([] { std::ignore = device("bare").target(); });
    return has(message, "gcc was not found; clang was not found") && has(message, "apt install gcc");
  }));
}

}  // namespace
}  // namespace pellucid::testing

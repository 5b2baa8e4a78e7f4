// What every device must do, the example back end included.
#include <fcntl.h>

#include <algorithm>
#include <cctype>

#include "custom_backend.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/counters.h"
#include "pellucid/device/graph.h"
#include "pellucid/runtime/profile.h"
#include "runtime/graphs.h"

namespace pellucid::testing {
namespace {

Device& toy() {
  [[maybe_unused]] static const bool registered = (register_toy_backend(), true);
  return device("TOY");
}

struct Conformance : ::testing::TestWithParam<std::string> {
  void SetUp() override {
    toy();
    try {
      on = &device(GetParam());
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
  }

  [[nodiscard]] ExecutablePtr executable(const ir::Node& output, std::vector<int> donated = {}) const {
    return make_executable(output.is(ir::Op::Tuple) ? output : ir::tuple({output}), *on,
                           {.donated = std::move(donated)});
  }

  /// The kernel of `x * 2 + 1`, with the slots of its input and its result.
  struct Affine {
    DeviceProgram program;
    std::size_t from;
    std::size_t to;
  };
  [[nodiscard]] Affine affine() const {
    const Compiled plan = compile(ir::tuple({input(0, n) * 2.0 + 1.0}), on->target());
    const auto to = static_cast<std::size_t>(plan.launches.at(0).written.at(0));
    return {compile_program(admit(std::make_shared<CompiledKernel>(plan.kernels.at(0)), *on)), 1 - to, to};
  }

  Device* on = nullptr;
  const ir::Node n = ir::symbol("n", 0, 100);
};

INSTANTIATE_TEST_SUITE_P(, Conformance,
                         ::testing::Values("CPU", "CPU:generic", "CUDA", "INTERP", "INTERP:x86-avx2", "INTERP:sm_90a",
                                           "VULKAN", "VULKAN:minimum", "TOY"),
                         [](const auto& info) {
                           std::string name = info.param;
                           std::ranges::replace_if(name, [](char c) { return std::isalnum(c) == 0; }, '_');
                           return name;
                         });

TEST_P(Conformance, ABufferIsAllocatedOnFirstUseAndReused) {
  const std::size_t before = on->memory().active;
  BufferPtr buffer = on->create_buffer(1024, DType::Float32);
  EXPECT_EQ(on->memory().active, before);
  void* address = buffer->address();
  EXPECT_EQ(on->memory().active, before + 4096);
  buffer.reset();
  EXPECT_EQ(on->create_buffer(4096, DType::Int8)->address(), address);
  on->trim_memory();
  EXPECT_EQ(on->memory().cached, 0);
  EXPECT_NE(on->create_buffer(0, DType::Int8)->address(), nullptr);
  EXPECT_THROW(on->create_buffer(-1, DType::Int8), ValueError);
}

TEST_P(Conformance, EveryKindOfMemoryHoldsItsValue) {
  for (const BufferSpec& spec :
       {BufferSpec{}, {.uncached = true}, {.cpu_visible = true}, {.host = true}, {.no_reuse = true}}) {
    const BufferPtr buffer = on->create_buffer(3, DType::Float32, spec);
    buffer->copy_from(*floats(device("CPU"), {1, 2, 3}));
    const float patch = 9;
    buffer->copy_in(&patch, 4, 8);
    const BufferPtr back = device("CPU").create_buffer(3, DType::Float32);
    back->copy_from(*buffer);
    EXPECT_EQ(download(back), (Floats{1, 2, 9}));
    EXPECT_THROW(buffer->copy_in(&patch, 4, 9), ValueError);
    if (!spec.host && !spec.cpu_visible) continue;
    buffer->wait();
    EXPECT_EQ(static_cast<float*>(buffer->host_pointer())[2], 9);
  }
}

TEST_P(Conformance, ViewsAndExternalMemoryKeepTheirOwnersAlive) {
  const BufferPtr view =
      create_view(create_view(floats(*on, {1, 2, 3, 4, 5}), 4, 4, DType::Float32), 4, 2, DType::Float32);
  BufferPtr owner = floats(*on, {6, 7});
  const BufferPtr external = on->create_buffer(2, DType::Float32, {.external = owner->address()}, owner);
  owner.reset();
  floats(*on, Floats(5));
  EXPECT_EQ(download(view), (Floats{3, 4}));
  EXPECT_EQ(download(first_of(executable(input(0, 2) + input(1, 2)), {view, external})), (Floats{9, 11}));
  EXPECT_THROW(create_view(view, 4, 2, DType::Float32), ValueError);
}

TEST_P(Conformance, ABufferIsReadStraightFromAFile) {
  const posix::TemporaryFolder folder;
  posix::write_new_file(folder.path() + "/data", "abcdef");
  const posix::Descriptor file(open((folder.path() + "/data").c_str(), O_RDONLY));
  const BufferPtr buffer = on->create_buffer(3, DType::UInt8);
  buffer->read_file(file.get(), 2);
  EXPECT_EQ(download<char>(buffer), (std::vector{'c', 'd', 'e'}));
  EXPECT_THROW(buffer->read_file(file.get(), 4), FileError);
}

TEST_P(Conformance, AProgramChecksItsArgumentsAndIsTimedWhenItWaits) {
  const auto [program, from, to] = affine();
  std::vector<BufferPtr> buffers = {floats(*on, {1, 2, 3}), floats(*on, {1, 2, 3})};
  EXPECT_THROW(program(buffers), ValueError);
  EXPECT_THROW(program(buffers, bind("n", 4)), ValueError);
  EXPECT_THROW(program({buffers.data(), 1}, bind("n", 3)), ValueError);
  EXPECT_THROW(program(buffers, bind("n", 3), {.threads = 7}), ValueError);
  EXPECT_EQ(program(buffers, bind("n", 3), {.blocks = 0}), std::nullopt);
  EXPECT_EQ(download(buffers[to]), (Floats{1, 2, 3}));
  EXPECT_TRUE(program(buffers, bind("n", 2), {.wait = true, .timeout_seconds = 600}));
  EXPECT_EQ(download(buffers[to]), (Floats{3, 5, 3}));
  on->invalidate_caches();
}

TEST_P(Conformance, AGraphFollowsItsBuffersScalarsAndSizes) {
  const auto [program, from, to] = affine();
  const BufferPtr a = floats(*on, {0, 0, 0});
  const BufferPtr b = floats(*on, {0, 0, 0});
  LaunchGraph graph(*on);
  graph.add_copy(a, b);
  for (std::size_t step = 1; step <= 4; ++step) graph.add_kernel(program);
  const auto replay = [&, from = from, to = to](const Floats& values, std::size_t kernels) {
    const auto size = std::ssize(values);
    graph.set_buffer(0, 0, create_view(a, 0, size, DType::Float32));
    graph.set_buffer(0, 1, floats(*on, values));
    for (std::size_t step = 1; step <= 4; ++step) {
      graph.set_buffer(step, from, step % 2 == 1 ? a : b);
      graph.set_buffer(step, to, step % 2 == 1 ? b : a);
      graph.set_scalar(step, 0, {size});
      graph.set_blocks(step, step <= kernels ? 1 : 0);
    }
    graph.replay();
    return download(kernels % 2 == 1 ? b : a);
  };
  EXPECT_EQ(replay({1, 2, 3}, 4), (Floats{31, 47, 63}));
  EXPECT_EQ(replay({0, 1, 0}, 4), (Floats{15, 31, 15}));
  EXPECT_EQ(replay({2}, 4), (Floats{47, 31, 15}));
  EXPECT_EQ(replay({1, 2, 3}, 3), (Floats{15, 23, 31}));
}

TEST_P(Conformance, ResultsAreReadLongAfterTheirCalls) {
  const ExecutablePtr chain = executable(chain_of_products(n));
  const BufferPtr doubling = floats(*on, diagonal(2));
  const std::vector<std::size_t> sizes = {1, 3, 0, 70, 2, 2};
  std::vector<BufferPtr> results;
  for (const std::size_t rows : sizes) {
    const auto value = static_cast<float>(results.size());
    results.push_back(
        first_of(chain, {floats(*on, Floats(4 * rows, value)), doubling}, bind("n", static_cast<int>(rows))));
  }
  for (std::size_t i = 0; i < sizes.size(); ++i) EXPECT_EQ(download(results[i]), Floats(4 * sizes[i], 16.F * i));
}

TEST_P(Conformance, ASteadyCallCompilesAndAllocatesNothing) {
  const std::vector<BufferPtr> inputs = {floats(*on, Floats(12, 1)), floats(*on, diagonal(3))};
  const auto call = [&](int rows) {
    return download(first_of(executable(chain_of_products(n)), inputs, bind("n", rows)));
  };
  call(3);
  const Counters before = counters();
  const ForbidCompilation forbidden;
  for (const int rows : {3, 2, 1, 3}) EXPECT_EQ(call(rows), Floats(4 * rows, 81));
  EXPECT_EQ(counters().allocations, before.allocations);
  EXPECT_EQ(counters().kernels_compiled, before.kernels_compiled);
  EXPECT_THROW(std::ignore = executable(input(0, 17) * 17.0), Error);
}

TEST_P(Conformance, EightThreadsShareOneExecutable) {
  const ExecutablePtr chain = executable(chain_of_products(n));
  const BufferPtr doubling = floats(*on, diagonal(2));
  run_in_parallel(8, 8, [&](std::size_t thread) {
    const int rows = 1 + static_cast<int>(thread % 3);
    for (int i = 0; i < 3; ++i) {
      const auto value = static_cast<float>(thread * 10 + i);
      EXPECT_EQ(download(first_of(chain, {floats(*on, Floats(4 * rows, value)), doubling}, bind("n", rows))),
                Floats(4 * rows, 16 * value));
    }
  });
}

TEST_P(Conformance, ARefusedCallWritesNothing) {
  const ExecutablePtr write = executable(updated(input(0, 4), input(1, 2), n), {0});
  const std::vector<BufferPtr> inputs = {floats(*on, {1, 2, 3, 4}), floats(*on, {8, 9})};
  EXPECT_TRUE(
      has(message_of<ValueError>([&] { first_of(write, inputs, bind("n", 101)); }), "n is 101, outside its bounds"));
  EXPECT_TRUE(has(message_of<ValueError>([&] { first_of(write, inputs); }), "no value for n"));
  EXPECT_THROW(first_of(write, inputs, bind("n", 3)), Error);
  EXPECT_THROW(first_of(write, {inputs[0]}, bind("n", 0)), ValueError);
  EXPECT_THROW(first_of(write, {inputs[0], floats(*on, {8})}, bind("n", 0)), ValueError);
  EXPECT_THROW(first_of(write, {inputs[0], floats(device("INTERP:generic"), {8, 9})}, bind("n", 0)), ValueError);
  EXPECT_EQ(download(inputs[0]), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(download(first_of(write, inputs, bind("n", 1))), (Floats{1, 8, 9, 4}));
}

TEST_P(Conformance, ADonatedInputThatOthersCanSeeIsLeftAsItWas) {
  const ExecutablePtr write = executable(updated(input(0, 4), input(1, 2), n), {0});
  static const Floats constant = {1, 2, 3, 4};
  const BufferPtr borrowed = on->borrow_host(constant.data(), 4, DType::Float32, nullptr);
  EXPECT_EQ(download(first_of(write, {borrowed, floats(*on, {8, 9})}, bind("n", 2))), (Floats{1, 2, 8, 9}));
  EXPECT_EQ(constant, (Floats{1, 2, 3, 4}));

  const BufferPtr shared = floats(*on, {1, 2, 3, 4});
  for (int i = 0; i < 2; ++i)
    EXPECT_EQ(download(first_of(write, {shared, shared}, bind("n", 1))), (Floats{1, 1, 2, 4}));
  EXPECT_EQ(download(shared), (Floats{1, 2, 3, 4}));
}

TEST_P(Conformance, ABadIndexFailsItsOwnCallAndWhatFollowsFromIt) {
  const ExecutablePtr lookup = executable(take(input(0, 3), input(1, 2, DType::Int64)));
  const ExecutablePtr twice = executable(input(0, 2) * 2.0);
  const BufferPtr table = floats(*on, {10, 20, 30});
  const auto doubled = [&](std::int64_t index) {
    return first_of(twice, {first_of(lookup, {table, indices(*on, {0, index})})});
  };

  const BufferPtr before = doubled(2);
  BufferPtr after;
  EXPECT_THROW(
      {
        const BufferPtr bad = doubled(3);
        after = doubled(-2);
        download(bad);
      },
      IndexError);
  EXPECT_THROW(doubled(-4)->wait(), IndexError);
  EXPECT_THROW(device("CPU").create_buffer(2, DType::Float32)->copy_from(*doubled(7)), IndexError);
  EXPECT_EQ(download(before), (Floats{20, 60}));
  EXPECT_EQ(download(after ? after : doubled(-2)), (Floats{20, 40}));
  EXPECT_EQ(download(table), (Floats{10, 20, 30}));
}

TEST_P(Conformance, ABadIndexIsRememberedOverMoreCallsThanThereAreErrorWords) {
  const ExecutablePtr lookup = executable(take(input(0, 2), input(1, 2, DType::Int64)));
  const auto swapped_often = [&](std::int64_t first) {
    const BufferPtr swap = indices(*on, {1, 0});
    BufferPtr x = first_of(lookup, {floats(*on, {1, 2}), indices(*on, {first, 0})});
    for (int i = 0; i < 300; ++i) x = first_of(lookup, {x, swap});
    return download(x);
  };
  EXPECT_THROW(swapped_often(2), IndexError);
  EXPECT_EQ(swapped_often(1), (Floats{2, 1}));
}

TEST_P(Conformance, LackOfMemoryFailsOneCall) {
  const ExecutablePtr chain = executable(chain_of_products(n));
  const std::vector<BufferPtr> inputs = {floats(*on, Floats(400, 1)), floats(*on, diagonal(1))};
  on->set_memory_limit(on->memory().active + 1000);
  const std::string message = message_of<MemoryError>([&] { first_of(chain, inputs, bind("n", 100)); });
  on->set_memory_limit(0);
  EXPECT_TRUE(has(message, on->name() + " is out of memory"));
  EXPECT_EQ(download(first_of(chain, inputs, bind("n", 100))), Floats(400, 1));
}

TEST_P(Conformance, EachElementTypeRunsIfItsVerdictPermits) {
  for (const DType type : {DType::Float64, DType::Int64, DType::Float16, DType::BFloat16}) {
    const ir::Node stored = ir::cast(input(0, 2), type);
    const Verdict verdict = on->feature_verdict(name_of(type));
    if (!verdict.permits()) {
      const std::string message = message_of<DeviceError>([&] { std::ignore = executable(stored); });
      EXPECT_TRUE(has(message, verdict.reason) && has(message, verdict.remedy)) << message;
      continue;
    }
    const BufferPtr narrow = first_of(executable(stored), {floats(*on, {3, -64})});
    EXPECT_EQ(download(first_of(executable(ir::cast(input(0, 2, type), DType::Float32)), {narrow})), (Floats{3, -64}));
  }
  EXPECT_THROW(std::ignore = on->feature_verdict("telepathy"), ValueError);
}

TEST_P(Conformance, AProfileHoldsTheLaunchesThatRan) {
  const ExecutablePtr chain = executable(chain_of_products(n));
  const std::uint64_t before = counters().kernels_launched;
  {
    const Profiling profiling;
    EXPECT_EQ(download(first_of(chain, {floats(*on, Floats(8, 1)), floats(*on, diagonal(2))}, bind("n", 2))),
              Floats(8, 16));
  }
  ASSERT_EQ(last_profile().calls.size(), 1);
  EXPECT_EQ(last_profile().calls[0].executable->compiled(), chain->compiled());
  EXPECT_EQ(last_profile().calls[0].launches.size(), counters().kernels_launched - before);
}

TEST(Executables, NoEntryPointGetsRoundTheGate) {
  const ir::Node graph = ir::tuple({input(0, 2, DType::Float64) * 2.0});
  const auto kernel = std::make_shared<CompiledKernel>(compile(graph, toy().target()).kernels.at(0));
  const std::string expected = refusal_message(*first_refusal(kernel->program, toy()), "TOY", kernel->program.name);
  EXPECT_TRUE(has(expected, "it needs float64"));
  EXPECT_EQ(message_of<DeviceError>([&] { make_executable(graph, toy()); }), expected);
  EXPECT_EQ(message_of<DeviceError>([&] { admit(kernel, toy()); }), expected);
  // A kernel that another device admitted is of no use here.
  const DeviceProgram elsewhere = compile_program(admit(kernel, device("INTERP")));
  EXPECT_THROW(LaunchGraph(toy()).add_kernel(elsewhere), ValueError);
  const BufferPtr buffer = toy().create_buffer(2, DType::Float64);
  EXPECT_THROW(elsewhere(std::vector{buffer, buffer}), ValueError);
}

TEST(Executables, OnTheCpuADonatedInputIsWrittenInPlaceButNotAfterABadIndex) {
  Device& cpu = device("CPU");
  const ir::Node rows = take(input(1, 3), input(2, 2, DType::Int64));
  const ir::Node mixed = product(moved(ir::Op::Reshape, rows, {ir::index(1), ir::index(2)}),
                                 ir::param(3, DType::Float32, {ir::index(2), ir::index(2)}));
  const ir::Node twice_mixed = product(mixed, ir::param(3, DType::Float32, {ir::index(2), ir::index(2)}));
  const ir::Node graph = updated(input(0, 4), moved(ir::Op::Reshape, twice_mixed, {ir::index(2)}), ir::index(1));
  const ExecutablePtr step = make_executable(ir::tuple({graph}), cpu, {.donated = {0}});
  const BufferPtr state = floats(cpu, {1, 2, 3, 4});
  const auto call = [&](std::int64_t index) {
    return first_of(step, {state, floats(cpu, {10, 20, 30}), indices(cpu, {0, index}), floats(cpu, {1, 0, 0, 1})});
  };
  EXPECT_THROW(call(3), IndexError);
  EXPECT_EQ(download(state), (Floats{1, 2, 3, 4}));
  EXPECT_EQ(call(2), state);
  EXPECT_EQ(download(state), (Floats{1, 10, 30, 4}));
}

TEST(Executables, ARecompilationNamesItsCause) {
  const auto cause = [](int length, double factor, const ExecutableOptions& options) {
    const DecisionCollector collector;
    make_executable(ir::tuple({-(-input(0, length) * factor)}), device("INTERP"), options);
    return collector.collected.empty() ? "" : collector.collected.back().because;
  };
  cause(5, 2, {});
  EXPECT_EQ(cause(5, 2, {}), "");
  EXPECT_EQ(cause(6, 2, {}), "input 0 is float32[6] and was float32[5]");
  EXPECT_TRUE(has(cause(6, 3, {}), "a constant"));
  EXPECT_EQ(cause(6, 3, {.numerics = {.tf32 = true}}), "the numerics policy changed");
}

}  // namespace
}  // namespace pellucid::testing

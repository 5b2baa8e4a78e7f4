#include <numeric>
#include <thread>

#include "backends/cuda/backend.h"
#include "backends/cuda/nvrtc.h"
#include "backends/mock_driver.h"
#include "device/support.h"
#include "pellucid/device/graph.h"

namespace pellucid::testing {
namespace {

using Words = std::vector<std::uint64_t>;

/// Copies `rows` by 64 bfloat16 through a view of three axes, as far as the host can tell.
std::shared_ptr<CompiledKernel> viewing_kernel() {
  const ir::Node rows = ir::symbol("rows", 0, 1000);
  const ir::Node shift = ir::symbol("shift", 0, 100);
  const ir::Node matrix = ir::param(0, DType::BFloat16, {rows * 72 + 8});
  const ir::Node view(ir::Op::View, DType::BFloat16,
                      {matrix, ir::index(8), ir::tuple({ir::index(1), rows, ir::index(64)}),
                       ir::tuple({ir::index(3), ir::index(72), ir::index(1)})},
                      ir::ViewInfo{.box_rows = 128, .box_columns = 64, .swizzle = 128});
  return std::make_shared<CompiledKernel>(CompiledKernel{
      .program = {.name = "view_2_1",
                  .buffers = {matrix},
                  .scalars = {shift},
                  .views = {view},
                  .blocks = rows + 1,
                  .threads = 384,
                  .local_bytes = 200 << 10},
      .source = "struct alignas(64) Map { char bytes[128]; };\n"
                "extern \"C\" __global__ void view_2_1(short* x, long long shift, const __grid_constant__ Map map) {\n"
                "  x[shift] = map.bytes[threadIdx.x];\n}\n"});
}

struct MockCuda : ::testing::Test {
  void SetUp() override {
    try {
      cuda::Nvrtc::open();
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
    [[maybe_unused]] static const bool registered = [] {
      register_backend("mock", [](std::string_view which) {
        mock::state().capability = which.empty() ? 90 : std::stoi(std::string(which));
        return cuda::open_backend_on(mock::driver(), 0);
      });
      return true;
    }();
    gpu = &device("mock");
    mock::state() = {};
  }

  [[nodiscard]] DeviceProgram load() const { return compile_program(admit(viewing_kernel(), *gpu)); }
  static ir::Bindings sized(std::int64_t rows) { return {{"rows", ir::Scalar::of(rows)}, {"shift", {7}}}; }

  ColdCache cache;
  Device* gpu = nullptr;
  mock::State& driver = mock::state();
};

TEST_F(MockCuda, TheTargetFollowsTheGpu) {
  EXPECT_EQ(gpu->target().name, "sm_90a");
  EXPECT_EQ(gpu->target().processors, 114);
  EXPECT_EQ(gpu->target().local_bytes, 232448);
  EXPECT_EQ(device("mock:89").target().name, "sm_80");
  EXPECT_TRUE(has(device("mock:89").renderer().identity(), "-arch=sm_89"));
  EXPECT_TRUE(has(message_of<DeviceError>([] { device("mock:75"); }), "sm_80 is the oldest"));
  {
    const ScopedSwitch chosen("PELLUCID_CUDA_TARGET", "sm_90a");
    EXPECT_TRUE(has(message_of<DeviceError>([] { std::ignore = device("mock:86").target(); }), "does not run sm_90a"));
  }
  const ScopedSwitch chosen("PELLUCID_CUDA_TARGET", "sm_9");
  EXPECT_TRUE(
      has(message_of<ValueError>([] { std::ignore = device("mock:86").target(); }), "PELLUCID_CUDA_TARGET=sm_9"));
}

TEST_F(MockCuda, MatrixSupportIsJudgedByConfiguration) {
  // The shapes and types of wgmma in the PTX manual.
  const MatrixConfig wgmma{64, 256, 16, DType::BFloat16, DType::BFloat16};
  EXPECT_TRUE(gpu->matrix_verdict(wgmma).permits());
  EXPECT_FALSE(device("mock:89").matrix_verdict(wgmma).permits());
  EXPECT_FALSE(gpu->matrix_verdict({64, 264, 16, DType::BFloat16, DType::BFloat16}).permits());
  EXPECT_FALSE(gpu->matrix_verdict({64, 12, 16, DType::BFloat16, DType::BFloat16}).permits());
  EXPECT_FALSE(gpu->matrix_verdict({64, 256, 16, DType::BFloat16, DType::Float16}).permits());
  EXPECT_FALSE(gpu->matrix_verdict({64, 256, 16, DType::BFloat16, DType::BFloat16, DType::BFloat16}).permits());
}

TEST_F(MockCuda, StagingIsNeverOverwrittenBeforeItsCopyHasRun) {
  std::vector<BufferPtr> buffers;
  std::vector<std::vector<int>> values;
  for (const int size : {1, 3000000, 5, 1048576, 0, 1048575, 700000, 700000, 2}) {
    values.emplace_back(size);
    std::iota(values.back().begin(), values.back().end(), size);
    buffers.push_back(upload(*gpu, DType::Int32, values.back()));
  }
  std::thread([&] {
    for (std::size_t i = 0; i < buffers.size(); ++i) EXPECT_TRUE(download<int>(buffers[i]) == values[i]) << i;
  }).join();
}

TEST_F(MockCuda, SmallUploadsDoNotWait) {
  floats(*gpu, std::vector<float>(1 << 20));
  floats(*gpu, {1});
  driver.calls.clear();
  for (int i = 0; i < 100; ++i) floats(*gpu, {1});
  EXPECT_EQ(driver.calls["cuEventSynchronize"] + driver.calls["cuStreamSynchronize"] + driver.calls["cuMemAlloc"], 0);
}

TEST_F(MockCuda, ALaunchPassesBuffersScalarsAndTensorMaps) {
  const DeviceProgram program = load();
  const BufferPtr matrix = gpu->create_buffer(10 * 72 + 8, DType::BFloat16);
  EXPECT_EQ(program({&matrix, 1}, sized(10), {.wait = true}), 0.25);
  const mock::Launch launch = driver.launches.at(0);
  EXPECT_EQ((Words{launch.blocks, launch.threads, launch.shared_bytes}), (Words{11, 384, 200 << 10}));
  EXPECT_EQ(launch.words, (Words{cuda::address_of(matrix->address()), 7}));
  const mock::Map& map = launch.maps.at(0);
  EXPECT_EQ(map.start, static_cast<char*>(matrix->address()) + 16);
  EXPECT_EQ(Words(map.extents.begin(), map.extents.begin() + map.rank), (Words{64, 10, 1}));
  EXPECT_EQ(Words(map.box.begin(), map.box.begin() + map.rank), (Words{64, 128, 1}));
  EXPECT_EQ(map.strides[0], 144);
  EXPECT_EQ(map.swizzle, 3);
  EXPECT_EQ(program.stats().shared_bytes, 200 << 10);
  EXPECT_EQ(program.stats().spill_bytes, 0);

  program({&matrix, 1}, sized(0));
  EXPECT_EQ(*static_cast<short*>(driver.launches.at(1).maps[0].start), 0) << "an empty view reads zeros";
  EXPECT_THROW(program({&matrix, 1}, sized(10), {.wait = true, .timeout_seconds = 0.001}), DeviceError);
  const BufferPtr odd = create_view(matrix, 2, 100, DType::BFloat16);
  EXPECT_THROW(program({&odd, 1}, sized(1)), ValueError);
}

TEST_F(MockCuda, AGraphIsRecordedOnceAndToldOnlyWhatChanged) {
  const DeviceProgram program = load();
  const BufferPtr first = gpu->create_buffer(1000, DType::BFloat16);
  const BufferPtr second = gpu->create_buffer(1000, DType::BFloat16);
  LaunchGraph graph(*gpu);
  for (std::size_t step = 0; step < 4; ++step) {
    graph.set_buffer(graph.add_kernel(program), 0, first);
    graph.set_scalar(step, 1, {5});
    graph.set_blocks(step, 1 + static_cast<std::int64_t>(step));
  }
  for (int i = 0; i < 3; ++i) graph.replay();
  EXPECT_EQ(driver.calls["cuLaunchKernel"], 4);
  EXPECT_EQ(driver.calls["cuGraphLaunch"], 2);
  EXPECT_EQ(driver.calls["cuGraphExecKernelNodeSetParams"], 0);

  graph.set_buffer(0, 0, first);
  graph.set_buffer(1, 0, second);
  graph.set_scalar(2, 1, {9});
  driver.launches.clear();
  graph.replay();
  EXPECT_EQ(driver.calls["cuGraphExecKernelNodeSetParams"], 2);
  EXPECT_EQ(driver.launches.at(1).maps[0].start, static_cast<char*>(second->address()) + 16);
  EXPECT_EQ(driver.launches.at(2).maps[0].extents[1], 9);

  graph.set_blocks(0, 0);
  graph.set_blocks(3, 40);
  for (int i = 0; i < 2; ++i) graph.replay();
  EXPECT_EQ(driver.launches.size(), 4 + 3 + 3);
  graph.set_blocks(0, 1);
  graph.replay();
  EXPECT_EQ(driver.launches.back().blocks, 40) << "a change made while another recording was in use";
  EXPECT_EQ(driver.calls["cuGraphInstantiateWithFlags"], 2);
}

TEST_F(MockCuda, AGraphOrdersOnlyWhatSharesMemory) {
  using Footprint = LaunchGraph::Footprint;
  const DeviceProgram program = load();
  const BufferPtr matrix = gpu->create_buffer(8, DType::BFloat16);
  LaunchGraph graph(*gpu);
  const std::vector<Footprint> steps{
      {{0, 4, true}}, {{1, 2, false}, {4, 5, true}}, {{1, 3, false}, {5, 6, true}}, {{4, 5, true}}, {{4, 6, false}}};
  for (const Footprint& footprint : steps) graph.add_kernel(program, footprint);
  graph.add_kernel(program);
  for (std::size_t step = 0; step < graph.size(); ++step) {
    graph.set_buffer(step, 0, matrix);
    graph.set_blocks(step, step == 3 ? 0 : 1);
  }
  graph.replay();
  driver.launches.clear();
  graph.replay();
  std::vector<std::vector<std::size_t>> waits;
  for (const mock::Launch& launch : driver.launches) waits.push_back(launch.waits);
  EXPECT_EQ(waits, (std::vector<std::vector<std::size_t>>{{}, {0}, {0}, {2, 1}, {3}}));
}

TEST_F(MockCuda, NoFailureOfTheDriverGoesUnreported) {
  const auto use_everything = [&] {
    const BufferPtr buffer = gpu->create_buffer(1000, DType::BFloat16, {.no_reuse = true});
    std::ignore = gpu->create_buffer(1, DType::Int8, {.host = true, .no_reuse = true})->address();
    buffer->copy_in("abcd", 4);
    const DeviceProgram program = load();
    program({&buffer, 1}, sized(1), {.wait = true});
    LaunchGraph graph(*gpu);
    for (std::size_t step = 0; step < 3; ++step) graph.set_buffer(graph.add_kernel(program), 0, buffer);
    for (std::int64_t blocks = 1; blocks < 4; ++blocks) {
      for (std::size_t step = 0; step < 3; ++step) graph.set_blocks(step, blocks);
      graph.replay();
    }
    download<char>(buffer);
    gpu->invalidate_caches();
  };
  use_everything();
  driver.calls.clear();
  use_everything();
  EXPECT_GE(driver.calls.size(), 20);
  for (const auto& [name, count] : std::map(driver.calls)) {
    driver.failing = name;
    const std::string message = message_of<DeviceError>([&] { use_everything(), gpu->synchronize(); });
    EXPECT_TRUE(has(message, name) && has(message, "MOCK_ERROR (719): the mock says no")) << name << ": " << message;
    driver.failing.clear();
    message_of<DeviceError>([&] { gpu->synchronize(); });
  }
  EXPECT_THROW(std::ignore = gpu->create_buffer(1 << 30, DType::Int32)->address(), MemoryError);
  use_everything();
}

TEST_F(MockCuda, NvrtcReportsSpillsAndErrors) {
  const cuda::Nvrtc nvrtc = cuda::Nvrtc::open();
  const Binary binary = nvrtc.compile(
      "extern \"C\" __global__ void __launch_bounds__(1024, 2) crowded(volatile float* x) {\n"
      "  float v[64];\n"
      "  _Pragma(\"unroll\") for (int i = 0; i < 64; ++i) v[i] = x[i];\n"
      "  _Pragma(\"unroll\") for (int i = 0; i < 64; ++i) x[i] = v[63 - i];\n}\n",
      "sm_90a");
  // Two blocks of 1024 threads share 65536 registers, so 64 live values cannot fit.
  const KernelStats stats = cuda::stats_in_report(binary.report, "crowded");
  EXPECT_EQ(stats.registers, 32);
  EXPECT_GE(stats.spill_bytes, 32 * 4);
  EXPECT_TRUE(
      has(message_of<DeviceError>([&] { std::ignore = nvrtc.compile("int x = nonsense;", "sm_80"); }), "nonsense"));
}

}  // namespace
}  // namespace pellucid::testing

// The Vulkan back end on the system's driver, with single calls of that driver counted or made to fail.
#include <algorithm>
#include <cstring>
#include <numeric>

#include "backends/vulkan/backend.h"
#include "backends/vulkan/driver.h"
#include "runtime/graphs.h"

namespace pellucid::testing {
namespace {

struct Faults {
  std::string failing;  ///< The name of the function that fails.
  VkResult result = VK_SUCCESS;
  int allocations = 0;
  int recordings = 0;  ///< Dispatches that were put into a command buffer.
  std::size_t cache_bytes = 0;
  bool is_gpu = false;
};
Faults faults;

/// Stands in for one of the driver's functions.
template <class Tag, class Result, class... Parameters>
PFN_vkVoidFunction intercept(Result (*function)(Parameters...), const char* name, Tag /*before*/) {
  static Result (*real)(Parameters...);
  static std::string own_name;
  real = function;
  own_name = name;
  Result (*stand_in)(Parameters...) = [](Parameters... arguments) -> Result {
    if constexpr (std::is_same_v<Result, VkResult>) {
      if (faults.failing == own_name) return faults.result;
    }
    return Tag{}(real, arguments...);
  };
  return reinterpret_cast<PFN_vkVoidFunction>(stand_in);
}

PFN_vkVoidFunction faulty_lookup(VkInstance instance, const char* name) {
  const PFN_vkVoidFunction found = vulkan::Driver::system_loader()(instance, name);
#define INTERCEPT(function, ...)                                                                        \
  if (found != nullptr && std::strcmp(name, #function) == 0) {                                          \
    return intercept(reinterpret_cast<PFN_##function>(found), #function, [](auto real, auto... given) { \
      __VA_ARGS__;                                                                                      \
      return real(given...);                                                                            \
    });                                                                                                 \
  }
  INTERCEPT(vkQueueSubmit)
  INTERCEPT(vkEnumerateDeviceExtensionProperties)
  INTERCEPT(vkAllocateMemory, ++faults.allocations)
  INTERCEPT(vkCmdDispatch, ++faults.recordings)
  INTERCEPT(vkCmdDispatchIndirect, ++faults.recordings)
  INTERCEPT(vkCreatePipelineCache, faults.cache_bytes = std::get<1>(std::tuple(given...))->initialDataSize)
#ifdef VK_KHR_cooperative_matrix
  INTERCEPT(vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR)
#endif
  if (std::strcmp(name, "vkGetPhysicalDeviceProperties") != 0) return found;
  return intercept(reinterpret_cast<PFN_vkGetPhysicalDeviceProperties>(found), name,
                   [](auto real, VkPhysicalDevice device, VkPhysicalDeviceProperties* properties) {
                     real(device, properties);
                     properties->deviceType =
                         faults.is_gpu ? VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU : VK_PHYSICAL_DEVICE_TYPE_CPU;
                   });
}

struct Vulkan : ::testing::Test {
  void SetUp() override {
    faults = {};
    try {
      device("VULKAN");
    } catch (const DeviceError& error) {
      GTEST_SKIP() << error.what();
    }
    driver = std::make_shared<vulkan::Driver>(faulty_lookup);
  }

  /// Like every device, it lives as long as the process, since the caches hold its kernels.
  Device& open() {
    static auto* const opened = new std::vector<std::unique_ptr<Device>>;
    const std::string name = "FAULTY:" + std::to_string(opened->size());
    return *opened->emplace_back(std::make_unique<Device>(name, vulkan::open_backend_on(driver, "")));
  }

  std::shared_ptr<vulkan::Driver> driver;
  const MatrixConfig halves{
      16, 16, 16, DType::Float16, DType::Float16, DType::Float32, DType::Float32, false, MatrixScope::Subgroup};
};

TEST_F(Vulkan, ALostDeviceIsAnExceptionFromThenOn) {
  Device& on = open();
  BufferPtr x = floats(on, {1, 2, 3});
  ExecutablePtr doubled = make_executable(ir::tuple({input(0, 3) * 2.0}), on);
  EXPECT_EQ(download(first_of(doubled, {x})), (Floats{2, 4, 6}));

  faults = {.failing = "vkQueueSubmit", .result = VK_ERROR_DEVICE_LOST};
  EXPECT_THROW(first_of(doubled, {x}), DeviceError);
  faults = {};
  try {
    download(x);
    ADD_FAILURE() << "a lost device gave a value";
  } catch (const DeviceError& error) {
    EXPECT_NE(std::string(error.what()).find("is lost"), std::string::npos) << error.what();
  }
  EXPECT_THROW(on.synchronize(), DeviceError);
  x.reset();
  doubled.reset();
  on.trim_memory();
  EXPECT_EQ(on.memory().cached, 0);
}

TEST_F(Vulkan, ARefusedSubmissionFailsThatCallAlone) {
  Device& on = open();
  const BufferPtr x = floats(on, {1, 2, 3});
  faults = {.failing = "vkQueueSubmit", .result = VK_ERROR_OUT_OF_HOST_MEMORY};
  EXPECT_THROW(download(x), MemoryError);
  faults = {};
  EXPECT_EQ(download(x), (Floats{1, 2, 3}));
}

TEST_F(Vulkan, AProbeThatFailsIsUnknownAndTheDeviceStillWorks) {
  std::vector<std::string> probes{"vkEnumerateDeviceExtensionProperties"};
  if (std::ranges::count(open().target().matrix, MatrixScope::Subgroup, &MatrixRow::scope) != 0)
    probes.emplace_back("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR");
  for (const std::string& probe : probes) {
    faults = {.failing = probe, .result = VK_ERROR_INITIALIZATION_FAILED};
    Device& on = open();
    const Verdict verdict = on.matrix_verdict(halves);
    EXPECT_EQ(verdict.status, Verdict::Status::Unknown);
    EXPECT_NE(verdict.reason.find(probe), std::string::npos) << verdict.reason;
    const ExecutablePtr total = make_executable(ir::tuple({sum_of_last_axis(input(0, 300))}), on);
    EXPECT_EQ(download(first_of(total, {floats(on, Floats(300, 2))})), Floats{600});
  }
}

TEST_F(Vulkan, MatricesAreThoseThatTheDriverListsOrARefusalWithItsKind) {
  Device& on = open();
  const Target target = on.target();
  for (const MatrixRow& row : target.matrix) {
    MatrixConfig config{row.m,           row.n,           row.k, row.operand, row.b_operand(),
                        row.accumulator, row.accumulator, false, row.scope};
    EXPECT_TRUE(on.matrix_verdict(config).permits()) << describe(config);
    config.m = 7;
    EXPECT_EQ(on.matrix_verdict(config).permits(), row.scope == MatrixScope::Thread);
  }
#ifndef VK_KHR_cooperative_matrix
  EXPECT_EQ(std::ranges::count(target.matrix, MatrixScope::Subgroup, &MatrixRow::scope), 0);
  EXPECT_EQ(on.matrix_verdict(halves).kind, Verdict::Kind::HostToolchain);
#endif
  EXPECT_EQ(device("VULKAN:minimum").matrix_verdict(halves).kind, Verdict::Kind::Policy);
}

TEST_F(Vulkan, ASoftwareDriverIsNeverTheDefault) {
  EXPECT_NE(vulkan::objection_to_default(*driver).value_or("").find("software driver"), std::string::npos);
  faults.is_gpu = true;
  EXPECT_EQ(vulkan::objection_to_default(*driver), std::nullopt);
}

TEST_F(Vulkan, BuffersShareBlocksAndTheirGapsMerge) {
  Allocator& memory = open().backend().allocator();
  const Allocation anchor = memory.allocate(1, {});
  faults.allocations = 0;
  std::vector<Allocation> pieces;
  for (int i = 0; i < 1000; ++i) pieces.push_back(memory.allocate(10000, {}));
  for (const int first : {0, 1}) {
    for (std::size_t i = first; i < pieces.size(); i += 2) memory.free(pieces[i]);
  }
  const Allocation whole = memory.allocate(15 << 20, {});
  EXPECT_EQ(whole.handle, pieces[0].handle);
  EXPECT_EQ(faults.allocations, 0);

  faults = {.failing = "vkAllocateMemory", .result = VK_ERROR_OUT_OF_DEVICE_MEMORY};
  EXPECT_THROW(memory.allocate(2 << 20, {}), MemoryError);
  EXPECT_THROW(memory.allocate(SIZE_MAX, {}), MemoryError);
  memory.free(whole);
  memory.free(anchor);
}

TEST_F(Vulkan, CopiesLongerThanTheStagingBlockAndWithinOneBufferArriveWhole) {
  Device& on = device("VULKAN");
  Floats values(5'000'001);
  std::iota(values.begin(), values.end(), 0.0F);
  const BufferPtr buffer = floats(on, values);
  EXPECT_EQ(download(buffer), values);
  create_view(buffer, 4000, 1000, DType::Float32)->copy_from(*create_view(buffer, 0, 1000, DType::Float32));
  std::copy_n(values.begin(), 1000, values.begin() + 1000);
  EXPECT_EQ(download(buffer), values);

  float foreign = 0;
  EXPECT_THROW(download(on.create_buffer(1, DType::Float32, {.external = &foreign})), ValueError);
}

TEST_F(Vulkan, AReplayRecordsNothingWhenItsSizesAndBuffersChange) {
  Device& on = open();
  const ExecutablePtr chain = make_executable(chain_of_products(ir::symbol("rows", 1, 1000)), on);
  const BufferPtr weights = floats(on, diagonal(2));
  for (const int rows : {3, 5, 700, 2, 41}) {
    if (rows == 700) faults.recordings = 0;
    const BufferPtr x = floats(on, Floats(4 * std::size_t(rows), static_cast<float>(rows)));
    EXPECT_EQ(download(first_of(chain, {x, weights}, bind("rows", rows))),
              Floats(4 * std::size_t(rows), 16.0F * static_cast<float>(rows)));
  }
  EXPECT_EQ(faults.recordings, 0);
}

TEST_F(Vulkan, ASecondDeviceGetsItsPipelinesFromTheCacheOnDisk) {
  const ColdCache cache;
  const ir::Node outputs = ir::tuple({input(0, 3) * 7.0});
  make_executable(outputs, open());
  EXPECT_EQ(faults.cache_bytes, 0);
  Device& second = open();
  const ExecutablePtr cached = make_executable(outputs, second);
  EXPECT_GE(faults.cache_bytes, sizeof(VkPipelineCacheHeaderVersionOne));
  EXPECT_EQ(download(first_of(cached, {floats(second, {1, 2, 3})})), (Floats{7, 14, 21}));
  EXPECT_THROW(second.backend().load({.code = "not a module"}), DeviceError);
}

TEST_F(Vulkan, AComplaintOfTheValidationLayerIsAnError) {
  if (std::getenv("PELLUCID_VULKAN_VALIDATE") == nullptr) GTEST_SKIP() << "PELLUCID_VULKAN_VALIDATE is not set";
  driver->raise_complaints();
  VkPhysicalDeviceFeatures2 mislabelled{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2};
  driver->GetPhysicalDeviceFeatures2(driver->physical_devices().at(0), &mislabelled);
  EXPECT_THROW(driver->raise_complaints(), DeviceError);
}

}  // namespace
}  // namespace pellucid::testing

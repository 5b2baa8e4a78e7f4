#include "backends/mock_driver.h"

#include <algorithm>
#include <cstdlib>
#include <cstring>
#include <deque>

namespace pellucid::testing::mock {
namespace {

using cuda::Address;
using cuda::Handle;
using cuda::KernelNodeParams;
using cuda::Status;

constexpr Status kInvalidValue = 1;
constexpr Status kInvalidContext = 201;
constexpr Status kNotFound = 500;
constexpr Status kLaunchFailed = 719;
constexpr int kMostShared = 232448;

struct Function {
  int words = 0;
  int maps = 0;
  int dynamic_shared = 49152;
};
struct Module {
  std::map<std::string, Function> functions;
};
using Graph = std::vector<Launch>;

int primary_context = 0;
thread_local Handle current_context = nullptr;
std::deque<std::function<void()>> queue;
std::size_t finished = 0;

void run_until(std::size_t position) {
  for (; finished < position; ++finished, queue.pop_front()) queue.front()();
}

void* pointer_of(Address address) { return reinterpret_cast<void*>(address); }
Handle handle_of(std::size_t node) { return pointer_of(node + 1); }

Status capture(const KernelNodeParams& p, Launch& launch) {
  const auto& function = *static_cast<Function*>(p.function);
  if (p.grid[0] == 0 || p.grid[1] * p.grid[2] * p.block[1] * p.block[2] != 1 || p.extra != nullptr ||
      p.shared_bytes > static_cast<unsigned>(function.dynamic_shared)) {
    return kInvalidValue;
  }
  launch = {p.grid[0], p.block[0], p.shared_bytes, std::vector<std::uint64_t>(function.words),
            std::vector<Map>(function.maps)};
  for (int i = 0; i < function.words; ++i) std::memcpy(&launch.words[i], p.arguments[i], 8);
  for (int i = 0; i < function.maps; ++i) std::memcpy(&launch.maps[i], p.arguments[function.words + i], sizeof(Map));
  return 0;
}

Status encode(cuda::TensorMap* map, int type, std::uint32_t rank, void* start, const std::uint64_t* extents,
              const std::uint64_t* strides, const std::uint32_t* box, const std::uint32_t* steps, int, int swizzle, int,
              int) {
  Map fields{.start = start, .type = type, .swizzle = swizzle, .rank = rank};
  bool valid = cuda::address_of(map) % 64 == 0 && start != nullptr && cuda::address_of(start) % 16 == 0;
  for (std::uint32_t i = 0; i < rank; ++i) {
    valid = valid && (fields.extents.at(i) = extents[i]) != 0 && (fields.box[i] = box[i]) - 1 < 256 && steps[i] == 1;
    if (i > 0) valid = valid && (fields.strides[i - 1] = strides[i - 1]) % 16 == 0;
  }
  std::memcpy(map, &fields, sizeof fields);
  return valid ? 0 : kInvalidValue;
}

int attribute(int which) {
  const std::map<int, int> values = {
      {1, 1024},        {16, 114}, {38, 1 << 20}, {75, state().capability / 10}, {76, state().capability % 10},
      {97, kMostShared}};
  return values.at(which);
}

template <class T>
Status give(T* to, std::type_identity_t<T> value) {
  *to = value;
  // What a failing driver will not free is still the driver's, and no leak of ours.
  if constexpr (std::is_same_v<T, Handle> || std::is_same_v<T, Address>) {
    static auto* const kept = new std::vector<T>;
    if (!state().failing.empty()) kept->push_back(value);
  }
  return 0;
}

template <class T>
Status drop(Handle handle) {
  delete static_cast<T*>(handle);
  return 0;
}

Status release(void* memory) {
  if (!queue.empty()) return kLaunchFailed;
  std::free(memory);
  return 0;
}

void* room_for(std::size_t bytes) { return std::aligned_alloc(256, (bytes + 255) / 256 * 256); }

/// Wraps the body so that it is counted, can be made to fail and, unless it comes before one, needs the context.
template <class... Parameters, class Body>
void define(cuda::Function<Parameters...>& function, Body /*body*/, bool needs_context = true) {
  static const char* const name = function.name;
  static const bool needs = needs_context;
  function.pointer = [](Parameters... arguments) -> Status {
    ++state().calls[name];
    if (state().failing == name) return kLaunchFailed;
    return needs && current_context != &primary_context ? kInvalidContext : Body()(arguments...);
  };
}

void define_devices(cuda::Driver& d) {
  define(d.cuInit, [](unsigned) { return 0; }, false);
  define(d.cuDriverGetVersion, [](int* to) { return give(to, 13000); }, false);
  define(d.cuGetErrorName, [](Status, const char** to) { return give(to, "MOCK_ERROR"); }, false);
  define(d.cuGetErrorString, [](Status, const char** to) { return give(to, "the mock says no"); }, false);
  define(d.cuDeviceGetCount, [](int* to) { return give(to, 1); }, false);
  define(d.cuDeviceGet, [](int* to, int ordinal) { return give(to, ordinal); }, false);
  define(d.cuDeviceGetName, [](char* to, int room, int) { return std::snprintf(to, room, "Mock GPU") < 0; }, false);
  define(d.cuDeviceGetAttribute, [](int* to, int which, int) { return give(to, attribute(which)); }, false);
  define(d.cuDevicePrimaryCtxRetain, [](Handle* to, int) { return give(to, &primary_context); }, false);
  define(d.cuCtxGetCurrent, [](Handle* to) { return give(to, current_context); }, false);
  define(d.cuCtxSetCurrent, [](Handle context) { return give(&current_context, context); }, false);
}

void define_queue(cuda::Driver& d) {
  define(d.cuStreamCreate, [](Handle* to, unsigned) { return give(to, &queue); });
  define(d.cuStreamSynchronize, [](Handle) { return run_until(finished + queue.size()), 0; });
  define(d.cuCtxSynchronize, [] { return run_until(finished + queue.size()), 0; });
  define(d.cuStreamWaitEvent, [](Handle, Handle, unsigned) { return 0; });
  define(d.cuEventCreate, [](Handle* to, unsigned) { return give(to, new std::size_t(0)); });
  define(d.cuEventDestroy, [](Handle event) { return drop<std::size_t>(event); });
  define(d.cuEventRecord,
         [](Handle event, Handle) { return give(static_cast<std::size_t*>(event), finished + queue.size()); });
  define(d.cuEventQuery,
         [](Handle event) { return *static_cast<std::size_t*>(event) <= finished ? 0 : cuda::kNotReady; });
  define(d.cuEventSynchronize, [](Handle event) { return run_until(*static_cast<std::size_t*>(event)), 0; });
  define(d.cuEventElapsedTime, [](float* to, Handle, Handle) { return give(to, 250); });
  define(d.cuLaunchHostFunc,
         [](Handle, void (*work)(void*), void* data) { return queue.emplace_back([=] { work(data); }), 0; });
  define(d.cuMemAlloc, [](Address* to, std::size_t bytes) {
    return bytes > 1 << 30 ? cuda::kOutOfMemory : give(to, cuda::address_of(room_for(bytes)));
  });
  define(d.cuMemFree, [](Address memory) { return release(pointer_of(memory)); });
  define(d.cuMemHostAlloc, [](void** to, std::size_t bytes, unsigned) { return give(to, room_for(bytes)); });
  define(d.cuMemFreeHost, [](void* memory) { return release(memory); });
  define(d.cuMemcpyAsync, [](Address to, Address from, std::size_t bytes, Handle) {
    return queue.emplace_back([=] { std::memcpy(pointer_of(to), pointer_of(from), bytes); }), 0;
  });
  define(d.cuMemsetD8Async, [](Address to, unsigned char value, std::size_t bytes, Handle) {
    return queue.emplace_back([=] { std::memset(pointer_of(to), value, bytes); }), 0;
  });
}

void define_kernels(cuda::Driver& d) {
  define(d.cuModuleLoadData, [](Handle* to, const void* image) {
    return std::memcmp(image, "\177ELF", 4) == 0 ? give(to, new Module) : kInvalidValue;
  });
  define(d.cuModuleUnload, [](Handle module) { return drop<Module>(module); });
  define(d.cuModuleGetFunction, [](Handle* to, Handle module, const char* name) {
    Function counts;
    if (std::sscanf(name + std::strlen(name) - 4, "_%1d_%1d", &counts.words, &counts.maps) != 2) return kNotFound;
    return give(to, &static_cast<Module*>(module)->functions.try_emplace(name, counts).first->second);
  });
  define(d.cuFuncGetAttribute, [](int* to, int which, Handle function) {
    return give(
        to,
        std::map<int, int>{{0, 1024}, {1, 0}, {3, 0}, {4, 32}, {8, static_cast<Function*>(function)->dynamic_shared}}
            .at(which));
  });
  define(d.cuFuncSetAttribute, [](Handle function, int which, int value) {
    return which == 8 && value <= kMostShared ? give(&static_cast<Function*>(function)->dynamic_shared, value)
                                              : kInvalidValue;
  });
  define(d.cuLaunchKernel, [](Handle function, unsigned x, unsigned y, unsigned z, unsigned tx, unsigned ty,
                              unsigned tz, unsigned shared, Handle, void** arguments, void** extra) {
    return capture({function, {x, y, z}, {tx, ty, tz}, shared, arguments, extra}, state().launches.emplace_back());
  });
  define(d.cuGraphCreate, [](Handle* to, unsigned) { return give(to, new Graph); });
  define(d.cuGraphDestroy, [](Handle graph) { return drop<Graph>(graph); });
  define(d.cuGraphAddKernelNode,
         [](Handle* to, Handle handle, const Handle* /*after*/, std::size_t count, const KernelNodeParams* p) {
           Graph& graph = *static_cast<Graph*>(handle);
           if (count != 0) return kInvalidValue;
           *to = handle_of(graph.size());
           return capture(*p, graph.emplace_back());
         });
  define(d.cuGraphAddDependencies,
         [](Handle graph, const Handle* from, const Handle* to, const cuda::EdgeData* edge, std::size_t count) {
           if (count != 1 || cuda::address_of(*from) >= cuda::address_of(*to) || edge->from_port != edge->type)
             return kInvalidValue;
           static_cast<Graph*>(graph)->at(cuda::address_of(*to) - 1).waits.push_back(cuda::address_of(*from) - 1);
           return 0;
         });
  define(d.cuGraphInstantiateWithFlags,
         [](Handle* to, Handle graph, Address) { return give(to, new Graph(*static_cast<Graph*>(graph))); });
  define(d.cuGraphExecKernelNodeSetParams, [](Handle graph, Handle node, const KernelNodeParams* p) {
    return capture(*p, static_cast<Graph*>(graph)->at(cuda::address_of(node) - 1));
  });
  define(d.cuGraphExecDestroy, [](Handle graph) { return drop<Graph>(graph); });
  define(d.cuGraphLaunch, [](Handle graph, Handle) {
    for (const Launch& launch : *static_cast<Graph*>(graph)) state().launches.push_back(launch);
    return 0;
  });
  define(d.cuTensorMapEncodeTiled, [](auto... arguments) { return encode(arguments...); });
}

}  // namespace

State& state() {
  static State instance;
  return instance;
}

cuda::Driver driver() {
  cuda::Driver driver([](const char*) { return reinterpret_cast<void*>(&std::abort); });
  define_devices(driver);
  define_queue(driver);
  define_kernels(driver);
  return driver;
}

}  // namespace pellucid::testing::mock

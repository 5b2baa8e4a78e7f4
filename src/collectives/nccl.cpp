#include "collectives/nccl.h"

#include <dlfcn.h>

#include <utility>

#include "base/fail.h"
#include "base/libraries.h"
#include "pellucid/base/switches.h"
#include "pellucid/device/device.h"
#include "pellucid/device/streams.h"

namespace pellucid::collectives {
namespace {

using ir::Op;

constexpr int kFlags = RTLD_NOW | RTLD_LOCAL;
constexpr unsigned kStreamNonBlocking = 1;
constexpr unsigned kEventDisableTiming = 2;
constexpr int kInvalidUsage = 5;
constexpr int kBytes = 1;  // ncclUint8

void* open_nccl() {
  if (const auto named = text_switch("PELLUCID_NCCL")) {
    if (void* library = dlopen(named->c_str(), kFlags)) return library;
    fail<DeviceError>("PELLUCID_NCCL={}: {}", *named, dlerror());
  }
  std::vector<std::string> folders = environment_folders();
  for (const std::string& site : site_folders()) folders.push_back(site + "/nvidia/nccl/lib");
  if (void* library = open_library("libnccl.so.2", folders, kFlags)) return library;
  fail<DeviceError>("libnccl.so.2 was not found. Install NCCL, or set PELLUCID_NCCL to its path.");
}

template <class Result, class... Arguments>
Result call_in(void* library, const char* name, Arguments... arguments) {
  void* function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) fail<DeviceError>("NCCL or the NVIDIA driver lacks {}", name);
  return reinterpret_cast<Result (*)(Arguments...)>(function)(arguments...);
}

void* nccl_library() {
  static void* const library = open_nccl();
  return library;
}

template <class... Arguments>
void nccl(const char* name, Arguments... arguments) {
  const int status = call_in<int>(nccl_library(), name, arguments...);
  if (status == 0) return;
  fail<DeviceError>("{} failed: {}.{}", name, call_in<const char*>(nccl_library(), "ncclGetErrorString", status),
                    status == kInvalidUsage ? " Processes that share a GPU need PELLUCID_COLLECTIVES=mpi." : "");
}

template <class... Arguments>
int try_driver(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", kFlags);
  return call_in<int>(library, name, arguments...);
}

template <class... Arguments>
void driver(const char* name, Arguments... arguments) {
  if (const int status = try_driver(name, arguments...); status != 0)
    fail<DeviceError>("{} failed with status {}", name, status);
}

/// NCCL works on the GPU of the thread's current context.
class InContext {
 public:
  explicit InContext(void* context) { driver("cuCtxPushCurrent_v2", context); }
  InContext(const InContext&) = delete;
  InContext& operator=(const InContext&) = delete;
  ~InContext() { try_driver("cuCtxPopCurrent_v2", &popped_); }

 private:
  void* popped_ = nullptr;
};

int type_of(DType dtype) {
  switch (dtype) {
    case DType::Int32: return 2;
    case DType::UInt32: return 3;
    case DType::Int64: return 4;
    case DType::UInt64: return 5;
    case DType::Float32: return 7;
    case DType::Float64: return 8;
    default: fail<TypeError>("NCCL is not given {} to combine", name_of(dtype));
  }
}

int op_of(Op op) { return op == Op::Add ? 0 : op == Op::Mul ? 1 : op == Op::Max ? 2 : 3; }

/// Ends when the device's stream has been made to wait for it. The host does not wait.
class StreamTransfer final : public Transfer {
 public:
  StreamTransfer(BufferPtr operand, BufferPtr result) : operand_(std::move(operand)), result_(std::move(result)) {
    driver("cuEventCreate", &event_, kEventDisableTiming);
  }
  StreamTransfer(const StreamTransfer&) = delete;
  StreamTransfer& operator=(const StreamTransfer&) = delete;

  // The buffers may be reused by whatever the device is given next.
  ~StreamTransfer() override {
    if (result_) try_driver("cuEventSynchronize", event_);
    try_driver("cuEventDestroy_v2", event_);
  }

  void ends_with(void* stream) { driver("cuEventRecord", event_, stream); }

  Pieces finish() override {
    driver("cuStreamWaitEvent", result_->device().native_stream(), event_, 0U);
    return {std::exchange(result_, nullptr)};
  }

 private:
  BufferPtr operand_;
  BufferPtr result_;
  void* event_ = nullptr;
};

}  // namespace

std::string Nccl::problem() {
  try {
    nccl_library();
    return {};
  } catch (const DeviceError& error) {
    return error.what();
  }
}

Nccl::Id Nccl::new_id() {
  Id id{};
  nccl("ncclGetUniqueId", &id);
  return id;
}

Nccl::Nccl(Device& device, const Id& id, int rank, int size) : device_(&device), size_(size) {
  driver("cuStreamGetCtx", device.native_stream(), &context_);
  const InContext current(context_);
  // A collective that waited behind the kernels would hold up every other GPU.
  int lowest = 0;
  int highest = 0;
  driver("cuCtxGetStreamPriorityRange", &lowest, &highest);
  driver("cuStreamCreateWithPriority", &stream_, kStreamNonBlocking, highest);
  nccl("ncclCommInitRank", &communicator_, size, id, rank);
}

std::unique_ptr<Transfer> Nccl::start(const Collective& collective, const Pieces& operands) {
  const Buffer& operand = *operands.front();
  const BufferPtr result = device_->create_buffer(collective.result_size(operand.size(), size_), operand.dtype());
  result->set_errors(operand.errors());
  const void* from = operand.address();
  void* to = result->address();
  hand_over(*device_, stream_);

  const InContext current(context_);
  auto transfer = std::make_unique<StreamTransfer>(operands.front(), result);
  if (collective.combines()) {
    nccl(collective.kind == Op::AllReduce ? "ncclAllReduce" : "ncclReduceScatter", from, to,
         static_cast<std::size_t>(result->size()), type_of(operand.dtype()), op_of(collective.combine), communicator_,
         stream_);
  } else if (collective.kind == Op::AllGather) {
    nccl("ncclAllGather", from, to, operand.bytes(), kBytes, communicator_, stream_);
  } else {
    nccl("ncclBroadcast", from, to, operand.bytes(), kBytes, collective.root, communicator_, stream_);
  }
  transfer->ends_with(stream_);
  return transfer;
}

}  // namespace pellucid::collectives

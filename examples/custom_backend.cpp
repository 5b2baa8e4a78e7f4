// A back end outside the tree: a pretend accelerator with a queue of its own, 256 MiB of memory and no float64.
// Its "hardware" is a thread that interprets programs. A real one would also give its renderer a toolchain.
#include "custom_backend.h"

#include <pellucid/device/backend.h>
#include <pellucid/device/host_allocator.h>
#include <pellucid/interp/interp.h>

#include <condition_variable>
#include <deque>
#include <mutex>
#include <thread>

namespace pel = pellucid;

namespace {

/// Runs work in order, in the background. A failure is reported by the next wait.
class Queue {
 public:
  void push(std::function<void()> work) {
    const std::lock_guard lock(mutex_);
    waiting_.push_back(std::move(work));
    ++pushed_;
    changed_.notify_all();
  }

  void wait() {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [this, goal = pushed_] { return finished_ >= goal; });
    if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
  }

 private:
  void serve(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (changed_.wait(lock, stop, [this] { return !waiting_.empty(); })) {
      std::function<void()> work = std::move(waiting_.front());
      waiting_.pop_front();
      lock.unlock();
      std::exception_ptr failure;
      try {
        std::exchange(work, nullptr)();
      } catch (...) {
        failure = std::current_exception();
      }
      lock.lock();
      if (!failure_) failure_ = failure;
      ++finished_;
      changed_.notify_all();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any changed_;
  std::deque<std::function<void()>> waiting_;
  std::uint64_t pushed_ = 0;
  std::uint64_t finished_ = 0;
  std::exception_ptr failure_;
  std::jthread thread_{[this](const std::stop_token& stop) { serve(stop); }};
};

class ToyAllocator final : public pel::Allocator {
 public:
  explicit ToyAllocator(Queue& queue) : queue_(&queue) {}

  pel::Allocation allocate(std::size_t bytes, const pel::BufferSpec& spec) override {
    if (used_.fetch_add(bytes) + bytes > kCapacity) {
      used_ -= bytes;
      throw pel::MemoryError("the toy is full");
    }
    return host_.allocate(bytes, spec);
  }

  void free(const pel::Allocation& memory) noexcept override {
    queue_->push([this, memory] { host_.free(memory); });
    used_ -= memory.bytes;
  }

  void copy_in(const pel::Allocation& to, std::size_t offset, const void* from, std::size_t bytes) override {
    queue_->push([this, to, offset, staged = std::string(static_cast<const char*>(from), bytes)] {
      host_.copy_in(to, offset, staged.data(), staged.size());
    });
  }

  void copy_out(void* to, const pel::Allocation& from, std::size_t offset, std::size_t bytes) override {
    queue_->push([=, this] { host_.copy_out(to, from, offset, bytes); });
    queue_->wait();
  }

  [[nodiscard]] void* host_pointer(const pel::Allocation& memory) const override {
    return memory.spec.host || memory.spec.cpu_visible ? memory.handle : nullptr;
  }

 private:
  static constexpr std::size_t kCapacity = std::size_t{256} << 20;

  Queue* queue_;
  pel::HostAllocator host_;
  std::atomic<std::size_t> used_{0};
};

class ToyRenderer final : public pel::Renderer {
 public:
  [[nodiscard]] std::string name() const override { return "toy"; }
  [[nodiscard]] pel::Target target() const override { return pel::target_named("generic"); }
};

class ToyKernel final : public pel::LoadedKernel {
 public:
  ToyKernel(Queue& queue, pel::AdmittedKernel admitted) : queue_(&queue), admitted_(std::move(admitted)) {}

  void launch(const pel::KernelCall& call) const override {
    queue_->push([admitted = admitted_, call] {
      std::vector<pel::interp::Memory> buffers;
      for (std::size_t i = 0; i < call.buffers.size(); ++i) {
        buffers.push_back({.bytes = {static_cast<std::byte*>(call.buffers[i]), call.bytes[i]}});
      }
      pel::ir::Program program = admitted.program();
      program.blocks = pel::ir::constant(pel::DType::Index, pel::ir::Scalar{call.blocks});
      pel::interp::run_program(program, admitted.device().target(), buffers, admitted.bindings(call.scalars));
    });
  }

 private:
  Queue* queue_;
  pel::AdmittedKernel admitted_;
};

class ToyModule final : public pel::LoadedModule {
 public:
  explicit ToyModule(Queue& queue) : queue_(&queue) {}

  [[nodiscard]] std::unique_ptr<pel::LoadedKernel> kernel(const pel::AdmittedKernel& admitted) const override {
    return std::make_unique<ToyKernel>(*queue_, admitted);
  }

 private:
  Queue* queue_;
};

class Toy final : public pel::Backend {
 public:
  [[nodiscard]] const pel::BackendTraits& traits() const override { return traits_; }
  pel::Allocator& allocator() override { return allocator_; }
  std::vector<pel::Renderer*> renderers() override { return {&renderer_}; }
  void synchronize() override { queue_.wait(); }

  std::unique_ptr<pel::LoadedModule> load(const pel::Binary& /*binary*/) override {
    return std::make_unique<ToyModule>(queue_);
  }

  [[nodiscard]] pel::Verdict feature_verdict(std::string_view feature) const override {
    if (feature != "float64") return Backend::feature_verdict(feature);
    return {.status = pel::Verdict::Status::Unavailable,
            .capability = "float64",
            .kind = pel::Verdict::Kind::DeviceOptional,
            .reason = "the toy has no 64-bit float unit",
            .remedy = "Cast to float32, or use CPU."};
  }

 private:
  pel::BackendTraits traits_{.description = "a pretend accelerator", .queues = true};
  Queue queue_;
  ToyAllocator allocator_{queue_};
  ToyRenderer renderer_;
};

}  // namespace

void register_toy_backend() {
  pel::register_backend("toy", [](std::string_view which) {
    if (!which.empty()) throw pel::DeviceError("there is only one toy");
    return std::make_unique<Toy>();
  });
}

#include "collectives/world.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>

#include "base/fail.h"
#include "collectives/mpi.h"
#include "collectives/nccl.h"
#include "collectives/worker.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/backend.h"
#include "pellucid/device/device.h"

namespace pellucid::collectives {
namespace {

using ir::Op;

/// What a process is about to do. Neither MPI nor NCCL checks that all do the same: they hang, or mix up the data.
struct Intent {
  enum Step : std::int64_t { Barrier = -1, Exit = -2, Connect = -3 };

  /// A Step, or the collective's op, its combining op and its root, and then the operand's type and size.
  std::array<std::int64_t, 5> words{};

  Intent(Step step) : words{step} {}
  Intent(const Collective& what, const Buffer& operand)
      : words{static_cast<int>(what.kind), static_cast<int>(what.combine), what.root, static_cast<int>(operand.dtype()),
              operand.size()} {}
};

std::string describe(std::span<const std::int64_t> words) {
  if (words[0] == Intent::Exit) return "is exiting";
  if (words[0] < 0) return words[0] == Intent::Barrier ? "is at a barrier" : "starts its first collective on a GPU";
  const Collective what{static_cast<Op>(words[0]), static_cast<Op>(words[1]), static_cast<int>(words[2])};
  std::string detail = what.kind == Op::Broadcast ? fmt::format(" from rank {}", what.root) : "";
  if (what.combines()) detail = fmt::format(" ({})", name_of(what.combine));
  return fmt::format("calls {}{} on {} elements of {}", name_of(what.kind), detail, words[4],
                     name_of(static_cast<DType>(words[3])));
}

/// A transfer that ends when a job of the worker's has, and then with `rest`.
class Posted final : public Transfer {
 public:
  Posted() = default;
  Posted(const Posted&) = delete;
  Posted& operator=(const Posted&) = delete;
  ~Posted() override {
    if (job.valid()) job.wait();
  }

  Pieces finish() override {
    job.get();
    return rest();
  }

  std::function<Pieces()> rest;  ///< It holds what the job uses.
  std::future<void> job;
};

std::string chosen_transport() {
  std::string name = text_switch("PELLUCID_COLLECTIVES").value_or("");
  if (!name.empty() && name != "mpi" && name != "nccl")
    fail<ValueError>("PELLUCID_COLLECTIVES={}: expected mpi or nccl", name);
  return name;
}

/// Every call of MPI is made by the worker, since a collective makes progress only while some thread is inside one.
class Job final : public World {
 public:
  Job()
      : transport_(chosen_transport()),
        mpi_(Mpi::open()),
        finalises_(mpi_ && !mpi_->is_initialised()),
        worker_(*new Worker(finalises_ || (mpi_ && mpi_->allows_threads()))) {
    if (!mpi_) return;
    worker_.post([this] { mpi_->join(); }).get();
    if (!finalises_ && !mpi_->allows_threads()) {
      publish({.site = "collective",
               .op = "MPI",
               .chose = "waiting for each collective",
               .instead_of = "running kernels meanwhile",
               .because = "the program initialised MPI below MPI_THREAD_SERIALIZED",
               .slow_path = true});
    }
    if (finalises_) on_exit([](int status, void* job) { static_cast<Job*>(job)->leave(status); }, this);
  }

  [[nodiscard]] int rank() const override { return mpi_ ? mpi_->rank() : 0; }
  [[nodiscard]] int size() const override { return mpi_ ? mpi_->size() : 1; }
  [[nodiscard]] int local_rank() const override { return mpi_ ? mpi_->local_rank() : 0; }
  [[nodiscard]] bool is_alone() const override { return !mpi_ && transport_.empty(); }
  void barrier() override { post(Intent::Barrier).get(); }

  std::unique_ptr<Transfer> start(const Collective& collective, const Pieces& operands) override {
    const BufferPtr& operand = operands.front();
    Nccl* nccl = nccl_for(operand->device());
    if (nccl == nullptr) return mpi_ ? through_mpi(collective, operand) : std::make_unique<Finished>(operands);
    // A kernel of NCCL's whose partners never come would hang the GPU. The host is ahead of it, and can afford to wait.
    post({collective, *operand}).get();
    return nccl->start(collective, operands);
  }

 private:
  /// Has the worker check that all processes have this intent, and then do the work.
  std::future<void> post(const Intent& intent, std::function<void()> work = {}) {
    if (generation_ != fork_generation()) fail<DeviceError>("a forked process is no member of its parent's job");
    return worker_.post([this, intent, work = std::move(work)] {
      if (mpi_) agree(intent);
      if (mpi_ && work) work();
    });
  }

  void agree(const Intent& intent) {
    if (!broken_.empty()) throw DeviceError(broken_);
    if (mpi_->is_finalised()) fail<DeviceError>("MPI has been finalised");
    const std::size_t length = intent.words.size();
    std::vector<std::int64_t> all(length * size());
    mpi_->meet(intent.words, all);
    std::string message;
    for (int other = size() - 1; other >= 0; --other) {
      const auto theirs = std::span(all).subspan(other * length, length);
      if (std::ranges::equal(theirs, intent.words)) continue;
      message = fmt::format("rank {} {}, but rank {} {}. All must call the same collectives in the same order.", rank(),
                            describe(intent.words), other, describe(theirs));
      if (theirs[0] == Intent::Exit) broken_ = message;
    }
    if (!message.empty()) throw DeviceError(message);
  }

  /// A process that fails must not finalise MPI, which would wait for the others. The launcher then ends them.
  void leave(int status) noexcept {
    if (status != 0 || generation_ != fork_generation()) return;
    try {
      if (!mpi_->is_finalised()) post(Intent::Exit, [this] { mpi_->finalise(); }).get();
    } catch (const std::exception& error) {
      std::fprintf(stderr, "pellucid: %s\n", error.what());
      // MPICH's launcher would report the status of this process, which is the first to end, as that of the job.
      std::fflush(nullptr);
      std::_Exit(EXIT_FAILURE);
    }
  }

  std::unique_ptr<Transfer> through_mpi(const Collective& collective, const BufferPtr& operand) {
    Device& device = operand->device();
    Device& host = device.uses_host_memory() && !device.backend().traits().queues ? device : pellucid::device("CPU");
    const BufferPtr from = &host == &device ? operand : host.create_buffer(operand->size(), operand->dtype());
    from == operand ? operand->wait() : from->copy_from(*operand);
    const BufferPtr to = host.create_buffer(collective.result_size(from->size(), size()), from->dtype());

    auto transfer = std::make_unique<Posted>();
    transfer->rest = [&device, from, to] {
      if (&to->device() == &device) return Pieces{to};
      const BufferPtr result = device.create_buffer(to->size(), to->dtype());
      result->copy_from(*to);
      return Pieces{result};
    };
    transfer->job = post({collective, *from},
                         [this, collective, dtype = from->dtype(), count = from->size(), source = from->address(),
                          target = to->address()] { mpi_->run(collective, dtype, count, source, target); });
    return transfer;
  }

  /// Null for a device whose buffers go through MPI.
  Nccl* nccl_for(Device& device) {
    if (device.uses_host_memory()) return nullptr;
    const std::lock_guard lock(connecting_);
    if (const auto known = nccl_.find(&device); known != nccl_.end()) return known->second.get();
    std::string problem = transport_ == "mpi" ? "PELLUCID_COLLECTIVES=mpi" : "NCCL is for CUDA devices";
    if (device.name().starts_with("CUDA") && transport_ != "mpi") problem = Nccl::problem();

    // Every process says whether it has NCCL, and the first gives its id.
    struct Offer {
      bool usable = false;
      Nccl::Id id{};
    };
    const Offer own{problem.empty(), problem.empty() && rank() == 0 ? Nccl::new_id() : Nccl::Id{}};
    std::vector<Offer> offers(size(), own);
    post(Intent::Connect, [&] { mpi_->run({Op::AllGather}, DType::UInt8, sizeof own, &own, offers.data()); }).get();
    if (problem.empty() && !std::ranges::all_of(offers, &Offer::usable)) problem = "another process has no NCCL";
    if (!problem.empty() && transport_ == "nccl") fail<DeviceError>("PELLUCID_COLLECTIVES=nccl: {}", problem);

    auto made = problem.empty() ? std::make_unique<Nccl>(device, offers.front().id, rank(), size()) : nullptr;
    publish({.site = "collective",
             .op = device.name(),
             .chose = made ? "NCCL" : "MPI, through the host's memory",
             .instead_of = made ? "MPI, through the host's memory" : "NCCL",
             .because = made ? "every process has it" : problem,
             .slow_path = !made});
    return (nccl_[&device] = std::move(made)).get();
  }

  std::string transport_;
  std::optional<Mpi> mpi_;
  bool finalises_;
  Worker& worker_;
  std::uint32_t generation_ = fork_generation();
  std::string broken_;  ///< Why no collective can succeed any more. Only the worker touches it.

  std::mutex connecting_;
  std::map<Device*, std::unique_ptr<Nccl>> nccl_;
};

}  // namespace

World& world() {
  static auto* const job = new Job;
  return *job;
}

}  // namespace pellucid::collectives

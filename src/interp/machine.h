#pragma once

#include <array>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "interp/code.h"
#include "interp/memory.h"

namespace pellucid::interp {

inline constexpr int kMatrixGroup = 128;  ///< The threads that issue an MmaIssue together.
inline constexpr int kNoAgent = -1;

struct Block;

struct RegisterLane {
  Value value;
  bool written = false;
  bool fenced = false;           ///< The thread has not touched it since an MmaFence that lists it.
  std::uint32_t written_by = 0;  ///< The group of MmaIssues that writes it, until an MmaWait hands it back.
  std::uint32_t read_by = 0;     ///< The last group that reads it.
};

struct Thread {
  enum class State : std::uint8_t { Running, Waiting, Done };

  /// A reduction that is gathering its terms.
  struct Call {
    int caller = 0;
    std::vector<Value> terms;
  };

  Block* block = nullptr;
  int number = 0;
  State state = State::Running;
  int next = 0;  ///< The step after the one that it runs or waits at.
  std::vector<Value> slots;
  std::vector<RegisterLane> registers;
  std::vector<Call> calls;

  int agent = 0;
  std::uint32_t time = 1;
  Clock clock;
  int fence_agent = kNoAgent;  ///< Its time in a clock is this thread's time at a ProxyFence that is past.
  int copy_agent = kNoAgent;   ///< Runs this thread's BulkStores.
  std::uint32_t copies = 0;
  int async_agent = kNoAgent;  ///< Runs its AsyncCopies. Their time is the number of their group, from 1.
  std::uint32_t async_groups = 0;
  std::uint32_t groups_committed = 0;
  std::uint32_t groups_finished = 0;

  [[nodiscard]] const Value& lane(const Source& source, int lane) const {
    return slots[source.slot + (source.lanes == 1 ? 0 : lane)];
  }
  [[nodiscard]] std::int64_t integer(const Source& source) const { return slots[source.slot].integer(); }

  /// Adds everything that this thread has done or knows of to `to`.
  void publish(Clock& to) {
    to.join(clock);
    to.advance(agent, time++);
  }
};

/// Threads that wait for each other.
struct Meeting {
  std::vector<Thread*> waiting;
  std::vector<Thread*> passed;  ///< Those that only arrived.
  int expected = 0;
  Stamp first;
  Clock clock;
};

struct Signal {
  int agent = 0;  ///< Runs the copies that report to it. Their time is the number of their phase, from 1.
  std::int64_t arrivals = 0;
  std::int64_t missing_arrivals = 0;
  std::int64_t missing_bytes = 0;
  std::uint32_t phase = 0;
  Clock arrived;
  Clock completed;
  std::vector<Thread*> waiting;
};

struct Block {
  std::int64_t number = 0;
  Region local;
  std::vector<Region> tiles;
  std::map<std::int64_t, Signal> signals;  ///< By their first byte.
  std::array<Meeting, 16> teams;           ///< The first is the whole block's.
  std::vector<Meeting> subgroups;
  /// By a subgroup's first thread and an entry of `Code::arrays`, the elements of a Fragment, row by row.
  std::map<std::pair<int, int>, std::vector<Value>> fragments;
  std::vector<Meeting> matrix_groups;
  int first_matrix_agent = 0;
  /// By agent, the last access to this block's memory that one of its threads must await before the block ends.
  std::map<int, Stamp> must_outlive;
};

/// The results of one reduction, by the values of its keys, for as long as nothing that it reads is stored to.
struct Remembered {
  std::map<Ints, std::vector<Value>> results;
  std::uint64_t stores = 0;
  std::size_t values = 0;
};

/// The floats that atomics have added to one element since anything else wrote it.
struct AtomicSum {
  Sum sum;
  std::int64_t terms = 0;
  Value last;
};

/// One launch, with the cluster of blocks that is running.
struct Machine {
  const Code& code;
  const Target& target;
  bool tracks_radii = false;
  int block_threads = 1;

  std::vector<Region> buffers;
  std::int32_t cluster = 0;
  std::vector<Block> blocks;
  std::vector<Thread> threads;  ///< Block after block. A thread's position is its agent.
  Meeting cluster_meeting;
  int agents = 0;
  std::vector<Remembered> remembered;
  std::map<std::array<std::int64_t, 3>, AtomicSum> atomic_sums;  ///< By array, block and element.

  [[nodiscard]] const Declared& array(const Source& source) const { return code.arrays[source.array]; }
  [[nodiscard]] Region& region(const Declared& array, Block& block);
  [[nodiscard]] int position(const Step& step) const { return static_cast<int>(&step - code.steps.data()); }

  /// An access by the thread itself.
  [[nodiscard]] Access access(const Thread& thread, const Step& step) const {
    const std::uint32_t settled = code.stage == Stage::Program ? 0 : thread.time;
    return {{cluster, thread.agent, thread.time, position(step)}, thread.agent, &thread.clock, settled};
  }

  /// Reads or writes lane `at` of a Param, of a Tile, or of a Local of `block`. `thread` takes the blame.
  Value read(const Thread& thread, const Access& access, const Declared& array, Block& block, std::int64_t at);
  void write(const Thread& thread, const Access& access, const Declared& array, Block& block, std::int64_t at,
             const Value& value);
  RegisterLane& register_lane(Thread& thread, const Step& step, const Declared& array, std::int64_t at) const;

  /// Calls `visit` with each row and column of a box whose origin is in `origin`, and the lane of the view's buffer
  /// that lies there, or nothing outside the view.
  static void for_each_in_box(const BoundView& view, const Thread& thread, std::span<const Source> origin, int rows,
                              int columns, const std::function<void(int, int, std::optional<std::int64_t>)>& visit);

  /// Makes the thread wait. Returns true if it is the last of `expected` threads.
  bool gather(Meeting& meeting, Thread& thread, const Step& step, int expected, bool at_one_step) const;
  /// Wakes the threads, and tells them what the meeting's clock holds.
  static void dismiss(Meeting& meeting);
  Signal& signal(const Thread& thread, const Step& step, const Source& address, Block& block);
  /// Starts the signal's next phase if nothing is missing from this one.
  static void settle(Signal& signal);

  [[noreturn]] void fault(Fault::Kind kind, const Thread& thread, const Step& step, std::string_view detail) const;
  /// Such as "thread 3 of block 0, at store(...)".
  [[nodiscard]] std::string describe(const Stamp& stamp) const;
};

/// accumulator [m, n] += a [m, k] times the transpose of b [n, k], all row-major. The operands were stored as
/// `operand`.
void multiply(const Machine& machine, const ir::MmaInfo& info, DType operand, DType dtype, std::vector<Value> a,
              std::vector<Value> b, std::span<Value> accumulator);

/// Whether the target defines the order in which that instruction adds.
bool has_fixed_order(const Target& target, const ir::MmaInfo& info);

}  // namespace pellucid::interp

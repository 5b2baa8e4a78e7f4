#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "pellucid/device/device.h"
#include "pellucid/tensor/tensor.h"

namespace pellucid {

/// The value of a tensor.
struct Contents {
  ir::Node node;
  Device* device = nullptr;  ///< Null for a number, and for a formula that has met no device yet.
  bool number = false;
  bool shared = false;             ///< Another library may see the buffer.
  std::optional<Numerics> policy;  ///< Of the ops that are still to run.
  int depth = 0;                   ///< The longest chain of those ops.

  [[nodiscard]] bool pending() const { return !number && !node.is(ir::Op::Buffer); }
};

/// A Buffer node with an identity of its own.
Contents contents_of(BufferPtr buffer, const ir::Nodes& shape);
/// The same for a shape that is a Tuple already.
Contents contents_in(BufferPtr buffer, ir::Node shape);
BufferPtr buffer_of(const ir::Node& buffer_node);
/// How many nodes and runs hold the memory of a Buffer node.
long holders_of(const ir::Node& buffer_node);

/// Guards the mutable state of all cells. Dropping a node may call a foreign deleter, which may wait for a lock of its
/// own, so nothing that could hold a last reference is destroyed under this one.
class CellLock {
 public:
  CellLock();

  /// Sleeps until some busy cell is released.
  void wait();
  static void wake_waiters();

 private:
  std::unique_lock<std::mutex> lock_;
};

/// The variable behind a Tensor handle.
struct Cell : std::enable_shared_from_this<Cell> {
  Cell(Contents first, std::uint64_t capture);
  Cell(const Cell&) = delete;
  Cell& operator=(const Cell&) = delete;
  ~Cell();

  static Tensor tensor(Contents contents);
  /// A tensor that belongs to no capture, also if this thread is in one.
  static Tensor outside_capture(Contents contents);
  /// Throws ValueError for a tensor that holds nothing.
  static Cell& of(const Tensor& tensor);

  /// What this thread sees, which inside a capture is the capture's own view.
  [[nodiscard]] Contents read();
  void write(Contents next);

  /// The same, past any capture. Both wait while the cell is busy.
  [[nodiscard]] Contents load() const;
  void store(Contents next);
  /// Stores only if the cell is not busy and still holds `expected`, and says whether it did.
  [[nodiscard]] bool replace(const ir::Node& expected, Contents next);

  /// Whether the cell is busy. The child of a fork lacks the thread that claimed it, so there the cell is released, or
  /// this throws ValueError if its contents may be half overwritten.
  [[nodiscard]] bool must_wait(const CellLock& lock) const;

  /// Swaps the contents with `other`, for the caller to drop once the lock is gone.
  void swap(const CellLock& lock, Contents& other);

  /// Throws if the cell holds stand-ins of a capture other than this thread's.
  void check_not_escaped(std::uint64_t current_capture) const;

  Contents contents;
  /// An evaluation or a replay is about to replace the contents, and may be overwriting the old ones.
  mutable bool busy = false;
  /// The capture that made the cell, while its contents refer to that capture's stand-ins.
  std::atomic<std::uint64_t> capture;
  /// Counts the times that a handle let go of the cell, after which a function may mean another cell by that name.
  std::atomic<std::uint32_t> generation{0};
  /// The path of the module whose parameter it is, which then names the ops that read it.
  std::string owner;

 private:
  friend class Claim;
  friend std::vector<std::shared_ptr<Cell>> pending_cells(const CellLock& lock, const ir::Node& node);

  void enlist();
  void delist();

  std::uint32_t claimed_in_ = 0;  // A fork generation.
  bool being_overwritten_ = false;
  bool listed_ = false;
  Cell* next_ = nullptr;  // Among the pending cells whose nodes have one hash.
  Cell* previous_ = nullptr;
};

using CellPtr = std::shared_ptr<Cell>;

/// The cells outside any capture that hold `node` unevaluated. For a null node, all that hold something unevaluated.
std::vector<CellPtr> pending_cells(const CellLock& lock, const ir::Node& node);

/// Keeps cells busy while it lives, so that their owner may use their contents without the lock.
class Claim {
 public:
  Claim() = default;
  Claim(const Claim&) = delete;
  Claim& operator=(const Claim&) = delete;
  ~Claim();

  void add(const CellLock& lock, Cell& cell);
  /// Notes that from now on the memory behind the contents may change.
  void start_overwriting(const CellLock& lock) const;
  [[nodiscard]] const std::vector<CellPtr>& cells() const { return cells_; }

  /// Gives cell `i` these contents when the claim ends.
  void replace(std::size_t i, Contents next);

 private:
  std::vector<CellPtr> cells_;
  std::vector<std::pair<Cell*, Contents>> replacements_;
};

}  // namespace pellucid

#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "interp/bounded.h"
#include "pellucid/interp/interp.h"

/// Memory that knows who last read and wrote each element. An agent is whatever accesses it in an order of its own: a
/// thread, a copy engine, a matrix unit. Two accesses race unless the later one's vector clock covers the earlier, so
/// a race shows whichever way the threads happen to be interleaved.
namespace pellucid::interp {

/// For each agent, the latest of its times that is known to be past.
class Clock {
 public:
  [[nodiscard]] std::uint32_t operator[](std::size_t agent) const { return agent < times_.size() ? times_[agent] : 0; }
  [[nodiscard]] std::size_t size() const { return times_.size(); }
  void advance(std::size_t agent, std::uint32_t time);
  /// Adds what `other` knows.
  void join(const Clock& other);
  /// Keeps only what `other` knows too.
  void meet(const Clock& other);

 private:
  std::vector<std::uint32_t> times_;
};

/// One access. Nothing orders the accesses of different clusters.
struct Stamp {
  std::int32_t cluster = 0;
  std::int32_t agent = 0;
  std::uint32_t time = 0;  ///< From 1.
  std::int32_t step = 0;
};

/// An access that is about to happen.
struct Access {
  Stamp stamp;
  std::int32_t issuer = 0;  ///< The agent whose program order it follows.
  const Clock* knows = nullptr;
  std::uint32_t settled = 0;  ///< Every time of its cluster below this one is past.
  bool atomic = false;        ///< It needs no order with other atomics.

  [[nodiscard]] bool follows(const Stamp& earlier) const {
    return earlier.cluster == stamp.cluster &&
           (earlier.agent == issuer || earlier.time < settled || (*knows)[earlier.agent] >= earlier.time);
  }
};

/// Why an access is wrong: it races with `other`, or if there is none, it reads what nothing has written.
struct Conflict {
  std::optional<Stamp> other;
};

class Region {
 public:
  Region() = default;
  /// The caller's memory. Unless it is `watched`, no access to it conflicts.
  Region(const Memory& memory, int granule, bool watched);
  /// Memory of a block, in which no element is smaller than `granule` bytes.
  Region(std::int64_t bytes, int granule, bool with_radii);
  Region(Region&&) = default;
  Region& operator=(Region&&) = default;

  [[nodiscard]] std::uint64_t stores() const { return stores_; }
  /// Its time is 0 if the launch has not written that byte.
  [[nodiscard]] const Stamp& last_write(std::int64_t byte) const { return cells_[byte / granule_].write; }
  /// Visits the latest accesses to a byte that follow its last write.
  void for_each_since_write(std::int64_t byte, const auto& visit) const {
    for (std::int32_t at = cells_[byte / granule_].since; at != kNone; at = links_[at].next) visit(links_[at].stamp);
  }

  std::optional<Conflict> read(DType dtype, std::int64_t byte, const Access& access, Value& value);
  /// Several agents may write one value to an element at once, as threads that hold copies of a result do.
  std::optional<Conflict> write(DType dtype, std::int64_t byte, const Access& access, const Value& value);

 private:
  static constexpr std::int32_t kNone = -1;

  struct Cell {
    Stamp write;
    std::int32_t since = kNone;    ///< The list of reads, and of writes of the same value, since that write.
    std::int32_t atomics = kNone;  ///< The list of atomics since then.
  };

  struct Link {
    Stamp stamp;
    std::int32_t next = kNone;
    bool wrote = false;
  };

  std::optional<Conflict> note_read(Cell& cell, const Access& access);
  std::optional<Conflict> note_write(Cell& cell, const Access& access, bool same_value);
  std::optional<Conflict> note_atomic(Cell& cell, const Access& access);
  /// The first access of a list that `access` does not follow.
  [[nodiscard]] std::optional<Conflict> unordered(std::int32_t list, const Access& access) const;
  void push(std::int32_t& list, const Stamp& stamp, bool wrote);

  std::vector<std::byte> owned_bytes_;
  std::vector<double> owned_radii_;
  Memory memory_;
  int granule_ = 1;
  std::vector<Cell> cells_;
  std::vector<Link> links_;
  std::int32_t free_ = kNone;
  std::uint64_t stores_ = 0;
};

}  // namespace pellucid::interp

#include "interp/memory.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace pellucid::interp {

void Clock::advance(std::size_t agent, std::uint32_t time) {
  if (agent >= times_.size()) times_.resize(agent + 1);
  times_[agent] = std::max(times_[agent], time);
}

void Clock::join(const Clock& other) {
  if (other.size() > size()) times_.resize(other.size());
  std::uint32_t* mine = times_.data();
  for (const std::uint32_t theirs : other.times_) {
    if (theirs > *mine) *mine = theirs;
    ++mine;
  }
}

void Clock::meet(const Clock& other) {
  if (other.size() < size()) times_.resize(other.size());
  const std::uint32_t* theirs = other.times_.data();
  for (std::uint32_t& mine : times_) {
    if (*theirs < mine) mine = *theirs;
    ++theirs;
  }
}

Region::Region(const Memory& memory, int granule, bool watched)
    : memory_(memory), granule_(granule), cells_(watched ? memory.bytes.size() / granule : 0) {}

Region::Region(std::int64_t bytes, int granule, bool with_radii)
    : owned_bytes_(bytes),
      owned_radii_(with_radii ? bytes / granule : 0),
      memory_{owned_bytes_, false, owned_radii_},
      granule_(granule),
      cells_(bytes / granule) {}

std::optional<Conflict> Region::read(DType dtype, std::int64_t byte, const Access& access, Value& value) {
  const std::int64_t first = byte / granule_;
  if (!cells_.empty()) {
    const std::int64_t end = byte + size_of(dtype);
    for (std::int64_t cell = first; cell * granule_ < end; ++cell) {
      if (std::optional<Conflict> conflict = note_read(cells_[cell], access)) return conflict;
    }
  }
  value = {ir::read_scalar(dtype, &memory_.bytes[byte]), memory_.radii.empty() ? 0 : memory_.radii[first]};
  return std::nullopt;
}

std::optional<Conflict> Region::write(DType dtype, std::int64_t byte, const Access& access, const Value& value) {
  const int size = size_of(dtype);
  std::int64_t bits = 0;
  ir::write_scalar(dtype, value.scalar, &bits);
  if (!cells_.empty()) {
    const bool same_value = std::memcmp(&memory_.bytes[byte], &bits, size) == 0;
    for (std::int64_t cell = byte / granule_; cell * granule_ < byte + size; ++cell) {
      if (std::optional<Conflict> conflict = note_write(cells_[cell], access, same_value)) return conflict;
    }
  }
  std::memcpy(&memory_.bytes[byte], &bits, size);
  if (!memory_.radii.empty()) memory_.radii[byte / granule_] = value.radius;
  ++stores_;
  return std::nullopt;
}

std::optional<Conflict> Region::note_read(Cell& cell, const Access& access) {
  if (access.atomic) return note_atomic(cell, access);
  if (std::optional<Conflict> conflict = unordered(cell.atomics, access)) return conflict;
  if (cell.write.time == 0) {
    if (!memory_.initialized) return Conflict{};
  } else if (!access.follows(cell.write)) {
    std::int32_t at = cell.since;
    while (at != kNone && !(links_[at].wrote && access.follows(links_[at].stamp))) at = links_[at].next;
    if (at == kNone) return Conflict{cell.write};
  }
  if (cell.since != kNone) {
    // Whatever follows this read also follows a read that this one follows.
    Link& latest = links_[cell.since];
    const bool same_agent = latest.stamp.agent == access.stamp.agent && latest.stamp.cluster == access.stamp.cluster;
    if (!latest.wrote && (same_agent || access.follows(latest.stamp))) {
      latest.stamp = access.stamp;
      return std::nullopt;
    }
  }
  push(cell.since, access.stamp, false);
  return std::nullopt;
}

std::optional<Conflict> Region::note_write(Cell& cell, const Access& access, bool same_value) {
  if (access.atomic) return std::nullopt;  // Its read has been noted.
  if (std::optional<Conflict> conflict = unordered(cell.atomics, access)) return conflict;
  const auto copies = [&](const Stamp& other) {
    if (!same_value) return std::optional(Conflict{other});
    push(cell.since, access.stamp, true);
    return std::optional<Conflict>();
  };
  if (cell.write.time != 0 && !access.follows(cell.write)) return copies(cell.write);
  std::int32_t last = kNone;
  for (std::int32_t at = cell.since; at != kNone; last = std::exchange(at, links_[at].next)) {
    const Link link = links_[at];
    if (!access.follows(link.stamp)) return link.wrote ? copies(link.stamp) : Conflict{link.stamp};
  }
  if (last != kNone) links_[last].next = std::exchange(free_, cell.since);
  cell = {access.stamp, kNone};
  return std::nullopt;
}

std::optional<Conflict> Region::note_atomic(Cell& cell, const Access& access) {
  if (cell.write.time == 0 && !memory_.initialized) return Conflict{};
  if (cell.write.time != 0 && !access.follows(cell.write)) return Conflict{cell.write};
  if (std::optional<Conflict> conflict = unordered(cell.since, access)) return conflict;
  if (cell.atomics != kNone && access.follows(links_[cell.atomics].stamp)) {
    links_[cell.atomics].stamp = access.stamp;
  } else {
    push(cell.atomics, access.stamp, true);
  }
  return std::nullopt;
}

std::optional<Conflict> Region::unordered(std::int32_t list, const Access& access) const {
  for (std::int32_t at = list; at != kNone; at = links_[at].next) {
    if (!access.follows(links_[at].stamp)) return Conflict{links_[at].stamp};
  }
  return std::nullopt;
}

void Region::push(std::int32_t& list, const Stamp& stamp, bool wrote) {
  if (free_ == kNone) {
    free_ = static_cast<std::int32_t>(links_.size());
    links_.emplace_back();
  }
  const std::int32_t at = std::exchange(free_, links_[free_].next);
  links_[at] = {stamp, std::exchange(list, at), wrote};
}

}  // namespace pellucid::interp

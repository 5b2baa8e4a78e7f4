#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "pellucid/device/device.h"

/// Several devices as one. A group's name lists its members, as in "CPU:0,CPU:1", and device() opens it.
namespace pellucid {

/// One buffer on each of a list of devices, with equal size and type, that together hold one value.
class MultiBuffer {
 public:
  /// With 0 `rounds`, each piece is the whole value. Otherwise the value's elements are dealt out like cards: in each
  /// round, every piece in turn gets an equal run of them. So the rows of a matrix are sharded in one round, and its
  /// columns in as many as it has rows.
  ///
  /// Throws ValueError unless there are pieces, on distinct devices, whose size and type agree.
  explicit MultiBuffer(std::vector<BufferPtr> pieces, std::int64_t rounds = 0);
  /// Room for a value of `size` elements.
  MultiBuffer(const std::vector<Device*>& devices, std::int64_t size, DType dtype, std::int64_t rounds = 0);

  [[nodiscard]] const std::vector<BufferPtr>& pieces() const { return pieces_; }
  [[nodiscard]] std::int64_t rounds() const { return rounds_; }
  /// The elements of the whole value.
  [[nodiscard]] std::int64_t size() const;
  [[nodiscard]] DType dtype() const { return pieces_.front()->dtype(); }

  /// Offsets count the bytes of the whole value.
  void copy_in(const void* from, std::size_t bytes, std::size_t offset = 0) const;
  void copy_out(void* to, std::size_t bytes, std::size_t offset = 0) const;
  /// Takes the value of a buffer of that length, from any device.
  void copy_from(const Buffer& source) const;

 private:
  std::vector<BufferPtr> pieces_;
  std::int64_t rounds_;
};

inline bool is_group(const Device& device) { return device.name().find(',') != std::string::npos; }

/// The group of the named devices. One device is its own group.
Device& group_of(const std::vector<std::string>& names);
/// For a device that is no group, itself.
std::vector<Device*> members_of(Device& device);

/// The pieces behind a buffer of a group. Device::create_buffer makes them replicated.
const MultiBuffer& pieces_of(const Buffer& buffer);
/// A buffer of the group on whose members the pieces lie.
BufferPtr create_buffer(Device& group, MultiBuffer pieces);

}  // namespace pellucid

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "pellucid/device/group.h"

namespace pellucid {
namespace {

/// The bytes of one piece that lie in a span of the whole value. In the piece they are contiguous.
class Share {
 public:
  Share(const MultiBuffer& whole, std::size_t member, std::size_t offset, std::size_t bytes)
      : run_(whole.pieces().front()->bytes() / whole.rounds()),
        period_(run_ * whole.pieces().size()),
        start_(run_ * member),
        offset_(offset),
        first_(bytes_before(offset)),
        end_(bytes_before(offset + bytes)) {}

  [[nodiscard]] std::size_t first() const { return first_; }
  [[nodiscard]] std::size_t bytes() const { return end_ - first_; }
  [[nodiscard]] bool is_one_run() const { return first_ / run_ == (end_ - 1) / run_; }
  /// Where byte `at` of the piece lies in the span.
  [[nodiscard]] std::size_t in_span(std::size_t at) const { return at / run_ * period_ + start_ + at % run_ - offset_; }

  /// Calls `move(place in the share, place in the span, bytes)` for each run.
  template <class Move>
  void for_each_run(const Move& move) const {
    for (std::size_t at = first_, count = 0; at < end_; at += count) {
      count = std::min(run_ - at % run_, end_ - at);
      move(at - first_, in_span(at), count);
    }
  }

 private:
  [[nodiscard]] std::size_t bytes_before(std::size_t position) const {
    return position / period_ * run_ + std::clamp(position % period_, start_, start_ + run_) - start_;
  }

  std::size_t run_;
  std::size_t period_;
  std::size_t start_;
  std::size_t offset_;
  std::size_t first_;
  std::size_t end_;
};

std::vector<BufferPtr> new_pieces(const std::vector<Device*>& devices, std::int64_t size, DType dtype, bool sharded) {
  std::vector<BufferPtr> pieces;
  for (Device* device : devices) {
    const std::int64_t count = sharded ? std::ssize(devices) : 1;
    if (size % count != 0) fail<ValueError>("{} elements do not divide among {} devices", size, count);
    pieces.push_back(device->create_buffer(size / count, dtype));
  }
  return pieces;
}

std::size_t bytes_of(const MultiBuffer& whole) {
  return static_cast<std::size_t>(whole.size()) * size_of(whole.dtype());
}

void check_span(const MultiBuffer& whole, std::size_t offset, std::size_t bytes) {
  if (offset > bytes_of(whole) || bytes > bytes_of(whole) - offset)
    fail<ValueError>("{} bytes at offset {} do not fit a value of {} bytes", bytes, offset, bytes_of(whole));
}

}  // namespace

MultiBuffer::MultiBuffer(std::vector<BufferPtr> pieces, std::int64_t rounds)
    : pieces_(std::move(pieces)), rounds_(rounds) {
  if (pieces_.empty() || std::ranges::count(pieces_, nullptr) != 0)
    fail<ValueError>("a multi-device buffer needs a buffer on each of at least one device");
  const Buffer& first = *pieces_.front();
  for (const BufferPtr& piece : pieces_) {
    if (piece->size() != first.size() || piece->dtype() != first.dtype()) {
      fail<ValueError>("the pieces of a multi-device buffer differ: {} has {} elements of {}, and {} has {} of {}",
                       first.device().name(), first.size(), name_of(first.dtype()), piece->device().name(),
                       piece->size(), name_of(piece->dtype()));
    }
    const auto is_beside = [&](const BufferPtr& other) { return &other->device() == &piece->device(); };
    if (std::ranges::count_if(pieces_, is_beside) != 1)
      fail<ValueError>("a multi-device buffer has two pieces on {}", piece->device().name());
  }
  if (first.size() == 0) rounds_ = 0;
  if (rounds_ < 0 || (rounds_ > 0 && first.size() % rounds_ != 0))
    fail<ValueError>("pieces of {} elements cannot be dealt out in {} rounds", first.size(), rounds_);
}

MultiBuffer::MultiBuffer(const std::vector<Device*>& devices, std::int64_t size, DType dtype, std::int64_t rounds)
    : MultiBuffer(new_pieces(devices, size, dtype, rounds != 0), rounds) {}

std::int64_t MultiBuffer::size() const { return pieces_.front()->size() * (rounds_ == 0 ? 1 : std::ssize(pieces_)); }

void MultiBuffer::copy_in(const void* from, std::size_t bytes, std::size_t offset) const {
  check_span(*this, offset, bytes);
  const auto* span = static_cast<const std::byte*>(from);
  for (std::size_t member = 0; member < pieces_.size(); ++member) {
    if (rounds_ == 0) {
      pieces_[member]->copy_in(from, bytes, offset);
      continue;
    }
    const Share share(*this, member, offset, bytes);
    if (share.bytes() == 0) continue;
    std::vector<std::byte> packed(share.is_one_run() ? 0 : share.bytes());
    if (!packed.empty())
      share.for_each_run([&](auto own, auto place, auto count) { std::memcpy(&packed[own], span + place, count); });
    pieces_[member]->copy_in(packed.empty() ? span + share.in_span(share.first()) : packed.data(), share.bytes(),
                             share.first());
  }
}

void MultiBuffer::copy_out(void* to, std::size_t bytes, std::size_t offset) const {
  check_span(*this, offset, bytes);
  if (rounds_ == 0) return pieces_.front()->copy_out(to, bytes, offset);
  auto* span = static_cast<std::byte*>(to);
  for (std::size_t member = 0; member < pieces_.size(); ++member) {
    const Share share(*this, member, offset, bytes);
    if (share.bytes() == 0) continue;
    std::vector<std::byte> packed(share.is_one_run() ? 0 : share.bytes());
    pieces_[member]->copy_out(packed.empty() ? span + share.in_span(share.first()) : packed.data(), share.bytes(),
                              share.first());
    if (!packed.empty())
      share.for_each_run([&](auto own, auto place, auto count) { std::memcpy(span + place, &packed[own], count); });
  }
}

void MultiBuffer::copy_from(const Buffer& source) const {
  if (source.bytes() != bytes_of(*this))
    fail<ValueError>("cannot copy {} bytes into a value of {}", source.bytes(), bytes_of(*this));
  if (rounds_ == 0) {
    for (const BufferPtr& piece : pieces_) piece->copy_from(source);
  } else if (const void* host = source.host_pointer()) {
    source.wait();
    copy_in(host, source.bytes());
  } else {
    std::vector<std::byte> staged(source.bytes());
    source.copy_out(staged.data(), staged.size());
    copy_in(staged.data(), staged.size());
  }
}

}  // namespace pellucid

#pragma once

#include <cstdint>

namespace pellucid {

enum class Accumulate : std::uint8_t { Wide, Narrow };

/// What the user allows the compiler to trade for speed. Each is a permission, and the defaults give none.
struct Numerics {
  bool tf32 = false;
  Accumulate fp16_accumulate = Accumulate::Wide;
  Accumulate bf16_accumulate = Accumulate::Wide;
  bool flush_denormals = false;
  bool deterministic = false;

  bool operator==(const Numerics&) const = default;
};

}  // namespace pellucid

#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "formats/file.h"
#include "pellucid/formats/safetensors.h"

namespace pellucid::formats {

inline constexpr std::int64_t kMaxElements = std::int64_t{1} << 48;

/// The size of a dense tensor. Nothing if no tensor can have that shape.
std::optional<std::uint64_t> bytes_of(DType dtype, const std::vector<std::int64_t>& shape);

/// The dense little-endian tensor at `offset`: mapped if it is large and the options allow, and otherwise copied once.
Tensor read_tensor(const File& file, std::uint64_t offset, DType dtype, const Shape& shape, const ReadOptions& options);

}  // namespace pellucid::formats

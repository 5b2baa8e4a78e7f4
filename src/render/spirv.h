#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/ir/program.h"
#include "pellucid/target/target.h"

namespace pellucid::render {

/// A SPIR-V 1.6 module for Vulkan 1.3, as bytes.
std::string render_spirv(const ir::Program& program, const Target& target);

namespace spirv {

/// A kernel's one uniform buffer, at set 0 and binding 0, in slots of 8 bytes. The first two hold four words: the work
/// groups along x, y and z, as an indirect dispatch reads them, and the number of blocks, which are counted along x
/// first. Then comes the device address of each buffer, and then each scalar: an int64, a double for a float64, and a
/// float in the first word for any other float.
struct ArgumentBlock {
  static constexpr std::uint32_t kSlotBytes = 8;
  static constexpr std::size_t kFirstBuffer = 2;
  /// The most work groups along an axis, and the most bytes of a uniform buffer, that every device takes.
  static constexpr std::int64_t kMostGroups = 65535;
  static constexpr std::size_t kMostBytes = 16384;

  explicit ArgumentBlock(const ir::Program& program)
      : first_scalar(kFirstBuffer + program.buffers.size()), slots(first_scalar + program.scalars.size()) {}

  std::size_t first_scalar;
  std::size_t slots;
};

/// What a module says of itself.
struct Summary {
  std::string entry;
  std::uint32_t threads = 1;
  std::vector<std::uint32_t> capabilities;
};

/// Both throw ValueError unless the bytes are a module.
Summary summary_of(std::string_view module);
/// One line for each instruction, with its opcode by name.
std::string listing_of(std::string_view module);

bool is_module(std::string_view source);

}  // namespace spirv
}  // namespace pellucid::render

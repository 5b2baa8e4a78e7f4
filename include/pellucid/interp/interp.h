#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/error.h"
#include "pellucid/ir/program.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/target/target.h"

/// The interpreter: evaluates each of the four stages over host memory, and shares no code with any pass.
namespace pellucid::interp {

enum class Stage : std::uint8_t { Tensor, Kernel, Tile, Program };

enum class Mode : std::uint8_t {
  Strict,   ///< Gives the one right answer, and refuses float matrix instructions whose order of addition is open.
  Bounded,  ///< Evaluates those too, and can say how far from each value a correct device may be.
};

/// The dense row-major elements of one Param, in their storage format and at any alignment.
struct Memory {
  std::span<std::byte> bytes;
  /// False for memory that holds nothing yet, so that reading an element before it is stored is a Fault.
  bool initialized = true;
  /// Empty, or in bounded mode one error radius for each element, which is read and written along with it.
  std::span<double> radii;
};

struct Options {
  Mode mode = Mode::Strict;
  int threads = 1;  ///< Host threads to use. The results do not depend on it.
  /// In bounded mode, the tensor stage's radii also cover what this lets a matrix unit do to a float32 sum of products.
  Numerics numerics;
};

/// A dense row-major result of the tensor stage.
struct Array {
  DType dtype = DType::Float32;
  Ints shape;
  std::vector<std::byte> bytes;
  std::vector<double> radii;  ///< In bounded mode, one for each element. Otherwise empty.

  [[nodiscard]] std::int64_t size() const { return static_cast<std::int64_t>(bytes.size()) / size_of(dtype); }
  [[nodiscard]] ir::Scalar at(std::int64_t i) const { return ir::read_scalar(dtype, &bytes.at(i * size_of(dtype))); }
};

/// Evaluates a tensor, or a Tuple of them, whose Params are `inputs` by slot. It writes no input. Float sums and
/// products are accumulated in float64 and rounded once. In bounded mode every float result is a float64.
/// Throws IndexError if an index of a Gather or Scatter is outside its axis.
std::vector<Array> run_tensor(const ir::Node& outputs, std::span<const Memory> inputs, const ir::Bindings& bindings,
                              const Options& options = {});

/// Runs a Kernel on `buffers`, by slot. Throws Fault.
void run_kernel(const ir::Node& kernel, std::span<const Memory> buffers, const ir::Bindings& bindings,
                const Options& options = {});

/// Runs a Grid of the tile stage, one block after another. Throws Fault, and in strict mode, before anything is
/// written, DeviceError for a float Mma whose row in the target has no fixed order.
void run_tile(const ir::Node& grid, const Target& target, std::span<const Memory> buffers, const ir::Bindings& bindings,
              const Options& options = {});

/// Runs a program as `target` would, with its threads, barriers and asynchronous units. Throws as run_tile does.
void run_program(const ir::Program& program, const Target& target, std::span<const Memory> buffers,
                 const ir::Bindings& bindings, const Options& options = {});

/// Whether the interpreter of that stage has a meaning for the op. Read from the table that it dispatches on.
bool evaluates(Stage stage, ir::Op op);

/// Whether a matrix instruction is evaluated, at any shape. Integer ones always are.
bool evaluates_matrix(Mode mode, DType a, DType b, DType accumulator, bool fixed_order);

/// Something that a kernel did and that no correct kernel does.
class Fault : public InternalError {
 public:
  enum class Kind : std::uint8_t {
    OutOfBounds,
    Misaligned,
    Unwritten,  ///< A read of memory or of a register that nothing has written.
    Race,       ///< Two accesses, at least one a write, that nothing orders. A missing wait or fence is one.
    Deadlock,
    Illegal,  ///< Against the contract of an op, such as a barrier that only some of its threads reach.
  };

  /// Where it happened. A block or thread is -1 at a stage that has none.
  struct Place {
    ir::Node node;
    std::int64_t block = -1;
    int thread = -1;
  };

  Fault(Kind kind, Place place, std::string_view detail);

  [[nodiscard]] Kind kind() const { return kind_; }
  [[nodiscard]] const Place& place() const { return place_; }

 private:
  Kind kind_;
  Place place_;
};

}  // namespace pellucid::interp

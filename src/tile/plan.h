#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "pellucid/base/decision.h"
#include "pellucid/ir/node.h"

namespace pellucid::tile {

/// Which of a family's programs is built.
enum class Form : std::uint8_t {
#define FORM(form, name) form,
#define FIELD(name, initial)
#include "tile/plan.def"
};

/// Everything that is chosen about one kernel. A family reads the fields that apply to it.
struct Plan {
  Form form = Form::AlongColumns;
  std::string instruction;  ///< The matrix row, if any.

  int rows = 1;  ///< What one block covers, and how much of the reduced axis it takes at a step.
  int columns = 1;
  int depth = 1;

  int vector = 1;  ///< How one step is spread: neighbouring elements, then threads, then a thread's registers.
  int row_threads = 1;
  int column_threads = 1;
  int row_slots = 1;
  int column_slots = 1;

#define FORM(form, name)
#define FIELD(name, initial) int name = (initial);
#include "tile/plan.def"

  [[nodiscard]] int threads() const { return row_threads * column_threads; }
  bool operator==(const Plan&) const = default;
};

using Plans = std::vector<Plan>;

/// Plans that differ have texts that differ, so the text is also a plan's name in a file.
std::string describe(const Plan& plan);

/// Stands between a family and whoever wants another plan than its default, such as the tuner.
class Planner {
 public:
  /// `wanted` is the text of a plan, or empty for the default. `offered`, if given, receives every candidate.
  explicit Planner(std::string wanted = {}, Plans* offered = nullptr) : wanted_(std::move(wanted)), offered_(offered) {}

  /// The plan to build: the wanted one if it is `usual` or among `others`, and otherwise `usual`. `others` lists what
  /// the family can also build for this kernel, best first, and is called only when somebody asks.
  [[nodiscard]] Plan choose(const Plan& usual, const std::function<Plans()>& others) const;

  [[nodiscard]] const std::string& wanted() const { return wanted_; }

 private:
  std::string wanted_;
  Plans* offered_;
};

/// The values that a field may take beside the one that it has.
struct Choices {
  int Plan::* field;
  std::vector<int> values;
};

/// `base` with every combination of the choices, nearest first. `settle` derives the fields that follow from the
/// chosen ones, and returns false for a plan that cannot be built.
Plans vary(const Plan& base, const std::vector<Choices>& choices, const std::function<bool(Plan&)>& settle);

/// In the order of a cost model, and as they came where it sees no difference.
Plans ranked(Plans plans, const std::function<double(const Plan&)>& cost);

/// A kernel at the tile stage.
struct Tiled {
  ir::Node grid;
  Plan plan;
  ir::Nodes workspaces;  ///< Params after the kernel's own, for memory that it needs only while it runs.
  std::vector<Decision> decisions;
};

constexpr std::int64_t divide_up(std::int64_t a, std::int64_t b) { return (a + b - 1) / b; }
constexpr std::int64_t round_up(std::int64_t a, std::int64_t unit) { return divide_up(a, unit) * unit; }

/// The least power of two that is at least `wanted`, kept within [low, high].
int power_of_two(std::int64_t wanted, int low, int high);

}  // namespace pellucid::tile

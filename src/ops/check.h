#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/ir/build.h"

/// Composite ops: functions from tensor-stage nodes to nodes that check, broadcast and promote. Where one takes an
/// `op`, that is the name which its errors begin with. Every extent is in the normal form of ir::simplify.
namespace pellucid::ops {

using ir::Node;
using ir::Nodes;
using ir::Op;

/// Such as "seq + 1" and "[2, seq, 768]".
std::string describe(const Node& extent);
std::string describe(const Nodes& shape);

/// A condition on run-time sizes that an op relies on, and that each call must therefore check.
struct Assumption {
  enum class Error : std::uint8_t { Value, Index };

  Node condition;
  std::string message;
  Error error = Error::Value;

  [[noreturn]] void raise(std::string_view detail = {}) const;
};

/// Collects what this thread's ops assume while it lives.
class Assumptions {
 public:
  Assumptions();
  Assumptions(const Assumptions&) = delete;
  Assumptions& operator=(const Assumptions&) = delete;
  ~Assumptions();

  std::vector<Assumption> list;

 private:
  Assumptions* outer_;
};

/// Throws if the condition cannot hold, and makes it an assumption if only the call can tell.
void require(const Node& condition, const std::function<std::string()>& message,
             Assumption::Error error = Assumption::Error::Value);

/// Whether two extents can be treated as equal. For two different run-time extents, that becomes an assumption.
bool agree(std::string_view op, const Node& a, const Node& b);

inline bool is_one(const Node& extent) { return ir::is_constant(extent, 1); }

/// Checks a shape that a caller gave: its rank, its signs, and that its elements can be counted.
void check_shape(std::string_view op, const Nodes& shape);

/// The axis, counted from the front.
int normal_axis(std::string_view op, std::int64_t axis, int rank);

/// Axes as a caller gave them. Nothing stands for all.
using AxisList = std::optional<std::vector<int>>;

/// Keeps their order, and refuses an axis that is given twice.
Ints normal_axes(std::string_view op, const AxisList& axes, int rank);

}  // namespace pellucid::ops

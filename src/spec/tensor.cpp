#include <optional>

#include "base/lasting.h"
#include "pellucid/ir/build.h"
#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace rules {
namespace {

bool keeps_type(const Node& n) { return n[0].type() == n.type(); }

bool has_axis(const Node& n) { return has_number(n, 0) && n.number() < n.rank(); }

bool is_integers(const Node& n) { return is_value(n) && is_integer(n.dtype()); }

std::optional<std::int64_t> known_count(const Nodes& shape) {
  std::int64_t count = 1;
  for (const Node& extent : shape) {
    if (!integer_of(extent) || __builtin_mul_overflow(count, extent.number(), &count)) return std::nullopt;
  }
  return count;
}

/// Whether each is below `rank`, and none comes twice.
bool are_distinct_axes(const Ints& axes, int rank) {
  return std::ranges::all_of(
      axes, [&](std::int64_t axis) { return axis >= 0 && axis < rank && std::ranges::count(axes, axis) == 1; });
}

/// Whether a Slice or Update has a start and a step for each axis, and may lie inside its first source.
bool has_window(const Node& n, const Node& starts, const Nodes& extents) {
  const Nodes& whole = n[0].shape();
  const auto* steps = argument<Ints>(n);
  if (steps == nullptr || steps->size() != whole.size() || starts.size() != whole.size() ||
      extents.size() != whole.size()) {
    return false;
  }
  if (std::ranges::any_of(extents, [](const Node& extent) { return extent.min() <= 0; })) return true;
  for (std::size_t axis = 0; axis < whole.size(); ++axis) {
    // In floating point, so that bounds which stand for "not known" do not overflow.
    const auto reach = static_cast<long double>(extents[axis].min() - 1) * (*steps)[axis];
    if (starts[axis].max() + std::min(reach, 0.0L) < 0) return false;
    if (starts[axis].min() + std::max(reach, 0.0L) >= whole[axis].max()) return false;
  }
  return true;
}

bool joins_parts(const Node& n) {
  if (!takes(n, {is_shape, is_value}, is_value) || !has_axis(n)) return false;
  long double least = 0;
  long double most = 0;
  for (const Node& part : std::span(n.sources()).subspan(1)) {
    if (part.type() != n.type() || !may_be_equal(part.shape(), n.shape(), n.number())) return false;
    least += part.shape()[n.number()].min();
    most += part.shape()[n.number()].max();
  }
  return least <= n.shape()[n.number()].max() && most >= n.shape()[n.number()].min();
}

bool reduces_axes(const Node& n) {
  if (!is_reduction(n) || !takes(n, {is_value, is_shape}) || !keeps_type(n)) return false;
  const Ints& axes = n.as<ReduceInfo>().axes;
  if (!are_distinct_axes(axes, n[0].rank())) return false;
  Nodes kept = n[0].shape();
  for (const std::int64_t axis : axes) kept[axis] = index(1);
  return may_be_equal(kept, n.shape());
}

bool scatters_rows(const Node& n) {
  const auto* info = argument<ReduceInfo>(n);
  if (info == nullptr || !takes(n, {is_value, is_integers, is_value}) || !keeps_type(n)) return false;
  const Op op = info->op;
  return (op == Op::Store || op == Op::Add || op == Op::Mul || op == Op::Max || op == Op::Min) &&
         n[2].type() == n.type() && n.rank() >= 1 && n[1].rank() == 1 && may_be_equal(n[2].shape(), n.shape(), 0) &&
         may_be_equal(n[1].shape()[0], n[2].shape()[0]);
}

/// Whether a value is followed by a group of devices that is not empty and names none twice.
bool is_placed(const Node& n) {
  const auto once = [&](const Node& source) { return std::ranges::count(n.sources(), source) == 1; };
  return takes(n, {is_value, is<Op::Device>}, is<Op::Device>) && keeps_type(n) &&
         std::ranges::all_of(n.sources(), once);
}

/// The same for a collective that changes the first extent.
bool is_placed_in_pieces(const Node& n) {
  return takes(n, {is_value, is_shape, is<Op::Device>}, is<Op::Device>) && keeps_type(n) && n.rank() >= 1 &&
         may_be_equal(n[0].shape(), n.shape(), 0);
}

Rules placement_rules() {
  return {
      require("a device has a name", {Op::Device},
              [](const Node& n) {
                const auto* name = argument<std::string>(n);
                return name != nullptr && !name->empty() && is_void(n) && n.size() == 0;
              }),
      require("a copy goes to a group of devices", {Op::Copy}, is_placed),
      require("a shard splits one of its axes over a group of devices", {Op::Shard},
              [](const Node& n) { return is_placed(n) && has_axis(n); }),
      require("an all-reduce combines over a group of devices", {Op::AllReduce},
              [](const Node& n) { return is_placed(n) && is_reduction(n); }),
      require("an all-gather joins along the first axis", {Op::AllGather}, is_placed_in_pieces),
      require("a reduce-scatter splits the first axis", {Op::ReduceScatter},
              [](const Node& n) { return is_placed_in_pieces(n) && is_reduction(n); }),
      require("a broadcast names the member that sends", {Op::Broadcast},
              [](const Node& n) { return is_placed(n) && argument<std::int64_t>(n) != nullptr && n.number() >= 0; }),
  };
}

Rules tensor_rules() {
  return {
      require("a buffer has a device, a shape and an element type", {Op::Buffer},
              [](const Node& n) {
                const auto* info = argument<BufferInfo>(n);
                return info != nullptr && !info->device.empty() && takes(n, {is_shape}) && is_element_type(n.dtype());
              }),
      require("a bound scalar is a symbol and a constant within its bounds", {Op::Bind},
              [](const Node& n) {
                return takes(n, {is<Op::Symbol>, is<Op::Const>}) && keeps_type(n) && n[1].type() == n.type() &&
                       may_be_equal(n[0], n[1]);
              }),
      require("a call has a name and the type of its definition", {Op::Call},
              [](const Node& n) {
                return argument<std::string>(n) != nullptr && takes(n, {is_value}, is_value) && keeps_type(n);
              }),
      require("a custom kernel has a text, scalars and tensors", {Op::Custom},
              [](const Node& n) {
                return argument<std::string>(n) != nullptr && is_void(n) &&
                       takes(n, {is<Op::Tuple>, is_value}, is_value);
              }),
      require("an output names a tensor of a custom kernel", {Op::Output},
              [](const Node& n) {
                return takes(n, {is<Op::Custom>}) && has_number(n, 0) && n.number() + 1 < std::ssize(n[0].sources()) &&
                       n.type() == n[0][n.number() + 1].type();
              }),
      require("an iota counts along one axis", {Op::Iota},
              [](const Node& n) { return takes(n, {is_shape}) && n.rank() == 1 && n.dtype() == DType::Index; }),
      require("an update writes a slice", {Op::Update},
              [](const Node& n) {
                return takes(n, {is_value, is_value, is_coordinates}) && keeps_type(n) && n[1].type() == n.type() &&
                       has_window(n, n[2], n[1].shape());
              }),
      require("a scatter has an index for each row of its values", {Op::Scatter}, scatters_rows),
      require("a reduction over axes leaves them with extent 1", {Op::Reduce}, reduces_axes),
      require("a scan runs along the last axis", {Op::Scan},
              [](const Node& n) { return is_reduction(n) && takes(n, {is_value}) && keeps_type(n) && n.rank() >= 1; }),
      require("a sort gives the int64 positions of integer keys", {Op::Sort},
              [](const Node& n) { return takes(n, {is_integers}) && n.rank() >= 1 && n.dtype() == DType::Int64; }),
  };
}

}  // namespace

SpecRule no_vectors() {
  return insist("only a program has vectors", {}, [](const Node& n) { return n.lanes() == 1; });
}

Rules movement_rules() {
  return {
      require("a reshape keeps the number of elements", {Op::Reshape},
              [](const Node& n) {
                if (!takes(n, {is_value, is_shape}) || !keeps_type(n)) return false;
                const std::optional<std::int64_t> before = known_count(n[0].shape());
                const std::optional<std::int64_t> after = known_count(n.shape());
                return !before || !after || before == after;
              }),
      require("an expand repeats axes of extent 1", {Op::Expand},
              [](const Node& n) {
                return takes(n, {is_value, is_shape}) && keeps_type(n) &&
                       std::ranges::equal(n[0].shape(), n.shape(), [](const Node& from, const Node& to) {
                         return is_constant(from, 1) || may_be_equal(from, to);
                       });
              }),
      require("an after has the type of its first source", {Op::After},
              [](const Node& n) { return takes(n, {is_value}, is_value) && keeps_type(n); }),
      require("a permute names each axis once", {Op::Permute},
              [](const Node& n) {
                const auto* order = argument<Ints>(n);
                return order != nullptr && takes(n, {is_value}) && keeps_type(n) && std::ssize(*order) == n[0].rank() &&
                       are_distinct_axes(*order, n[0].rank());
              }),
      require("a slice lies inside its source", {Op::Slice},
              [](const Node& n) {
                return takes(n, {is_value, is_coordinates, is_shape}) && keeps_type(n) &&
                       has_window(n, n[1], n.shape());
              }),
      require("a concat joins parts along one axis", {Op::Concat}, joins_parts),
      require("a gather takes integers that match its source on the other axes", {Op::Gather},
              [](const Node& n) {
                return takes(n, {is_value, is_integers}) && keeps_type(n) && has_axis(n) &&
                       may_be_equal(n[0].shape(), n.shape(), n.number());
              }),
  };
}

}  // namespace rules

const Spec& tensor_spec() {
  using namespace rules;
  return lasting([] {
    return Spec("tensor", Rules{no_vectors()} + tensor_rules() + placement_rules() + movement_rules()) + shared_spec();
  });
}

}  // namespace pellucid::ir

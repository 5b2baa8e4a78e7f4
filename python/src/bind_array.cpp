#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/tensor/array.h"

namespace pellucid::python {
namespace {

using Waits = nb::call_guard<ReleaseGil>;

template <class Function>
struct Entry {
  const char* name;
  Function* function;
  const char* doc;
};

nb::tuple tuple_of(Tensors tensors) { return nb::tuple(nb::cast(std::move(tensors))); }

Tensors tensors_of(const std::vector<Operand>& operands) { return {operands.begin(), operands.end()}; }

Tensors tensors_of(const char* op, const nb::args& args) {
  std::vector<Operand> operands;
  if (!nb::try_cast(args, operands)) throw TypeError(std::string(op) + ": takes tensors");
  return tensors_of(operands);
}

/// Defines a function whose last two arguments are `dtype` and `device`.
template <class Function, class... Arguments>
void def_creation(nb::module_& module, const char* name, const char* doc, Function function, Arguments... arguments) {
  module.def(name, std::move(function), arguments..., "dtype"_a = nb::none(), "device"_a = nb::none(), doc);
}

Tensor arange_of(nb::handle first, nb::handle second, nb::handle step, const DTypeArgument& type,
                 const DeviceArgument& on) {
  const nb::object start = second.is_none() ? nb::int_(0) : nb::borrow(first);
  const nb::handle stop = second.is_none() ? first : second;
  if (Size from, to, by; load(start, from) && load(stop, to) && load(step, by)) {
    return arange(from, to, by.value(), {type.dtype, on.name});
  }
  const auto real = [](nb::handle number) { return static_cast<double>(nb::float_(number)); };
  return arange_real(real(start), real(stop), real(step), {type.dtype, on.name});
}

void bind_creation(nb::module_& core) {
  using Type = const DTypeArgument&;
  using On = const DeviceArgument&;
  for (const auto& entry :
       std::initializer_list<Entry<decltype(zeros)>>{{"zeros", zeros, "Filled with 0."},
                                                     {"ones", ones, "Filled with 1."},
                                                     {"empty", empty, "With unspecified elements."}}) {
    def_creation(
        core, entry.name, entry.doc,
        [make = entry.function](const ShapeArgument& extents, Type type, On on) {
          return make(extents.shape, {type.dtype, on.name});
        },
        "shape"_a);
  }
  for (const auto& entry : std::initializer_list<Entry<decltype(zeros_like)>>{
           {"zeros_like", zeros_like, "Zeros in the shape of x."},
           {"ones_like", ones_like, "Ones in the shape of x."},
           {"empty_like", empty_like, "Unspecified elements in the shape of x."}}) {
    def_creation(
        core, entry.name, entry.doc,
        [make = entry.function](const Tensor& x, Type type, On on) { return make(x, {type.dtype, on.name}); }, "x"_a);
  }
  def_creation(
      core, "full", "Filled with one value.",
      [](const ShapeArgument& extents, const Operand& value, Type type, On on) {
        return full(extents.shape, value, {type.dtype, on.name});
      },
      "shape"_a, "fill_value"_a);
  def_creation(
      core, "full_like", "One value in the shape of x.",
      [](const Tensor& x, const Operand& value, Type type, On on) {
        return full_like(x, value, {type.dtype, on.name});
      },
      "x"_a, "fill_value"_a);
  def_creation(core, "arange", "From start, by step, up to but without stop.", &arange_of, "start"_a,
               "stop"_a = nb::none(), "step"_a = 1);
  def_creation(
      core, "linspace", "num evenly spaced values.",
      [](double start, double stop, std::int64_t count, bool endpoint, Type type, On on) {
        return linspace(start, stop, count, endpoint, {type.dtype, on.name});
      },
      "start"_a, "stop"_a, "num"_a, "endpoint"_a = true);
  def_creation(
      core, "eye", "Ones on the kth diagonal.",
      [](const Size& rows, const std::optional<Size>& columns, const Size& k, Type type, On on) {
        return eye(rows, columns, k, {type.dtype, on.name});
      },
      "n_rows"_a, "n_cols"_a = nb::none(), "k"_a = 0);
  core.def("tril", &tril, "x"_a, "k"_a = 0, "With zeros above the kth diagonal.");
  core.def("triu", &triu, "x"_a, "k"_a = 0, "With zeros below the kth diagonal.");
  core.def(
      "meshgrid",
      [](const nb::args& vectors, const std::string& indexing) {
        if (indexing != "xy" && indexing != "ij") throw ValueError("meshgrid: indexing is 'xy' or 'ij'");
        return tuple_of(meshgrid(tensors_of("meshgrid", vectors),
                                 indexing == "xy" ? GridIndexing::Cartesian : GridIndexing::Matrix));
      },
      "arrays"_a, "indexing"_a = "xy", "The coordinates of every point of a grid.");

  nb::module_ random = core.def_submodule("_random");
  random.def("seed", &random::seed, "seed"_a, "Restarts the sequence of every device.");
  random.def(
      "get_state", [](On on) { return random::get_state(on.name); }, "device"_a = nb::none(),
      "The device's seed and its number of draws, as a uint64 tensor.");
  random.def("set_state", &random::set_state, "state"_a, "Restores the state of the device that `state` is on.");
  random.def(
      "new_state", [](std::uint64_t seed, On on) { return random::new_state(seed, on.name); }, "seed"_a,
      "device"_a = nb::none(), "A state of your own, which a draw with `state=` advances instead of the device's.");
  for (const auto& entry : std::initializer_list<Entry<decltype(random::uniform)>>{
           {"uniform", random::uniform, "Uniform in [0, 1)."},
           {"normal", random::normal, "Normal, with mean 0 and variance 1."}}) {
    random.def(
        entry.name,
        [draw = entry.function](const ShapeArgument& extents, Type type, On on, Tensor* state) {
          return draw(extents.shape, {type.dtype, on.name, state});
        },
        "shape"_a = nb::tuple(), "dtype"_a = nb::none(), "device"_a = nb::none(), "state"_a = nb::none(), entry.doc);
  }
  random.def(
      "randint",
      [](std::int64_t low, std::int64_t high, const ShapeArgument& extents, Type type, On on, Tensor* state) {
        return random::randint(low, high, extents.shape, {type.dtype, on.name, state});
      },
      "low"_a, "high"_a, "shape"_a = nb::tuple(), "dtype"_a = nb::none(), "device"_a = nb::none(),
      "state"_a = nb::none(), "Integers, uniform in [low, high).");
  random.def(
      "categorical",
      [](const Tensor& logits, int axis, Tensor* state) { return random::categorical(logits, {axis, state}); },
      "logits"_a, "axis"_a = -1, "state"_a = nb::none(),
      "One position along the axis, with probabilities softmax(logits).");
}

Tensor concat_of(const std::vector<Operand>& operands, std::optional<int> axis) {
  Tensors parts = tensors_of(operands);
  for (Tensor& part : parts) {
    if (!axis) part = reshape(part, {part.size()});
  }
  return concat(parts, {axis.value_or(0)});
}

void bind_manipulation(nb::module_& core) {
  core.def(
      "reshape",
      [](const Tensor& x, const ShapeArgument& extents, std::optional<bool> /*copy*/) {
        return reshape(x, extents.shape);
      },
      "x"_a, "shape"_a, nb::kw_only(), "copy"_a = nb::none(), "The elements in another shape. One extent may be -1.");
  core.def("permute_dims", &permute_dims, "x"_a, "axes"_a, "Axis i of the result is axis axes[i] of x.");
  core.def("swapaxes", &swapaxes, "x"_a, "axis1"_a, "axis2"_a, "With two axes swapped.");
  core.def("moveaxis", &moveaxis, "x"_a, "source"_a, "destination"_a, "With axes moved, and the others kept in order.");
  core.def("expand_dims", &expand_dims, "x"_a, "axis"_a = 0, "With new axes of extent 1.");
  core.def("squeeze", &squeeze, "x"_a, "axis"_a = nb::none(), "Without these axes of extent 1.");
  core.def("flip", &flip, "x"_a, "axis"_a = nb::none(), "Reversed along axes.");
  core.def(
      "roll",
      [](const Tensor& x, const ShapeArgument& shift, const Axes& axis) {
        std::vector<std::int64_t> shifts;
        for (const Size& each : shift.shape) shifts.push_back(each.value());
        return roll(x, shifts, axis);
      },
      "x"_a, "shift"_a, "axis"_a = nb::none(), "Shifted along axes, with what falls off coming back in.");
  core.def(
      "broadcast_to", [](const Operand& x, const ShapeArgument& extents) { return broadcast_to(x, extents.shape); },
      "x"_a, "shape"_a, "Repeated along new axes and axes of extent 1.");
  core.def(
      "broadcast_arrays",
      [](const nb::args& arrays) { return tuple_of(broadcast_arrays(tensors_of("broadcast_arrays", arrays))); },
      "Each tensor in their common shape.");
  core.def(
      "broadcast_shapes",
      [](const nb::args& given) {
        std::vector<Shape> shapes;
        if (!nb::try_cast(given, shapes)) throw TypeError("broadcast_shapes: takes shapes");
        return to_python(broadcast_shapes(shapes));
      },
      "The shape that these broadcast to.");
  core.def(
      "tile", [](const Tensor& x, const ShapeArgument& counts) { return tile(x, counts.shape); }, "x"_a,
      "repetitions"_a, "Repeated as a whole along each axis.");
  core.def(
      "repeat", [](const Tensor& x, const Operand& counts, std::optional<int> axis) { return repeat(x, counts, axis); },
      "x"_a, "repeats"_a, "axis"_a = nb::none(), Waits(), "With each element repeated.");
  core.def("concat", &concat_of, "arrays"_a, "axis"_a.none() = 0, "Joined along an axis.");
  core.def(
      "stack", [](const std::vector<Operand>& parts, int axis) { return stack(tensors_of(parts), {axis}); }, "arrays"_a,
      "axis"_a = 0, "Joined along a new axis.");
  core.def(
      "unstack", [](const Tensor& x, int axis) { return tuple_of(unstack(x, {axis})); }, "x"_a, "axis"_a = 0,
      "The slices along an axis.");
  core.def(
      "split", [](const Tensor& x, int parts, int axis) { return split(x, parts, {axis}); }, "x"_a, "sections"_a,
      "axis"_a = 0, "Cut into equal parts along an axis.");
  core.def(
      "pad",
      [](const Tensor& x, const std::vector<std::pair<Size, Size>>& widths, const Operand& value) {
        return pad(x, widths, value);
      },
      "x"_a, "widths"_a, "value"_a = 0, "With (before, after) elements added along each axis.");
  core.def(
      "take",
      [](const Tensor& x, nb::handle indices, std::optional<int> axis) {
        return take(axis ? x : reshape(x, {x.size()}),
                    as_tensor(indices, {.device = nb::isinstance<Tensor>(indices) ? "" : x.device()}),
                    {axis.value_or(0)});
      },
      "x"_a, "indices"_a, "axis"_a = nb::none(),
      "The elements at these positions of an axis, or of the flattened tensor.");
  core.def(
      "take_along_axis",
      [](const Tensor& x, const Tensor& indices, int axis) { return take_along_axis(x, indices, {axis}); }, "x"_a,
      "indices"_a, "axis"_a = -1, "For each element of indices, the element of x at that position of the axis.");
}

void bind_reductions(nb::module_& core) {
  const auto axis = "axis"_a = nb::none();
  const auto keepdims = "keepdims"_a = false;
  for (const auto& entry :
       std::initializer_list<Entry<decltype(mean)>>{{"max", max, "The greatest element, or NaN if there is one."},
                                                    {"min", min, "The least element, or NaN if there is one."},
                                                    {"mean", mean, "The mean."},
                                                    {"all", all, "Whether no element is 0."},
                                                    {"any", any, "Whether some element is not 0."},
                                                    {"count_nonzero", count_nonzero, "How many elements are not 0."},
                                                    {"logsumexp", logsumexp, "log(sum(exp(x))), without overflow."}}) {
    core.def(
        entry.name,
        [reduce = entry.function](const Tensor& x, const Axes& axes, bool keep) { return reduce(x, {axes, keep}); },
        "x"_a, axis, nb::kw_only(), keepdims, entry.doc);
  }
  for (const auto& entry :
       std::initializer_list<Entry<decltype(sum)>>{{"sum", sum, "The sum. Integers accumulate in 64 bits."},
                                                   {"prod", prod, "The product. Integers accumulate in 64 bits."}}) {
    core.def(
        entry.name,
        [reduce = entry.function](const Tensor& x, const Axes& axes, const DTypeArgument& type, bool keep) {
          return reduce(x, {axes, keep, type.dtype});
        },
        "x"_a, axis, nb::kw_only(), "dtype"_a = nb::none(), keepdims, entry.doc);
  }
  for (const auto& entry : std::initializer_list<Entry<decltype(var)>>{{"var", var, "The variance."},
                                                                       {"std", stddev, "The standard deviation."}}) {
    core.def(
        entry.name,
        [reduce = entry.function](const Tensor& x, const Axes& axes, double correction, bool keep) {
          return reduce(x, {axes, keep, correction});
        },
        "x"_a, axis, nb::kw_only(), "correction"_a = 0.0, keepdims, entry.doc);
  }
  for (const auto& entry : std::initializer_list<Entry<decltype(argmax)>>{
           {"argmax", argmax, "The first position of the greatest element, or of a NaN."},
           {"argmin", argmin, "The first position of the least element, or of a NaN."}}) {
    core.def(
        entry.name,
        [find = entry.function](const Tensor& x, std::optional<int> along, bool keep) {
          return find(x, {along, keep});
        },
        "x"_a, axis, nb::kw_only(), keepdims, entry.doc);
  }
  for (const auto& entry : std::initializer_list<Entry<decltype(cumulative_sum)>>{
           {"cumulative_sum", cumulative_sum, "The running sum."},
           {"cumulative_prod", cumulative_prod, "The running product."}}) {
    core.def(
        entry.name,
        [scan = entry.function](const Tensor& x, std::optional<int> along, const DTypeArgument& type, bool initial) {
          return scan(x, {along, type.dtype, initial});
        },
        "x"_a, axis, nb::kw_only(), "dtype"_a = nb::none(), "include_initial"_a = false, entry.doc);
  }
  core.def(
      "diff",
      [](const Tensor& x, int along, int n, const Operand& before, const Operand& after) {
        return diff(x, {along, n, before, after});
      },
      "x"_a, nb::kw_only(), "axis"_a = -1, "n"_a = 1, "prepend"_a = nb::none(), "append"_a = nb::none(),
      "The nth differences of neighbours.");
  core.def(
      "vecdot", [](const Tensor& a, const Tensor& b, int along) { return vecdot(a, b, {along}); }, "x1"_a, "x2"_a,
      "axis"_a = -1, "The dot product along an axis.");
  core.def("tensordot", nb::overload_cast<const Tensor&, const Tensor&, int>(&tensordot), "x1"_a, "x2"_a, "axes"_a = 2,
           "Contracts the last axes of x1 with the first of x2.");
  core.def(
      "tensordot",
      [](const Tensor& a, const Tensor& b, const std::pair<Axes, Axes>& axes) {
        return tensordot(a, b, axes.first.list().value_or(std::vector<int>()),
                         axes.second.list().value_or(std::vector<int>()));
      },
      "x1"_a, "x2"_a, "axes"_a, "Contracts the given axes of x1 with those of x2.");
  core.def(
      "einsum",
      [](const std::string& equation, const nb::args& operands) {
        return einsum(equation, tensors_of("einsum", operands));
      },
      "equation"_a, "operands"_a, "NumPy's einsum. Operands are contracted in pairs, from the left.");
}

void bind_sorting(nb::module_& core) {
  for (const auto& entry :
       std::initializer_list<Entry<decltype(sort)>>{{"sort", sort, "Sorted along an axis. NaN is the greatest value."},
                                                    {"argsort", argsort, "The positions of a stable sort."}}) {
    core.def(
        entry.name,
        [order = entry.function](const Tensor& x, int axis, bool descending, bool /*stable*/) {
          return order(x, {axis, descending});
        },
        "x"_a, "axis"_a = -1, nb::kw_only(), "descending"_a = false, "stable"_a = true, entry.doc);
  }
  core.def(
      "searchsorted",
      [](const Tensor& haystack, const Operand& needles, const std::string& side, const Operand& sorter) {
        if (side != "left" && side != "right") throw ValueError("searchsorted: side is 'left' or 'right'");
        return searchsorted(haystack, needles, {side == "left" ? Side::Left : Side::Right, sorter});
      },
      "x1"_a, "x2"_a, "side"_a = "left", "sorter"_a = nb::none(),
      "Where each element of x2 would go in the sorted vector x1.");
  core.def(
      "isin",
      [](const Operand& x, const Operand& set, bool invert) {
        return invert ? logical_not(isin(x, set)) : isin(x, set);
      },
      "x1"_a, "x2"_a, nb::kw_only(), "invert"_a = false, "Whether each element of x1 is among those of x2.");
  core.def("_topk", [](const Tensor& x, const Size& k, int axis, bool largest) {
    const Topk top = topk(x, k, {axis, largest});
    return Tensors{top.values, top.indices};
  });
  core.def("_nonzero", &nonzero, Waits());
  core.def(
      "_unique",
      [](const Tensor& x) {
        const Unique found = unique_all(x);
        return Tensors{found.values, found.indices, found.inverse_indices, found.counts};
      },
      Waits());
}

void bind_array(nb::module_& core) {
  bind_creation(core);
  bind_manipulation(core);
  bind_reductions(core);
  bind_sorting(core);
}

const Binding binding(bind_array);

}  // namespace
}  // namespace pellucid::python

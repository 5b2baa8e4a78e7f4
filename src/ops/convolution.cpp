#include "ops/convolution.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "ops/contraction.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;
using ir::simplify;

constexpr int kFirstSpatial = 2;

/// Element j of window p is element p * stride + j * dilation - before of the axis, or padding if there is none.
struct Sweep {
  std::int64_t stride = 1;
  std::int64_t dilation = 1;
  Node before;  ///< May be negative.
  Node kernel;
  Node windows;

  [[nodiscard]] Node span() const { return simplify((kernel - 1) * dilation + 1); }
  [[nodiscard]] Node length() const { return simplify((windows - 1) * stride + span()); }
};
using Sweeps = std::vector<Sweep>;

Ints for_each_axis(std::string_view op, std::string_view name, const Ints& given, int axes, std::int64_t least) {
  if (given.size() > 1 && std::ssize(given) != axes) {
    fail<ValueError>("{}: the {} has {} items for {} spatial axes", op, name, given.size(), axes);
  }
  for (const std::int64_t item : given) {
    if (item < least || item > INT32_MAX) {
      fail<ValueError>("{}: the {} is {}, which is not in [{}, {}]", op, name, item, least, INT32_MAX);
    }
  }
  return given.size() > 1 ? given : Ints(axes, given.empty() ? least : given[0]);
}

Window checked(std::string_view op, const Node& x, const Window& window) {
  const int axes = x.rank() - kFirstSpatial;
  if (axes < 1 || 2 * axes + kFirstSpatial >= ir::kMaxRank) {
    fail<ValueError>("{}: the input {} is not [batch, channels] and one to six more axes", op, describe(x.shape()));
  }
  return {for_each_axis(op, "stride", window.stride, axes, 1), for_each_axis(op, "padding", window.before, axes, 0),
          for_each_axis(op, "padding", window.after, axes, 0), for_each_axis(op, "dilation", window.dilation, axes, 1)};
}

Sweeps sweeps_over(std::string_view op, const Node& x, const Nodes& kernel, const Window& window, bool ceil_mode) {
  Sweeps sweeps;
  for (std::size_t i = 0; i < kernel.size(); ++i) {
    Sweep sweep{window.stride[i], window.dilation[i], index(window.before[i]), kernel[i], {}};
    const Node end = x.shape()[kFirstSpatial + i] + sweep.before;
    const Node room = simplify(end + window.after[i] - sweep.span() + (ceil_mode ? sweep.stride - 1 : 0));
    require(ir::le(0, room) & ir::lt(0, sweep.kernel), [&] {
      return fmt::format("{}: the kernel {} does not fit in the padded input {}", op, describe(kernel),
                         describe(x.shape()));
    });
    sweep.windows = simplify((ceil_mode ? ir::minimum(room, end - 1) : room) / sweep.stride + 1);
    sweeps.push_back(std::move(sweep));
  }
  return sweeps;
}

/// The elements of an axis from -before on, `length` of them, with `fill` for those that it does not have.
Node frame(const Node& x, int axis, const Node& before, const Node& length, const Node& fill) {
  std::vector<std::pair<Node, Node>> widths(x.rank(), {index(0), index(0)});
  widths[axis] = {simplify(ir::maximum(before, 0)),
                  simplify(ir::maximum(simplify(length - before - x.shape()[axis]), 0))};
  return slice_axis(pad(x, widths, fill), axis, ir::maximum(simplify(0 - before), 0), length);
}

/// Replaces an axis by two: the element of a window, and the window.
Node unfold(const Node& x, int axis, const Sweep& sweep, const Node& fill) {
  const auto split = [&](const Node& from, const Node& outer, const Node& inner) {
    Nodes shape = with_extent(from.shape(), axis, inner);
    shape.insert(shape.begin() + axis, outer);
    return reshape(from, shape);
  };
  const Node length = sweep.length();
  const Node line = frame(x, axis, sweep.before, length, fill);
  if (sweep.dilation == 1 && sweep.kernel == index(sweep.stride)) {
    return move_axis(split(line, sweep.windows, sweep.kernel), axis, axis + 1);
  }
  Node rows = unsqueeze(line, axis);
  if (!is_one(sweep.kernel)) {
    // In rows that are `dilation` longer than the repeating line, each starts that much later in it.
    const Node pitch = simplify(length + sweep.dilation);
    const Node copies = simplify(sweep.kernel + 2);
    const Node repeated = reshape(broadcast_to("unfold", rows, with_extent(rows.shape(), axis, copies)),
                                  with_extent(x.shape(), axis, ir::product({copies, length})));
    rows = split(slice_axis(repeated, axis, index(0), ir::product({sweep.kernel, pitch})), sweep.kernel, pitch);
  }
  Ints steps(rows.rank(), 1);
  steps[axis + 1] = sweep.stride;
  return slice(rows, Nodes(rows.rank(), index(0)), with_extent(rows.shape(), axis + 1, sweep.windows), steps);
}

/// [channels, kernel..., batch, windows...]
Node windows_of(Node x, const Sweeps& sweeps, const Node& fill) {
  const int axes = static_cast<int>(sweeps.size());
  for (int i = axes - 1; i >= 0; --i) x = unfold(x, kFirstSpatial + i, sweeps[i], fill);
  Ints order{1};
  for (int i = 0; i < axes; ++i) order.push_back(kFirstSpatial + 2 * i);
  order.push_back(0);
  for (int i = 0; i < axes; ++i) order.push_back(kFirstSpatial + 2 * i + 1);
  return permute(x, order);
}

Nodes spatial(const Node& x) { return {x.shape().begin() + kFirstSpatial, x.shape().end()}; }

Nodes joined(Nodes first, const Nodes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Nodes counts_of(const Sweeps& sweeps) {
  Nodes counts;
  for (const Sweep& sweep : sweeps) counts.push_back(sweep.windows);
  return counts;
}

Node swap_leading(const Node& x) { return move_axis(x, 0, 1); }

/// Turns [groups * a, b, ...] into [groups * b, a, ...].
Node swap_in_groups(const Node& x, std::int64_t groups) {
  const Node a = simplify(x.shape()[0] / groups);
  const Node& b = x.shape()[1];
  return reshape(move_axis(reshape(x, joined({index(groups), a, b}, spatial(x))), 1, 2),
                 joined({simplify(b * groups), a}, spatial(x)));
}

/// `x` written into a buffer of zeros that holds every window, with the sweeps changed to fit. Each element is read
/// once for each place in the kernel, so it is better stored than recomputed behind a test for the border.
Node with_stored_padding(const Node& x, Sweeps& sweeps) {
  Nodes shape = x.shape();
  Nodes starts(x.rank(), index(0));
  for (int axis = kFirstSpatial; axis < x.rank(); ++axis) {
    Sweep& sweep = sweeps[axis - kFirstSpatial];
    starts[axis] = simplify(ir::maximum(sweep.before, 0));
    sweep.before = simplify(sweep.before - starts[axis]);
    shape[axis] = simplify(ir::maximum(simplify(starts[axis] + shape[axis]), simplify(sweep.length() - sweep.before)));
  }
  return update(broadcast_to("pad", ir::constant(x.dtype(), 0), shape), x, starts, Ints(x.rank(), 1));
}

/// Call{"convolution"}(definition, x, weight, groups, and the stride, dilation and padding of each axis). The operands
/// have one type, and the result is wide.
Node correlate(const Node& x, const Node& weight, const Sweeps& sweeps, std::int64_t groups) {
  const Node& batch = x.shape()[0];
  const Node& outputs = weight.shape()[0];
  const Nodes counts = counts_of(sweeps);
  const Node inner = ir::product(joined({weight.shape()[1]}, spatial(weight)));
  Sweeps inside = sweeps;
  const Node padded = with_stored_padding(x, inside);
  const Node windows = reshape(windows_of(padded, inside, ir::constant(x.dtype(), 0)),
                               {index(groups), inner, ir::product(joined({batch}, counts))});
  const Node filters = reshape(weight, {index(groups), simplify(outputs / groups), inner});
  const Node product = wide_matmul("convolution", filters, windows);
  Nodes sources{swap_leading(reshape(product, joined({outputs, batch}, counts))), x, weight, index(groups)};
  for (const Sweep& sweep : sweeps) {
    sources.insert(sources.end(), {index(sweep.stride), index(sweep.dilation), sweep.before});
  }
  return {Op::Call, product.dtype(), std::move(sources), std::string("convolution")};
}

/// Puts step - 1 zeros after each element of an axis.
Node spread_out(const Node& x, int axis, std::int64_t step) {
  const Node padded = frame(unsqueeze(x, axis + 1), axis + 1, index(0), index(step), ir::constant(x.dtype(), 0));
  return reshape(padded, with_extent(x.shape(), axis, simplify(x.shape()[axis] * step)));
}

/// The transpose of the correlation that sweeps an input of these extents.
Node correlate_transposed(Node y, const Node& weight, Sweeps sweeps, const Nodes& extents, std::int64_t groups) {
  std::vector<int> axes(sweeps.size());
  std::iota(axes.begin(), axes.end(), kFirstSpatial);
  for (std::size_t i = 0; i < sweeps.size(); ++i) {
    Sweep& sweep = sweeps[i];
    y = spread_out(y, axes[i], std::exchange(sweep.stride, 1));
    sweep.before = simplify(sweep.span() - 1 - sweep.before);
    sweep.windows = extents[i];
  }
  return correlate(y, flip(swap_in_groups(weight, groups), axes), sweeps, groups);
}

/// Checks what both kinds of convolution need, and gives the type that the operands meet in.
DType check_operands(std::string_view op, const Node& x, const Node& weight, std::int64_t groups, bool transposed) {
  if (groups < 1 || groups > INT32_MAX) fail<ValueError>("{}: {} is not a number of groups", op, groups);
  const auto message = [&] {
    return fmt::format("{}: the input {} and the weight {} are not [batch, in, ...] and [{} / groups, ...] for {} {}",
                       op, describe(x.shape()), describe(weight.shape()), transposed ? "in, out" : "out, in", groups,
                       groups == 1 ? "group" : "groups");
  };
  if (weight.rank() != x.rank() ||
      !agree(op, x.shape()[1], transposed ? weight.shape()[0] : simplify(weight.shape()[1] * groups))) {
    throw ValueError(message());
  }
  require(ir::eq(weight.shape()[0] % groups, 0), message);
  const DType dtype = promote(x.dtype(), weight.dtype());
  if (dtype == DType::Bool) fail<TypeError>("{}: does not take bools. Convert them with astype.", op);
  return dtype;
}

Node add_bias(std::string_view op, const Node& product, const Node& bias, DType dtype) {
  if (!bias) return convert(product, dtype);
  if (bias.rank() != 1 || !agree(op, bias.shape()[0], product.shape()[1])) {
    fail<ValueError>("{}: the bias {} does not fit {} channels", op, describe(bias.shape()),
                     describe(product.shape()[1]));
  }
  dtype = promote(dtype, bias.dtype());
  const Node column =
      reshape(convert(bias, widened(dtype)), with_extent(Nodes(product.rank(), index(1)), 1, bias.shape()[0]));
  return convert(convert(product, widened(dtype)) + broadcast_to(op, column, product.shape()), dtype);
}

Sweeps pooling_sweeps(std::string_view op, const Node& x, const Pooling& pooling) {
  const Window window = checked(op, x, pooling.window);
  if (pooling.kernel.empty()) fail<ValueError>("{}: needs the size of its kernel", op);
  Nodes kernel;
  for (const std::int64_t size : for_each_axis(op, "kernel", pooling.kernel, x.rank() - kFirstSpatial, 1)) {
    kernel.push_back(index(size));
  }
  return sweeps_over(op, x, kernel, window, pooling.ceil_mode);
}

/// Reduces each window of a wide `x`.
Node pool(Op op, const Node& x, const Sweeps& sweeps) {
  // [batch, channels, windows..., kernel...]
  const auto count = std::ssize(sweeps);
  Ints order{count + 1, 0};
  Ints axes;
  for (int i = 0; i < count; ++i) order.push_back(count + 2 + i);
  for (int i = 0; i < count; ++i) {
    axes.push_back(std::ssize(order));
    order.push_back(1 + i);
  }
  const Node windows = permute(windows_of(x, sweeps, ir::identity_of(op, x.dtype())), order);
  Node reduced = reduce(op, windows, axes);
  if (op == Op::Max) reduced = Node(Op::Call, x.dtype(), {reduced, windows}, std::string("first_maximum"));
  return reshape(reduced, joined({x.shape()[0], x.shape()[1]}, counts_of(sweeps)));
}

}  // namespace

Node convolution(std::string_view op, const Node& x, const Node& weight, const Node& bias, const Window& window,
                 std::int64_t groups) {
  const Window full = checked(op, x, window);
  const DType dtype = check_operands(op, x, weight, groups, false);
  const Sweeps sweeps = sweeps_over(op, x, spatial(weight), full, false);
  return add_bias(op, correlate(convert(x, dtype), convert(weight, dtype), sweeps, groups), bias, dtype);
}

Node transposed_convolution(std::string_view op, const Node& x, const Node& weight, const Node& bias,
                            const Window& window, const Ints& output_padding, std::int64_t groups) {
  const Window full = checked(op, x, window);
  const DType dtype = check_operands(op, x, weight, groups, true);
  const Ints extra = for_each_axis(op, "output padding", output_padding, x.rank() - kFirstSpatial, 0);
  Sweeps sweeps;
  Nodes extents;
  for (std::size_t i = 0; i < extra.size(); ++i) {
    const Sweep sweep{full.stride[i], full.dilation[i], index(full.before[i]), weight.shape()[kFirstSpatial + i],
                      x.shape()[kFirstSpatial + i]};
    extents.push_back(
        simplify((sweep.windows - 1) * sweep.stride + sweep.span() - sweep.before - full.after[i] + extra[i]));
    require(ir::lt(0, extents.back()) & ir::lt(0, sweep.kernel), [&] {
      return fmt::format("{}: the input {}, the weight {} and the padding leave no result", op, describe(x.shape()),
                         describe(weight.shape()));
    });
    sweeps.push_back(sweep);
  }
  return add_bias(op, correlate_transposed(convert(x, dtype), convert(weight, dtype), sweeps, extents, groups), bias,
                  dtype);
}

Node max_pool(std::string_view op, const Node& x, const Pooling& pooling) {
  return convert(pool(Op::Max, widen(x), pooling_sweeps(op, x, pooling)), x.dtype());
}

Node average_pool(std::string_view op, const Node& x, const Pooling& pooling) {
  const DType dtype = float_type(x.dtype());
  const Sweeps sweeps = pooling_sweeps(op, x, pooling);
  const Window window = checked(op, x, pooling.window);
  const Node total = pool(Op::Add, convert(x, widened(dtype)), sweeps);
  Node count = index(1);
  for (std::size_t i = 0; i < sweeps.size(); ++i) {
    const Sweep& sweep = sweeps[i];
    const int axis = kFirstSpatial + static_cast<int>(i);
    const bool padded = window.before[i] != 0 || window.after[i] != 0;
    if (!pooling.ceil_mode && (pooling.count_padding || !padded)) {
      count = count.rank() == 0 ? simplify(count * sweep.kernel) : count * sweep.kernel;
      continue;
    }
    // How many of a window's elements lie before a position of the padded axis.
    const auto below = [&](const Node& position) {
      const Node distance = simplify(position + (sweep.dilation - 1)) - iota(total.shape(), axis) * sweep.stride;
      return ir::minimum(ir::maximum(distance / sweep.dilation, 0), sweep.kernel);
    };
    const Node end = x.shape()[axis] + sweep.before;
    count = (pooling.count_padding ? below(end + window.after[i]) : below(end) - below(sweep.before)) * count;
  }
  return convert(total / convert(count, total.dtype()), dtype);
}

std::pair<Node, Node> convolution_gradients(const Node& call, const Node& seed) {
  const Node& x = call[1];
  const Node& weight = call[2];
  const std::int64_t groups = call[3].number();
  Sweeps sweeps;
  Sweeps over_kernel;
  for (int axis = kFirstSpatial, at = 4; axis < x.rank(); ++axis, at += 3) {
    const Sweep sweep{call[at].number(), call[at + 1].number(), call[at + 2], weight.shape()[axis], call.shape()[axis]};
    over_kernel.push_back({sweep.dilation, sweep.stride, sweep.before, sweep.windows, sweep.kernel});
    sweeps.push_back(sweep);
  }
  const Node narrow = convert(seed, x.dtype());
  // For the weight, the batch is what is summed over, so it takes the place of the channels.
  const Node samples = swap_leading(swap_in_groups(swap_leading(x), groups));
  return {convert(correlate_transposed(narrow, weight, sweeps, spatial(x), groups), x.dtype()),
          convert(swap_leading(correlate(samples, swap_leading(narrow), over_kernel, groups)), x.dtype())};
}

}  // namespace pellucid::ops

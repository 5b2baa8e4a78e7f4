#include "ops/convolution.h"

#include <algorithm>
#include <numeric>

#include "base/fail.h"
#include "ops/contraction.h"
#include "ops/math.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "ops/rebuild.h"
#include "ops/reduce.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::ops {
namespace {

using ir::index;
using ir::simplify;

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

Node swap_leading(const Node& x) { return move_axis(x, 0, 1); }

/// Turns [groups * a, b, ...] into [groups * b, a, ...].
Node swap_in_groups(const Node& x, std::int64_t groups) {
  const Node a = simplify(x.shape()[0] / groups);
  const Node& b = x.shape()[1];
  return reshape(move_axis(reshape(x, joined({index(groups), a, b}, spatial(x))), 1, 2),
                 joined({simplify(b * groups), a}, spatial(x)));
}

/// The sums of a convolution, in primitives.
Node window_products(const Node& x, const Node& weight, const Sweeps& sweeps, std::int64_t groups) {
  const Node& batch = x.shape()[0];
  const Node& outputs = weight.shape()[0];
  const Nodes counts = counts_of(sweeps);
  const Node inner = ir::product(joined({weight.shape()[1]}, spatial(weight)));
  Sweeps inside = sweeps;
  const Node padded = with_stored_padding(x, kFirstSpatial, inside);
  const Node windows = reshape(windows_of(padded, inside, ir::constant(x.dtype(), 0)),
                               {index(groups), inner, ir::product(joined({batch}, counts))});
  const Node filters = reshape(weight, {index(groups), simplify(outputs / groups), inner});
  return swap_leading(reshape(wide_matmul("convolution", filters, windows), joined({outputs, batch}, counts)));
}

Node call_of(const Node& definition, const Correlation& what) {
  Nodes sources{definition, what.x, what.other, index(what.groups)};
  for (const Sweep& sweep : what.sweeps) {
    sources.insert(sources.end(), {index(sweep.stride), index(sweep.dilation), sweep.before});
  }
  sources.push_back(index(what.gives_weight ? 1 : 0));
  return {Op::Call, definition.dtype(), std::move(sources), std::string("convolution")};
}

Node correlate(const Node& x, const Node& weight, const Sweeps& sweeps, std::int64_t groups) {
  return call_of(window_products(x, weight, sweeps, groups), {x, weight, groups, sweeps});
}

/// The gradient of the weight. The batch is what is summed over, so it takes the place of the channels.
Node correlate_samples(const Node& x, const Node& seed, const Sweeps& sweeps, std::int64_t groups) {
  Sweeps over_kernel;
  for (const Sweep& sweep : sweeps)
    over_kernel.push_back({sweep.dilation, sweep.stride, sweep.before, sweep.windows, sweep.kernel});
  const Node samples = swap_leading(swap_in_groups(swap_leading(x), groups));
  return call_of(swap_leading(window_products(samples, swap_leading(seed), over_kernel, groups)),
                 {x, seed, groups, sweeps, true});
}

/// Puts step - 1 zeros after each element of an axis.
Node spread_out(const Node& x, int axis, std::int64_t step) {
  const Node padded = frame(unsqueeze(x, axis + 1), axis + 1, index(0), index(step), ir::constant(x.dtype(), 0));
  return reshape(padded, with_extent(x.shape(), axis, simplify(x.shape()[axis] * step)));
}

/// The transpose of the correlation that sweeps an input of these extents.
///
/// With a stride s, result q * s + p meets only the weights at t * s + p. So each phase p is a transposed correlation
/// without a stride, and phases that have equally many weights are the channels of one. No zero is multiplied.
Node correlate_transposed(Node y, const Node& weight, Sweeps sweeps, const Nodes& extents, std::int64_t groups) {
  const auto has_phases = [](const Sweep& sweep) {
    return sweep.stride > 1 && sweep.dilation == 1 && sweep.kernel.is(Op::Const) && sweep.before.is(Op::Const) &&
           sweep.before.number() >= 0;
  };
  const auto strided = std::ranges::find_if(sweeps, has_phases);
  if (strided == sweeps.end()) {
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

  const auto number = static_cast<int>(strided - sweeps.begin());
  const int axis = kFirstSpatial + number;
  const std::int64_t stride = strided->stride;
  const std::int64_t kernel = strided->kernel.number();
  const std::int64_t before = strided->before.number();
  const Nodes coarse = with_extent(extents, number, simplify(ir::ceil_div(extents[number] + before % stride, stride)));
  const Node& channels = weight.shape()[1];
  const auto phases = [&](std::int64_t first, std::int64_t count, std::int64_t taps) {
    const Nodes shape = joined({y.shape()[0], index(groups), index(count), channels}, coarse);
    if (taps == 0) return broadcast_to("convolution", ir::constant(widened(y.dtype()), 0), shape);
    const Node rows = reshape(frame(weight, axis, index(0), index(taps * stride), ir::constant(y.dtype(), 0)),
                              split_extent(weight.shape(), axis, index(taps), index(stride)));
    const Node stacked =
        reshape(move_axis(slice_axis(rows, axis + 1, index(first), index(count)), axis + 1, 1),
                with_extent(with_extent(weight.shape(), axis, index(taps)), 1, simplify(channels * count)));
    sweeps[number] = {1, 1, index(before / stride), index(taps), y.shape()[axis]};
    return reshape(correlate_transposed(y, stacked, sweeps, coarse, groups), shape);
  };
  const std::int64_t longer = kernel % stride;
  Nodes parts;
  if (longer != 0) parts.push_back(phases(0, longer, kernel / stride + 1));
  parts.push_back(phases(longer, stride - longer, kernel / stride));
  const Node whole = reshape(move_axis(concat("convolution", parts, 2), 2, axis + 2),
                             joined({y.shape()[0], simplify(channels * groups)},
                                    with_extent(coarse, number, simplify(coarse[number] * stride))));
  return slice_axis(whole, axis, index(before % stride), extents[number]);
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

/// [batch, channels, windows..., kernel...]
Node pooling_windows(const Node& x, const Sweeps& sweeps, const Node& fill) {
  const auto count = std::ssize(sweeps);
  Ints order{count + 1, 0};
  for (int i = 0; i < count; ++i) order.push_back(count + 2 + i);
  for (int i = 0; i < count; ++i) order.push_back(1 + i);
  return permute(windows_of(x, sweeps, fill), order);
}

/// Reduces each of those windows.
Node over_kernel(Op op, const Node& windows) {
  const int kept = (windows.rank() + kFirstSpatial) / 2;
  Ints axes(windows.rank() - kept);
  std::iota(axes.begin(), axes.end(), kept);
  return reshape(reduce(op, windows, axes), {windows.shape().begin(), windows.shape().begin() + kept});
}

/// Reduces a function of windows of one shape. Small ones are written out term by term, which makes it elementwise.
template <class Function>
Node along_terms(Op op, const Nodes& windows, const Function& function) {
  constexpr std::int64_t kMostTerms = 16;
  const Nodes& whole = windows.front().shape();
  const int kept = (windows.front().rank() + kFirstSpatial) / 2;
  const Nodes shape(whole.begin(), whole.begin() + kept);
  const Node count = ir::product({whole.begin() + kept, whole.end()});
  if (!count.is(Op::Const) || count.number() > kMostTerms) return over_kernel(op, function(windows));
  Node total;
  for (std::int64_t i = 0; i < count.number(); ++i) {
    Nodes terms;
    for (const Node& each : windows)
      terms.push_back(reshape(slice_axis(reshape(each, joined(shape, {count})), kept, index(i), index(1)), shape));
    total = total ? ir::binary(op, total, function(terms)) : function(terms);
  }
  return total;
}

/// Reduces each window of a wide `x`.
Node pool(Op op, const Node& x, const Sweeps& sweeps) {
  return over_kernel(op, pooling_windows(x, sweeps, ir::identity_of(op, x.dtype())));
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
  const Sweeps sweeps = pooling_sweeps(op, x, pooling);
  const Node wide = widen(x);
  Nodes sources{pool(Op::Max, wide, sweeps), wide};
  for (const Sweep& sweep : sweeps)
    sources.insert(sources.end(), {index(sweep.stride), index(sweep.dilation), sweep.before, sweep.kernel});
  return convert(Node(Op::Call, wide.dtype(), std::move(sources), std::string("max_pool")), x.dtype());
}

// Each element looks at the few windows that hold it, so nothing larger than `x` is stored.
Node max_pool_gradient(const Node& call, const Node& seed) {
  const Node& x = call[1];
  const int axes = x.rank() - kFirstSpatial;
  Sweeps sweeps;
  for (int axis = kFirstSpatial, at = 2; axis < x.rank(); ++axis, at += 4)
    sweeps.push_back({call[at].number(), call[at + 1].number(), call[at + 2], call[at + 3], call.shape()[axis]});
  const Node windows = pooling_windows(x, sweeps, ir::identity_of(Op::Max, x.dtype()));

  // With each window's value repeated `stride` times, those that may hold an element lie that far apart, before it.
  Sweeps holders;
  for (int i = 0; i < axes; ++i) {
    const Sweep& sweep = sweeps[i];
    const Node count = simplify(ir::ceil_div(sweep.span(), sweep.stride));
    holders.push_back(
        {1, sweep.stride, simplify((count - 1) * sweep.stride - sweep.before), count, x.shape()[kFirstSpatial + i]});
  }
  const auto of_holders = [&](Node each, double fill) {
    for (int i = 0; i < axes; ++i) each = repeat(each, index(sweeps[i].stride), kFirstSpatial + i);
    return pooling_windows(each, holders, ir::constant(each.dtype(), fill));
  };
  const Node seeds = of_holders(seed, 0);

  // A place in a window as one number: of each element of a window, and of an element in each of its holders.
  Node place = index(0);
  Node own_place = index(0);
  for (int i = 0; i < axes; ++i) {
    const Sweep& sweep = sweeps[i];
    const Node radix = simplify(holders[i].kernel * sweep.stride);
    place = place * radix + iota(windows.shape(), x.rank() + i) * sweep.dilation;
    own_place = own_place * radix + (iota(seeds.shape(), kFirstSpatial + i) + sweep.before) % sweep.stride +
                (simplify(holders[i].kernel - 1) - iota(seeds.shape(), x.rank() + i)) * sweep.stride;
  }
  const Node peak = along_terms(Op::Max, {windows}, [](const Nodes& in) { return in[0]; });
  const Node peaks = broadcast_to("pool", reshape(peak, joined(peak.shape(), Nodes(axes, index(1)))), windows.shape());
  const Node first = along_terms(Op::Min, {windows, peaks, place}, [](const Nodes& in) {
    const Node places = ir::cast(in[2], DType::Int32);
    return ir::where(ir::eq(in[0], in[1]) | isnan(in[0]), places, like(places, INT32_MAX));
  });
  return along_terms(Op::Add, {seeds, of_holders(first, -1), own_place}, [](const Nodes& in) {
    return ir::where(ir::eq(in[1], ir::cast(in[2], DType::Int32)), in[0], like(in[0], 0));
  });
}

Node average_pool(std::string_view op, const Node& x, const Pooling& pooling) {
  const DType dtype = float_type(x.dtype());
  const Sweeps sweeps = pooling_sweeps(op, x, pooling);
  const Window window = checked(op, x, pooling.window);
  const Node total = pool(Op::Add, wide_float(x), sweeps);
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

Correlation correlation_of(const Node& call) {
  Correlation what{call[1], call[2], call[3].number(), {}, call.sources().back().number() != 0};
  const Node& weight = what.gives_weight ? call : call[2];
  const Node& result = what.gives_weight ? call[2] : call;
  for (int axis = kFirstSpatial, at = 4; axis < call.rank(); ++axis, at += 3) {
    what.sweeps.push_back(
        {call[at].number(), call[at + 1].number(), call[at + 2], weight.shape()[axis], result.shape()[axis]});
  }
  return what;
}

Node rebuilt_convolution(const Node& call, const Node& x, const Node& other) {
  const Correlation what = correlation_of(call);
  return (what.gives_weight ? correlate_samples : correlate)(x, other, what.sweeps, what.groups);
}

std::pair<Node, Node> convolution_gradients(const Node& call, const Node& seed) {
  const auto [x, other, groups, sweeps, gives_weight] = correlation_of(call);
  const Node narrow = convert(seed, x.dtype());
  const Node& weight = gives_weight ? narrow : other;
  const Node& result = gives_weight ? other : narrow;
  return {convert(correlate_transposed(result, weight, sweeps, spatial(x), groups), x.dtype()),
          convert(gives_weight ? correlate(x, weight, sweeps, groups) : correlate_samples(x, result, sweeps, groups),
                  x.dtype())};
}

}  // namespace pellucid::ops

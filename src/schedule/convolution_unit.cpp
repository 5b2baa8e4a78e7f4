#include "schedule/convolution_unit.h"

#include <algorithm>
#include <numeric>

#include "ir/windows.h"
#include "ops/convolution.h"
#include "ops/movement.h"
#include "ops/reduce.h"
#include "schedule/packing.h"
#include "tile/plan.h"

namespace pellucid::schedule {
namespace {

using namespace ir;
using tile::round_up;

Node padded(const Node& x, int axis, std::int64_t length, std::int64_t before = 0) {
  return ops::frame(x, axis, index(before), index(length), constant(x.dtype(), 0));
}

Node unfolded(const Node& x, int axis, const WindowSweep& sweep) {
  return ops::unfold(x, axis,
                     {sweep.stride, sweep.dilation, index(sweep.before), index(sweep.taps), index(sweep.windows)},
                     constant(x.dtype(), 0));
}

/// [outer, height, width, channels]. With one spatial axis, the height is 1.
Node channels_last(const Node& x) { return ops::permute(x.rank() == 3 ? ops::unsqueeze(x, 2) : x, {0, 2, 3, 1}); }

/// The image is stored and then widened, and its padding comes last, so that no kernel stores that.
struct Operands {
  Node windows;  ///< [images, taps, windows, taps, windows, channels]
  Node filters;  ///< [outputs, taps, taps, channels]
};

/// In elements: what strides must be a multiple of, and what one step of the product takes.
struct Units {
  int aligned;
  int step;
};

Operands by_taps(const Node& x, const Node& filters, const WindowSweeps& sweeps, Units units) {
  const std::int64_t channels = round_up(x.shape()[3].number(), units.aligned);
  const std::int64_t depth = sweeps[0].taps * sweeps[1].taps > 1 ? round_up(channels, units.step) : channels;
  const Node image = cast(with_contiguous_rows(padded(x, 3, channels)), widened(x.dtype()));
  return {unfolded(unfolded(padded(image, 3, depth), 2, sweeps[1]), 1, sweeps[0]), padded(filters, 3, depth)};
}

/// A few channels would leave most of each step empty. But the taps of one row of a window lie side by side, so they
/// can pass for channels, once the padding of the width is stored.
Operands by_rows(const Node& x, const Node& filters, const WindowSweeps& sweeps, Units units) {
  const WindowSweep& across = sweeps[1];
  const std::int64_t channels = round_up(x.shape()[3].number(), units.aligned / std::gcd(across.stride, units.aligned));
  const std::int64_t used = across.taps * channels;
  const WindowSweep line{
      .windows = across.windows, .taps = round_up(used, units.step), .stride = across.stride * channels};
  const std::int64_t width =
      round_up(tile::divide_up(line.element(line.windows - 1, line.taps), channels), units.aligned);
  const Node image = cast(stored(padded(padded(x, 3, channels), 2, width, across.before)), widened(x.dtype()));
  const Node lines = ops::reshape(image, {x.shape()[0], x.shape()[1], index(width * channels)});
  const Node windows = ops::unsqueeze(ops::move_axis(unfolded(unfolded(lines, 2, line), 1, sweeps[0]), 3, 4), 3);
  const Node rows =
      ops::reshape(padded(filters, 3, channels), {filters.shape()[0], filters.shape()[1], index(1), index(used)});
  // The neighbours of a window must not count even if they are not finite.
  return {where(lt(ops::iota(windows.shape(), 5), used), windows, constant(windows.dtype(), 0)),
          padded(rows, 3, line.taps)};
}

std::optional<WindowSweeps> fixed_sweeps(const ops::Correlation& what) {
  WindowSweeps sweeps;
  if (what.sweeps.size() > sweeps.size()) return std::nullopt;
  for (std::size_t i = 0; i < what.sweeps.size(); ++i) {
    const auto& [stride, dilation, before, taps, windows] = what.sweeps[i];
    const Node& extent = what.x.shape()[ops::kFirstSpatial + i];
    if (!std::ranges::all_of(Nodes{extent, before, taps, windows}, [](const Node& x) { return x.is(Op::Const); }))
      return std::nullopt;
    const WindowSweep sweep{windows.number(), taps.number(), stride, dilation, before.number()};
    if (!sweep.fits(extent.number())) return std::nullopt;
    sweeps.at(sweeps.size() - what.sweeps.size() + i) = sweep;
  }
  return sweeps;
}

}  // namespace

Node convolve_on_unit(const Node& call, const Target& target) {
  const ops::Correlation what = ops::correlation_of(call);
  const DType dtype = what.x.dtype();
  const MatrixRow* row = resolve_matrix(target.matrix, dtype, dtype, call.dtype());
  if (row == nullptr || row->scope != MatrixScope::Group || !is_half(dtype) || what.gives_weight) return {};
  const std::optional<WindowSweeps> sweeps = fixed_sweeps(what);
  const Node& channels = what.x.shape()[1];
  const Node& outputs = call.shape()[1];
  if (what.groups != 1 || !channels.is(Op::Const) || ops::is_one(outputs) || !sweeps) return {};

  const Units units{target.copy_engine.alignment / size_of(dtype), target.copy_engine.swizzle / size_of(dtype)};
  const bool few = channels.number() <= units.step / 4 && (*sweeps)[1].taps > 1 && (*sweeps)[1].dilation == 1;
  const Operands operands = (few ? by_rows : by_taps)(channels_last(what.x), channels_last(what.other), *sweeps, units);

  // [images, windows, windows, outputs, taps, taps, channels]
  const Node windows = ops::unsqueeze(ops::permute(operands.windows, {0, 2, 4, 1, 3, 5}), 3);
  const Nodes shape = ops::with_extent(windows.shape(), 3, outputs);
  const Node filters = ops::reshape(
      with_contiguous_rows(ops::reshape(operands.filters, {outputs, product({shape.begin() + 4, shape.end()})})),
      operands.filters.shape());
  Node terms = ops::broadcast_to("convolution", windows, shape) *
               ops::broadcast_to("convolution", cast(filters, call.dtype()), shape);
  // With one tap at every element, it is a product like any other.
  if (std::ranges::any_of(*sweeps, [](const WindowSweep& x) { return x.taps > 1 || x.stride > 1 || x.before != 0; }))
    terms = laid_out(terms);
  const Node sums = ops::reshape(ops::reduce(Op::Add, terms, {4, 5, 6}), {shape.begin(), shape.begin() + 4});
  return ops::reshape(ops::permute(sums, {0, 3, 1, 2}), call.shape());
}

}  // namespace pellucid::schedule

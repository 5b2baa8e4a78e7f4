#include "tile/convolution.h"

#include <algorithm>
#include <numeric>

#include "ir/windows.h"
#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/view.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// An operand that is the element at `address` where every condition holds, and zero elsewhere.
struct Masked {
  Node address;
  Nodes conditions;
};

std::optional<Masked> as_masked(Node value) {
  Node inside = boolean(true);
  while (!value.is(Op::Load)) {
    if (value.is(Op::Cast) && size_of(value.dtype()) > size_of(value[0].dtype())) {
      value = Node(value[0]);
    } else if (value.is(Op::Where) && is_constant(value[2], 0)) {
      inside = inside & value[0];
      value = Node(value[1]);
    } else if (value.is(Op::Where) && is_constant(value[1], 0) && value[0].is(Op::Lt) &&
               is_integer(value[0][0].dtype())) {
      inside = inside & le(value[0][1], value[0][0]);
      value = Node(value[2]);
    } else {
      return std::nullopt;
    }
  }
  if (reads_memory(value[0]) || (value.size() > 1 && !is_constant(value[1], 0))) return std::nullopt;
  Masked masked{value[0], conjuncts_of(simplify(inside & gate_of(value)))};
  std::erase(masked.conditions, boolean(true));
  return masked;
}

/// One axis of the stored tensor, as far as it is read.
struct Axis {
  WindowSweep sweep;
  std::int64_t extent = 1;
  std::int64_t pitch = 0;
};

/// Takes an operand's address and conditions apart, axis by axis. A null range stands for one of extent 1.
class Reader {
 public:
  explicit Reader(const Masked& operand) : rest_(Linear::of(operand.address[1])), conditions_(operand.conditions) {}

  std::optional<Axis> take(const Node& window, const Node& tap) {
    Axis axis;
    WindowSweep& sweep = axis.sweep;
    sweep = {.windows = extent_of(window), .taps = extent_of(tap), .stride = take(window), .dilation = take(tap)};
    if (sweep.windows < 1 || sweep.taps < 1 || sweep.stride < 0 || sweep.dilation < 0) return std::nullopt;
    axis.pitch = std::gcd(sweep.stride, sweep.dilation);
    if (axis.pitch == 0) return window || tap ? std::nullopt : std::optional(Axis());
    sweep.stride = window ? sweep.stride / axis.pitch : 1;
    sweep.dilation /= axis.pitch;

    // What is read must be one stretch of the axis: no tap that is masked may lie among those that are not.
    const std::vector<Limit> limits = take_limits(window, tap);
    std::int64_t first = INT64_MAX;
    std::int64_t last = -1;
    Ints masked;
    for (std::int64_t i = 0; i < sweep.windows * sweep.taps; ++i) {
      const std::int64_t p = i / sweep.taps;
      const std::int64_t j = i % sweep.taps;
      const std::int64_t at = p * sweep.stride + j * sweep.dilation;
      if (std::ranges::all_of(limits, [&](const Limit& x) { return x.window * p + x.tap * j + x.constant < 0; })) {
        first = std::min(first, at);
        last = std::max(last, at);
      } else {
        masked.push_back(at);
      }
    }
    const auto is_read = [&](std::int64_t at) { return at >= first && at <= last; };
    if (last < 0 || std::ranges::any_of(masked, is_read)) return std::nullopt;
    sweep.before = first;
    axis.extent = last - first + 1;
    rest_.constant += first * axis.pitch;
    return axis;
  }

  /// The stride of a range.
  std::int64_t take(const Node& range) { return take_factor(rest_, range); }

  /// The offset of the first element, or null if something of the address or the conditions is not accounted for.
  [[nodiscard]] Node start() const { return conditions_.empty() && rest_.node().ranges() == 0 ? rest_.node() : Node(); }

 private:
  /// The factors of a sum that must be negative.
  struct Limit {
    std::int64_t window;
    std::int64_t tap;
    std::int64_t constant;
  };

  static std::int64_t extent_of(const Node& range) { return range ? integer_of(range[0]).value_or(0) : 1; }

  static std::int64_t take_factor(Linear& sum, const Node& range) {
    const std::int64_t factor = range ? sum.factor_of(range) : 0;
    if (factor != 0) sum.add(Linear::of(range), -factor);
    return factor;
  }

  std::vector<Limit> take_limits(const Node& window, const Node& tap) {
    std::vector<Limit> limits;
    std::erase_if(conditions_, [&](const Node& condition) {
      if (!condition.is(Op::Lt) || condition[0].dtype() != DType::Index) return false;
      Linear sum = Linear::of(condition[0] - condition[1]);
      const Limit limit{take_factor(sum, window), take_factor(sum, tap), sum.constant};
      if (sum.terms.empty()) limits.push_back(limit);
      return sum.terms.empty();
    });
    return limits;
  }

  Linear rest_;
  Nodes conditions_;
};

/// Which range plays which part. Any but the channel may be null.
struct Roles {
  Node image;
  std::array<Node, 2> windows;
  std::array<Node, 2> taps;
  Node channel;
};

Node view_for(const Masked& operand, const Roles& roles, const CopyEngine& engine) {
  Reader reader(operand);
  const std::optional<Axis> height = reader.take(roles.windows[0], roles.taps[0]);
  const std::optional<Axis> width = reader.take(roles.windows[1], roles.taps[1]);
  const std::optional<Axis> channels = reader.take({}, roles.channel);
  const std::int64_t image_pitch = reader.take(roles.image);
  const Node start = reader.start();
  if (!height || !width || !channels || !start || channels->pitch != 1 || channels->sweep.before != 0) return {};
  if (!height->sweep.fits(height->extent) || !width->sweep.fits(width->extent)) return {};

  const Node& buffer = operand.address[0];
  const int size = size_of(buffer.dtype());
  // A step of the product takes one row of a box, and must not reach from one tap into the next.
  if (channels->sweep.taps * size % engine.swizzle != 0 && (roles.taps[0] || roles.taps[1])) return {};
  if (image_pitch < 0 || known_divisor(start) * size % engine.alignment != 0) return {};
  Nodes strides;
  for (const std::int64_t pitch : {image_pitch, height->pitch, width->pitch}) {
    if (pitch * size % engine.alignment != 0) return {};
    strides.push_back(index(std::max<std::int64_t>(pitch, engine.alignment / size)));
  }
  strides.push_back(index(1));
  const Nodes extents{roles.image ? roles.image[0] : index(1), index(height->extent), index(width->extent),
                      index(channels->extent)};
  return {Op::View,
          buffer.type(),
          {buffer, start, tuple(extents), tuple(strides), node_of({height->sweep, width->sweep})},
          ViewInfo{}};
}

/// The ways to give `ranges` a place each among `count`, in their order, with the last places tried first.
std::vector<Nodes> placements(const Nodes& ranges, int count) {
  std::vector<Nodes> all;
  for (unsigned places = 1U << count; places-- > 0;) {
    if (std::popcount(places) != std::ssize(ranges)) continue;
    Nodes& placed = all.emplace_back(count);
    for (int place = 0, next = 0; place < count; ++place) {
      if ((places >> place & 1) != 0) placed[place] = ranges[next++];
    }
  }
  return all;
}

Node find_windows(const Masked& operand, const Nodes& windows, const Nodes& summed, const CopyEngine& engine) {
  for (const Nodes& outer : placements(windows, 3)) {
    for (const Nodes& taps : placements({summed.begin(), summed.end() - 1}, 2)) {
      const Roles roles{outer[0], {outer[1], outer[2]}, {taps[0], taps[1]}, summed.back()};
      if (Node view = view_for(operand, roles, engine)) return view;
    }
  }
  return {};
}

/// Whether a plain view serves as well: the operand is one matrix, or a stack of matrices whose rows fill tiles.
bool is_plain(const Masked& operand, const Nodes& windows, const Nodes& summed, const MatrixRow& row) {
  Node address = operand.address;
  Node unused = tuple({});
  if (!operand.conditions.empty() || coalesce(summed, address, unused).size() > 1) return false;
  const Nodes rows = coalesce(windows, address, unused);
  return rows.size() == 1 || typical(rows.back()[0]) % (2 * row.m) == 0;
}

}  // namespace

std::optional<Contraction> find_convolution(const Node& reduce, const Nodes& kept, const Node& group,
                                            const Target& target) {
  if (!target.copy_engine || reduce.as<ReduceInfo>().op != Op::Add || !reduce[0].is(Op::Mul)) return std::nullopt;
  const Nodes summed(reduce.sources().begin() + 1, reduce.sources().end());
  if (summed.empty() || (bits_of(kept) & bits_of(summed)) != 0) return std::nullopt;
  for (const int side : {0, 1}) {
    const Node& filters = reduce[0][1 - side];
    const std::optional<Masked> operand = as_masked(reduce[0][side]);
    if (!operand || !filters.is(Op::Cast)) continue;
    const MatrixRow* row = resolve_matrix(target.matrix, operand->address.dtype(), filters[0].dtype(), reduce.dtype());
    Nodes windows;
    Nodes outputs;
    for (const Node& range : kept) (depends_on(operand->address, range) ? windows : outputs).push_back(range);
    if (row == nullptr || row->scope != MatrixScope::Group || outputs.size() != 1 ||
        !worth_tiling(reduce.dtype(), product(extents_of(windows)), outputs[0][0]) ||
        (filters.ranges() & bits_of(windows)) != 0 || is_plain(*operand, windows, summed, *row)) {
      continue;
    }
    Contraction found{.n = outputs[0],
                      .a = find_windows(*operand, windows, summed, target.copy_engine),
                      .b = filters,
                      .result = stand_in(0, reduce.dtype())};
    if (!found.a) continue;
    found.group = substitute(group, {{reduce, found.result}});
    found.k = join(summed, 0, found.b, found.group);
    found.m = join(windows, 1, found.b, found.group);
    if (find_view(found.b, {}, found.n, found.k, target.copy_engine)) return found;
  }
  return std::nullopt;
}

}  // namespace pellucid::tile

// A product on a GPU's fused multiply-adds. Each thread keeps a block of sums in registers, and reads a vector of each
// operand from shared memory for every few dozen products.

#include <algorithm>
#include <array>
#include <cmath>

#include "base/fail.h"
#include "tile/axes.h"
#include "tile/contraction.h"
#include "tile/results.h"
#include "tile/split.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A block's grid of threads, and the vectors that each of them has along either axis.
struct Spread {
  int row_threads;
  int column_threads;
  int row_slots;
  int column_slots;
};

constexpr auto kSpreads = std::to_array<Spread>({{16, 8, 2, 4},
                                                 {8, 16, 4, 2},
                                                 {16, 16, 2, 4},
                                                 {16, 16, 4, 2},
                                                 {16, 16, 2, 2},
                                                 {8, 16, 2, 2},
                                                 {16, 8, 2, 2},
                                                 {8, 16, 2, 1},
                                                 {16, 16, 1, 1},
                                                 {8, 16, 1, 1},
                                                 {4, 16, 1, 1},
                                                 {8, 8, 1, 1}});

/// An operand on its way to a shared tile of [k, outer].
class Side {
 public:
  Side(const Node& value, const Node& outer, const Node& k, const Target& target)
      : value_(value),
        outer_(outer),
        k_(k),
        stored_(value, outer, k, target),
        plain_(value.is(Op::Load) && stored_.is_plain()),
        copied_(plain_ && target.async_copies) {}

  /// Whether it can reach shared memory in the background.
  [[nodiscard]] bool is_copied() const { return copied_; }

  /// The words in which a thread holds its share of the next step.
  [[nodiscard]] int waiting(const Plan& plan, int extent) const {
    if (plan.stages + plan.ahead == 1 || is_copied_under(plan)) return 0;
    const auto loads = static_cast<int>(accesses_of(value_).size());
    return loads * extent * plan.depth / plan.threads() * size_of(value_.dtype()) / 4;
  }

  /// The padding spreads the elements of one row of the operand over the banks.
  [[nodiscard]] static int pitch(const Plan& plan, int extent) { return extent + plan.vector; }

  [[nodiscard]] Node make_tile(Builder& builder, const Plan& plan, int extent, const Node& ring) const {
    return builder.shared(value_.dtype(), plan.depth, extent, row_major(plan.depth, pitch(plan, extent)), ring);
  }

  /// The tile holds zeros past the end of k.
  void fill(Builder& builder, const Plan& plan, const Node& tile, const Places& batch, const Node& outer_start,
            const Node& k_start) const {
    const int extent = tile.as<TileInfo>().columns;
    builder.map(dealt(plan, extent), [&](const Node& k, const Node& i) {
      const Place along_k = corner(k_, k_start, plan.depth).moved(k);
      const Node value = place(value_, batch + Places{corner(outer_, outer_start, extent).moved(i), along_k});
      // A gated load gives its zeros itself, and so stays a plain copy.
      return write(tile, k, i, plain_ ? value : where(along_k.valid(), value, constant(value.dtype(), 0)));
    });
  }

 private:
  /// An operand that lies along k is turned: in registers with two stages, and with more by copies of one element.
  [[nodiscard]] bool is_copied_under(const Plan& plan) const {
    return copied_ && (stored_.transposed() || plan.stages > 2 || stored_.vector() == 1);
  }

  /// Neighbouring threads read neighbouring memory.
  [[nodiscard]] Layout dealt(const Plan& plan, int extent) const {
    const int axis = stored_.transposed() ? 1 : 0;
    const auto [length, lines] = axis == 1 ? std::pair(extent, plan.depth) : std::pair(plan.depth, extent);
    const int threads = plan.threads();
    const int widest = axis == 0 && is_copied_under(plan) ? 1 : std::min(plan.vector, stored_.vector());
    const int vector = std::min(widest, length * lines / threads);
    // More threads along k than this would store to the same banks.
    const int most = axis == 1 ? threads : std::max(vector == 1 ? 8 : 4, threads / lines);
    const int along = std::min(length / vector, most);
    const int across = threads / along;
    return {.slots = {{axis, vector, 1},
                      {axis, length / vector / along, vector * along},
                      {1 - axis, lines / across, across}},
            .threads = {{axis, along, vector}, {1 - axis, across, 1}}};
  }

  Node value_;
  Node outer_;
  Node k_;
  StagedOperand stored_;
  bool plain_;
  bool copied_;
};

class Chooser {
 public:
  Chooser(const Contraction& product, const MatrixRow& row, const Target& target)
      : size_(typical_size(product)),
        row_(row),
        target_(target),
        a_(product.a, product.m, product.k, target),
        b_(product.b, product.n, product.k, target) {}

  /// Every plan that fits, best first.
  [[nodiscard]] Plans plans() const {
    Plans plans;
    for (const Spread& spread : kSpreads) {
      for (const int depth : {8, 16, 32}) {
        for (const auto& [stages, ahead] : {std::pair(2, 0), {3, 0}, {1, 1}, {1, 0}}) {
          Plan plan{.form = Form::Resident,
                    .instruction = row_.name,
                    .rows = spread.row_threads * spread.row_slots * row_.n,
                    .columns = spread.column_threads * spread.column_slots * row_.n,
                    .depth = depth,
                    .vector = row_.n,
                    .row_threads = spread.row_threads,
                    .column_threads = spread.column_threads,
                    .row_slots = spread.row_slots,
                    .column_slots = spread.column_slots,
                    .stages = stages,
                    .ahead = ahead,
                    .band = 8};
          for (plan.unroll = 2; plan.unroll <= depth; plan.unroll *= 2) {
            if (fits(plan)) plans.push_back(plan);
          }
        }
      }
    }
    return ranked(plans, [&](const Plan& plan) { return cycles(plan); });
  }

 private:
  /// Those of the sums, of two rounds' operands, of the next step, and of addresses.
  [[nodiscard]] int registers(const Plan& plan) const {
    constexpr int kAddresses = 24;
    const int words = size_of(row_.accumulator) / 4;
    return words *
               (plan.rows * plan.columns / plan.threads() + 2 * plan.vector * (plan.row_slots + plan.column_slots)) +
           a_.waiting(plan, plan.rows) + b_.waiting(plan, plan.columns) + kAddresses;
  }

  [[nodiscard]] bool fits(const Plan& plan) const {
    constexpr int kMostProducts = 2048;  // Of a round of the loop, which should stay in the cache of code.
    return plan.threads() <= target_.max_threads && std::min(plan.rows, plan.columns) * plan.depth >= plan.threads() &&
           plan.rows * plan.columns / plan.threads() * plan.unroll <= kMostProducts &&
           (plan.stages <= 2 || (a_.is_copied() && b_.is_copied())) && registers(plan) <= target_.registers &&
           (plan.ahead == 0 || !target_.async_copies) && shared_bytes(plan) <= target_.local_bytes;
  }

  [[nodiscard]] int shared_bytes(const Plan& plan) const {
    const int pitches = Side::pitch(plan, plan.rows) + Side::pitch(plan, plan.columns);
    return plan.stages * plan.depth * pitches * size_of(row_.operand);
  }

  /// The time of the busiest processor, which issues one instruction a cycle for each of 128 threads.
  [[nodiscard]] double cycles(const Plan& plan) const {
    constexpr double kLanes = 128;
    constexpr double kSharedLoad = 6;  // Of a vector.
    constexpr double kStaging = 4;     // Of an element.
    constexpr double kBarrier = 40;
    constexpr double kRound = 8;
    constexpr double kCode = 0.02;  // Of each product in a round.
    constexpr double kLatency = 600;
    constexpr double kAlone = 1.3;
    constexpr double kWaiting = 1.15;
    constexpr double kResult = 6;
    const double threads = plan.threads();
    const double sums = plan.rows * plan.columns / threads;
    const double issued = plan.depth * (sums + kSharedLoad * (plan.row_slots + plan.column_slots) +
                                        kStaging * (plan.rows + plan.columns) / threads) +
                          kBarrier * (1 + plan.ahead) + kRound * plan.depth / plan.unroll + kCode * sums * plan.unroll;
    const bool waits = plan.stages + plan.ahead == 1;
    // A block that has its processor to itself leaves it idle at each barrier and each late load.
    const double alone = std::max(issued * std::max(threads / kLanes, 1.0) * kAlone + (waits ? kLatency : 0), kLatency);
    const auto blocks = static_cast<double>(divide_up(size_.tiles(plan), target_.processors));
    const int resident = resident_blocks(plan.threads() * registers(plan), shared_bytes(plan), target_);
    const double shared = blocks * threads / kLanes;
    const double step = std::max(shared * issued * (waits ? kWaiting : 1), std::ceil(blocks / resident) * alone);
    return step * static_cast<double>(divide_up(size_.k, plan.depth)) + shared * sums * kResult;
  }

  ProductSize size_;
  const MatrixRow& row_;
  const Target& target_;
  Side a_;
  Side b_;
};

/// 32 neighbouring threads cover four vectors of rows by eight of columns. Within any four of them two share each
/// vector that they read, which shared memory then delivers in half the time.
Layout sums_layout(const Plan& plan) {
  const int v = plan.vector;
  return {
      .slots = {{1, v, 1},
                {1, plan.column_slots, v * plan.column_threads},
                {0, v, 1},
                {0, plan.row_slots, v * plan.row_threads}},
      .threads = {
          {0, 2, v}, {1, 8, v}, {0, 2, 2 * v}, {1, plan.column_threads / 8, 8 * v}, {0, plan.row_threads / 4, 4 * v}}};
}

/// What each thread holds of both operands for one k.
class Factors {
 public:
  Factors(Builder& builder, const Node& sums) : builder_(builder), sums_(sums), a_(tile_along(0)), b_(tile_along(1)) {}

  void clear() const {
    for (const Node& tile : {a_, b_}) builder_.fill(tile, constant(tile.dtype(), 0));
  }

  void load(const Node& a, const Node& b, const Node& k) const {
    builder_.assign(a_, [&](const Node& r, const Node& /*column*/) { return read(a, k, r); });
    builder_.assign(b_, [&](const Node& /*row*/, const Node& c) { return read(b, k, c); });
  }

  void multiply() const {
    builder_.assign(
        sums_, [&](const Node& r, const Node& c) { return fma(read(a_, r, 0), read(b_, 0, c), read(sums_, r, c)); });
  }

 private:
  [[nodiscard]] Node tile_along(int axis) const {
    Layout layout = layout_of(sums_).reduced(1 - axis);
    std::erase_if(layout.slots, [&](const Digit& digit) { return digit.axis != axis; });
    return builder_.registers(sums_.dtype(), layout);
  }

  Builder& builder_;
  Node sums_;
  Node a_;
  Node b_;
};

Node emit(const Contraction& product, const Plan& plan, const MatrixRow& row, const Target& target) {
  const TileGrid tiles(product, plan);
  Builder builder({tiles.units});
  const TileGrid::Position at = tiles.locate(builder.block()[0], index(0));

  const Side a(product.a, product.m, product.k, target);
  const Side b(product.b, product.n, product.k, target);
  const Node ring = builder.ring(plan.stages + plan.ahead);
  const Node a_tile = a.make_tile(builder, plan, plan.rows, plan.ahead == 0 ? ring : Node());
  const Node b_tile = b.make_tile(builder, plan, plan.columns, plan.ahead == 0 ? ring : Node());
  const Node sums = builder.registers(row.accumulator, sums_layout(plan));

  // Each k is multiplied while the next one is read, also across the barrier between two steps.
  const std::array factors{Factors(builder, sums), Factors(builder, sums)};
  builder.fill(sums, constant(row.accumulator, 0));
  factors[1].clear();
  builder.loop(ceil_div(product.k[0], plan.depth), [&](const Node& step) {
    builder.emit(Op::Produce, {ring, builder.capture([&] {
                                 a.fill(builder, plan, a_tile, at.batch, at.row, step * plan.depth);
                                 b.fill(builder, plan, b_tile, at.batch, at.column, step * plan.depth);
                               })});
    builder.emit(Op::Consume, {ring});
    builder.loop(plan.depth / plan.unroll, [&](const Node& round) {
      for (int k = 0; k < plan.unroll; ++k) {
        factors.at(k % 2).load(a_tile, b_tile, round * plan.unroll + k);
        factors.at(1 - k % 2).multiply();
      }
    });
    builder.emit(Op::Release, {ring});
  });
  factors[1].multiply();
  // A sum that is stored as part of a vector gets the register bank of its factor, and each of its multiply-adds then
  // reads that bank twice. Adding a zero, which no compiler may leave out, lets it have any register.
  const Node zero = constant(row.accumulator, 0);
  write_results(builder, product.group, at.batch, corner(product.m, at.row, plan.rows),
                corner(product.n, at.column, plan.columns), layout_of(sums), product.result,
                [&](const Node& r, const Node& c) { return read(sums, r, c) + zero; }, {});
  return builder.finish(product.name(), plan.threads());
}

}  // namespace

Tiled contract_on_threads(const Contraction& product, const MatrixRow& row, const Target& target,
                          const Planner& planner) {
  const Plans plans = Chooser(product, row, target).plans();
  if (plans.empty()) fail<InternalError>("no tile of a product fits the limits of {}", target.name);
  const Plan plan = planner.choose(plans.front(), [&] { return Plans(plans); });
  return {.grid = emit(product, plan, row, target), .plan = plan};
}

}  // namespace pellucid::tile

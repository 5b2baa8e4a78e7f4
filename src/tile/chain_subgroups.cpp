#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/chain_weights.h"
#include "tile/row_products.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What a thread needs beside its sums: weights, fragments of the operands, and addresses.
constexpr int kOtherRegisters = 80;

/// A matrix whose rows are those of the chain, or its positions. Products that read the same elements share it.
struct Source {
  Node value;
  Node column;
  int columns = 0;  ///< Padded to whole fragments.
  StagedOperand staged;
  Node tile;

  [[nodiscard]] Factor factor() const { return {tile, staged.transposed()}; }
};

class Sources {
 public:
  Sources(Node outer, const MatrixRow& row, const Target& target)
      : outer_(std::move(outer)), row_(row), target_(target) {}

  /// The place of an operand in the list, or nothing if it is not stored in the unit's type.
  std::optional<std::size_t> add(const Node& value, const Node& column) {
    if (storage_type(value) != row_.operand) return std::nullopt;
    const auto same = std::ranges::find_if(list, [&](const Source& other) {
      return other.column[0] == column[0] && simplify(substitute(value, {{column, other.column}})) == other.value;
    });
    if (same != list.end()) return same - list.begin();
    list.push_back({simplify(value), column, in_whole_fragments(column, row_), {value, outer_, column, target_}, {}});
    return list.size() - 1;
  }

  [[nodiscard]] int bytes(int extent) const {
    int total = 0;
    for (const Source& source : list) total += source.staged.bytes(extent, source.columns);
    return total;
  }

  void make_tiles(Builder& builder, int extent, const Node& ring = {}) {
    for (Source& source : list) source.tile = source.staged.make_tile(builder, extent, source.columns, ring);
  }

  void fill(Builder& builder, int threads, const Places& batch, const Node& first) const {
    for (const Source& source : list) source.staged.fill(builder, source.tile, threads, batch, first, index(0));
  }

  std::vector<Source> list;

 private:
  Node outer_;
  const MatrixRow& row_;
  const Target& target_;
};

struct Operands {
  Sources owned;
  Sources streamed;
  SideLoads sides;
  std::vector<std::pair<std::size_t, std::size_t>> dots;
  std::vector<std::size_t> mixes;
};

std::optional<Operands> find_operands(const Chain& chain, const MatrixRow& row, const Target& target) {
  Operands found{{chain.row, row, target}, {chain.position, row, target}, side_loads(chain), {}, {}};
  for (const Chain::Dot& dot : chain.dots) {
    const auto a = found.owned.add(dot.owned, dot.range);
    const auto b = found.streamed.add(dot.streamed, dot.range);
    if (!a || !b) return std::nullopt;
    found.dots.emplace_back(*a, *b);
  }
  for (const Chain::Mix& mix : chain.mixes) {
    const auto value = found.streamed.add(mix.value, chain.width);
    if (!value) return std::nullopt;
    found.mixes.push_back(*value);
  }
  return found;
}

Plans plans_for(const Chain& chain, const Operands& operands, const MatrixRow& row, const Target& target) {
  const int width = in_whole_fragments(chain.width, row);
  const auto dots = static_cast<int>(chain.dots.size());
  const auto mixes = static_cast<int>(chain.mixes.size());
  bool copied = target.async_copies;
  int narrowest = width;
  // Each owned operand is as wide as the streamed one of its dot.
  for (const Source& source : operands.streamed.list) {
    copied = copied && source.staged.is_plain();
    narrowest = std::gcd(narrowest, source.columns);
  }
  const auto needs = [&](const Plan& plan) {
    const std::int64_t step =
        operands.streamed.bytes(plan.depth) + 4 * std::ssize(operands.sides.of_positions) * plan.depth;
    return RowNeeds{.staged_bytes = operands.owned.bytes(plan.rows) + plan.stages * step,
                    .narrowest = narrowest,
                    .sums = dots * plan.depth + mixes * width,
                    .unpacks = dots + mixes,
                    .weights = mixes,
                    .other_registers = kOtherRegisters};
  };
  return plans_for_rows({chain.batch, chain.row, width, copied, needs}, row, target);
}

/// A block owns some rows and streams the positions past them, and each of its subgroups owns whole rows of weights.
class Emitter {
 public:
  Emitter(const Chain& chain, Operands operands, const Plan& plan, const MatrixRow& row)
      : chain_(chain),
        operands_(std::move(operands)),
        plan_(plan),
        row_(row),
        builder_(grid()),
        products_(builder_, row, plan),
        batch_(builder_.places(chain.batch)),
        ring_(builder_.ring(plan.stages)) {
    // The rows that see the most positions start first.
    const Node& number = builder_.block().back();
    const bool last_first = depends_on(chain.limit, chain.row);
    first_row_ = simplify((last_first ? maximum(grid().back() - 1 - number, 0) : number) * plan.rows);
    operands_.owned.make_tiles(builder_, plan.rows);
    operands_.streamed.make_tiles(builder_, plan.depth, ring_);
    for (const Node& access : operands_.sides.of_positions)
      lines_.push_back(builder_.shared(access.dtype(), 1, plan.depth, row_major(1, plan.depth), ring_));
    while (dots_.size() < chain.dots.size()) dots_.push_back(products_.sums(plan.depth));
    while (weights_.size() < chain.mixes.size()) {
      weights_.push_back(builder_.registers(row.operand, products_.layout(plan.depth)));
      outputs_.push_back(products_.sums(plan.columns));
    }
  }

  Node build() {
    operands_.owned.fill(builder_, plan_.threads(), batch_, first_row_);
    for (const RowProducts::Sums& output : outputs_) builder_.fill(output.accumulator, constant(row_.accumulator, 0));
    Results known =
        hold_rows(builder_, chain_, operands_.sides.of_rows, products_.layout(plan_.depth), batch_, first_row_);
    for (std::size_t i = 0; i < dots_.size(); ++i)
      known.emplace_back(chain_.dots[i].result, reader_of(dots_[i].values));
    for (std::size_t i = 0; i < lines_.size(); ++i) {
      known.emplace_back(operands_.sides.of_positions[i],
                         [line = lines_[i]](const Node& /*row*/, const Node& c) { return read(line, 0, c); });
    }
    const auto [first, limit] = chain_.seen_by_any(batch_, first_row_, plan_.rows);
    const Node skipped = simplify(first / plan_.depth);
    builder_.loop(maximum(ceil_div(limit, plan_.depth) - skipped, 0),
                  [&](const Node& number) { step(simplify((skipped + number) * plan_.depth), known); });

    for (const RowProducts::Sums& output : outputs_) products_.unpack(output);
    Results results;
    for (std::size_t i = 0; i < outputs_.size(); ++i)
      results.emplace_back(chain_.mixes[i].result, reader_of(outputs_[i].values));
    Epilogue(builder_, chain_.group, batch_, corner(chain_.row, first_row_, plan_.rows),
             corner(chain_.width, index(0), plan_.columns), products_.layout(plan_.columns), {})
        .write(results);
    return builder_.finish(chain_.name(), plan_.threads());
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes extents = extents_of(chain_.batch);
    extents.push_back(simplify(ceil_div(chain_.row[0], plan_.rows)));
    return extents;
  }

  void fetch(const Node& start) {
    operands_.streamed.fill(builder_, plan_.threads(), batch_, start);
    const Layout one_each{.slots = {{1, 1, 1}},
                          .threads = {{1, plan_.depth, 1}, {Digit::kReplicated, plan_.threads() / plan_.depth, 1}}};
    for (std::size_t i = 0; i < lines_.size(); ++i) {
      builder_.map(one_each, [&](const Node& r, const Node& c) {
        const Place at = corner(chain_.position, start, plan_.depth).moved(c);
        return write(lines_[i], r, c, place(operands_.sides.of_positions[i], batch_ + Places{at}));
      });
    }
  }

  void step(const Node& start, const Results& known) {
    builder_.emit(Op::Produce, {ring_, builder_.capture([&] { fetch(start); })});
    builder_.emit(Op::Consume, {ring_});
    for (std::size_t i = 0; i < dots_.size(); ++i) {
      const auto [a, b] = operands_.dots[i];
      products_.set_product(dots_[i], operands_.owned.list[a].factor(), operands_.streamed.list[b].factor());
      products_.unpack(dots_[i]);
    }
    weigh(builder_, chain_, weights_, known, batch_, first_row_, start);
    for (std::size_t i = 0; i < outputs_.size(); ++i) {
      // A mix sums over the positions, which a dot keeps.
      const Source& values = operands_.streamed.list[operands_.mixes[i]];
      products_.add_product(outputs_[i], products_.as_factor(weights_[i]), {values.tile, !values.staged.transposed()});
    }
    builder_.emit(Op::Release, {ring_});
  }

  const Chain& chain_;
  Operands operands_;
  const Plan& plan_;
  const MatrixRow& row_;
  Builder builder_;
  RowProducts products_;
  Places batch_;
  Node ring_;
  Node first_row_;
  Nodes lines_;  ///< A tile of one row for each load of a position alone.
  std::vector<RowProducts::Sums> dots_;
  Nodes weights_;
  std::vector<RowProducts::Sums> outputs_;
};

}  // namespace

std::optional<Tiled> chain_on_subgroups(const Chain& chain, const MatrixRow& row, const Target& target,
                                        const Planner& planner) {
  std::optional<Operands> operands = find_operands(chain, row, target);
  const Plans plans = operands ? plans_for(chain, *operands, row, target) : Plans();
  if (plans.empty()) return std::nullopt;
  const Plan plan = planner.choose(plans.front(), [&] { return Plans(plans); });
  return Tiled{.grid = Emitter(chain, *std::move(operands), plan, row).build(), .plan = plan};
}

}  // namespace pellucid::tile

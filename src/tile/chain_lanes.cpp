#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/chain.h"
#include "tile/row_lanes.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A lane owns a row. A step's dot products and then its weights lie in the same shared tiles.
class Emitter {
 public:
  Emitter(const Chain& chain, const Plan& plan)
      : chain_(chain),
        plan_(plan),
        type_(chain.mixes.front().result.dtype()),
        builder_(grid()),
        lanes_(builder_, plan, type_),
        batch_(builder_.places(chain.batch)),
        row_{chain.row, simplify(builder_.block().back() * plan.rows)} {}

  Node build() {
    for (const Chain::Dot& dot : chain_.dots) {
      owned_.push_back(lanes_.shared_lines(dot.range[0].max()));
      lanes_.load(owned_.back(), dot.range,
                  [&](const Place& at, const Node& c) { return place(dot.owned, batch_ + Places{row_.moved(c), at}); });
    }
    while (squares_.size() < std::max(chain_.dots.size(), chain_.mixes.size()))
      squares_.push_back(lanes_.shared_lines(plan_.depth));
    while (outputs_.size() < chain_.mixes.size()) {
      const Node& output = outputs_.emplace_back(lanes_.shared_lines(plan_.columns));
      lanes_.over_lines(index(output.as<TileInfo>().rows),
                        [&](const Node& i, const Node& c) { return write(output, i, c, constant(type_, 0)); });
    }

    const auto [first, limit] = chain_.seen_by_any(batch_, row_.coordinate, plan_.rows);
    const Node count = simplify(maximum(limit - first, 0));
    builder_.loop(ceil_div(count, plan_.depth), [&](const Node& number) {
      const Span span(count, plan_.depth, number);
      step(simplify(first + span.start), span.length);
    });

    lanes_.unload(outputs_, chain_.width, [&](const Place& width, const Node& c, const Nodes& values) {
      NodeMap<Node> results;
      for (std::size_t i = 0; i < values.size(); ++i) results.emplace(chain_.mixes[i].result, values[i]);
      return place(chain_.group, batch_ + Places{row_.moved(c), width}, results);
    });
    return builder_.finish(chain_.name(), plan_.threads());
  }

 private:
  [[nodiscard]] Nodes grid() const {
    Nodes blocks = extents_of(chain_.batch);
    blocks.push_back(ceil_div(chain_.row[0], plan_.rows));
    return blocks;
  }

  void step(const Node& start, const Node& length) {
    for (std::size_t i = 0; i < chain_.dots.size(); ++i) {
      const Chain::Dot& dot = chain_.dots[i];
      // A step may begin anywhere, so even whole pieces of it are clamped.
      const auto streamed = [&](const Place& at, const Node& e) {
        return place(dot.streamed,
                     batch_ + Places{{at.range, at.coordinate, Edge::Clamped}, {dot.range, e, Edge::Inside}});
      };
      lanes_.multiply(
          squares_[i], {chain_.position, start}, length,
          [&](const Node& /*line*/, const Node& /*column*/) { return constant(type_, 0); }, streamed, owned_[i],
          dot.range[0]);
    }
    const auto position = [&](const Node& i) { return Place{chain_.position, start + i, Edge::Clamped}; };
    lanes_.over_lines(length, [&](const Node& line, const Node& c) {
      NodeMap<Node> dots;
      for (std::size_t i = 0; i < chain_.dots.size(); ++i)
        dots.emplace(chain_.dots[i].result, read(squares_[i], line, c));
      Nodes stores;
      for (const Chain::Mix& mix : chain_.mixes) {
        const Node weight = place(mix.weight, batch_ + Places{row_.moved(c), position(line)}, dots);
        stores.push_back(
            write(squares_[stores.size()], line, c, chain_.masked(weight, batch_, row_.coordinate + c, start + line)));
      }
      return statement(Op::Group, stores);
    });
    for (std::size_t i = 0; i < chain_.mixes.size(); ++i) {
      const auto value = [&](const Place& width, const Node& line) {
        return place(chain_.mixes[i].value, batch_ + Places{position(line), width});
      };
      lanes_.multiply(
          outputs_[i], {chain_.width, index(0)}, chain_.width[0],
          [&](const Node& line, const Node& c) { return read(outputs_[i], line, c); }, value, squares_[i], length);
    }
  }

  const Chain& chain_;
  const Plan& plan_;
  DType type_;
  Builder builder_;
  RowLanes lanes_;
  Places batch_;
  Place row_;
  Nodes owned_;
  Nodes squares_;
  Nodes outputs_;
};

}  // namespace

Tiled chain_in_lanes(const Chain& chain, const Target& target, const Planner& planner) {
  const std::int64_t width = chain.width[0].max();
  std::int64_t elements = std::ssize(chain.mixes) * (width + 32);
  for (const Chain::Dot& dot : chain.dots) elements += dot.range[0].max() + 32;
  Plan usual = plan_row_lanes(chain.row[0], elements, chain.mixes.front().result.dtype(), target);
  usual.columns = static_cast<int>(width);
  const Plan plan = planner.choose(usual, [&] { return vary_row_lanes(usual); });
  return {.grid = Emitter(chain, plan).build(), .plan = plan};
}

}  // namespace pellucid::tile

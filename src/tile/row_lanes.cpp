#include "tile/row_lanes.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/target/tables.h"
#include "tile/contraction.h"

namespace pellucid::tile {

using namespace ir;

Plan plan_row_lanes(const Node& rows, std::int64_t elements, DType type, const Target& target) {
  const MatrixRow* found = scalar_row(target, type);
  if (found == nullptr)
    fail<ValueError>("attention needs {}, which {} does not have. Cast to float32", name_of(type), target.name);
  const MatrixRow& row = *found;
  Plan plan{.form = Form::QueryLanes, .instruction = row.name};
  if (target.max_threads == 1) {
    plan.vector = row.n;
    // Prompts are often short, so a length that is not known gets narrow blocks.
    const int most = rows.is(Op::Const) ? row.max_n / row.n : 2;
    plan.column_slots = static_cast<int>(std::clamp<std::int64_t>(divide_up(rows.max(), row.n), 1, most));
    plan.row_slots = std::min(row.m * row.max_n / row.n / plan.column_slots, 8);
    plan.depth = 96;
  } else {
    const std::int64_t room = target.local_bytes / 2 / (elements * size_of(type));
    plan.column_threads = power_of_two(rows.max(), 1, static_cast<int>(std::clamp<std::int64_t>(room, 1, 64)));
    plan.row_slots = 16;
    plan.depth = 32;
  }
  plan.rows = plan.vector * plan.column_slots * plan.column_threads;
  return plan;
}

Plans vary_row_lanes(const Plan& usual) {
  const int narrower = std::max(usual.column_slots / 2, 1);
  return vary(usual, {{&Plan::depth, {usual.depth / 2, usual.depth * 2}}, {&Plan::column_slots, {narrower}}},
              [](Plan& other) {
                other.rows = other.vector * other.column_slots * other.column_threads;
                return other.depth % other.row_slots == 0;
              });
}

RowLanes::RowLanes(Builder& builder, const Plan& plan, DType type)
    : builder_(builder), plan_(plan), type_(type), sums_(builder.registers(type, lines(plan.row_slots))) {}

Layout RowLanes::lines(int count) const {
  return {.slots = {{1, plan_.vector, 1}, {1, plan_.column_slots, plan_.vector}, {0, count, 1}},
          .threads = {{1, plan_.column_threads, 1}}};
}

Node RowLanes::shared_lines(std::int64_t count) {
  constexpr int kPadding = 48;  // Whole register tiles and whole squares fit in a multiple of this.
  const int unit = plan_.vector > 1 ? kPadding : plan_.row_slots;
  const int rows = static_cast<int>(round_up(count, unit));
  return builder_.shared(type_, rows, plan_.rows, row_major(rows, plan_.rows));
}

void RowLanes::over_lines(const Node& count, const MapBody& body) {
  builder_.loop(count, [&](const Node& i) {
    builder_.map(lines(1), [&](const Node& /*row*/, const Node& c) { return body(i, c); });
  });
}

/// Covers a range for all lanes in squares, which are turned in registers between memory's order and the tiles'.
void RowLanes::over_squares(const Node& range,
                            const std::function<void(const Layout&, const Place&, const Node&)>& body) {
  const Layout square{.slots = {{1, plan_.vector, 1}, {0, plan_.vector > 1 ? plan_.vector : 4, 1}},
                      .threads = lines(1).threads};
  builder_.loop(plan_.column_slots, [&](const Node& slot) {
    builder_.pieces(0, range[0], square.extent(0), Edge::Gated, false,
                    [&](const Node& first, Edge edge) { body(square, {range, first, edge}, slot * plan_.vector); });
  });
}

void RowLanes::load(const Node& tile, const Node& range, const std::function<Node(const Place&, const Node&)>& value) {
  over_squares(range, [&](const Layout& square, const Place& at, const Node& first) {
    const Node loaded = builder_.tabulate(type_, turned(square),
                                          [&](const Node& r, const Node& c) { return value(at.moved(r), first + c); });
    builder_.map(square, [&](const Node& r, const Node& c) {
      return write(tile, at.coordinate + r, first + c, read(loaded, r, c));
    });
  });
}

void RowLanes::unload(const Nodes& tiles, const Node& range,
                      const std::function<Node(const Place&, const Node&, const Nodes&)>& stores) {
  over_squares(range, [&](const Layout& square, const Place& at, const Node& first) {
    Nodes held;
    for (const Node& tile : tiles) {
      held.push_back(builder_.tabulate(
          type_, square, [&](const Node& r, const Node& c) { return read(tile, at.coordinate + r, first + c); }));
    }
    builder_.map(turned(square), [&](const Node& r, const Node& c) {
      Nodes values;
      for (const Node& tile : held) values.push_back(read(tile, r, c));
      return stores(at.moved(r), first + c, values);
    });
  });
}

void RowLanes::multiply(const Node& result, const Place& line, const Node& count, const MapBody& start,
                        const Factor& factor, const Node& tile, const Node& depth) {
  builder_.pieces(0, count, plan_.row_slots, Edge::Clamped, false, [&](const Node& first, Edge edge) {
    builder_.assign(sums_, [&](const Node& r, const Node& c) { return start(first + r, c); });
    const auto broadcast = [&](const Node& r, const Node& i) {
      return factor({line.range, line.coordinate + first + r, edge}, i);
    };
    multiply_in_registers(builder_, sums_, depth, broadcast,
                          [&](const Node& i, const Node& c) { return read(tile, i, c); });
    builder_.map(layout_of(sums_),
                 [&](const Node& r, const Node& c) { return write(result, first + r, c, read(sums_, r, c)); });
  });
}

}  // namespace pellucid::tile

#include <numeric>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/results.h"
#include "tile/row_products.h"
#include "tile/running_softmax.h"
#include "tile/staging.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// What a thread needs beside its tiles: fragments of the operands, addresses, and each row's peak and total.
constexpr int kOtherRegisters = 60;

struct Operands {
  StagedOperand q;
  StagedOperand k;
  StagedOperand v;
  int depth;  ///< Of a query and a key, padded to whole fragments, as is the width of a value.
  int width;
};

Plans plans_for(const Attention& attention, const Operands& operands, const MatrixRow& row, const Target& target) {
  const auto needs = [&](const Plan& plan) {
    const int step = operands.k.bytes(plan.depth, operands.depth) + operands.v.bytes(operands.width, plan.depth);
    return RowNeeds{.staged_bytes = operands.q.bytes(plan.rows, operands.depth) + plan.stages * step,
                    .narrowest = std::gcd(operands.depth, operands.width),
                    .sums = plan.depth + operands.width * (row.opaque ? 2 : 1),
                    .unpacks = 2,
                    .weights = 1,
                    .other_registers = kOtherRegisters};
  };
  const bool copied = target.async_copies && operands.k.is_plain() && operands.v.is_plain();
  return plans_for_rows({attention.batch, attention.query, operands.width, copied, needs}, row, target);
}

/// A block owns some queries, and each of its subgroups whole rows of their scores, so no softmax spans two subgroups.
Node emit(const Attention& attention, const Operands& operands, const Plan& plan, const MatrixRow& row) {
  const Node tiles = simplify(ceil_div(attention.query[0], plan.rows));
  Nodes grid = extents_of(attention.batch);
  grid.push_back(tiles);
  Builder builder(grid);
  const Places batch = builder.places(attention.batch);
  // Under a causal mask the last queries take longest, so they start first.
  const Node first_query = simplify(maximum(tiles - 1 - builder.block().back(), 0) * plan.rows);

  const Node ring = builder.ring(plan.stages);
  const Node q = operands.q.make_tile(builder, plan.rows, operands.depth);
  const Node k = operands.k.make_tile(builder, plan.depth, operands.depth, ring);
  const Node v = operands.v.make_tile(builder, operands.width, plan.depth, ring);
  RowProducts products(builder, row, plan);
  const RowProducts::Sums dots = products.sums(plan.depth);
  const RowProducts::Sums mixed = products.sums(operands.width);
  const Node& scores = dots.values;
  const Node weights = builder.registers(row.operand, layout_of(scores));
  // Opaque fragments cannot be rescaled row by row, so each step's product starts anew and is added to registers.
  const Node output = row.opaque ? builder.registers(row.accumulator, layout_of(mixed.values)) : mixed.values;
  RunningSoftmax softmax(builder, attention, scores);
  const MapBody rescaled = [&](const Node& r, const Node& c) { return softmax.rescaled(output, r, c); };

  operands.q.fill(builder, q, plan.threads(), batch, first_query, index(0));
  builder.fill(output, constant(row.accumulator, 0));
  softmax.start(batch, first_query);
  const Node keys = maximum(attention.limit_at(batch, first_query + (plan.rows - 1)), 0);
  builder.loop(ceil_div(keys, plan.depth), [&](const Node& step) {
    const Node first_key = simplify(step * plan.depth);
    builder.emit(Op::Produce, {ring, builder.capture([&] {
                                 operands.k.fill(builder, k, plan.threads(), batch, first_key, index(0));
                                 operands.v.fill(builder, v, plan.threads(), batch, index(0), first_key);
                               })});
    builder.emit(Op::Consume, {ring});
    products.set_product(dots, {q, operands.q.transposed()}, {k, operands.k.transposed()});
    products.unpack(dots);
    softmax.step(first_key);
    builder.assign(weights, [&](const Node& r, const Node& c) { return cast(read(scores, r, c), row.operand); });
    const Factor values{v, operands.v.transposed()};
    if (row.opaque) {
      products.set_product(mixed, products.as_factor(weights), values);
      products.unpack(mixed);
      builder.assign(output, [&](const Node& r, const Node& c) { return rescaled(r, c) + read(mixed.values, r, c); });
    } else {
      builder.assign(output, rescaled);
      products.add_product(mixed, products.as_factor(weights), values);
    }
    builder.emit(Op::Release, {ring});
  });
  softmax.finish();
  write_results(builder, attention.group, batch, corner(attention.query, first_query, plan.rows),
                corner(attention.width, index(0), operands.width), layout_of(output), attention.result, rescaled, {});
  return builder.finish(attention.name(), plan.threads());
}

}  // namespace

std::optional<MatrixRow> subgroup_streaming_row(const AttentionShape& shape, const Target& target) {
  return shape.queries.max() > 1 ? row_for_weights(shape.dtype, target) : std::nullopt;
}

std::optional<Tiled> stream_on_subgroups(const Attention& attention, const MatrixRow& row, const Target& target,
                                         const Planner& planner) {
  for (const Node& operand : {attention.q, attention.k, attention.v}) {
    if (storage_type(operand) != row.operand) return std::nullopt;
  }
  const int width = in_whole_fragments(attention.width, row);
  // A swizzle speeds up copies and takes registers. The queries are copied only once, and wide sums leave few to spare.
  const Operands operands{
      {attention.q, attention.query, attention.depth, target, Banking::Padded},
      {attention.k, attention.key, attention.depth, target},
      {attention.v, attention.width, attention.key, target, width > 64 ? Banking::Padded : Banking::Swizzled},
      in_whole_fragments(attention.depth, row),
      width};
  const Plans plans = plans_for(attention, operands, row, target);
  if (plans.empty()) return std::nullopt;
  const Plan plan = planner.choose(plans.front(), [&] { return Plans(plans); });
  return Tiled{.grid = emit(attention, operands, plan, row), .plan = plan};
}

}  // namespace pellucid::tile

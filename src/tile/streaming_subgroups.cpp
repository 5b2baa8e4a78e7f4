#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "pellucid/target/tables.h"
#include "symbolic/coordinates.h"
#include "tile/results.h"
#include "tile/running_softmax.h"
#include "tile/staging.h"
#include "tile/unit_walk.h"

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

/// Every plan that fits, best first. A subgroup with two rows of fragments loads each key half as often.
Plans plans_for(const Attention& attention, const Operands& operands, const MatrixRow& row, const Target& target) {
  const bool copied = target.async_copies && operands.k.is_plain() && operands.v.is_plain();
  Plans plans;
  for (const auto& [subgroups, slots] : {std::pair(4, 2), {8, 1}, {4, 1}, {2, 1}}) {
    for (const int keys : {64, 32, 128, 16}) {
      const Plan plan{.form = Form::MatrixUnit,
                      .instruction = row.name,
                      .rows = subgroups * slots * row.m,
                      .columns = operands.width,
                      .depth = keys,
                      .row_threads = subgroups,
                      .column_threads = row.threads,
                      .row_slots = slots,
                      .stages = copied ? 2 : 1};
      const int bytes = operands.q.bytes(plan.rows, operands.depth) +
                        plan.stages * (operands.k.bytes(keys, operands.depth) + operands.v.bytes(operands.width, keys));
      const int sums = plan.rows * (keys + operands.width) / plan.threads();
      if (bytes + kAlignmentBytes <= target.local_bytes && sums + kOtherRegisters <= target.registers)
        plans.push_back(plan);
    }
  }
  return ranked_for_subgroups(plans, attention.batch, attention.query, row, target);
}

/// A block owns some queries, and each of its subgroups whole rows of their scores, so softmax needs no shared memory
/// and the weights go from one product to the next in registers.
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
  const auto held = [&](DType dtype, int columns) {
    return builder.registers(dtype, subgroups_layout(row, plan.rows, columns, plan.row_threads, 1));
  };
  const Node scores = held(row.accumulator, plan.depth);
  const Node weights = held(row.operand, plan.depth);
  const Node output = held(row.accumulator, operands.width);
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
    builder.emit(
        Op::Mma, {scores, q, k, boolean(false)},
        MmaInfo{row.name, plan.rows, plan.depth, operands.depth, operands.q.transposed(), operands.k.transposed()});
    softmax.step(first_key);
    builder.assign(weights, [&](const Node& r, const Node& c) { return cast(read(scores, r, c), row.operand); });
    builder.assign(output, rescaled);
    builder.emit(Op::Mma, {output, weights, v, boolean(true)},
                 MmaInfo{row.name, plan.rows, operands.width, plan.depth, false, operands.v.transposed()});
    builder.emit(Op::Release, {ring});
  });
  softmax.finish();
  write_results(builder, attention.group, batch, corner(attention.query, first_query, plan.rows),
                corner(attention.width, index(0), operands.width), layout_of(output), attention.result, rescaled, {});
  return builder.finish(attention.name(), plan.threads());
}

}  // namespace

std::optional<MatrixRow> subgroup_streaming_row(const AttentionShape& shape, const Target& target) {
  return shape.queries.max() > 1 ? row_for_held_weights(shape.dtype, target) : std::nullopt;
}

std::optional<Tiled> stream_on_subgroups(const Attention& attention, const MatrixRow& row, const Target& target,
                                         const Planner& planner) {
  for (const Node& operand : {attention.q, attention.k, attention.v}) {
    if (storage_type(operand) != row.operand) return std::nullopt;
  }
  const Operands operands{{attention.q, attention.query, attention.depth, target},
                          {attention.k, attention.key, attention.depth, target},
                          {attention.v, attention.width, attention.key, target},
                          padded(attention.depth, row.k),
                          padded(attention.width, row.k)};
  const Plans plans = plans_for(attention, operands, row, target);
  if (plans.empty()) return std::nullopt;
  const Plan plan = planner.choose(plans.front(), [&] { return Plans(plans); });
  return Tiled{.grid = emit(attention, operands, plan, row), .plan = plan};
}

}  // namespace pellucid::tile

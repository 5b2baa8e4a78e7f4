#pragma once

#include <optional>

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

namespace pellucid::tile {

struct AttentionShape {
  DType dtype = DType::Float32;  ///< As the operands are stored.
  Node queries;
  Node keys;
  Node depth;  ///< Of a query and a key.
  Node width;  ///< Of a value.
};

/// That of a Call of attention, or of one of its gradients.
AttentionShape attention_shape(const ir::Node& call);

/// Why the family cannot take an attention, which then runs as its definition.
std::optional<Decision> refuse_streaming(const AttentionShape& shape);

/// The row of group scope that the family uses if the copy engine can reach the operands, or null.
const MatrixRow* streaming_row(const AttentionShape& shape, const Target& target);

/// The row of subgroup scope that it uses otherwise, if any.
std::optional<MatrixRow> subgroup_streaming_row(const AttentionShape& shape, const Target& target);

/// A kernel around an Attend: `group` with `result` standing for the sum over keys of softmax(score) * v.
struct Attention {
  Nodes batch;
  Node query;
  Node key;
  Node depth;
  Node width;

  Node q;
  Node k;
  Node v;
  Node dot;    ///< Stands for the sum over depth of q * k.
  Node score;  ///< Without the conditions that became `key_limit`.
  /// A query sees only the keys below this, which does not fall as queries go on, and is at most their number.
  Node key_limit;
  Node result;
  Node group;
  /// Null, or the stores of each query, in which these stand for its highest score and its sum of exp(score - peak).
  Node statistics;
  Node peak;
  Node total;
  bool blind_is_nan = false;  ///< Of a query whose scores are all -inf, the result is NaN and not 0.

  /// What a query's weighted sum of values is multiplied by, given the sum of its weights.
  [[nodiscard]] Node share_of(const Node& weights) const;
  [[nodiscard]] Node limit_at(const Places& places, const Node& query_number) const;
  [[nodiscard]] std::string name() const;
};

/// Tiles a kernel around an Attend, or around the statistics of its scores, or both. It never stores the scores, and
/// skips keys that a mask such as the causal one hides from a whole block.
Tiled stream(const Node& kernel, const Target& target, const Planner& planner);

/// The programs of the family. The first gives nothing if the copy engine cannot reach an operand.
std::optional<Tiled> stream_on_unit(const Attention& attention, const MatrixRow& row, const Target& target,
                                    const Planner& planner);
/// Gives nothing unless every operand is stored in the row's type, and a plan fits the target.
std::optional<Tiled> stream_on_subgroups(const Attention& attention, const MatrixRow& row, const Target& target,
                                         const Planner& planner);
Tiled stream_query_lanes(const Attention& attention, const Target& target, const Planner& planner);
Tiled stream_single_query(const Attention& attention, const Target& target, const Planner& planner);

/// Runs the stores of the statistics, if any. The register tiles hold a value for each query from `query` on, in one
/// row or one column. `peak` is held times `factor`.
void write_statistics(Builder& builder, const Attention& attention, const Places& batch, const Place& query,
                      const Node& peak, const Node& total, double factor = 1);

Node minus_infinity(DType dtype);
/// What scores are lowered by before exp: their maximum, or 0 while every one has been -inf.
Node safe_peak(const Node& peak);

}  // namespace pellucid::tile

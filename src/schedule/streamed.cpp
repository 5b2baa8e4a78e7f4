#include "schedule/streamed.h"

#include <limits>

#include "ops/attention.h"
#include "pellucid/ir/build.h"
#include "tile/streaming.h"

namespace pellucid::schedule {
namespace {

using namespace ir;
using ops::Streamed;

enum Position : std::uint8_t { kQ, kK, kV, kKeep, kBias, kScale, kSlope, kShift, kShare, kExpected, kMixed };

Streamed kind_of(const Node& call) { return ops::streamed_kind(call).value_or(Streamed::Output); }

bool has_fill(const Node& call) { return call.size() == ops::kFillSource + 1; }

bool owns_keys(const Node& call) { return kind_of(call) >= Streamed::KeyGradient; }

Node reduced(Op op, const Node& value, const Node& range) {
  return {Op::Reduce, value.type(), {value, range}, ReduceInfo{op, {}}};
}

Node gradient(const Node& call, const Nodes& in, const Node& product, const Nodes& ranges) {
  Node weight = ops::attention_probability(product, boolean(true), in[kBias], in[kScale], in[kShift], in[kShare],
                                           call[1].dtype());
  if (kind_of(call) != Streamed::ValueGradient)
    weight = weight * (reduced(Op::Add, in[kSlope] * in[kV], ranges[2]) - in[kExpected]);
  return reduced(Op::Add, where(in[kKeep], weight, constant(weight.dtype(), 0)) * in[kMixed], ranges[0]);
}

}  // namespace

Nodes streamed_ranges(const Node& call, int first_id) {
  const Node& streamed = call[1 + (owns_keys(call) ? kQ : kK)];
  return {range(first_id, streamed.shape()[call.rank() - 2]), range(first_id + 1, call[1 + kK].shape().back()),
          range(first_id + 2, call[1 + kV].shape().back())};
}

std::vector<Nodes> streamed_coordinates(const Node& call, const Nodes& coordinates, const Nodes& ranges) {
  const Node& own = coordinates[coordinates.size() - 2];
  const Node& query = owns_keys(call) ? ranges[0] : own;
  const Node& key = owns_keys(call) ? own : ranges[0];
  const auto at = [&](const Node& row, const Node& column) {
    Nodes result = coordinates;
    result[result.size() - 2] = row;
    result.back() = column;
    return result;
  };
  const bool backward = is_gradient(kind_of(call));
  std::vector<Nodes> all{at(query, ranges[1]), at(key, ranges[1]), at(key, backward ? ranges[2] : coordinates.back())};
  all.insert(all.end(), has_fill(call) ? 4 : 3, at(query, key));
  if (!backward) return all;
  all.push_back(at(query, ranges[2]));
  all.insert(all.end(), 3, at(query, index(0)));
  all.push_back(at(ranges[0], coordinates.back()));
  return all;
}

Node streamed_value(const Node& call, const Nodes& operands, const Nodes& ranges) {
  const Streamed kind = kind_of(call);
  const Node product = reduced(Op::Add, operands[kQ] * operands[kK], ranges[1]);
  if (is_gradient(kind)) return gradient(call, operands, product, ranges);
  const Node score = ops::attention_score(product, operands[kKeep], operands[kBias], operands[kScale],
                                          has_fill(call) ? operands.back() : Node());
  if (kind == Streamed::Output) {
    const Argument if_blind = has_fill(call) ? Argument(std::numeric_limits<double>::quiet_NaN()) : Argument();
    return {Op::Attend, score.type(), {score, operands[kV], ranges[0]}, if_blind};
  }
  const Node peak = reduced(Op::Max, score, ranges[0]);
  return kind == Streamed::Peak ? peak : reduced(Op::Add, apply(Op::Exp, {score - tile::safe_peak(peak)}), ranges[0]);
}

std::string streamed_kernel(const Node& call) { return is_gradient(kind_of(call)) ? "chain" : "attention"; }

}  // namespace pellucid::schedule

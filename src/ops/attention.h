#pragma once

#include <optional>

#include "ops/promotion.h"

/// Attention and its gradients, as Calls that a schedule family computes without storing the scores.
namespace pellucid::ops {

/// Each is Call(definition, q, k, v, keep, bias, scale), whose q, k and v have one type and one batch shape. A gradient
/// has five more sources: the gradient of the output, each query's shift, share and expected slope, and the rows that
/// its weights mix. Any other may have one more, the `fill` of `softmax_attention`.
enum class Streamed : std::uint8_t {
  Output,
  Peak,           ///< Of each query: its highest score.
  Total,          ///< Of each query: the sum of exp(score - peak), or 0 without keys.
  QueryGradient,  ///< Before scaling, as is the next.
  KeyGradient,
  ValueGradient,
};

inline constexpr int kFillSource = 7;
inline constexpr int kShiftSource = 8;

std::string_view call_name(Streamed kind);
std::optional<Streamed> streamed_kind(const Node& node);
constexpr bool is_gradient(Streamed kind) { return kind >= Streamed::QueryGradient; }

/// Narrows an Output. The mask and the scale may be null.
Node attention(const Node& q, const Node& k, const Node& v, const Node& mask, bool causal, const Node& scale);

/// softmax(where(keep, q @ k.mT * scale + bias, fill)) @ v, as an Output that is not narrowed and has no gradient. It
/// is NaN for a query whose scores are all -inf. `keep`, `bias` and `fill` broadcast to the scores.
Node softmax_attention(const Node& q, const Node& k, const Node& v, const Node& keep, const Node& bias,
                       const Node& scale, const Node& fill);

struct AttentionStatistics {
  Node peak;
  Node total;
};

/// The Peak and the Total that go with a result of `attention`, in its shape without the last axis.
AttentionStatistics attention_statistics(const Node& result);

/// That result with `output` for its value. Its Output becomes Call{"known_attention"}(output, the Output's operands,
/// peak, total), whose gradients are those of the Output.
Node known_attention(const Node& result, const Node& output, const AttentionStatistics& known);

/// What each source of an Output gets when it has the gradient `seed`. That of the scale is still to be summed.
Nodes attention_gradients(const Node& call, const Node& seed);

/// The same value as that of one Output, from attention over shares of its keys. `operands` are an Output's, with a
/// first axis for the shares.
Node attention_in_shares(const Nodes& operands);

// ---- What the definitions compute from the product of a query and a key. Kernels do the same with elements.

/// A null `fill` is -inf.
Node attention_score(const Node& product, const Node& keep, const Node& bias, const Node& scale, const Node& fill = {});
Node attention_probability(const Node& product, const Node& keep, const Node& bias, const Node& scale,
                           const Node& shift, const Node& share, DType stored);

}  // namespace pellucid::ops

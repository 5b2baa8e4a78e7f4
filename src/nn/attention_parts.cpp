#include "pellucid/nn/attention_parts.h"

#include "ops/attention.h"
#include "tensor/builder.h"

namespace pellucid::nn {
namespace {

ir::Node attend(Builder& builder, const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  const ir::Nodes in{builder.node(q), builder.node(k), builder.node(v), builder.optional(options.mask),
                     options.scale.defined() ? builder.value(options.scale).node : ir::Node()};
  return ops::attention(autocast_operand(in[0]), autocast_operand(in[1]), autocast_operand(in[2]), in[3],
                        options.causal, in[4]);
}

}  // namespace

Tensor attention(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  Builder builder("attention");
  return builder.tensor(attend(builder, q, k, v, options));
}

AttentionParts attention_parts(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options) {
  Builder builder("attention");
  const ir::Node output = attend(builder, q, k, v, options);
  const auto [peak, total] = ops::attention_statistics(output);
  return {builder.tensor(output), builder.tensor(peak), builder.tensor(total)};
}

Tensor known_attention(const AttentionParts& known, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionOptions& options) {
  Builder builder("attention");
  const ir::Nodes in{attend(builder, q, k, v, options), builder.node(known.output), builder.node(known.peak),
                     builder.node(known.total)};
  return builder.tensor(ops::known_attention(in[0], in[1], {in[2], in[3]}));
}

}  // namespace pellucid::nn

#include "pellucid/nn/functions.h"

#include "base/fail.h"
#include "ops/contraction.h"
#include "ops/neural.h"
#include "ops/reduce.h"
#include "pellucid/tensor/gradients.h"
#include "pellucid/tensor/random.h"
#include "tensor/builder.h"

namespace pellucid::nn {
namespace {

using ir::Node;
using ir::Nodes;

Tensor activation(std::string_view op, const Tensor& x, Node (*definition)(const Node&, DType)) {
  return map_elements(op, ops::Domain::Float, {&x},
                      [=](const Nodes& in, DType stored) { return definition(in[0], stored); });
}

}  // namespace

Tensor relu(const Tensor& x) {
  return map_elements("relu", ops::Domain::Numeric, {&x},
                      [](const Nodes& in, DType /*stored*/) { return ir::maximum(in[0], 0); });
}

Tensor sigmoid(const Tensor& x) { return activation("sigmoid", x, ops::sigmoid); }

Tensor silu(const Tensor& x) { return activation("silu", x, ops::silu); }

Tensor softplus(const Tensor& x) {
  return activation("softplus", x, [](const Node& node, DType /*stored*/) { return ops::softplus(node); });
}

Tensor gelu(const Tensor& x, GeluOptions options) {
  return activation("gelu", x, options.approximate == Approximate::Tanh ? ops::gelu_tanh : ops::gelu);
}

Tensor softmax(const Tensor& x, AxisOption<-1> options) {
  return map_node("softmax", x, [&](const Node& node) { return ops::softmax(node, options.axis); });
}

Tensor log_softmax(const Tensor& x, AxisOption<-1> options) {
  return map_node("log_softmax", x, [&](const Node& node) { return ops::log_softmax(node, options.axis); });
}

Tensor linear(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  Builder builder("linear");
  const Nodes in{builder.node(x), builder.node(weight), builder.optional(bias)};
  return builder.tensor(ops::linear(autocast_operand(in[0]), autocast_operand(in[1]), autocast_operand(in[2])));
}

Tensor embedding(const Tensor& ids, const Tensor& weight) {
  Builder builder("embedding");
  const Nodes in{builder.node(ids), builder.node(weight)};
  return builder.tensor(ops::embedding(in[0], in[1]));
}

Tensor layer_norm(const Tensor& x, const Tensor& weight, const Tensor& bias, double eps) {
  Builder builder("layer_norm");
  const Nodes in{builder.node(x), builder.optional(weight), builder.optional(bias)};
  return builder.tensor(ops::layer_norm(in[0], in[1], in[2], eps));
}

Tensor rms_norm(const Tensor& x, const Tensor& weight, double eps) {
  Builder builder("rms_norm");
  const Nodes in{builder.node(x), builder.optional(weight)};
  return builder.tensor(ops::rms_norm(in[0], in[1], eps));
}

Tensor dropout(const Tensor& x, double p, bool training) {
  if (!(p >= 0 && p <= 1)) fail<ValueError>("dropout: the probability {} is not in [0, 1]", p);
  if (!training || p == 0) return x;
  Builder builder("dropout");
  const Nodes in{builder.node(x), builder.node(random::uniform(x.shape(), {.device = x.device()}))};
  return builder.tensor(ops::dropout(in[0], in[1], p));
}

Tensor cross_entropy(const Tensor& logits, const Tensor& targets, const CrossEntropyOptions& options) {
  Builder builder("cross_entropy");
  const Nodes in{builder.node(logits), builder.node(targets)};
  const ops::Losses losses = ops::cross_entropy(in[0], in[1], options.ignore_index, options.label_smoothing);
  const auto total = [](const Node& x) { return ops::accumulate("cross_entropy", ir::Op::Add, x, {}, {}); };
  Node loss = options.reduction == Reduction::None ? losses.each : total(losses.each);
  if (options.reduction == Reduction::Mean) loss = loss / total(losses.counted);
  return builder.tensor(current_autocast() ? loss : ops::convert(loss, ops::float_type(in[0].dtype())));
}

}  // namespace pellucid::nn

#include <algorithm>
#include <cmath>

#include "onnx/operator.h"

/// RNN, GRU and LSTM. Each runs as a node that prepares all steps, a Loop, and a node that orders the results.
namespace pellucid::onnx {
namespace {

/// The layer's inputs. A step takes the same, with the projected input and its own state, and then its number.
enum Input : std::uint8_t { kX, kWeight, kRecurrence, kBias, kLengths, kState, kCell, kPeepholes, kStep };

/// Applies one of a recurrent layer's activations. Each takes the next alpha and beta of the lists, if it has them.
Tensor activation(const Call& c, const Tensor& x, std::size_t position, const char* otherwise) {
  const auto names = c.has_attribute("activations") ? c.attribute("activations").texts
                                                    : std::vector<std::string>(position + 1, otherwise);
  if (position >= names.size()) fail<ValueError>("it has too few activations");
  Node node{.type = names[position], .opset = c.node.opset};
  const auto pass_on = [&](const std::string& parameter, std::initializer_list<std::string_view> takers) {
    const auto takes = [&](const std::string& name) { return std::ranges::count(takers, name) != 0; };
    const std::string list = "activation_" + parameter;
    const auto taken = std::ranges::count_if(std::span(names).first(position), takes);
    if (takes(node.type) && c.has_attribute(list) && taken < std::ssize(c.attribute(list).reals))
      node.attributes[parameter].reals = {c.attribute(list).reals[taken]};
  };
  pass_on("alpha", {"Affine", "Elu", "HardSigmoid", "LeakyRelu", "ScaledTanh", "ThresholdedRelu"});
  pass_on("beta", {"Affine", "HardSigmoid", "ScaledTanh"});
  const Value input{x};
  const Call call{node, c.device, {&input}};
  if (node.type == "Affine") return x * call.real("alpha", 1) + call.real("beta", 0);
  if (node.type == "ScaledTanh") return call.real("alpha", 1) * tanh(x * call.real("beta", 1));
  return find_operator(node.type)->one(call);
}

/// One direction of a recurrent layer.
struct Direction {
  const Call& call;
  std::size_t index = 0;
  Tensor recurrence;  ///< [gates * hidden, hidden]
  Tensor bias;        ///< Of the recurrence.

  /// Applies activation `i` of the `count` that each direction has.
  [[nodiscard]] Tensor activate(const Tensor& x, std::size_t i, std::size_t count, const char* otherwise) const {
    return activation(call, x, index * count + i, otherwise);
  }

  /// The same for a gate, whose input `clip` bounds.
  [[nodiscard]] Tensor gate(const Tensor& x, std::size_t i, std::size_t count, const char* otherwise) const {
    const double bound = call.real("clip", HUGE_VAL);
    return activate(call.has_attribute("clip") ? clip(x, -bound, bound) : x, i, count, otherwise);
  }

  [[nodiscard]] Tensors recur(const Tensor& hidden, int gates) const {
    return split(nn::linear(hidden, recurrence, bias), gates, {1});
  }
};

/// Each takes the input's part of each gate and the state, and gives the next state.
Tensors rnn_step(const Direction& d, const Tensors& x, const Tensors& state) {
  return {d.gate(x[0] + d.recur(state[0], 1)[0], 0, 1, "Tanh")};
}

Tensors gru_step(const Direction& d, const Tensors& x, const Tensors& state) {
  const Tensors h = d.recur(state[0], 3);
  const Tensor update = d.gate(x[0] + h[0], 0, 2, "Sigmoid");
  const Tensor reset = d.gate(x[1] + h[1], 0, 2, "Sigmoid");
  const Tensor kept = d.call.flag("linear_before_reset") ? reset * h[2] : d.recur(reset * state[0], 3)[2];
  return {(1 - update) * d.gate(x[2] + kept, 1, 2, "Tanh") + update * state[0]};
}

Tensors lstm_step(const Direction& d, const Tensors& x, const Tensors& state) {
  const Tensors h = d.recur(state[0], 4);
  const auto gate = [&](int i, const Tensor& cell) {
    return d.gate(d.call.has(kPeepholes) ? x[i] + h[i] + split(d.call[kPeepholes][d.index], 3)[i] * cell : x[i] + h[i],
                  0, 3, "Sigmoid");
  };
  const Tensor input = gate(0, state[1]);
  const Tensor forget = d.call.flag("input_forget") ? 1 - input : gate(2, state[1]);
  const Tensor cell = forget * state[1] + input * d.gate(x[3] + h[3], 1, 3, "Tanh");
  return {gate(1, cell) * d.activate(cell, 2, 3, "Tanh"), cell};
}

int gates_of(const Node& layer) { return layer.type == "LSTM" ? 4 : layer.type == "GRU" ? 3 : 1; }
int states_of(const Node& layer) { return layer.type == "LSTM" ? 2 : 1; }
int directions_of(const Call& c) { return c.text("direction") == "bidirectional" ? 2 : 1; }
bool is_backwards(const Call& c, int direction) { return direction == 1 || c.text("direction") == "reverse"; }

/// Between the layer's layout and one whose batch is the second axis.
Tensor turned(const Call& c, const Tensor& x) { return c.flag("layout") ? swapaxes(x, 0, 1) : x; }

/// The input's part of the gates as [time, batch, directions, gates * hidden], and then the first state.
Tensors start(const Call& c) {
  const Tensor x = turned(c, c[kX]);
  const Shape weight = c[kWeight].shape();
  if (x.ndim() != 3 || weight.size() != 3 || weight[0] != directions_of(c))
    fail<ValueError>("needs an input of three axes, and a weight for each direction");
  const Size outputs = weight[0] * weight[1];
  const Tensor bias = c.has(kBias) ? reshape(split(c[kBias], 2, {1})[0], {outputs}) : Tensor();
  const Tensor projected = nn::linear(x, reshape(c[kWeight], {outputs, weight[2]}), bias);
  Tensors results{reshape(projected, {x.shape(0), x.shape(1), weight[0], weight[1]})};
  for (int i = 0; i < states_of(c.node); ++i) {
    const Shape shape{weight[0], x.shape(1), c[kRecurrence].shape(2)};
    results.push_back(c.has(kState + i) ? turned(c, c[kState + i]) : zeros(shape, {x.dtype()}));
  }
  return results;
}

/// The next state and then the output, each as [directions, batch, hidden].
Tensors step(const Call& c) {
  const auto cell = c.node.type == "LSTM" ? lstm_step : c.node.type == "GRU" ? gru_step : rnn_step;
  const int states = states_of(c.node);
  std::vector<Tensors> parts(states + 1);
  for (int i = 0; i < directions_of(c); ++i) {
    const Size time = is_backwards(c, i) ? c[kX].shape(0) - 1 - c.size_in(kStep) : c.size_in(kStep);
    const Direction layer{c, static_cast<std::size_t>(i), c[kRecurrence][i],
                          c.has(kBias) ? split(c[kBias][i], 2)[1] : Tensor()};
    Tensors state;
    for (int j = 0; j < states; ++j) state.push_back(c[kState + j][i]);
    const Tensor row = squeeze(slice_along(c[kX], 0, {time, time + 1}), 0);
    const Tensors next = cell(layer, split(row[{Slice{}, i}], gates_of(c.node), {1}), state);
    const auto within = [&](const Tensor& inside, const Tensor& past_end) {
      return c.has(kLengths) ? where(expand_dims(c[kLengths], 1) > time, inside, past_end) : inside;
    };
    for (int j = 0; j < states; ++j) parts[j].push_back(within(next[j], state[j]));
    parts.back().push_back(within(next[0], 0));
  }
  Tensors results;
  for (const Tensors& part : parts) results.push_back(stack(part));
  return results;
}

/// From the loop's results to the layer's.
Tensors finish(const Call& c) {
  const int states = states_of(c.node);
  Tensors outputs;
  for (int i = 0; i < directions_of(c); ++i) {
    const Tensor y = c[states][{Slice{}, i}];
    outputs.push_back(is_backwards(c, i) ? flip(y, 0) : y);
  }
  Tensors results{c.flag("layout") ? moveaxis(stack(outputs, {1}), 2, 0) : stack(outputs, {1})};
  for (int i = 0; i < states; ++i) results.push_back(turned(c, c[i]));
  return results;
}

#define PELLUCID_RECURRENT                                                                                          \
  "activation_alpha activation_beta activations=Affine|Elu|HardSigmoid|LeakyRelu|Relu|ScaledTanh|Sigmoid|Softplus|" \
  "Softsign|Tanh|ThresholdedRelu clip direction=bidirectional|forward|reverse hidden_size layout "

constexpr Operator kOperators[] = {
    {"GRU", PELLUCID_RECURRENT "linear_before_reset", start},
    {"LSTM", PELLUCID_RECURRENT "input_forget", start},
    {"RNN", PELLUCID_RECURRENT, start},
};

#undef PELLUCID_RECURRENT

constexpr Operator kStepOperator{"", "", step};
constexpr Operator kFinishOperator{"", "", finish};

}  // namespace

Operators recurrent_operators() { return kOperators; }

std::vector<Node> as_loop(Node layer, const std::string& suffix) {
  using Names = std::vector<std::string>;
  const auto named = [&](const std::string& role) { return role + suffix; };
  const auto state = [&](const std::string& role) {
    Names names{named(role + " state"), named(role + " cell")};
    names.resize(states_of(layer));
    return names;
  };
  const auto joined = [](Names a, const Names& b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
  };
  const auto part = [&](const Operator* definition, Names inputs, Names outputs) {
    return Node{layer.type,         layer.name,       layer.opset, std::move(inputs),
                std::move(outputs), layer.attributes, definition};
  };
  if (layer.name.empty()) layer.name = layer.type;
  layer.inputs.resize(kStep);

  Names step_inputs = joined(layer.inputs, {named("step")});
  step_inputs[kX] = named("projection");
  step_inputs[kWeight].clear();
  std::ranges::copy(state("old"), step_inputs.begin() + kState);
  const Names step_outputs = joined(state("new"), {named("output")});
  auto body = std::make_shared<Graph>();
  for (const std::string& name : joined({named("step"), named("going")}, state("old"))) body->inputs.push_back({name});
  for (const std::string& name : joined({named("going")}, step_outputs)) body->outputs.push_back({name});
  body->nodes = {part(&kStepOperator, step_inputs, step_outputs)};

  const Names results = joined(state("last"), {named("outputs")});
  return {part(layer.definition, layer.inputs, joined({named("projection")}, state("first"))),
          {"Shape",
           layer.name,
           layer.opset,
           {named("projection")},
           {named("length")},
           {{"end", {.integers = {1}}}},
           find_operator("Shape")},
          {"Loop",
           layer.name,
           layer.opset,
           joined({named("length"), ""}, state("first")),
           results,
           {{"body", {.graph = body}}},
           find_operator("Loop")},
          part(&kFinishOperator, results, layer.outputs)};
}

}  // namespace pellucid::onnx

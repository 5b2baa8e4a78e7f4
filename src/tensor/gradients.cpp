#include "pellucid/tensor/gradients.h"

#include "base/fail.h"
#include "grad/backward.h"
#include "grad/checkpoint.h"
#include "ops/calls.h"
#include "ops/collectives.h"
#include "pellucid/device/group.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;

thread_local std::optional<DType> autocast_type;

/// The custom rules of a thread's outermost differentiation, which live as long as it does.
class CustomRules {
 public:
  CustomRules() {
    if (current == nullptr) current = this;
  }
  CustomRules(const CustomRules&) = delete;
  CustomRules& operator=(const CustomRules&) = delete;
  ~CustomRules() {
    if (current == this) current = nullptr;
  }

  static std::int64_t add(GradientRule rule) {
    static std::atomic<std::int64_t> count{0};
    return current->rules_.emplace(count++, std::move(rule)).first->first;
  }

  /// `origin` gives the rule's tensors their device and policy.
  static Nodes apply(const Builder& origin, const Node& call, const Node& seed) {
    Tensors inputs;
    for (const Node& input : std::span(call.sources()).subspan(2)) inputs.push_back(origin.tensor(input));
    const Tensors given = current->rules_.at(call[1].number())(inputs, origin.tensor(call), origin.tensor(seed));
    if (given.size() != inputs.size()) {
      fail<ValueError>("custom_gradient: the rule gave {} gradients for {} inputs", given.size(), inputs.size());
    }
    Nodes gradients(2);
    for (std::size_t i = 0; i < given.size(); ++i) {
      if (given[i].defined() && given[i].shape() != inputs[i].shape()) {
        fail<ValueError>("custom_gradient: input {} has the shape {}, but its gradient has {}", i,
                         to_string(inputs[i].shape()), to_string(given[i].shape()));
      }
      gradients.push_back(given[i].defined() ? ops::convert(given[i].node(), inputs[i].dtype()) : Node());
    }
    return gradients;
  }

 private:
  static inline thread_local CustomRules* current = nullptr;

  std::unordered_map<std::int64_t, GradientRule> rules_;
};

Differentiated build(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs) {
  if (is_eager()) ops::restart_turns();
  const ops::Differentiating differentiating;
  const CustomRules rules;
  Tensors marked;
  Nodes variables;
  for (const Tensor& input : inputs) {
    if (!is_float(input.dtype())) {
      fail<TypeError>("grad: only floats have gradients, and an input is {}", name_of(input.dtype()));
    }
    variables.push_back(marked.emplace_back(map_node("grad", input, gradient::variable)).node());
  }
  Differentiated result{.values = function(marked)};
  if (result.values.empty()) fail<ValueError>("grad: the function returned nothing");
  Builder origin("grad");
  const Node output = origin.node(result.values.front());
  if (!is_float(output.dtype()))
    fail<TypeError>("grad: the function must return a float, not {}", name_of(output.dtype()));
  if (output.rank() != 0) {
    fail<ValueError>("grad: the function must return one number, not the shape {}. Take its sum or mean.",
                     ops::describe(output.shape()));
  }
  const Nodes gradients = gradient::gradients(
      output, variables, [&](const Node& call, const Node& seed) { return CustomRules::apply(origin, call, seed); });
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    Builder builder = origin;
    const Node input = builder.value(inputs[i]).node;
    const Device* own = Cell::of(inputs[i]).read().device;
    const bool shared_out = own != nullptr && is_group(*own);
    result.gradients.push_back(builder.tensor(shared_out ? ops::placed_like(gradients[i], input) : gradients[i]));
  }
  return result;
}

}  // namespace

Differentiated differentiate(const std::function<Tensors(const Tensors&)>& function, const Tensors& inputs,
                             DifferentiateOptions options) {
  Differentiated result = build(function, inputs);
  if (!options.values) result.values.clear();
  if (!is_eager()) return result;
  std::vector<Cell*> cells;
  for (const Tensors* tensors : {&result.values, &result.gradients}) {
    for (const Tensor& tensor : *tensors) cells.push_back(&Cell::of(tensor));
  }
  evaluate(cells);
  return result;
}

std::function<Tensor(const Tensor&)> grad(std::function<Tensor(const Tensor&)> function) {
  return [function = std::move(function)](const Tensor& x) {
    return differentiate([&](const Tensors& in) { return Tensors{function(in[0])}; }, {x}, {.values = false})
        .gradients[0];
  };
}

std::function<std::pair<Tensor, Tensor>(const Tensor&)> value_and_grad(std::function<Tensor(const Tensor&)> function) {
  return [function = std::move(function)](const Tensor& x) {
    const Differentiated result = differentiate([&](const Tensors& in) { return Tensors{function(in[0])}; }, {x});
    return std::pair(result.values[0], result.gradients[0]);
  };
}

Tensor stop_gradient(const Tensor& x) {
  return ops::is_differentiating() && !x.is_number() ? map_node("stop_gradient", x, ops::detached) : x;
}

std::function<Tensor(const Tensors&)> custom_gradient(std::function<Tensor(const Tensors&)> function,
                                                      GradientRule rule) {
  return [function = std::move(function), rule = std::move(rule)](const Tensors& inputs) {
    if (!ops::is_differentiating()) return function(inputs);
    Builder builder("custom_gradient");
    Nodes arguments;
    for (const Tensor& input : inputs) arguments.push_back(builder.node(input));
    const Node definition = builder.node(function(inputs));
    return builder.tensor(gradient::custom(definition, CustomRules::add(rule), arguments));
  };
}

std::function<Tensors(const Tensors&)> checkpoint(std::function<Tensors(const Tensors&)> function) {
  return [function = std::move(function)](const Tensors& inputs) {
    if (!ops::is_differentiating()) return function(inputs);
    Tensors marked = inputs;
    Nodes marks;
    for (Tensor& input : marked) {
      if (!input.defined() || input.ndim() == 0) continue;
      input = map_node("checkpoint", input, gradient::checkpoint_input);
      marks.push_back(input.node());
    }
    Tensors results;
    for (const Tensor& result : function(marked)) {
      const auto mark = [&](const Node& node) { return gradient::checkpoint_result(node, marks); };
      const bool carries = result.defined() && !result.is_number() && is_float(result.dtype());
      results.push_back(carries ? map_node("checkpoint", result, mark) : result);
    }
    return results;
  };
}

AutocastScope::AutocastScope(std::optional<DType> dtype) : outer_(autocast_type) {
  if (dtype && !is_half(*dtype)) fail<TypeError>("autocast: takes bfloat16 or float16, not {}", name_of(*dtype));
  autocast_type = dtype;
}

AutocastScope::~AutocastScope() { autocast_type = outer_; }

std::optional<DType> current_autocast() { return autocast_type; }

}  // namespace pellucid

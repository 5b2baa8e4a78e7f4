#include "onnx/scope.h"

#include "formats/file.h"
#include "onnx/operator.h"
#include "onnx/replayer.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/tensor/names.h"

namespace pellucid::onnx {
namespace {

const std::string& label_of(const Node& node) {
  return node.name.empty() && !node.outputs.empty() ? node.outputs.front() : node.name;
}

/// A single known element becomes a constant of the kernels that use it, which then load nothing.
Tensor simplest(const Value& value, const std::string& device) {
  if (!value.tensor.defined()) return {};
  const auto filled = [&](const Tensor& number) {
    return full(value.tensor.shape(), number, {value.tensor.dtype(), device});
  };
  if (value.reals && value.reals->size() == 1) return filled(value.reals->front());
  // An element that changes from call to call must not become part of a kernel.
  if (!value.sizes || value.sizes->size() != 1 || !value.elements.empty()) return value.tensor.to(device);
  const Size& size = value.sizes->front();
  if (!size.is_constant()) return filled(size);
  return value.tensor.dtype() == DType::Bool ? filled(size != 0) : filled(size.value());
}

Value simplified(Value value, const std::string& device) {
  return {simplest(value, device), std::move(value.sizes), std::move(value.reals), std::move(value.axes),
          std::move(value.elements)};
}

}  // namespace

std::string describe(const Node& node) { return fmt::format("{} {}", node.type, formats::quoted(label_of(node))); }

Values Scope::run(const Values& inputs) {
  check_interrupt();
  if (inputs.size() > graph_.inputs.size()) {
    fail<ValueError>("a graph with {} inputs is given {}", graph_.inputs.size(), inputs.size());
  }
  // The inputs of a function that its caller leaves out hold nothing.
  for (std::size_t i = 0; i < graph_.inputs.size(); ++i) {
    define(graph_.inputs[i].name, i < inputs.size() ? inputs[i] : Value());
  }
  if (replayer_ != nullptr) {
    replayer_->run(*this);
  } else {
    for (const Node& node : graph_.nodes) run_node(node);
  }
  Values outputs;
  for (const ValueInfo& output : graph_.outputs) outputs.push_back(find(output.name));
  return outputs;
}

void Scope::run_node(const Node& node) {
  const auto where = [&](const Error& error) { return fmt::format("{}: {}", describe(node), error.what()); };
  try {
    const NameScope named(label_of(node));
    const Values results = results_of(node);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (node.outputs[i].empty()) continue;
      if (i >= results.size() || !results[i].tensor.defined()) fail<ValueError>("output {} is not supported", i);
      define(node.outputs[i], results[i]);
    }
  } catch (const ValueError& error) {
    throw ValueError(where(error));
  } catch (const TypeError& error) {
    throw TypeError(where(error));
  } catch (const IndexError& error) {
    throw IndexError(where(error));
  }
}

void Scope::define(const std::string& name, const Value& value) {
  if (!values_.emplace(name, simplified(value, device_)).second) {
    fail<ValueError>("the value {} is defined twice", formats::quoted(name));
  }
}

const Value* Scope::constant(const std::string& name) const {
  for (const Scope* scope = this; scope != nullptr && !scope->values_.contains(name); scope = scope->outer_) {
    const auto found = scope->graph_.constants.find(name);
    if (found != scope->graph_.constants.end()) return found->second.get();
  }
  return nullptr;
}

const Value& Scope::find(const std::string& name) {
  if (const Value* given = constant(name)) {
    const auto found = constants_.find(name);
    return (found != constants_.end() ? found : constants_.emplace(name, simplified(*given, device_)).first)->second;
  }
  for (Scope* scope = this; scope != nullptr; scope = scope->outer_) {
    if (const auto found = scope->values_.find(name); found != scope->values_.end()) return found->second;
  }
  fail<ValueError>("the value {} is used before anything defines it", formats::quoted(name));
}

Values Scope::results_of(const Node& node) {
  Call call{.node = node, .device = device_, .run = [this](const Graph& graph, const Values& inputs) {
              return Scope(graph, this, device_, replayer_).run(inputs);
            }};
  for (const std::string& name : node.inputs) {
    const Value* value = name.empty() ? nullptr : &find(name);
    call.inputs.push_back(value != nullptr && value->tensor.defined() ? value : nullptr);
  }
  Values results;
  if (node.function) {
    for (const Value* input : call.inputs) results.push_back(input != nullptr ? *input : Value());
    return Scope(*node.function, nullptr, device_, replayer_).run(results);
  }
  if (node.type == "Identity") return {call.value(0)};
  if (node.definition->flow != nullptr) return node.definition->flow(call);
  if (node.definition->several != nullptr) {
    for (const Tensor& result : node.definition->several(call)) results.push_back({result});
    return results;
  }
  const Tensor result = node.definition->one(call);
  return {{result, fold(call, result)}};
}

}  // namespace pellucid::onnx

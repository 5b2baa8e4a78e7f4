#include <algorithm>
#include <unordered_map>

#include "formats/file.h"
#include "onnx/operator.h"
#include "pellucid/tensor/names.h"

namespace pellucid::onnx {
namespace {

const std::string& label_of(const Node& node) {
  return node.name.empty() && !node.outputs.empty() ? node.outputs.front() : node.name;
}

/// The values of one run of one graph.
class Scope {
 public:
  Scope(const Graph& graph, Scope* outer, const std::string& device) : graph_(graph), outer_(outer), device_(device) {}

  Values run(const Values& inputs) {
    if (inputs.size() > graph_.inputs.size()) {
      fail<ValueError>("a graph with {} inputs is given {}", graph_.inputs.size(), inputs.size());
    }
    // The inputs of a function that its caller leaves out hold nothing.
    for (std::size_t i = 0; i < graph_.inputs.size(); ++i) {
      define(graph_.inputs[i].name, i < inputs.size() ? inputs[i] : Value());
    }
    for (const Node& node : graph_.nodes) {
      const auto where = [&](const Error& error) {
        return fmt::format("{} {}: {}", node.type, formats::quoted(label_of(node)), error.what());
      };
      try {
        run_node(node);
      } catch (const ValueError& error) {
        throw ValueError(where(error));
      } catch (const TypeError& error) {
        throw TypeError(where(error));
      } catch (const IndexError& error) {
        throw IndexError(where(error));
      }
    }
    Values outputs;
    for (const ValueInfo& output : graph_.outputs) outputs.push_back(find(output.name));
    return outputs;
  }

 private:
  /// A single known element becomes a constant of the kernels that use it, which then load nothing.
  [[nodiscard]] Tensor simplest(const Value& value) const {
    if (!value.tensor.defined()) return {};
    const auto filled = [&](const Tensor& number) {
      return full(value.tensor.shape(), number, {value.tensor.dtype(), device_});
    };
    if (value.reals && value.reals->size() == 1) return filled(value.reals->front());
    if (!value.sizes || value.sizes->size() != 1) return value.tensor.to(device_);
    const Size& size = value.sizes->front();
    if (!size.is_constant()) return filled(size);
    return value.tensor.dtype() == DType::Bool ? filled(size != 0) : filled(size.value());
  }

  const Value& define(const std::string& name, const Value& value) {
    const auto [entry, added] = values_.emplace(name, Value{simplest(value), value.sizes, value.reals});
    if (!added) fail<ValueError>("the value {} is defined twice", formats::quoted(name));
    return entry->second;
  }

  const Value& find(const std::string& name) {
    for (Scope* scope = this; scope != nullptr; scope = scope->outer_) {
      if (const auto found = scope->values_.find(name); found != scope->values_.end()) return found->second;
      const auto constant = scope->graph_.constants.find(name);
      if (constant != scope->graph_.constants.end()) return scope->define(name, *constant->second);
    }
    fail<ValueError>("the value {} is used before anything defines it", formats::quoted(name));
  }

  Values results_of(const Call& call) {
    const Node& node = call.node;
    Values results;
    if (node.function) {
      for (const Value* input : call.inputs) results.push_back(input != nullptr ? *input : Value());
      return Scope(*node.function, nullptr, device_).run(results);
    }
    if (node.type == "Identity") return {call.value(0)};
    if (node.definition->several != nullptr) {
      for (const Tensor& result : node.definition->several(call)) results.push_back({result});
      return results;
    }
    const Tensor result = node.definition->one(call);
    return {{result, fold(call, result)}};
  }

  void run_node(const Node& node) {
    const NameScope named(label_of(node));
    Call call{.node = node, .run = [this](const Graph& graph, const Values& inputs) {
                return Scope(graph, this, device_).run(inputs);
              }};
    for (const std::string& name : node.inputs) {
      const Value* value = name.empty() ? nullptr : &find(name);
      call.inputs.push_back(value != nullptr && value->tensor.defined() ? value : nullptr);
    }
    const Values results = results_of(call);
    for (std::size_t i = 0; i < node.outputs.size(); ++i) {
      if (!call.wants(i)) continue;
      if (i >= results.size() || !results[i].tensor.defined()) fail<ValueError>("output {} is not supported", i);
      define(node.outputs[i], results[i]);
    }
  }

  const Graph& graph_;
  Scope* outer_;
  const std::string& device_;
  std::unordered_map<std::string, Value> values_;
};

}  // namespace

Values run_graph(const Graph& graph, const Values& inputs, const std::string& device) {
  return Scope(graph, nullptr, device).run(inputs);
}

}  // namespace pellucid::onnx

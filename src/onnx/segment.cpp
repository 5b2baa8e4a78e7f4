#include "onnx/segment.h"

#include <algorithm>
#include <set>

#include "onnx/operator.h"
#include "tensor/dims.h"

namespace pellucid::onnx {
namespace {

constexpr std::string_view kDerived = "size_";

using Names = std::set<std::string>;

/// Adds the names that the nodes read, also from inside their bodies, and that none of them defines.
void add_free_names(std::span<const Node> nodes, Names defined, Names& free) {
  for (const Node& node : nodes) {
    Names read(node.inputs.begin(), node.inputs.end());
    for (const auto& entry : node.attributes) {
      const Graph* body = entry.second.graph.get();
      if (body == nullptr) continue;
      Names own;
      for (const ValueInfo& input : body->inputs) own.insert(input.name);
      for (const auto& constant : body->constants) own.insert(constant.first);
      add_free_names(body->nodes, own, read);
      for (const Node& inner : body->nodes) own.insert(inner.outputs.begin(), inner.outputs.end());
      for (const ValueInfo& output : body->outputs) {
        if (!own.contains(output.name)) read.insert(output.name);
      }
    }
    std::ranges::copy_if(read, std::inserter(free, free.end()),
                         [&](const std::string& name) { return !name.empty() && !defined.contains(name); });
    defined.insert(node.outputs.begin(), node.outputs.end());
  }
}

/// Equal sizes get one name, so that a later segment knows them to be equal too.
std::vector<Dim> dims_for(const Shape& sizes) {
  std::vector<Dim> dims(sizes.size());
  for (std::size_t i = 0; i < sizes.size(); ++i) {
    if (sizes[i].is_constant()) continue;
    // Tighter bounds would change with each step of a loop in which a tensor grows, and each would be compiled.
    const std::string text = to_string(sizes[i]);
    dims[i] = {fmt::format("{}{:x}", kDerived, sizes[i].node().hash()), sizes[i].min() > 0 ? 1 : 0};
    if (is_identifier(text)) dims[i] = {text, dims[i].min, std::clamp<std::int64_t>(sizes[i].max(), 0, INT32_MAX)};
  }
  return dims;
}

bool has_names(const std::vector<Dim>& dims) {
  return std::ranges::any_of(dims, [](const Dim& dim) { return !dim.name.empty(); });
}

bool can_be_known(const Value& value) {
  const Tensor& x = value.tensor;
  return x.defined() && !is_float(x.dtype()) && x.dtype() != DType::UInt64 && !has_names(value.axes) &&
         x.size().value() <= kMostKnownElements;
}

/// What a replay needs to make a Value of a result. One with known elements is not computed on the device.
struct Result {
  std::vector<Dim> axes;
  std::optional<std::vector<Dim>> elements;
  Shape shape;
  DType dtype = DType::Int64;
};

Tensor on_device(const Shape& sizes, const Result& result, const std::string& device) {
  std::string bytes;
  for (const Size& size : sizes) {
    const std::int64_t bits = size.value();
    bytes.append(reinterpret_cast<const char*>(&bits), size_of(result.dtype));
  }
  return asarray(bytes.data(), result.dtype, result.shape, {.device = device});
}

}  // namespace

/// The arguments of one call. The elements that are not symbolic are cleared of their names in the inputs.
struct Segment::Signature {
  Signature(Values given, bool each_shape) : inputs(std::move(given)) {
    for (Value& input : inputs) {
      key += input.sizes ? '[' : input.tensor.defined() ? 't' : '-';
      if (each_shape) input.axes.clear();
      if (each_shape) input.elements.clear();
      if (input.sizes) {
        add_elements(input);
      } else if (input.tensor.defined()) {
        add_tensor(input);
      }
    }
  }

  void add_tensor(const Value& input) {
    const auto position = static_cast<int>(arguments.size());
    arguments.push_back({.position = position, .tensor = &input.tensor});
    for (int axis = 0; axis < std::ssize(input.axes); ++axis) {
      const std::optional<Dim> dim = symbol(input.axes[axis], input.tensor.shape(axis).value(), axis);
      if (dim) options.dynamic.push_back({position, axis, *dim});
    }
  }

  void add_elements(Value& input) {
    const auto& [dtype, shape] = known_types.emplace_back(input.tensor.dtype(), input.tensor.shape());
    key += fmt::format("{}{}", name_of(dtype), to_string(shape));
    input.elements.resize(input.sizes->size());
    for (std::size_t i = 0; i < input.elements.size(); ++i) {
      const std::int64_t value = (*input.sizes)[i].value();
      const auto position = static_cast<int>(arguments.size());
      arguments.push_back({.position = position, .integer = value});
      const bool is_flag = input.tensor.dtype() == DType::Bool;
      if (const std::optional<Dim> dim = is_flag ? std::nullopt : symbol(input.elements[i], value, -1)) {
        options.integers.push_back({position, *dim});
        key += "?,";
      } else {
        arguments.pop_back();
        input.elements[i] = {};
        key += fmt::format("{},", value);
      }
    }
  }

  /// Sizes share a symbol if they have one name and one value. Those from different steps of a loop may not.
  std::optional<Dim> symbol(const Dim& named, std::int64_t value, int axis) {
    if (named.name.empty() || value < named.min || value > named.max) return std::nullopt;
    const auto [entry, added] = symbols.try_emplace({named.name, value}, named);
    Dim& dim = entry->second;
    if (added && dim.name.starts_with(kDerived)) dim.name = fmt::format("{}{}", kDerived, taken.size());
    while (added && !taken.insert(dim.name).second) dim.name += '_';
    pattern += fmt::format("{} {} {} {} {} {};", arguments.size(), axis, dim.name, dim.min, dim.max, dim.multiple_of);
    return dim;
  }

  Values inputs;
  /// Of the inputs with known elements. A capture that asked their tensors would depend on them, and end with them.
  std::vector<std::pair<DType, Shape>> known_types;
  std::vector<JitCache::Argument> arguments;
  JitOptions options;
  std::string pattern;  ///< The options as text.
  std::string key;      ///< Everything else that a capture depends on.
  std::map<std::pair<std::string, std::int64_t>, Dim> symbols;
  Names taken;
};

Segment::Segment(const Scope& scope, std::span<const Node> nodes, std::string name)
    : nodes_(nodes), name_(std::move(name)) {
  Names read;
  add_free_names(nodes, {}, read);
  std::ranges::copy_if(read, std::back_inserter(inputs_),
                       [&](const std::string& input) { return scope.constant(input) == nullptr; });
  const Graph& graph = scope.graph();
  Names needed;
  add_free_names(std::span(graph.nodes).subspan(nodes.data() + nodes.size() - graph.nodes.data()), {}, needed);
  for (const ValueInfo& output : graph.outputs) needed.insert(output.name);
  for (const Node& node : nodes) {
    std::ranges::copy_if(node.outputs, std::back_inserter(outputs_),
                         [&](const std::string& output) { return needed.contains(output); });
  }
}

Values Segment::inputs_in(Scope& scope, bool informed) const {
  Values inputs;
  for (const std::string& name : inputs_) {
    Value& input = inputs.emplace_back(scope.find(name));
    if (!informed || input.sizes || std::ranges::count(nodes_.front().inputs, name) == 0 || !can_be_known(input))
      continue;
    input.sizes = sizes_of(input);
    // In a shape, 0 and -1 have meanings of their own, so only positive elements are symbolic at once.
    for (std::size_t i = 0; i < input.sizes->size(); ++i) {
      input.elements.push_back({.name = fmt::format("value{}_{}", inputs.size() - 1, i), .min = 1});
    }
  }
  return inputs;
}

void Segment::name_what_changed(Values& inputs) {
  const std::lock_guard lock(mutex_);
  steady_.resize(inputs.size());
  for (std::size_t i = 0; i < inputs.size(); ++i) {
    if (!inputs[i].tensor.defined()) continue;
    const Shape sizes = inputs[i].sizes ? *inputs[i].sizes : inputs[i].tensor.shape();
    std::vector<Dim>& dims = inputs[i].sizes ? inputs[i].elements : inputs[i].axes;
    dims.resize(sizes.size());
    for (std::size_t j = 0; j < sizes.size(); ++j) {
      const std::int64_t size = sizes[j].value();
      if (j == steady_[i].size()) steady_[i].emplace_back(size);
      if (steady_[i][j] != size) steady_[i][j].reset();
      if (steady_[i][j] || !dims[j].name.empty()) continue;
      dims[j] = {.name = fmt::format("input{}_{}", i, j), .min = inputs[i].sizes ? 1 : 0};
    }
  }
}

JitCache& Segment::cache_for(const Signature& signature) {
  const std::lock_guard lock(mutex_);
  if (const auto found = caches_.find(signature.pattern); found != caches_.end()) return found->second;
  JitOptions options = signature.options;
  options.name = name_;
  return caches_.try_emplace(signature.pattern, std::move(options)).first->second;
}

JitCache::Values Segment::build(Scope& outer, const Signature& signature, const JitCache::Values& stand_ins,
                                const Node*& culprit) const {
  Scope scope(outer.graph(), &outer, outer.device(), nullptr);
  auto tensor = stand_ins.tensors.begin();
  auto integer = stand_ins.integers.begin();
  auto type = signature.known_types.begin();
  for (std::size_t i = 0; i < inputs_.size(); ++i) {
    const Value& input = signature.inputs[i];
    if (!input.sizes) {
      scope.define(inputs_[i], input.tensor.defined() ? Value{*tensor++} : Value());
      continue;
    }
    Shape sizes = *input.sizes;
    for (std::size_t j = 0; j < sizes.size(); ++j) {
      if (!input.elements[j].name.empty()) sizes[j] = *integer++;
    }
    const auto& [dtype, shape] = *type++;
    scope.define(inputs_[i], {astype(reshape(vector_of(sizes), shape), dtype), sizes});
  }
  for (const Node& node : nodes_) {
    culprit = &node;
    scope.run_node(node);
  }
  culprit = nullptr;

  JitCache::Values values;
  auto results = std::make_shared<std::vector<Result>>();
  for (const std::string& name : outputs_) {
    const Value& output = scope.find(name);
    if (output.sizes && !has_names(dims_for(output.tensor.shape()))) {
      results->push_back({{}, dims_for(*output.sizes), output.tensor.shape(), output.tensor.dtype()});
      values.integers.insert(values.integers.end(), output.sizes->begin(), output.sizes->end());
    } else {
      results->push_back({dims_for(output.tensor.shape())});
      values.tensors.push_back(output.tensor);
    }
  }
  values.structure = std::move(results);
  return values;
}

void Segment::run(Scope& scope, const Options& options, const Node*& culprit) {
  Values inputs = inputs_in(scope, options.informed);
  name_what_changed(inputs);
  const Signature signature(std::move(inputs), options.each_shape);
  const std::optional<JitCache::Values> values = cache_for(signature).call(
      signature.arguments, signature.key,
      [&](const JitCache::Values& stand_ins) { return build(scope, signature, stand_ins, culprit); });
  if (!values) fail<InternalError>("a segment of {} was replayed inside a capture", name_);

  auto tensor = values->tensors.begin();
  auto integer = values->integers.begin();
  auto name = outputs_.begin();
  for (const Result& result : *static_cast<const std::vector<Result>*>(values->structure.get())) {
    if (!result.elements) {
      scope.define(*name++, {.tensor = *tensor++, .axes = result.axes});
      continue;
    }
    const Shape sizes(integer, integer + std::ssize(*result.elements));
    integer += std::ssize(sizes);
    scope.define(*name++,
                 {.tensor = on_device(sizes, result, scope.device()), .sizes = sizes, .elements = *result.elements});
  }
}

}  // namespace pellucid::onnx

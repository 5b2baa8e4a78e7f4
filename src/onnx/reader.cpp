#include <algorithm>
#include <array>
#include <set>

#include "base/float_environment.h"
#include "base/join.h"
#include "formats/file.h"
#include "onnx/operator.h"
#include "onnx/wire.h"
#include "pellucid/base/interrupts.h"

namespace pellucid::onnx {
namespace {

constexpr int kDeepestNesting = 32;
constexpr std::int64_t kMostNodes = 1'000'000;
constexpr std::size_t kMostExpandedBytes = 64'000'000;

// The numbers of the fields in onnx.proto.
enum ModelField : std::uint8_t { kModelGraph = 7, kModelOpsets = 8, kModelFunctions = 25 };
enum OpsetField : std::uint8_t { kOpsetDomain = 1, kOpsetVersion = 2 };
enum GraphField : std::uint8_t { kNodes = 1, kInitializers = 5, kGraphInputs = 11, kGraphOutputs = 12, kSparse = 15 };
enum NodeField : std::uint8_t { kInputs = 1, kOutputs, kNodeName, kType, kAttributes, kDomain = 7, kOverload };
enum FunctionField : std::uint8_t {
  kFunctionName = 1,
  kFunctionInputs = 4,
  kFunctionOutputs = 5,
  kFunctionNodes = 7,
  kFunctionOpsets = 9,
  kFunctionDomain = 10,
  kFunctionDefaults = 11,
  kFunctionOverload = 13,
};
enum AttributeField : std::uint8_t {
  kAttributeName = 1,
  kReal,
  kInteger,
  kText,
  kTensor,
  kGraph,
  kReals,
  kIntegers,
  kTexts,
  kAttributeType = 20,
  kReference = 21,
};
enum ValueInfoField : std::uint8_t { kValueName = 1, kValueType = 2 };
enum TypeField : std::uint8_t { kTensorType = 1 };
enum TensorTypeField : std::uint8_t { kElementType = 1, kShape = 2 };
enum ShapeField : std::uint8_t { kDimensions = 1 };
enum DimensionField : std::uint8_t { kDimensionValue = 1, kDimensionName = 2 };

bool is_standard(std::string_view domain) { return domain.empty() || domain == "ai.onnx"; }

std::int64_t standard_opset(const std::vector<Message>& imports, std::int64_t otherwise) {
  for (const Message& import : imports) {
    if (is_standard(import.bytes(kOpsetDomain))) return import.integer(kOpsetVersion);
  }
  return otherwise;
}

/// What a node sees of its surroundings.
struct Context {
  std::int64_t opset = 0;
  const Attributes* arguments = nullptr;  ///< Of the function that it is in.
  int depth = 0;
};

class Reader {
 public:
  Reader(const std::string& path, bool mmap) : weights_(path, mmap) {}

  Graph read(const std::string& device) {
    const Message model(weights_.model_bytes());
    if (!model.has(kModelGraph)) throw Malformed("it has no graph");
    for (const Message& function : model.messages(kModelFunctions)) {
      functions_.emplace(
          Key{function.bytes(kFunctionDomain), function.bytes(kFunctionName), function.bytes(kFunctionOverload)},
          function);
    }
    Graph graph = read_graph(model.message(kModelGraph), {standard_opset(model.messages(kModelOpsets), 0)});
    for (const ValueInfo& input : graph.inputs) {
      if (!input.dtype && refused_.empty())
        throw Malformed("the input " + formats::quoted(input.name) + " has no type");
    }
    if (!refused_.empty()) {
      fail<ValueError>("{} uses what is not supported: {}", weights_.path(),
                       joined({refused_.begin(), refused_.end()}));
    }
    for (const auto& fill : pending_) {
      check_interrupt();
      fill(device);
    }
    return graph;
  }

 private:
  using Key = std::array<std::string_view, 3>;

  /// Each call copies its function, so a small file could otherwise ask for any amount of memory and time.
  void count_expansion(std::size_t bytes) {
    expanded_bytes_ += bytes;
    if (expanded_bytes_ > kMostExpandedBytes) {
      throw Malformed(fmt::format("its functions expand to more than {} bytes", kMostExpandedBytes));
    }
  }

  std::optional<DType> checked_type(std::int64_t number) {
    const std::optional<DType> dtype = dtype_numbered(number);
    if (!dtype) refused_.insert("tensors of " + type_name(number));
    return dtype;
  }

  ValueInfo read_value_info(const Message& message) {
    ValueInfo info{.name = message.text(kValueName)};
    if (message.bytes(kValueType).empty()) return info;
    if (!message.message(kValueType).has(kTensorType)) refused_.insert("sequences, maps, optionals or sparse tensors");
    const Message type = message.message(kValueType).message(kTensorType);
    if (type.integer(kElementType) != 0) info.dtype = checked_type(type.integer(kElementType));
    if (!type.has(kShape)) return info;
    info.shape.emplace();
    const std::vector<Message> dimensions = type.message(kShape).messages(kDimensions);
    if (dimensions.size() > ir::kMaxRank) {
      refused_.insert(fmt::format("tensors of more than {} axes", ir::kMaxRank));
      return info;
    }
    for (const Message& dimension : dimensions) {
      // Some exporters write -1 for an extent that is not known.
      if (dimension.has(kDimensionValue) && dimension.integer(kDimensionValue) >= 0) {
        info.shape->emplace_back(dimension.integer(kDimensionValue));
      } else {
        info.shape->emplace_back(dimension.text(kDimensionName));
      }
    }
    return info;
  }

  std::shared_ptr<const Value> read_tensor(const Message& message) {
    auto value = std::make_shared<Value>();
    checked_type(Weights::type_of(message));
    pending_.emplace_back([=, this](const std::string& device) { weights_.read(message, device, *value); });
    return value;
  }

  /// Adds those that `attributes` lacks.
  void read_attributes(const std::vector<Message>& messages, const Context& context, Attributes& attributes) {
    for (const Message& message : messages) {
      if (!message.bytes(kReference).empty()) {
        if (context.arguments == nullptr) throw Malformed("an attribute outside a function refers to another");
        const auto found = context.arguments->find(message.bytes(kReference));
        if (found == context.arguments->end()) continue;
        const Attribute& given = found->second;
        count_expansion(sizeof(double) * (given.integers.size() + given.reals.size()));
        for (const std::string& text : given.texts) count_expansion(sizeof(std::string) + text.size());
        attributes.emplace(message.text(kAttributeName), given);
        continue;
      }
      Attribute attribute{message.integers(kIntegers), message.floats(kReals), message.texts(kTexts)};
      // A writer may leave out a zero, and then only the type says what the attribute holds.
      const std::int64_t type = message.integer(kAttributeType);
      if (message.has(kReal) || type == 1) attribute.reals = message.has(kReal) ? message.floats(kReal) : Reals{0};
      if (message.has(kInteger) || type == 2) attribute.integers = {message.integer(kInteger)};
      if (message.has(kText) || type == 3) attribute.texts = {message.text(kText)};
      if (message.has(kTensor)) attribute.tensor = read_tensor(message.message(kTensor));
      if (message.has(kGraph)) attribute.graph = std::make_shared<Graph>(read_graph(message.message(kGraph), context));
      attributes.emplace(message.text(kAttributeName), std::move(attribute));
    }
  }

  std::shared_ptr<const Value> constant_of(const Node& node) {
    if (node.attributes.size() != 1 || node.outputs.size() != 1) throw Malformed("a Constant has not one value");
    const std::string& name = node.attributes.begin()->first;
    const Attribute& attribute = node.attributes.begin()->second;
    if (attribute.tensor) return attribute.tensor;
    const bool is_real = name.starts_with("value_float");
    if (!is_real && !name.starts_with("value_int")) refused_.insert("Constant with " + formats::quoted(name));
    auto value = std::make_shared<Value>();
    pending_.emplace_back([=](const std::string& device) {
      const std::vector<float> reals(attribute.reals.begin(), attribute.reals.end());
      const std::size_t count = is_real ? reals.size() : attribute.integers.size();
      const Shape shape = name.ends_with('s') ? Shape{count} : Shape{};
      if (is_real) value->reals = attribute.reals;
      if (!is_real) value->sizes.emplace(attribute.integers.begin(), attribute.integers.end());
      value->tensor =
          is_real ? asarray(reals, shape, {.device = device}) : asarray(attribute.integers, shape, {.device = device});
    });
    return value;
  }

  Graph expand(const Message& function, Attributes arguments, const Context& outer) {
    count_expansion(function.size());
    const Context context{standard_opset(function.messages(kFunctionOpsets), outer.opset), &arguments, outer.depth};
    read_attributes(function.messages(kFunctionDefaults), context, arguments);
    Graph graph;
    for (const std::string& name : function.texts(kFunctionInputs)) graph.inputs.push_back({name});
    for (const std::string& name : function.texts(kFunctionOutputs)) graph.outputs.push_back({name});
    read_nodes(function.messages(kFunctionNodes), context, graph);
    return graph;
  }

  void read_nodes(const std::vector<Message>& messages, Context context, Graph& graph) {
    if (++context.depth > kDeepestNesting) {
      throw Malformed(fmt::format("its graphs and functions nest more than {} deep", kDeepestNesting));
    }
    for (const Message& message : messages) {
      if (++nodes_ > kMostNodes) throw Malformed(fmt::format("it has more than {} nodes", kMostNodes));
      Node node{message.text(kType), message.text(kNodeName), context.opset, message.texts(kInputs),
                message.texts(kOutputs)};
      read_attributes(message.messages(kAttributes), context, node.attributes);
      const std::string_view domain = message.bytes(kDomain);
      if (const auto found = functions_.find({domain, node.type, message.bytes(kOverload)});
          found != functions_.end()) {
        node.function = std::make_shared<Graph>(expand(found->second, node.attributes, context));
      } else if (!is_standard(domain)) {
        refused_.insert(formats::quoted(fmt::format("{}.{}", domain, node.type)));
      } else if (node.type == "Constant") {
        const std::shared_ptr<const Value> value = constant_of(node);
        graph.constants[node.outputs.front()] = value;
        continue;
      } else {
        define(node);
        if (node.type == "NonZero" || node.type == "Compress") isolate_search(node, graph);
        if (std::ranges::count(recurrent_operators(), node.type, &Operator::name) != 0) {
          std::ranges::move(as_loop(std::move(node), fmt::format(" for node {}", nodes_)),
                            std::back_inserter(graph.nodes));
          continue;
        }
      }
      graph.nodes.push_back(std::move(node));
    }
  }

  void define(Node& node) {
    if (node.opset < kOldestOpset || node.opset > kNewestOpset) {
      refused_.insert(fmt::format("opset {} (only {} to {} are)", node.opset, kOldestOpset, kNewestOpset));
    }
    node.definition = find_operator(node.type);
    if (node.definition == nullptr) {
      refused_.insert(formats::quoted(node.type));
      return;
    }
    for (const std::string& refusal : refused_attributes(node)) refused_.insert(refusal);
  }

  /// Only finding the true elements needs the host, so what comes before and after that gets nodes of its own.
  void isolate_search(Node& node, Graph& graph) {
    const std::size_t input = node.type == "Compress" ? 1 : 0;
    if (input >= node.inputs.size()) return;
    const auto insert = [&](const std::string& type, Attributes attributes) {
      const std::string output = fmt::format("{} for node {}", type, nodes_);
      graph.nodes.push_back(
          {type, node.name, node.opset, {node.inputs[input]}, {output}, std::move(attributes), find_operator(type)});
      node.inputs[input] = output;
    };
    constexpr std::int64_t kBool = 9;
    insert("Cast", {{"to", {.integers = {kBool}}}});
    if (node.type == "Compress") insert("NonZero", {});
  }

  Graph read_graph(const Message& message, const Context& context) {
    Graph graph;
    if (message.has(kSparse)) refused_.insert("sparse initializers");
    for (const Message& tensor : message.messages(kInitializers)) {
      graph.constants[Weights::name_of(tensor)] = read_tensor(tensor);
    }
    for (const Message& input : message.messages(kGraphInputs)) {
      if (!graph.constants.contains(input.text(kValueName))) graph.inputs.push_back(read_value_info(input));
    }
    for (const Message& output : message.messages(kGraphOutputs)) graph.outputs.push_back(read_value_info(output));
    read_nodes(message.messages(kNodes), context, graph);
    return graph;
  }

  Weights weights_;
  std::map<Key, Message> functions_;
  std::set<std::string> refused_;
  std::vector<std::function<void(const std::string& device)>> pending_;  ///< Each reads one constant.
  std::int64_t nodes_ = 0;
  std::size_t expanded_bytes_ = 0;
};

}  // namespace

Graph read_model(const std::string& path, const std::string& device, bool mmap) {
  const StandardFloats floats;
  try {
    return Reader(path, mmap).read(device);
  } catch (const Malformed& error) {
    fail<FileError>("{} is not a valid ONNX model: {}", path, error.what());
  }
}

}  // namespace pellucid::onnx

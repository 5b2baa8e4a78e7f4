#include "render/spirv.h"

#include <algorithm>
#include <tuple>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "render/spirv_fragments.h"
#include "target/vulkan.h"

namespace pellucid::render {
namespace spirv {
namespace {

using namespace ir;

constexpr std::int64_t kMostUnrolledInstructions = 2048;
constexpr std::int64_t kMostUnrolledRounds = 32;

bool needs_whole_subgroups(const Node& node) {
  return node.is(Op::Exchange) || node.is(Op::FromLane) || node.is(Op::Fragment) ||
         (node.is(Op::Barrier) && node.as<Scope>() == Scope::Subgroup);
}

/// Walks a program's list, and keeps the value of each listing that is in scope.
class Emitter {
 public:
  Emitter(const Program& program, const Target& target)
      : program_(program),
        target_(target),
        scalars_(module_, target),
        memory_(module_, scalars_, program, target),
        fragments_(module_, scalars_, memory_) {}

  std::string build() {
    declare_modes();
    scopes_.emplace_back();
    thread_ = find_thread();
    const bool has_spare_groups = find_block();
    for (at_ = 0; at_ < program_.instructions.size(); ++at_) emit(program_.instructions[at_]);
    if (has_spare_groups) module_.close_if();
    return module_.finish(program_.name);
  }

 private:
  struct Value {
    Words parts;     ///< A scalar's one value, or the words that a vector fills in memory.
    Address offset;  ///< An Index, or an integer as it would be an offset.
  };

  void declare_modes() {
    module_.execution_mode(spv::ExecutionModeLocalSize, {static_cast<std::uint32_t>(program_.threads), 1, 1});
    using namespace spirv_feature;
    for (const auto& [feature, capability, mode] :
         {std::tuple(kSpecialValues, spv::CapabilitySignedZeroInfNanPreserve,
                     spv::ExecutionModeSignedZeroInfNanPreserve),
          std::tuple(kSubnormals, spv::CapabilityDenormPreserve, spv::ExecutionModeDenormPreserve),
          std::tuple(kNearestEven, spv::CapabilityRoundingModeRTE, spv::ExecutionModeRoundingModeRTE)}) {
      for (const std::uint32_t width : {16U, 32U, 64U}) {
        if (!has_feature(target_, fmt::format("{}{}", feature, width))) continue;
        module_.require(capability);
        module_.execution_mode(mode, {width});
      }
    }
  }

  Words built_in(spv::BuiltIn which, int lanes = 1) {
    const Id type = module_.vector_type(module_.integer_type(32), lanes);
    const Id variable = module_.variable(spv::StorageClassInput, type);
    module_.decorate(variable, spv::DecorationBuiltIn, {which});
    return scalars_.split(module_.value(spv::OpLoad, type, {variable}), lanes);
  }

  Id multiply_add(Id a, Id b, Id c) {
    return scalars_.on_words(spv::OpIAdd, {scalars_.on_words(spv::OpIMul, {a, b}), c});
  }

  /// Opens a branch if the grid may have more work groups than there are blocks.
  bool find_block() {
    const Words group = built_in(spv::BuiltInWorkgroupId, 3);
    block_ = group[0];
    scalars_.set_hidden_zero(group[2]);
    if (program_.blocks.max() <= ArgumentBlock::kMostGroups) return false;
    block_ = multiply_add(group[1], memory_.argument(0)[0], group[0]);
    module_.open_if(scalars_.test(spv::OpULessThan, {block_, memory_.argument(1)[1]}));
    return true;
  }

  /// Vulkan does not say which invocations share a subgroup, so where that matters a thread is numbered by its own.
  Id find_thread() {
    if (target_.subgroup == 1 || program_.threads % target_.subgroup != 0 ||
        std::ranges::none_of(program_.instructions, needs_whole_subgroups))
      return built_in(spv::BuiltInLocalInvocationIndex)[0];
    module_.require(spv::CapabilityGroupNonUniform);
    const Id subgroup = built_in(spv::BuiltInSubgroupId)[0];
    const Id lane = built_in(spv::BuiltInSubgroupLocalInvocationId)[0];
    return multiply_add(subgroup, module_.word(target_.subgroup), lane);
  }

  [[nodiscard]] const Value& value(const Node& node) const { return values_.at(node).back(); }
  [[nodiscard]] Id scalar(const Node& node) const { return value(node).parts.at(0); }
  [[nodiscard]] const Address& address(const Node& node) const { return value(node).offset; }

  void define(const Node& node, Words parts, Address offset = {}) {
    if (offset.variable == 0 && !parts.empty() && !node.is(Op::Const))
      offset = {.variable = parts[0], .wide = node.dtype() == DType::Int64 || node.dtype() == DType::UInt64};
    values_[node].push_back({std::move(parts), std::move(offset)});
    scopes_.back().push_back(node);
  }

  void close_scope() {
    for (const Node& node : scopes_.back()) values_.at(node).pop_back();
    scopes_.pop_back();
  }

  void emit(const Node& node) {
    switch (node.op()) {
      case Op::Const: define(node, {scalars_.literal(node)}, {.constant = integer_of(node).value_or(0)}); break;
      case Op::Symbol: define_symbol(node); break;
      case Op::Launch:
        define(node, {scalars_.convert(node.as<LaunchAxis>() == LaunchAxis::Block ? block_ : thread_, DType::UInt32,
                                       node.dtype())});
        break;
      case Op::Range: open_loop(node); break;
      case Op::End: close_loop(node[0]); break;
      case Op::If:
        module_.open_if(scalar(node[0]));
        scopes_.emplace_back();
        break;
      case Op::Else:
        close_scope();
        module_.open_else();
        scopes_.emplace_back();
        break;
      case Op::EndIf:
        close_scope();
        module_.close_if();
        break;
      case Op::Vector: define(node, packed(node)); break;
      case Op::Extract: define(node, {lane_of(node[0], static_cast<int>(node.number()))}); break;
      case Op::Exchange: shuffle(node, spv::OpGroupNonUniformShuffleXor, module_.word(node.number())); break;
      case Op::FromLane:
        shuffle(node, spv::OpGroupNonUniformShuffle, scalars_.convert(scalar(node[1]), node[1].dtype(), DType::UInt32));
        break;
      default: is_arithmetic(node.op()) ? compute(node) : emit_access(node);
    }
  }

  void emit_access(const Node& node) {
    switch (node.op()) {
      case Op::Param:
      case Op::Register: memory_.declare(node); break;
      case Op::Local:
      case Op::Prefetch: break;
      case Op::Index: {
        Address place = address(node[1]);
        place.buffer = node[0];
        define(node, {}, std::move(place));
        break;
      }
      case Op::Load:
        define(node, node.size() == 1
                         ? memory_.load(address(node[0]), node.type())
                         : memory_.load(address(node[0]), node.type(), scalar(node[2]), value(node[1]).parts));
        break;
      case Op::Store:
        if (node.size() > 2) module_.open_if(scalar(node[2]));
        memory_.store(address(node[0]), node[1].type(), value(node[1]).parts);
        if (node.size() > 2) module_.close_if();
        break;
      case Op::Atomic: {
        const Id old = memory_.atomic(address(node[0]), node.as<ReduceInfo>().op, scalar(node[1]),
                                      node.size() > 3 ? scalar(node[3]) : 0);
        memory_.store(address(node[2]), node[1].type(), {old});
        break;
      }
      case Op::Barrier: memory_.barrier(node.as<Scope>()); break;
      case Op::Fragment: fragments_.declare(node); break;
      case Op::FragmentFill: fragments_.fill(node[0], scalar(node[1])); break;
      case Op::FragmentLoad: fragments_.move(node, address(node[1]), scalar(node[2])); break;
      case Op::FragmentStore: fragments_.move(node, address(node[0]), scalar(node[2])); break;
      case Op::FragmentMma: fragments_.multiply(node); break;
      default: fail<InternalError>("{} cannot be rendered as SPIR-V", name_of(node.op()));
    }
  }

  void define_symbol(const Node& symbol) {
    const auto number =
        static_cast<std::size_t>(std::ranges::find(program_.scalars, symbol) - program_.scalars.begin());
    const Words words = memory_.argument(ArgumentBlock(program_).first_scalar + number);
    const DType dtype = symbol.dtype();
    // An index is only ever cast, and compute() takes as many words as the cast needs.
    if (dtype == DType::Index) {
      define(symbol, words);
    } else if (is_half(dtype)) {
      const Node narrowed = cast(param(0, DType::Float32, {}), dtype);
      define(symbol, {scalars_.compute(narrowed, {scalars_.from_words({words[0]}, DType::Float32)})});
    } else {
      define(symbol, {scalars_.from_words(size_of(dtype) == 8 ? words : Words{words[0]}, dtype)});
    }
  }

  void compute(const Node& node) {
    if (node.lanes() > 1) fail<InternalError>("lowering left arithmetic on vectors");
    if (node[0].dtype() == DType::Index) {
      const bool fits = node[0].bounds().within(bounds_of(DType::Int32));
      const DType width = fits ? DType::Int32 : DType::Int64;
      const Words& words = value(node[0]).parts;
      define(node, {scalars_.convert(scalars_.from_words(fits ? Words{words[0]} : words, width), width, node.dtype())});
      return;
    }
    Words sources;
    for (const Node& source : node.sources()) sources.push_back(scalar(source));
    Address offset;
    if (node.is(Op::Add) && is_signed(node.dtype()) && node[1].is(Op::Const) &&
        node.bounds() != bounds_of(node.dtype())) {
      offset = address(node[0]);
      offset.constant += node[1].number();
    }
    define(node, {scalars_.compute(node, sources)}, offset);
  }

  /// A short loop with no loop or barrier inside.
  [[nodiscard]] bool is_worth_unrolling(const Node& range) const {
    if (!has_feature(target_, spirv_feature::kUnrolling) || !range[0].is(Op::Const)) return false;
    const auto body = std::span(program_.instructions).subspan(at_ + 1);
    const auto stop = std::ranges::find_if(
        body, [](const Node& node) { return node.is(Op::Range) || node.is(Op::End) || node.is(Op::Barrier); });
    const std::int64_t rounds = range[0].number();
    return stop->is(Op::End) && rounds <= kMostUnrolledRounds &&
           rounds * (stop - body.begin()) <= kMostUnrolledInstructions;
  }

  /// Whether the loop that ends here stores to Local memory, and has no barrier.
  [[nodiscard]] bool stores_locals(const Node& range) const {
    bool stores = false;
    for (std::size_t at = at_; program_.instructions[--at] != range;) {
      const Node& node = program_.instructions[at];
      if (node.is(Op::Barrier)) return false;
      stores = stores || (node.is(Op::Store) && node[0][0].is(Op::Local));
    }
    return stores;
  }

  void open_loop(const Node& range) {
    const Id type = scalars_.type(range.dtype());
    const Id counter = counters_.emplace_back(module_.variable(spv::StorageClassFunction, type));
    module_.effect(spv::OpStore, {counter, scalars_.literal(constant(range.dtype(), 0))});
    Id round = 0;
    module_.open_loop(
        [&] {
          round = module_.value(spv::OpLoad, type, {counter});
          return scalars_.test(is_signed(range.dtype()) ? spv::OpSLessThan : spv::OpULessThan,
                               {round, scalar(range[0])});
        },
        is_worth_unrolling(range) ? spv::LoopControlUnrollMask : spv::LoopControlMaskNone);
    scopes_.emplace_back();
    define(range, {round});
  }

  void close_loop(const Node& range) {
    const Words next{scalar(range), scalars_.literal(constant(range.dtype(), 1))};
    module_.effect(spv::OpStore, {counters_.back(), module_.value(spv::OpIAdd, scalars_.type(range.dtype()), next)});
    counters_.pop_back();
    close_scope();
    module_.close_loop();
    // NVIDIA's driver has taken a value from before such a loop for what a later, unrolled one loads.
    if (stores_locals(range)) memory_.fence_locals();
  }

  Words packed(const Node& vector) {
    const int size = size_of(vector.dtype());
    if (size * vector.lanes() > 16) fail<InternalError>("lowering left a vector of {} bytes", size * vector.lanes());
    Words words;
    for (int lane = 0; lane < vector.lanes(); ++lane) {
      const Words own = scalars_.to_words(scalar(vector[lane]), vector.dtype());
      if (const int byte = lane * size % 4; byte == 0) {
        words.insert(words.end(), own.begin(), own.end());
      } else {
        const Id placed = scalars_.on_words(spv::OpShiftLeftLogical, {own[0], module_.word(8 * byte)});
        words.back() = scalars_.on_words(spv::OpBitwiseOr, {words.back(), placed});
      }
    }
    return words;
  }

  Id lane_of(const Node& vector, int lane) {
    const int size = size_of(vector.dtype());
    const auto first = value(vector).parts.begin() + lane * size / 4;
    Words words(first, first + (size + 3) / 4);
    if (const int byte = lane * size % 4; byte != 0)
      words[0] = scalars_.on_words(spv::OpShiftRightLogical, {words[0], module_.word(8 * byte)});
    return scalars_.from_words(words, vector.dtype());
  }

  void shuffle(const Node& node, spv::Op op, Id lane) {
    Words words = value(node[0]).parts;
    if (target_.subgroup > 1) {
      module_.require(spv::CapabilityGroupNonUniformShuffle);
      if (node.lanes() == 1) words = scalars_.to_words(words[0], node.dtype());
      for (Id& word : words) word = scalars_.on_words(op, {module_.word(spv::ScopeSubgroup), word, lane});
      if (node.lanes() == 1) words = {scalars_.from_words(words, node.dtype())};
    }
    define(node, std::move(words));
  }

  const Program& program_;
  const Target& target_;
  Module module_;
  Scalars scalars_;
  Memory memory_;
  Fragments fragments_;
  NodeMap<std::vector<Value>> values_;
  std::vector<Nodes> scopes_;
  Words counters_;
  std::size_t at_ = 0;
  Id block_ = 0;
  Id thread_ = 0;
};

}  // namespace
}  // namespace spirv

std::string render_spirv(const ir::Program& program, const Target& target) {
  return spirv::Emitter(program, target).build();
}

}  // namespace pellucid::render

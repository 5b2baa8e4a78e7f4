#include "tensor/kernel_trace.h"

#include <algorithm>
#include <atomic>

#include "base/fail.h"
#include "ops/promotion.h"
#include "pellucid/spec/stages.h"
#include "pellucid/symbolic/simplify.h"
#include "tensor/builder.h"

namespace pellucid::custom {
namespace {

/// A processor keeps a thread's registers on its stack.
constexpr std::int64_t kMostRegisterBytes = 1 << 14;
constexpr std::int64_t kMostSharedBytes = 1 << 30;
constexpr int kMostThreads = 1024;

thread_local Trace* tracing = nullptr;

std::uint64_t next_serial() {
  static std::atomic<std::uint64_t> count{0};
  return ++count;
}

Node block_of(Nodes statements) { return ir::statement(Op::Block, std::move(statements)); }

}  // namespace

Trace::Trace(std::string name, Target target, const Launch& launch, const Tensors& tensors)
    : outer_(tracing), name_(std::move(name)), target_(std::move(target)), launch_(launch), scopes_{{next_serial()}} {
  ops::check_shape(name_, nodes_of(launch.blocks));
  ops::require(ir::le(ir::product(nodes_of(launch.blocks)), INT32_MAX),
               [&] { return fmt::format("{}: a launch has at most {} blocks", name_, INT32_MAX); });
  for (const int extent : launch.threads) {
    if (extent < 1 || extent > kMostThreads / threads_)
      fail<ValueError>("{}: a block has 1 to {} threads", name_, kMostThreads);
    threads_ *= extent;
  }
  for (const Tensor& tensor : tensors) {
    const Node slot = ir::param(static_cast<int>(tensors_.size()), tensor.dtype(), {tensor.size().node()});
    tensors_.push_back({slot, tensor.shape(), scope(), tensors_.size() + launch.out.size() >= tensors.size()});
  }
  tracing = this;
}

Trace::~Trace() { tracing = outer_; }

Trace& Trace::current() {
  if (tracing == nullptr) fail<ValueError>("kernel: a kernel's values and arrays can be used only inside its body");
  return *tracing;
}

std::pair<Node, std::vector<int>> Trace::finish(const Nodes& tensors) {
  if (depth() != 1) fail<ValueError>("{}: a loop or a branch was begun and never ended", name_);
  std::string entry = "custom_" + name_.substr(0, 64);
  std::ranges::replace_if(entry, [](unsigned char c) { return c > 127 || std::isalnum(c) == 0; }, '_');
  const Node grid = ir::statement(Op::Grid, {block_of(scopes_[0].statements), ir::product(nodes_of(launch_.blocks))},
                                  ir::GridInfo{entry, threads_});
  type_verify(ir::full_spec(), grid, name_);
  return {ir::make_custom({grid, uses_subgroups_ ? target_.subgroup : 0}, scalars_, tensors), ir::written_slots(grid)};
}

Array Trace::tensor(int number, bool output) const {
  const auto inputs = static_cast<int>(tensors_.size() - launch_.out.size());
  const int count = output ? static_cast<int>(launch_.out.size()) : inputs;
  if (number < 0 || number >= count)
    fail<IndexError>("{}: there is no {} {}, since the call has {}", name_, output ? "output" : "input", number, count);
  return tensors_[output ? inputs + number : number];
}

Node Trace::block_number() const {
  return {Op::Launch, DType::Index, {ir::product(nodes_of(launch_.blocks))}, ir::LaunchAxis::Block};
}

Node Trace::thread_number() const {
  return threads_ == 1 ? ir::index(0) : Node(Op::Launch, DType::Index, {ir::index(threads_)}, ir::LaunchAxis::Thread);
}

int Trace::subgroup() {
  if (threads_ % target_.subgroup != 0) {
    fail<ValueError>("{}: it uses subgroups, which have {} threads on {}, so a block cannot have {}", name_,
                     target_.subgroup, target_.name, threads_);
  }
  uses_subgroups_ = true;
  return target_.subgroup;
}

void Trace::check_open(std::uint64_t scope) const {
  if (scope == 0 || std::ranges::find(scopes_, scope, &Scope::serial) != scopes_.end()) return;
  fail<ValueError>("{}: a value is used after the loop, branch or kernel that made it. Carry it out in a variable.",
                   name_);
}

Value Trace::derived(Node node, const Values& operands) {
  std::uint64_t scope = 0;
  for (const Value& operand : operands) scope = std::max(scope, operand.scope_);
  return {std::move(node), scope};
}

Node Trace::node(const Value& value) {
  check_open(value.scope_);
  return value.number_ ? as("number", value, common_type("number", {value})) : value.node_;
}

Node Trace::as(std::string_view op, const Value& value, DType dtype) {
  check_open(value.scope_);
  const DType from = value.dtype();
  const bool takes_it = value.number_
                            ? is_float(dtype) || from == DType::Bool || (is_integer(from) && is_integer(dtype))
                            : from == widened(dtype) || (from == DType::Index && is_integer(dtype));
  if (!takes_it)
    fail<TypeError>("{}: {} takes {}, and got {}. Convert it with astype.", name_, op, name_of(dtype), name_of(from));
  if (!value.number_) return ir::cast(value.node_, dtype);
  const DType wide = dtype == DType::Index ? DType::Int64 : widened(dtype);
  Node converted = ir::simplify(ops::convert(op, {value.node_, true}, wide));
  if (is_float(dtype) && !converted.is(Op::Const)) {
    // The host computes it, and the kernel gets the result as an argument.
    const Node symbol(Op::Symbol, wide, {}, ir::SymbolInfo{fmt::format("float {}", scalars_.size())});
    converted = scalars_.emplace_back(symbol, converted).first;
  }
  return ir::simplify(ir::cast(converted, dtype));
}

Node Trace::as_index(std::string_view op, const Value& value) {
  if (!is_integer(value.dtype()))
    fail<TypeError>("{}: {} takes integers, and got {}", name_, op, name_of(value.dtype()));
  return ir::simplify(ir::cast(node(value), DType::Index));
}

DType Trace::common_type(std::string_view op, const Values& operands) const {
  std::optional<DType> typed;
  DType numbers = DType::Bool;
  for (const Value& operand : operands) {
    const DType dtype = operand.dtype();
    if (operand.number_) {
      if (dtype != DType::Bool && numbers != DType::Float32) numbers = is_float(dtype) ? DType::Float32 : DType::Index;
    } else if (!typed || typed == dtype) {
      typed = dtype;
    } else if (is_integer(dtype) && is_integer(*typed) && (dtype == DType::Index || typed == DType::Index) &&
               dtype != DType::UInt64 && typed != DType::UInt64) {
      typed = DType::Index;
    } else {
      fail<TypeError>("{}: the operands of {} are {} and {}. Convert one with astype.", name_, op, name_of(*typed),
                      name_of(dtype));
    }
  }
  return typed.value_or(numbers);
}

DType Trace::kept_type(const Value& value) {
  if (value.dtype() == DType::Bool || (!value.number_ && value.dtype() != DType::Index)) return value.dtype();
  return is_float(value.dtype()) ? DType::Float32 : DType::Int32;
}

Value Trace::let(const Node& value) {
  const Node place = new_register(value.dtype());
  emit(ir::store(place, value));
  return scoped(ir::load(place));
}

Array Trace::allocate(Op storage, const Shape& shape, DType dtype) {
  check_dtype(name_, dtype);
  const bool shared = storage == Op::Local;
  const std::int64_t most = shared ? kMostSharedBytes : kMostRegisterBytes;
  std::int64_t size = 1;
  for (const Size& extent : shape) {
    if (!extent.is_constant() || extent.value() < 1 || extent.value() > most / size_of(dtype) / size) {
      fail<ValueError>("{}: {} has a fixed shape and 1 to {} bytes, not {} {}", name_,
                       shared ? "shared memory" : "an array of registers", most, name_of(dtype), to_string(shape));
    }
    size *= extent.value();
  }
  const Node node(storage, dtype, {}, ir::StorageInfo{new_id(), size, shared ? shared_bytes_ : 0});
  if (shared) shared_bytes_ += (size * size_of(dtype) + 63) / 64 * 64;
  return {node, shape, shared ? scopes_[0].serial : scope(), true};
}

Node Trace::unknown_part(const Node& condition) const {
  const Node simple = ir::simplify(condition);
  const auto knows = [&](const Scope& scope) { return scope.facts.contains(simple); };
  return std::ranges::any_of(scopes_, knows) || ir::provable(simple) ? ir::boolean(true) : simple;
}

Trace::Place Trace::locate(std::string_view op, const Array& array, const Values& at, bool writes, const Ints& box) {
  check_open(array.scope_);
  if (writes && !array.writable_) fail<ValueError>("{}: {} cannot write to an input. Pass it as an output.", name_, op);
  if (at.size() != array.shape_.size() || at.size() < box.size()) {
    fail<IndexError>("{}: {} takes {}an index for each axis of {}, and got {}", name_, op,
                     box.empty() ? "" : "two axes or more, and ", to_string(array.shape_), at.size());
  }
  Node offset = ir::index(0);
  Node valid = ir::boolean(true);
  for (std::size_t axis = 0; axis < at.size(); ++axis) {
    const Node i = as_index(op, at[axis]);
    const Node extent = array.shape_[axis].node();
    const std::int64_t reach = axis + box.size() < at.size() ? 0 : box[axis + box.size() - at.size()] - 1;
    valid = valid & unknown_part(ir::le(0, i)) & unknown_part(ir::lt(i + reach, extent));
    offset = offset * extent + i;
  }
  return {ir::address(array.storage_, ir::simplify(offset)), ir::simplify(valid)};
}

void Trace::emit_checked(const Node& valid, const Node& access, Nodes instead) {
  if (ir::is_constant(valid, 1)) return emit(access);
  const Node word = ir::param(static_cast<int>(tensors_.size()), DType::Int32, {ir::index(1)});
  instead.push_back(ir::store(ir::address(word, 0), ir::constant(DType::Int32, 1)));
  emit(ir::statement(Op::If, {valid, block_of({access}), block_of(std::move(instead))}));
}

void Trace::open(const Node& head, const Node& facts) {
  if (depth() >= ir::kMaxRanges - 1)
    fail<ValueError>("{}: loops and branches nest at most {} deep", name_, depth() - 1);
  const Nodes parts = ir::conjuncts_of(ir::simplify(facts));
  scopes_.push_back({next_serial(), head, {parts.begin(), parts.end()}});
}

void Trace::close() {
  if (depth() == 1) fail<ValueError>("{}: there is no loop or branch to end", name_);
  const Node head = scopes_.back().head;
  const Node body = block_of(std::move(scopes_.back().statements));
  scopes_.pop_back();
  const bool first_branch = !head.is(Op::Range) && !head.is(Op::If);
  emit(head.is(Op::If) ? head.with_sources({head[0], head[1], body})
                       : ir::statement(first_branch ? Op::If : Op::For, {head, body}));
  scopes_.back().branch_end = first_branch ? scopes_.back().statements.size() : 0;
}

Node Trace::reopen_branch() {
  Scope& scope = scopes_.back();
  if (scope.branch_end == 0 || std::exchange(scope.branch_end, 0) != scope.statements.size())
    fail<ValueError>("{}: otherwise must directly follow a when", name_);
  Node branch = std::move(scope.statements.back());
  scope.statements.pop_back();
  return branch;
}

}  // namespace pellucid::custom

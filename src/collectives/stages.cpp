#include "collectives/stages.h"

#include <algorithm>

#include "ops/attention.h"
#include "ops/collectives.h"
#include "ops/math.h"

namespace pellucid::collectives {
namespace {

/// About how many operations take as long as storing an element and loading it again.
constexpr int kStoreCost = 8;
/// The most that are repeated for a tensor which is far larger than what it is computed from, such as a mask.
constexpr int kMostOperations = 32;
constexpr std::size_t kMostSources = 16;

/// Turns the bits of a float or an unsigned integer into a signed integer of the same order. It undoes itself.
Node in_order(const Node& bits, DType dtype) {
  const ir::Bounds limits = ir::bounds_of(bits.dtype());
  return is_float(dtype) ? bits ^ ((bits >> (8 * size_of(dtype) - 1)) & limits.max) : bits ^ limits.min;
}

/// MPI and NCCL leave open what the maximum of a NaN is, and MPICH 4.0 compares unsigned integers as if they had a
/// sign. So only signed integers are compared, among which a NaN is the extreme.
Node with_signed_extremes(const Node& outputs) {
  return ir::transform(outputs, [](const Node& node, Nodes sources) {
    const auto* info = std::get_if<ir::ReduceInfo>(&node.argument());
    const bool extreme = info != nullptr && (info->op == Op::Max || info->op == Op::Min);
    const DType dtype = node.dtype();
    if (!extreme || !ops::crosses_processes(node) || is_signed(dtype)) return node.with_sources(std::move(sources));
    const Node x = sources[0];
    const DType key = size_of(dtype) == 8 ? DType::Int64 : DType::Int32;
    Node keys = in_order(ir::bitcast(x, key), dtype);
    if (is_float(dtype))
      keys = ir::where(ops::isnan(x), ir::identity_of(info->op == Op::Max ? Op::Min : Op::Max, key), keys);
    sources[0] = Node(Op::After, key, {keys, ir::index(ops::turn_of(node))});
    return ir::bitcast(in_order(Node(node.op(), key, std::move(sources), node.argument()), dtype), dtype);
  });
}

/// The tensor with the same elements in the same order.
Node stored_form(Node x) {
  while (x.is(Op::Reshape) || (x.is(Op::After) && x.size() == 2 && x[1].is(Op::Const))) x = Node(x[0]);
  return x;
}

class Cutter {
 public:
  Cutter(const Node& outputs, Across across) : across_(across), order_(tensors_of(outputs)) {
    for (const Node& node : order_) {
      if (node.is(Op::Param)) result_.inputs = std::max(result_.inputs, static_cast<int>(node.number()) + 1);
      facts_.try_emplace(node);
      for (const Node& operand : operands_of(node)) ++facts_.at(operand).users;
    }
    for (const Node& output : outputs.sources()) ++facts_.at(output).users;
    for (const Node& node : order_) note_recipe(node);
    result_.values = result_.inputs;
    find_homes();

    for (const Node& output : outputs.sources()) result_.outputs.push_back(require(stored_form(output), last_));
    for (const Node& node : order_) {
      if (!is_cut(node)) continue;
      const int stage = facts_.at(node).home;
      const Exchange exchange{node, require(stored_form(node[0]), stage), value_of(node)};
      result_.stages[stage].exchanges.push_back(exchange);
    }
    for (int stage = last_; stage >= 0; --stage) build(stage);
  }

  Staging finish(const std::vector<int>& donated) {
    std::vector<int> last_use(result_.values, 0);
    std::vector<bool> writable(result_.values);
    for (const int slot : donated) {
      if (slot < result_.inputs) writable[slot] = true;
    }
    for (int number = 0; number <= last_; ++number) {
      const Stage& stage = result_.stages[number];
      for (const int value : stage.inputs) last_use[value] = number;
      for (const int value : stage.results) last_use[value] = number;
      for (const Exchange& exchange : stage.exchanges) {
        last_use[exchange.operand] = last_use[exchange.result] = number;
        // It may be the input's own memory that is being sent while later stages run.
        const Node* sent = &exchange.collective[0];
        while (is_view(*sent)) sent = &(*sent)[0];
        if (sent->is(Op::Param)) writable[sent->number()] = false;
      }
    }
    for (const int value : result_.outputs) last_use[value] = last_ + 1;
    for (int value = 0; value < result_.values; ++value) {
      if (last_use[value] > last_) continue;
      Stage& stage = result_.stages[last_use[value]];
      stage.expired.push_back(value);
      const auto slot = std::ranges::find(stage.inputs, value);
      if (writable[value] && slot != stage.inputs.end())
        stage.donated.push_back(static_cast<int>(slot - stage.inputs.begin()));
    }
    return std::move(result_);
  }

 private:
  struct Facts {
    int home = 0;  ///< The stage that computes it, or after which its collective starts.
    bool repeated = false;
    int operations = 0;  ///< With `sources`, what repeating it takes.
    Nodes sources;
    int users = 0;
    int value = -1;
  };

  [[nodiscard]] bool is_cut(const Node& node) const {
    return ops::is_collective(node.op()) && ops::crosses_processes(node) == (across_ == Across::Processes);
  }

  /// Whether the tensor is computed by a kernel that could go on to compute its only user.
  [[nodiscard]] bool ends_in_its_user(const Node& tensor) const {
    const Node* at = &tensor;
    while ((at->is(Op::Reshape) || at->is(Op::Permute)) && facts_.at(*at).users == 1) at = &(*at)[0];
    const Facts& facts = facts_.at(*at);
    return facts.users == 1 && !facts.repeated && !at->is(Op::Param) && !is_cut(*at);
  }

  /// Decides whether a later stage that needs the tensor computes it again, much as fusion does among kernels.
  void note_recipe(const Node& node) {
    Facts& facts = facts_.at(node);
    const bool always = is_view(node) || node.is(Op::Const) || node.is(Op::Symbol) || node.dtype() == DType::Index;
    if (!always && !ir::is_arithmetic(node.op()) && !node.is(Op::Concat)) return;
    const double bytes = bytes_of(node);
    double read = 0;
    for (const Node& operand : is_view(node) ? operands_of(node).first(1) : operands_of(node)) {
      if (!always && bytes <= bytes_of(operand) && ends_in_its_user(operand)) return;
      const Facts& theirs = facts_.at(operand);
      if (theirs.repeated) facts.operations += theirs.operations;
      for (const Node& source : theirs.repeated ? theirs.sources : Nodes{operand}) {
        if (facts.sources.size() > kMostSources || std::ranges::count(facts.sources, source) != 0) continue;
        facts.sources.push_back(source);
        read += bytes_of(source);
      }
    }
    const Op op = node.op();
    const bool slow = (op >= Op::Sqrt && op <= Op::Erf) || (op >= Op::Div && op <= Op::Pow);
    facts.operations = std::min(facts.operations + (always ? 0 : slow ? 2 * kStoreCost : 1), kMostOperations);
    const bool cheap = facts.operations <= kStoreCost && read <= 1.25 * bytes;
    const bool broad = facts.operations < kMostOperations && read <= 0.25 * bytes;
    facts.repeated = always || (facts.sources.size() <= kMostSources && (cheap || broad));
  }

  /// By turn, but never before one that it needs.
  [[nodiscard]] ir::NodeMap<int> rounds_by_turn() const {
    Nodes cuts;
    std::ranges::copy_if(order_, std::back_inserter(cuts), [&](const Node& node) { return is_cut(node); });
    std::ranges::stable_sort(cuts, {}, ops::turn_of);
    ir::NodeMap<int> rounds;
    for (const Node& node : tensors_of(ir::tuple(cuts))) {
      if (is_cut(node)) rounds.emplace(node, static_cast<int>(rounds.size()) - static_cast<int>(cuts.size()));
    }
    return rounds;
  }

  /// Counts back from the last stage, which is 0 until the number of stages is known.
  void find_homes() {
    const ir::NodeMap<int> rounds = across_ == Across::Processes ? rounds_by_turn() : ir::NodeMap<int>();
    for (auto node = order_.rbegin(); node != order_.rend(); ++node) {
      int& home = facts_.at(*node).home;
      if (is_cut(*node)) home = across_ == Across::Processes ? rounds.at(*node) : home - 1;
      for (const Node& operand : operands_of(*node)) facts_.at(operand).home = std::min(facts_.at(operand).home, home);
      last_ = std::max(last_, -home);
    }
    for (const Node& node : order_) {
      Facts& facts = facts_.at(node);
      facts.home = node.is(Op::Output) ? facts_.at(node[0]).home : facts.home + last_;
    }
    keep_attention_together();
    result_.stages.resize(last_ + 1);
    roots_.resize(last_ + 1);
  }

  /// The kernel of an attention also gives the peaks and totals that its gradients need.
  void keep_attention_together() {
    ir::NodeMap<Nodes> siblings;
    for (const Node& node : order_) {
      const std::optional<ops::Streamed> kind = ops::streamed_kind(node);
      if (kind && !ops::is_gradient(*kind))
        siblings[ir::tuple({node.sources().begin() + 1, node.sources().end()})].push_back(node);
    }
    for (const auto& [operands, calls] : siblings) {
      int first = last_;
      for (const Node& call : calls) first = std::min(first, facts_.at(call).home);
      for (const Node& call : calls) facts_.at(call).home = first;
    }
  }

  int value_of(const Node& node) {
    if (node.is(Op::Param)) return static_cast<int>(node.number());
    int& value = facts_.at(node).value;
    if (value < 0) value = result_.values++;
    return value;
  }

  /// Whether a stage finds the tensor in memory.
  [[nodiscard]] bool is_input(const Node& node, int stage) const {
    const Facts& facts = facts_.at(node);
    return node.is(Op::Param) || is_cut(node) || (!facts.repeated && facts.home < stage);
  }

  /// Sees to it that the tensor is in memory at the end of the stage.
  int require(const Node& node, int stage) {
    if (!node.is(Op::Param) && !is_cut(node)) {
      Nodes& roots = roots_[is_input(node, stage) ? facts_.at(node).home : stage];
      if (std::ranges::count(roots, node) == 0) roots.push_back(node);
    }
    return value_of(node);
  }

  /// An After need not wait for what an earlier stage has done.
  [[nodiscard]] Nodes operands_in(const Node& node, int stage) const {
    Nodes operands;
    for (const Node& operand : operands_of(node)) {
      const bool past =
          node.is(Op::After) && !operands.empty() && operand.rank() > 0 && facts_.at(operand).home < stage;
      if (!past) operands.push_back(operand);
    }
    return operands;
  }

  void build(int number) {
    Stage& stage = result_.stages[number];
    ir::NodeMap<Node> built;
    for (Nodes stack(roots_[number].rbegin(), roots_[number].rend()); !stack.empty();) {
      const Node node = stack.back();
      if (built.contains(node)) {
        stack.pop_back();
      } else if (is_input(node, number)) {
        built.emplace(node, ir::param(static_cast<int>(stage.inputs.size()), node.dtype(), node.shape()));
        stage.inputs.push_back(require(node, number));
      } else {
        Nodes operands = operands_in(node, number);
        const std::size_t depth = stack.size();
        std::copy_if(operands.rbegin(), operands.rend(), std::back_inserter(stack),
                     [&](const Node& operand) { return !built.contains(operand); });
        if (stack.size() != depth) continue;
        for (Node& operand : operands) operand = built.at(operand);
        built.emplace(node, with_operands(node, operands, node.shape()));
      }
    }
    Nodes outputs;
    for (const Node& root : roots_[number]) {
      outputs.push_back(built.at(root));
      stage.results.push_back(value_of(root));
    }
    stage.outputs = ir::tuple(std::move(outputs));
  }

  Across across_;
  Nodes order_;
  ir::NodeMap<Facts> facts_;
  int last_ = 0;
  std::vector<Nodes> roots_;  ///< What each stage stores.
  Staging result_;
};

}  // namespace

Staging cut_into_stages(const Node& outputs, const std::vector<int>& donated, Across across) {
  return Cutter(across == Across::Processes ? with_signed_extremes(outputs) : outputs, across).finish(donated);
}

}  // namespace pellucid::collectives

#include "pellucid/spec/accesses.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/scalar.h"
#include "pellucid/ir/text.h"
#include "spec/algebra.h"

namespace pellucid::ir {
namespace {

constexpr int kCornersToTry = 64;

/// Elements of a buffer that a node reaches through the address among its sources.
struct Span {
  std::size_t source = 0;
  std::int64_t length = 1;  ///< In lanes.
  bool exact = true;        ///< Otherwise the length is only a bound.
};

std::vector<Span> spans_of(const Node& node) {
  const auto box = [&] { return std::int64_t{node[1].as<ViewInfo>().box_rows} * node[1].as<ViewInfo>().box_columns; };
  switch (node.op()) {
    case Op::Load: return {{0, node.lanes()}};
    case Op::Store: return {{0, node[1].lanes()}};
    case Op::CheckIndex: return {{3}};
    case Op::Atomic: return {{0}, {2}};
    case Op::SignalInit:
    case Op::SignalArrive:
    case Op::SignalExpect:
    case Op::SignalWait: return {{0}};
    case Op::BulkLoad: return {{0, box()}, {2}};
    case Op::BulkStore: return {{0, box()}};
    case Op::MmaIssue: {
      const auto& info = node.as<MmaInfo>();
      const auto operand = [&](std::int64_t extent, bool transposed, std::int64_t panel) {
        const std::int64_t row = (transposed ? info.k : extent) - 1;
        const std::int64_t column = (transposed ? extent : info.k) - 1;
        return row * 64 + column % 64 + column / 64 * panel + 1;
      };
      const bool held = node[1][0].is(Op::Register);
      return {{0, info.n / 2},
              {1, held ? info.k / 2 : operand(info.m, info.a_transposed, info.a_panel)},
              {2, operand(info.n, info.b_transposed, info.b_panel)}};
    }
    case Op::FragmentLoad:
    case Op::FragmentStore: {
      const std::size_t address = node.is(Op::FragmentLoad) ? 1 : 0;
      const auto& info = node[1 - address].as<FragmentInfo>();
      const auto [rows, columns] =
          node.number() != 0 ? std::pair(info.columns, info.rows) : std::pair(info.rows, info.columns);
      // A pitch that is not constant is taken at its largest, and one that may be negative proves nothing.
      const std::int64_t pitch = node[2].min() < 0 ? INT32_MAX : std::min<std::int64_t>(node[2].max(), INT32_MAX);
      return {{address, (rows - 1) * pitch + columns, node[2].is(Op::Const)}};
    }
    case Op::FragmentMma: {
      if (node[0].is(Op::Fragment)) return {};
      const auto& info = node.as<MmaInfo>();
      return {{0, info.m * info.n / 32}, {1, info.m * info.k / 32}, {2, info.n * info.k / 32}};
    }
    case Op::LoadMatrices: return {{0, node.as<Ints>()[0] * node[0].lanes()}, {1, 16 / size_of(node[1].dtype())}};
    case Op::AsyncCopy: {
      const std::int64_t length = node.number() / size_of(node[0].dtype());
      return {{0, length}, {1, length}};
    }
    default: return {};
  }
}

const Node& index_of(const Node& address) { return address.is(Op::Cast) ? address[0] : address; }

bool is_gated(const Node& node, const Span& span) {
  return node.is(Op::AsyncCopy) ? span.source == 1 : (node.is(Op::Load) || node.is(Op::Store)) && node.size() == 3;
}

/// In lanes.
Node size_of_buffer(const Node& buffer) {
  return buffer.is(Op::Param) ? buffer.shape().at(0) : index(buffer.as<StorageInfo>().size * buffer.lanes());
}

/// The values of nodes when each symbol, range and launch index is at one of its ends.
class Corner {
 public:
  /// Corner 0 has every one at its greatest and corner 1 at its least.
  explicit Corner(std::uint64_t number) : number_(number) {}

  /// Nothing if the node reads memory or lies in a loop that does not run.
  std::optional<std::int64_t> operator()(const Node& root, int lane = 0) {
    for (const Node& node : toposort(root, [&](const Node& node) { return !values_.contains(node); })) {
      if (!values_.contains(node)) values_.emplace(node, lanes_of(node));
    }
    const std::vector<Scalar>& lanes = values_.at(root);
    return lanes.empty() ? std::nullopt : std::optional(lanes[lanes.size() == 1 ? 0 : lane].integer());
  }

  [[nodiscard]] const std::string& choices() const { return choices_; }

 private:
  std::vector<Scalar> choose(const Node& node, const std::string& name, std::int64_t least, std::int64_t greatest) {
    if (greatest < least) return {};
    const bool high = number_ == 0 || (number_ > 1 && (node.hash() >> number_ & 1) != 0);
    choices_ += fmt::format("{}{} = {}", choices_.empty() ? " when " : ", ", name, high ? greatest : least);
    return {Scalar::of(high ? greatest : least)};
  }

  std::vector<Scalar> lanes_of(const Node& node) {
    std::vector<const std::vector<Scalar>*> sources;
    for (const Node& source : node.sources()) {
      if (sources.emplace_back(&values_.at(source))->empty()) return {};
    }
    if (node.is(Op::Const)) return {scalar_of(node)};
    if (node.is(Op::Range))
      return choose(node, fmt::format("range {}", node.number()), 0, sources[0]->at(0).integer() - 1);
    if (node.is(Op::Launch)) {
      return choose(node, node.as<LaunchAxis>() == LaunchAxis::Block ? "block" : "thread", 0,
                    sources[0]->at(0).integer() - 1);
    }
    if (node.is(Op::Symbol) && is_integer(node.dtype())) {
      const auto& info = node.as<SymbolInfo>();
      const auto below = [&](std::int64_t x) { return (x % info.multiple_of + info.multiple_of) % info.multiple_of; };
      return choose(node, info.name, info.min + below(-below(info.min)), info.max - below(info.max));
    }
    std::vector<Scalar> lanes;
    for (int lane = 0; lane < node.lanes() && (is_arithmetic(node.op()) || node.is(Op::Vector)); ++lane) {
      std::vector<Scalar> operands;
      for (const std::vector<Scalar>* source : sources) operands.push_back((*source)[source->size() == 1 ? 0 : lane]);
      lanes.push_back(node.is(Op::Vector) ? operands[lane]
                                          : compute(node.op(), node.dtype(), node.sources().back().dtype(), operands));
    }
    return lanes;
  }

  std::uint64_t number_;
  NodeMap<std::vector<Scalar>> values_;
  std::string choices_;
};

/// Walks over a list of nodes in which each comes after its sources.
class Checker {
 public:
  explicit Checker(std::span<const Node> assumptions) {
    scopes_.emplace_back();
    for (const Node& assumption : assumptions) assume(assumption, algebra_.on_host(assumption).if_true);
  }

  /// From here on, until the scope closes, `condition` holds, from which `facts` follow.
  void assume(const Node& condition, const Facts& facts) {
    conditions_.push_back(condition);
    facts_.insert(facts_.end(), facts.begin(), facts.end());
  }

  void open() { scopes_.push_back({facts_.size(), conditions_.size()}); }

  void close() {
    for (const Node& node : scopes_.back().listed) listings_[node].pop_back();
    facts_.resize(scopes_.back().facts);
    conditions_.resize(scopes_.back().conditions);
    scopes_.pop_back();
  }

  const Lanes& meaning(const Node& node) { return listings_.at(node).back(); }
  const Polynomial& on_host(const Node& node) { return algebra_.on_host(node).value; }

  void visit(const Node& node) {
    Lanes size;
    std::vector<const Lanes*> sources;
    if (node.is(Op::Launch)) {
      size = {{on_host(node[0])}};
      sources = {&size};
    } else if (node.is(Op::View)) {
      check_view(node);
    } else if (!node.is(Op::Param)) {
      for (const Node& source : node.sources()) sources.push_back(&meaning(source));
    }
    for (const Span& span : spans_of(node)) check(node, span);
    Lanes lanes = algebra_.meaning_of(node, sources);
    listings_[node].push_back(std::move(lanes));
    scopes_.back().listed.push_back(node);
  }

  std::vector<AccessDoubt> doubts;

 private:
  struct Scope {
    std::size_t facts = 0;
    std::size_t conditions = 0;
    Nodes listed;
  };

  [[nodiscard]] bool holds(Facts facts, const Facts& goals) const {
    facts.insert(facts.end(), facts_.begin(), facts_.end());
    return proves(algebra_.unknowns(), facts, goals);
  }

  void check(const Node& node, const Span& span) {
    const Node& buffer = index_of(node[span.source])[0];
    const Polynomial first = meaning(node[span.source]).front().value * buffer.lanes();
    const Polynomial room = on_host(size_of_buffer(buffer)) - 1 - first;
    const Lanes gates = is_gated(node, span) ? meaning(node[2]) : Lanes(1);
    // One gate covers the whole span.
    const std::int64_t covered = span.length / std::ssize(gates);
    for (std::int64_t lane = 0; lane < std::ssize(gates); ++lane) {
      if (!holds(gates[lane].if_true, {first + lane, room - lane - (covered - 1)})) return doubt(node, span);
    }
  }

  void check_view(const Node& view) {
    Facts filled;
    Polynomial last = on_host(view[1]);
    Facts goals{last};
    for (std::size_t axis = 0; axis < view[2].size(); ++axis) {
      filled.push_back(on_host(view[2][axis]) - 1);
      goals.push_back(on_host(view[3][axis]));
      last = last + filled.back() * goals.back();
    }
    goals.push_back(on_host(size_of_buffer(view[0])) - 1 - last);
    if (holds(filled, goals)) return;
    doubts.push_back({AccessDoubt::Kind::Unproved, view, "not proved to be inside its buffer: " + summary(view)});
  }

  void doubt(const Node& node, const Span& span) {
    const Node& address = index_of(node[span.source]);
    for (int number = 0; span.exact && number < kCornersToTry; ++number) {
      Corner corner(number);
      const std::optional<std::int64_t> offset = corner(address[1]);
      const std::optional<std::int64_t> size = corner(size_of_buffer(address[0]));
      if (!offset || !size || !std::ranges::all_of(conditions_, [&](const Node& c) { return corner(c) == 1; }))
        continue;
      for (int lane = 0; lane < span.length; ++lane) {
        const std::int64_t at = *offset * address.lanes() + lane;
        if ((at >= 0 && at < *size) || (is_gated(node, span) && corner(node[2], lane) != 1)) continue;
        doubts.push_back({AccessDoubt::Kind::Wrong, node,
                          fmt::format("proved to be outside its buffer, at element {} of {}{}: {}", at, *size,
                                      corner.choices(), summary(node, 6))});
        return;
      }
    }
    doubts.push_back({AccessDoubt::Kind::Unproved, node, "not proved to be inside its buffer: " + summary(node, 6)});
  }

  Algebra algebra_;
  Facts facts_;
  Nodes conditions_;
  std::vector<Scope> scopes_;
  NodeMap<std::vector<Lanes>> listings_;
};

}  // namespace

std::vector<AccessDoubt> doubtful_accesses(const Program& program, std::span<const Node> assumptions) {
  Checker checker(assumptions);
  checker.assume(lt(0, program.blocks), {checker.on_host(program.blocks) - 1});
  Nodes branches;
  for (const Node& node : program.instructions) {
    if (node.is(Op::End) || node.is(Op::Else) || node.is(Op::EndIf)) checker.close();
    if (node.is(Op::Range) || node.is(Op::Else) || node.is(Op::If)) checker.open();
    if (node.is(Op::If)) {
      branches.push_back(node[0]);
      checker.assume(node[0], checker.meaning(node[0]).front().if_true);
    } else if (node.is(Op::Else)) {
      checker.assume(logical_not(branches.back()), checker.meaning(branches.back()).front().if_false);
    } else if (node.is(Op::EndIf)) {
      branches.pop_back();
    } else if (!node.is(Op::End)) {
      if (node.is(Op::Range)) checker.assume(lt(0, node[0]), {checker.meaning(node[0]).front().value - 1});
      checker.visit(node);
    }
  }
  return std::move(checker.doubts);
}

std::vector<AccessDoubt> doubtful_accesses(const Node& kernel, std::span<const Node> assumptions) {
  Checker checker(assumptions);
  // Nothing in a kernel runs unless each of its own ranges has a point.
  for (std::size_t i = 1; kernel.is(Op::Kernel) && i < kernel.size(); ++i) {
    if (kernel[i][0].ranges() == 0) checker.assume(lt(0, kernel[i][0]), {checker.on_host(kernel[i][0]) - 1});
  }
  for (const Node& node : toposort(kernel)) checker.visit(node);
  return std::move(checker.doubts);
}

}  // namespace pellucid::ir

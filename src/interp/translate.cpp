#include <algorithm>

#include "base/fail.h"
#include "interp/code.h"
#include "interp/handlers.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

bool is_reduction(Op op) { return op >= Op::Reduce && op <= Op::Attend; }

/// Whether the host or a loop gives the node its value, so that its sources are not evaluated where it is used.
bool is_given(Op op) {
  return op == Op::Param || op == Op::View || op == Op::Launch || op == Op::Tile || op == Op::Range || is_reduction(op);
}

/// The part of translation that all stages share: one node, or one end of a loop or branch, at a time.
class Emitter {
 public:
  Code code;

  Emitter(Stage stage, const ir::Bindings& bindings) : bindings_(bindings) { code.stage = stage; }

  [[nodiscard]] int here() const { return static_cast<int>(code.steps.size()); }

  int new_slots(int count) {
    code.slots.resize(code.slots.size() + count);
    return static_cast<int>(code.slots.size()) - count;
  }

  [[nodiscard]] Handler handler(Op op) const {
    const Handler run = handler_of(code.stage, op);
    if (run == nullptr) fail<ValueError>("the interpreter has no {} at this stage", name_of(op));
    return run;
  }

  Step& add(Handler run, const Node& node, std::vector<Source> sources = {}) {
    const Operation operation = is_arithmetic(node.op()) ? Operation::of(node) : Operation{node.op(), node.dtype()};
    return code.steps.emplace_back(Step{run, node, operation, node.lanes(), 0, std::move(sources), 0, instruction});
  }

  /// Adds the step that computes `node` from `sources`, if it needs one.
  Source emit(const Node& node, std::vector<Source> sources) {
    const Handler run = handler(node.op());
    switch (node.op()) {
      case Op::Const:
      case Op::Symbol:
      case Op::Param:
      case Op::Local:
      case Op::Fragment:
      case Op::Tile:
      case Op::View: return fixed(node);
      case Op::Index: return {.slot = sources.at(1).slot, .array = sources[0].array};
      case Op::Element: return {.slot = sources.at(1).slot, .array = sources[0].array, .column = sources.at(2).slot};
      case Op::Register: sources = {{.array = declare(node)}}; break;
      case Op::Cast:
        if (node[0].is(Op::Index)) return sources[0];
        break;
      case Op::Atomic:
      case Op::Store:
      case Op::FragmentStore: mark_stored(sources.at(0).array); break;
      case Op::CheckIndex: mark_stored(sources.at(3).array); break;
      case Op::CopyOut:
      case Op::BulkStore: mark_stored(code.views.at(sources.at(1).array).array); break;
      default: break;
    }
    if (run == do_nothing) return {};
    Step& step = add(run, node, std::move(sources));
    if (node.is(Op::Register)) return step.sources[0];
    if (node.dtype() != DType::Void) step.result = new_slots(node.lanes());
    return {step.result, node.lanes()};
  }

  void open_loop(const Node& range, int slot, const Source& extent) {
    open_.push_back(here());
    add(handler(Op::Range), range, {extent, {new_slots(1)}}).result = slot;
  }

  void close_loop() {
    const int opening = close(Op::Range);
    code.steps[opening].jump = here() + 1;
    Step step = code.steps[opening];
    step.run = repeat_loop;
    step.jump = opening + 1;
    code.steps.push_back(std::move(step));
  }

  void open_branch(const Node& branch, const Source& condition) {
    open_.push_back(here());
    add(handler(Op::If), branch, {condition});
  }

  void open_else() {
    const int opening = close(Op::If);
    code.steps[opening].jump = here() + 1;
    open_.push_back(here());
    add(jump, Node(code.steps[opening].node));
  }

  void close_branch() { code.steps[close(Op::If)].jump = here(); }

  void finish() {
    if (!open_.empty()) fail<ValueError>("{} is never closed", summary(code.steps[open_.back()].node));
    code.end = here();
  }

  /// A node that is the same in every thread and at every time.
  Source fixed(const Node& node) {
    if (const auto found = fixed_.find(node); found != fixed_.end()) return found->second;
    Source source;
    if (node.is(Op::View)) {
      source.array = static_cast<int>(code.views.size());
      code.views.push_back({node, declare_once(node[0]), integer(node[1]), integers(node[2]), integers(node[3])});
    } else if (node.is(Op::Const) || node.is(Op::Symbol)) {
      source.slot = new_slots(1);
      code.slots[source.slot] = {ir::evaluate(node, bindings_)};
    } else {
      source.array = declare_once(node);
    }
    return fixed_[node] = source;
  }

  int instruction = -1;

 private:
  int close(Op op) {
    if (open_.empty() || !code.steps[open_.back()].node.is(op)) {
      fail<ValueError>("instruction {} closes a {} that is not the innermost scope", instruction, name_of(op));
    }
    const int opening = open_.back();
    open_.pop_back();
    return opening;
  }

  void mark_stored(int array) { code.arrays.at(array).stored = true; }

  [[nodiscard]] std::int64_t integer(const Node& node) const { return ir::evaluate(node, bindings_).integer(); }

  [[nodiscard]] Ints integers(const Node& tuple) const {
    Ints values;
    for (const Node& item : tuple.sources()) values.push_back(integer(item));
    return values;
  }

  int declare_once(const Node& node) {
    const auto found = std::ranges::find(code.arrays, node, &Declared::node);
    return found != code.arrays.end() ? static_cast<int>(found - code.arrays.begin()) : declare(node);
  }

  int declare(const Node& node) {
    Declared array{node, node.op(), node.lanes(), size_of(node.dtype()), node.lanes()};
    if (node.is(Op::Param)) {
      for (const std::int64_t extent : integers(node[0])) array.size *= extent;
      array.start = node.number();
    } else if (node.is(Op::Tile)) {
      array.size = std::int64_t{node.as<ir::TileInfo>().rows} * node.as<ir::TileInfo>().columns;
      array.start = code.tiles++;
    } else if (node.is(Op::Fragment)) {
      array.size = std::int64_t{node.as<ir::FragmentInfo>().rows} * node.as<ir::FragmentInfo>().columns;
    } else {
      array.size *= node.as<ir::StorageInfo>().size;
      array.start = node.is(Op::Local) ? node.as<ir::StorageInfo>().offset : code.register_lanes;
      if (node.is(Op::Register)) code.register_lanes += array.size;
    }
    code.arrays.push_back(std::move(array));
    return static_cast<int>(code.arrays.size()) - 1;
  }

  const ir::Bindings& bindings_;
  ir::NodeMap<Source> fixed_;
  std::vector<int> open_;
};

/// Flattens the statements of a Kernel or a Grid.
class Flattener {
 public:
  Flattener(Stage stage, const ir::Bindings& bindings) : out_(stage, bindings) {}

  Code run(const Node& root) && {
    if (root.ranges() != 0) fail<ValueError>("{} uses a range that nothing binds", summary(root));
    for (const Node& node : ir::toposort(root)) {
      if (node.is(Op::Register) || node.is(Op::Fragment)) variables_[node] = out_.emit(node, {});
    }
    then(root);
    while (!pending_.empty()) {
      const std::function<void()> next = std::move(pending_.back());
      pending_.pop_back();
      next();
    }
    out_.finish();
    for (std::size_t i = 0; i < out_.code.reductions.size(); ++i) reduction_body(i);
    return std::move(out_.code);
  }

 private:
  // Work that is added last is done first.
  void then(std::function<void()> work) { pending_.push_back(std::move(work)); }
  void then(const Node& node) {
    pending_.emplace_back([this, node] { statement(node); });
  }

  void statement(const Node& node) {
    // A custom kernel's threads run the ops of a program, inside the structure of a grid.
    const bool structure = node.is(Op::Grid) || node.is(Op::Block) || node.is(Op::For);
    const Handler run = structure && out_.code.stage == Stage::Program ? do_nothing : out_.handler(node.op());
    const std::span<const Node> sources = node.sources();
    switch (node.op()) {
      case Op::Kernel: return loops(sources.subspan(1), node[0]);
      case Op::For: return loops(sources.first(1), node[1]);
      case Op::Map:
        out_.add(run, node);
        then([=, this] { out_.add(run, node); });
        loops(sources.subspan(1), node[0]);
        out_.add(next_coordinate, node);
        return;
      case Op::Grid:
      case Op::Turn: return then(node[0]);
      case Op::Produce: return then(node[1]);
      case Op::Block:
        for (auto inner = sources.rbegin(); inner != sources.rend(); ++inner) then(*inner);
        return;
      case Op::If:
        out_.open_branch(node, values({node[0]})[0]);
        then([this] { out_.close_branch(); });
        if (node.size() == 3) {
          then(node[2]);
          then([this] { out_.open_else(); });
        }
        return then(node[1]);
      case Op::Group: return group(node);
      default:
        if (run != do_nothing) out_.emit(node, values(flat_sources(node)));
    }
  }

  /// The sources, with the items of a Tuple in its place.
  static Nodes flat_sources(const Node& node) {
    Nodes flat;
    for (const Node& source : node.sources()) {
      const Nodes items = source.is(Op::Tuple) ? source.sources() : Nodes{source};
      flat.insert(flat.end(), items.begin(), items.end());
    }
    return flat;
  }

  void group(const Node& node) {
    Nodes all;
    for (const Node& store : node.sources()) all.insert(all.end(), store.sources().begin(), store.sources().end());
    const std::vector<Source> sources = values(all);
    auto next = sources.begin();
    for (const Node& store : node.sources()) {
      out_.emit(store, {next, next + std::ssize(store.sources())});
      next += std::ssize(store.sources());
    }
  }

  void loops(std::span<const Node> ranges, const Node& body) {
    for (const Node& range : ranges) {
      open_loop(range);
      then([this] { out_.close_loop(); });
    }
    then(body);
  }

  void open_loop(const Node& range) { out_.open_loop(range, slot_of(range), values({range[0]})[0]); }

  int slot_of(const Node& range) {
    if (!range_slots_.contains(range)) range_slots_[range] = out_.new_slots(1);
    return range_slots_[range];
  }

  /// Evaluates expressions anew, and what they share once.
  std::vector<Source> values(const Nodes& roots) {
    ir::NodeMap<Source> known;
    std::vector<Source> results;
    for (const Node& root : roots) {
      const auto enter = [&](const Node& node) { return !is_given(node.op()) && !known.contains(node); };
      for (const Node& node : ir::toposort(root, enter)) {
        if (known.contains(node)) continue;
        std::vector<Source> sources;
        for (std::size_t i = 0; enter(node) && i < node.size(); ++i) sources.push_back(known.at(node[i]));
        known[node] = value(node, std::move(sources));
      }
      results.push_back(known.at(root));
    }
    return results;
  }

  Source value(const Node& node, std::vector<Source> sources) {
    if (node.is(Op::Range)) return {slot_of(node)};
    if (variables_.contains(node)) return variables_.at(node);
    if (!is_reduction(node.op())) return out_.emit(node, std::move(sources));
    if (node.is(Op::Scan) || node.is(Op::Sort)) sources = {{slot_of(node[1])}};
    std::vector<Reduction>& reductions = out_.code.reductions;
    const auto number = std::ranges::find(reductions, node, &Reduction::node) - reductions.begin();
    if (number == std::ssize(reductions)) reductions.push_back({node});
    const Source result = out_.emit(node, std::move(sources));
    out_.code.steps.back().jump = static_cast<int>(number);
    return result;
  }

  void reduction_body(std::size_t number) {
    Reduction reduction{out_.code.reductions[number].node, out_.here()};
    const Node& node = reduction.node;
    const Nodes terms(node.sources().begin(), node.sources().begin() + (node.is(Op::Attend) ? 2 : 1));
    const std::span<const Node> ranges = std::span(node.sources()).subspan(terms.size());
    for (const Node& range : ranges) open_loop(range);
    out_.add(collect_terms, node, values(terms));
    for (std::size_t i = 0; i < ranges.size(); ++i) out_.close_loop();
    out_.add(finish_reduction, node).jump = static_cast<int>(number);

    for (const Node& inner : ir::toposort(node)) {
      if (inner.is(Op::Param) || inner.is(Op::Tile)) reduction.arrays.push_back(out_.fixed(inner).array);
      if (!inner.is(Op::Range) || std::ranges::find(ranges, inner) != ranges.end()) continue;
      if ((node.ranges() >> inner.number() & 1) != 0) reduction.keys.push_back(slot_of(inner));
    }
    out_.code.reductions[number] = std::move(reduction);
  }

  Emitter out_;
  std::vector<std::function<void()>> pending_;
  ir::NodeMap<int> range_slots_;
  ir::NodeMap<Source> variables_;  ///< Declared once, before the first statement.
};

/// The latest listing of each node that is still in scope.
class Listings {
 public:
  void open() { scopes_.emplace_back(); }

  void close() {
    for (const Node& node : scopes_.back()) listed_[node].pop_back();
    scopes_.pop_back();
  }

  void add(const Node& node, const Source& source) {
    scopes_.back().push_back(node);
    listed_[node].push_back(source);
  }

  std::vector<Source> sources_of(const Node& node, int instruction) {
    std::vector<Source> sources;
    for (const Node& source : node.sources()) {
      const std::vector<Source>& listings = listed_[source];
      if (listings.empty()) {
        fail<ValueError>("instruction {}, {}, uses {}, which is not in scope", instruction, summary(node, 1),
                         summary(source));
      }
      sources.push_back(listings.back());
    }
    return sources;
  }

 private:
  std::vector<Nodes> scopes_{1};
  ir::NodeMap<std::vector<Source>> listed_;
};

}  // namespace

Code translate(Stage stage, const Node& root, const ir::Bindings& bindings) {
  return Flattener(stage, bindings).run(root);
}

Code translate(const ir::Program& program, const ir::Bindings& bindings) {
  Emitter out(Stage::Program, bindings);
  Listings listings;
  for (const Node& node : program.instructions) {
    ++out.instruction;
    const bool described = node.is(Op::Param) || node.is(Op::View) || node.is(Op::Launch);
    std::vector<Source> sources = described ? std::vector<Source>() : listings.sources_of(node, out.instruction);
    switch (node.op()) {
      case Op::Range: {
        const int slot = out.new_slots(1);
        out.open_loop(node, slot, sources.at(0));
        listings.open();
        listings.add(node, {slot});
        break;
      }
      case Op::End:
        out.close_loop();
        listings.close();
        break;
      case Op::If:
        out.open_branch(node, sources.at(0));
        listings.open();
        break;
      case Op::Else:
        out.open_else();
        listings.close();
        listings.open();
        break;
      case Op::EndIf:
        out.close_branch();
        listings.close();
        break;
      default: listings.add(node, out.emit(node, std::move(sources)));
    }
  }
  out.finish();
  return std::move(out.code);
}

}  // namespace pellucid::interp

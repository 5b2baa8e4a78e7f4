#include "tile/streaming.h"

#include <fmt/core.h>

#include <algorithm>
#include <limits>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A head's values stay in registers, which sets this limit.
constexpr std::int64_t kMaxHead = 256;

/// For a condition of the form key < f(query), with f never falling, that f. Otherwise null.
Node as_key_limit(const Node& condition, const Attention& attention) {
  if (!condition.is(Op::Lt) || condition[0].dtype() != DType::Index || reads_memory(condition)) return {};
  const Node limit = simplify(condition[1] - condition[0] + attention.key);
  const Node slope = stride_of(limit, attention.query);
  return !depends_on(limit, attention.key) && slope && slope.min() >= 0 ? limit : Node();
}

void split_mask(Attention& attention) {
  attention.key_limit = attention.key[0];
  const Node score = attention.score;
  if (!score.is(Op::Where) || score[2] != minus_infinity(score.dtype())) return;
  Node rest = boolean(true);
  for (const Node& condition : conjuncts_of(score[0])) {
    if (const Node limit = as_key_limit(condition, attention)) {
      attention.key_limit = minimum(attention.key_limit, limit);
    } else {
      rest = rest & condition;
    }
  }
  attention.score = simplify(where(rest, score[1], score[2]));
}

/// Replaces the reductions over the keys by stand-ins, and returns the stores.
Node detach_reductions(const Node& kernel, Attention& found) {
  NodeMap<Node> stand_ins;
  for (const Node& node : toposort(kernel[0], [](const Node& x) { return !x.is(Op::Reduce) && !x.is(Op::Attend); })) {
    if (!node.is(Op::Reduce) && !node.is(Op::Attend)) continue;
    const bool is_total = node.is(Op::Reduce) && node.as<ReduceInfo>().op == Op::Add;
    const DType type = node.dtype();
    found.key = node.sources().back();
    found.result = stand_in(1, type);
    found.peak = stand_in(2, type);
    found.total = stand_in(3, type);
    stand_ins.emplace(node, node.is(Op::Attend) ? found.result : is_total ? found.total : found.peak);
    if (node.is(Op::Attend)) {
      found.v = node[1];
      found.blind_is_nan = std::holds_alternative<double>(node.argument());
    }
    // A total holds the peak, as its last reduction.
    found.score = is_total ? find_all(node[0], Op::Reduce).back()[0] : node[0];
  }
  return substitute(kernel[0], stand_ins);
}

Attention analyze(const Node& kernel) {
  const Nodes& sources = kernel.sources();
  Attention found{
      .query = sources[sources.size() - 2], .depth = range(kSpareRanges, index(1)), .width = sources.back()};
  const Node group = detach_reductions(kernel, found);
  const DType type = found.result.dtype();
  found.q = found.k = constant(type, 0);
  found.dot = stand_in(0, type);
  if (!found.v) found.v = constant(type, 0);
  Nodes outputs;
  Nodes statistics;
  for (const Node& store : group.sources()) {
    const Nodes symbols = find_all(store, Op::Symbol);
    const bool of_query = std::ranges::count(symbols, found.peak) + std::ranges::count(symbols, found.total) != 0;
    (of_query ? statistics : outputs).push_back(of_query ? substitute(store, {{found.width, index(0)}}) : store);
  }
  // The simplifier may have folded constant operands into the product, or the product out of the score.
  for (const Node& dot : find_all(found.score, Op::Reduce)) {
    const Node& term = dot[0];
    found.depth = dot[1];
    found.score = substitute(found.score, {{dot, found.dot}});
    if (term.is(Op::Mul) && !depends_on(term[0], found.key) && !depends_on(term[1], found.query)) {
      found.q = term[0];
      found.k = term[1];
    } else {
      found.q = depends_on(term, found.key) ? constant(type, 1) : term;
      found.k = depends_on(term, found.key) ? term : constant(type, 1);
    }
  }
  Node parts =
      tuple({found.q, found.k, found.v, found.score, statement(Op::Group, outputs), statement(Op::Group, statistics)});
  Node unused = tuple({});
  found.batch = coalesce({sources.begin() + 1, sources.end() - 2}, parts, unused);
  found.q = parts[0];
  found.k = parts[1];
  found.v = parts[2];
  found.score = parts[3];
  found.group = parts[4];
  if (!statistics.empty()) found.statistics = simplify(parts[5]);
  split_mask(found);
  return found;
}

}  // namespace

AttentionShape attention_shape(const Node& call) {
  const int rank = call.rank();
  return {.dtype = call[1].dtype(),
          .queries = call[1].shape()[rank - 2],
          .keys = call[2].shape()[rank - 2],
          .depth = call[1].shape().back(),
          .width = call[3].shape().back()};
}

std::optional<Decision> refuse_streaming(const AttentionShape& shape) {
  const auto fits = [](const Node& extent) {
    return extent.is(Op::Const) && extent.number() >= 1 && extent.number() <= kMaxHead;
  };
  if (fits(shape.depth) && fits(shape.width) && shape.keys.max() > 0) return std::nullopt;
  return Decision{.site = "attention",
                  .op = "attention",
                  .chose = "its definition, which stores the scores",
                  .instead_of = "one streaming kernel",
                  .because = "streaming needs keys, and a fixed head size that fits in registers",
                  .required = std::max(shape.depth.max(), shape.width.max()),
                  .available = kMaxHead,
                  .slow_path = true};
}

const MatrixRow* streaming_row(const AttentionShape& shape, const Target& target) {
  const MatrixRow* row = resolve_matrix(target.matrix, shape.dtype, shape.dtype, widened(shape.dtype));
  return row != nullptr && row->scope == MatrixScope::Group && shape.queries.max() > 1 ? row : nullptr;
}

Node Attention::share_of(const Node& weights) const {
  return blind_is_nan ? 1.0 / weights : where(eq(weights, 0), weights, 1.0 / weights);
}

Node Attention::limit_at(const Places& places, const Node& query_number) const {
  return simplify(place(key_limit, places + Places{{query, query_number, Edge::Inside}}));
}

std::string Attention::name() const {
  Nodes ranges = batch;
  ranges.insert(ranges.end(), {query, key, width});
  return kernel_name("attention", ranges);
}

Tiled stream(const Node& kernel, const Target& target, const Planner& planner) {
  const Attention attention = analyze(kernel);
  const DType stored = attention.k.is(Op::Cast) ? attention.k[0].dtype() : attention.k.dtype();
  const AttentionShape shape{stored, attention.query[0], attention.key[0], attention.depth[0], attention.width[0]};
  Decision decision{.site = "matrix",
                    .op = fmt::format("attention on {}", name_of(stored)),
                    .because = "it is the target's best instruction for this type and this many queries"};
  const auto give_up = [&](const MatrixRow& row, std::string_view reason) {
    decision.instead_of = row.name;
    decision.because = reason;
    decision.slow_path = true;
  };
  std::optional<Tiled> tiled;
  if (const MatrixRow* row = streaming_row(shape, target)) {
    tiled = stream_on_unit(attention, *row, target, planner);
    if (!tiled) give_up(*row, "the copy engine cannot reach an operand");
  }
  if (const std::optional<MatrixRow> row = tiled ? std::nullopt : subgroup_streaming_row(shape, target)) {
    tiled = stream_on_subgroups(attention, *row, target, planner);
    if (!tiled) give_up(*row, "its operands differ in type, or no tile of them fits the target's limits");
  }
  decision.chose = tiled ? tiled->plan.instruction : "fma";
  if (!tiled) {
    tiled = attention.query[0].max() > 1 ? stream_query_lanes(attention, target, planner)
                                         : stream_single_query(attention, target, planner);
  }
  tiled->decisions.insert(tiled->decisions.begin(), decision);
  return *tiled;
}

void write_statistics(Builder& builder, const Attention& attention, const Places& batch, const Place& query,
                      const Node& peak, const Node& total, double factor) {
  if (!attention.statistics) return;
  builder.map(layout_of(peak), [&](const Node& r, const Node& c) {
    const Node highest = factor == 1 ? read(peak, r, c) : read(peak, r, c) * (1 / factor);
    return place(attention.statistics, batch + Places{query.moved(r + c)},
                 {{attention.peak, highest}, {attention.total, read(total, r, c)}});
  });
}

Node minus_infinity(DType dtype) { return constant(dtype, -std::numeric_limits<double>::infinity()); }

Node safe_peak(const Node& peak) {
  return where(eq(peak, minus_infinity(peak.dtype())), constant(peak.dtype(), 0), peak);
}

}  // namespace pellucid::tile

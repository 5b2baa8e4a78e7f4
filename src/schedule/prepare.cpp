#include "schedule/prepare.h"

#include <algorithm>

#include "base/fail.h"
#include "ops/attention.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/movement.h"
#include "schedule/operands.h"
#include "schedule/packing.h"
#include "schedule/split.h"
#include "schedule/survey.h"
#include "tile/streaming.h"

namespace pellucid::schedule {
namespace {

using namespace ir;

/// The most parts that one kernel selects among.
constexpr std::size_t kMaxParts = 16;

class Preparer {
 public:
  /// Stores the tensors in `relayouts` as that says. If it `searches`, adds those that it finds.
  Preparer(const Target& target, NodeMap<Relayout>& relayouts, bool searches)
      : target_(target), relayouts_(relayouts), searches_(searches) {}

  Prepared run(const Node& outputs) {
    result_.outputs = transform(outputs, [&](const Node& node, Nodes sources) {
      Node rewritten = rewrite(node.with_sources(std::move(sources)));
      if (rewritten != node) result_.origin.emplace(rewritten, node);
      if (!searches_ && relayouts_.contains(node)) {
        rewritten = operands_.relaid(rewritten, relayouts_.at(node));
        result_.origin.emplace(rewritten, node);
      }
      axes_.note(rewritten);
      return rewritten;
    });
    result_.launches_cost = target_.max_threads > 1;
    result_.rounds_products = bool{target_.copy_engine};
    result_.max_buffers = target_.max_buffers;
    return std::move(result_);
  }

 private:
  Node rewrite(const Node& node) {
    if (node.is(Op::Device))
      fail<ValueError>("compile: a graph lies on one device, and cannot place a tensor on {}", node.as<std::string>());
    if (is_stored(node)) result_.stored.insert(node[0]);
    if (is_laid_out(node)) laid_out_.insert(node[0]);
    if (node.is(Op::Call)) return ops::streamed_kind(node) ? attention(node) : node[0];
    if (node.is(Op::Concat)) return concat(node);
    if (node.is(Op::Permute)) return permute(node);
    if (node.is(Op::Slice)) return slice_shares(node, result_);
    if (!node.is(Op::Reduce)) return node;
    if (node.shape() == node[0].shape()) return node[0];
    if (laid_out_.contains(node[0])) return node;
    return is_contraction(node, axes_.known()) ? contraction(node) : split_reduction(node, target_, result_);
  }

  /// A gradient is often transposed, rounded and transposed back, and would be stored where it is rounded.
  Node permute(const Node& node) {
    const Converted inner = under_conversions(node[0], result_.stored);
    const bool cancels = !inner.steps.empty() && inner.source.is(Op::Permute) &&
                         !result_.stored.contains(inner.source) && undoes(node, inner.source);
    return cancels ? inner.applied_to(reshape(inner.source[0], node.shape())) : permute_shares(node, result_);
  }

  Node concat(const Node& node) {
    Nodes parts(node.sources().begin() + 1, node.sources().end());
    const auto join = [&](std::span<const Node> group) {
      Nodes shape = node.shape();
      Node& extent = shape[node.number()] = index(0);
      for (const Node& part : group) extent = simplify(extent + part.shape()[node.number()]);
      Nodes sources{tuple(shape)};
      sources.insert(sources.end(), group.begin(), group.end());
      return node.with_sources(sources);
    };
    while (parts.size() > kMaxParts) {
      Nodes groups;
      for (std::size_t i = 0; i < parts.size(); i += kMaxParts) {
        groups.push_back(join(std::span(parts).subspan(i, std::min(kMaxParts, parts.size() - i))));
        result_.stored.insert(groups.back());
      }
      parts = std::move(groups);
    }
    return parts.size() + 1 == node.size() ? node : join(parts);
  }

  /// Narrow integers less their zero point are stored narrow, which also tells the product how few bits they have.
  void keep_narrow(const Node& factor) {
    const Node& difference = under_views(factor);
    if (!is_integer(factor.dtype()) || !difference.is(Op::Sub)) return;
    const Node narrow = narrow_form(difference[0]);
    if (!narrow || under_views(narrow).rank() == 0) return;
    result_.stored.insert(under_views(narrow));
    result_.inlined.insert(difference);
  }

  Node contraction(const Node& node) {
    for (const Node& factor : node[0].sources()) keep_narrow(factor);
    Nodes operands{narrow_form(node[0][0]), narrow_form(node[0][1])};
    const bool narrow = operands[0] && operands[1];
    const MatrixRow* row =
        narrow ? resolve_matrix(target_.matrix, operands[0].dtype(), operands[1].dtype(), node.dtype()) : nullptr;
    if (row == nullptr || row->scope == MatrixScope::Thread) return split(node, node[0].sources());
    if (!operands_.for_product(node, operands, row->scope == MatrixScope::Group)) return node;
    return split(node.with_sources({cast(operands[0], node.dtype()) * cast(operands[1], node.dtype()), node[1]}),
                 operands);
  }

  Node split(const Node& node, const Nodes& factors) {
    return split_product(node, factors, {axes_.of(factors[0]), axes_.of(factors[1])}, target_, result_);
  }

  Node attention(const Node& call) {
    const tile::AttentionShape shape = tile::attention_shape(call);
    if (const std::optional<Decision> refusal = tile::refuse_streaming(shape)) {
      result_.decisions.push_back(*refusal);
      return call[0];
    }
    if (ops::streamed_kind(call) == ops::Streamed::Output) {
      if (const Node shared = split_keys(call, target_, result_); shared != call) return shared;
    }
    // Each query's shift is needed for every key, so it is loaded as it is.
    if (is_gradient(*ops::streamed_kind(call))) result_.stored.insert(under_views(call[ops::kShiftSource]));
    const bool by_engine = tile::streaming_row(shape, target_) != nullptr;
    if (!by_engine && !tile::subgroup_streaming_row(shape, target_)) return call;
    Nodes sources = call.sources();
    for (Node& operand : std::span(sources).subspan(1)) {
      // The operands of its products are those of the narrow type.
      if (operand.dtype() == shape.dtype) operand = operands_.for_attention(operand, by_engine);
    }
    return call.with_sources(sources);
  }

  const Target& target_;
  NodeMap<Relayout>& relayouts_;
  bool searches_;
  Prepared result_;
  VaryingAxes axes_;
  Operands operands_{target_, result_, axes_, searches_ ? &relayouts_ : nullptr};
  NodeSet laid_out_;
};

}  // namespace

Prepared prepare(const Node& outputs, const Target& target) {
  NodeMap<Relayout> relayouts;
  Prepared first = Preparer(target, relayouts, true).run(outputs);
  return relayouts.empty() ? first : Preparer(target, relayouts, false).run(outputs);
}

}  // namespace pellucid::schedule

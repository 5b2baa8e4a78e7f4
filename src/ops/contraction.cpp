#include "ops/contraction.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "ops/movement.h"
#include "ops/promotion.h"
#include "ops/reduce.h"

namespace pellucid::ops {
namespace {

/// Names for axes: letters, and for axes that have none, the other values of a char.
using Labels = std::string;

struct Term {
  Node node;
  Labels labels;
};

bool has(const Labels& labels, char label) { return labels.find(label) != Labels::npos; }

/// Labels for `count` axes that broadcast, so that they are aligned from the right.
Labels trailing_labels(int count) {
  Labels labels;
  for (int i = count; i > 0; --i) labels += static_cast<char>(i);
  return labels;
}

/// The term's axes in the order of `labels`, with extent 1 for those that it lacks.
Node aligned(const Term& term, const Labels& labels) {
  Ints order;
  Nodes shape;
  for (const char label : labels) {
    const std::size_t axis = term.labels.find(label);
    if (axis != Labels::npos) order.push_back(static_cast<std::int64_t>(axis));
    shape.push_back(axis != Labels::npos ? term.node.shape()[axis] : ir::index(1));
  }
  return reshape(permute(term.node, order), shape);
}

/// Multiplies one or two wide terms, and sums over every label that is not kept.
Term contract(std::string_view op, const std::vector<Term>& terms, const Labels& kept) {
  Labels labels = kept;
  Ints summed;
  for (const Term& term : terms) {
    for (const char label : term.labels) {
      if (has(labels, label)) continue;
      summed.push_back(std::ssize(labels));
      labels += label;
    }
  }
  const Node a = aligned(terms.front(), labels);
  const Node b = aligned(terms.back(), labels);
  const Nodes shape = broadcast_shapes(op, {a.shape(), b.shape()});
  check_shape(op, shape);
  const Node product = terms.size() == 1 ? a : broadcast_to(op, a, shape) * broadcast_to(op, b, shape);
  return {reshape(reduce(Op::Add, product, summed), {shape.begin(), shape.begin() + std::ssize(kept)}), kept};
}

/// Bools are counted, and the count is then compared with 0.
DType accumulator_of(DType dtype) { return dtype == DType::Bool ? DType::Int64 : widened(dtype); }

Node contract_pair(std::string_view op, const Term& a, const Term& b, const Labels& kept) {
  const DType wide = accumulator_of(promote(a.node.dtype(), b.node.dtype()));
  return contract(op, {{convert(a.node, wide), a.labels}, {convert(b.node, wide), b.labels}}, kept).node;
}

/// Replaces the axes that share a label by their diagonal.
Term without_repeats(Term term) {
  for (std::size_t axis = 0; axis < term.labels.size();) {
    const std::size_t twin = term.labels.find(term.labels[axis], axis + 1);
    if (twin == Labels::npos) {
      ++axis;
      continue;
    }
    const Nodes& shape = term.node.shape();
    if (!agree("einsum", shape[axis], shape[twin])) {
      fail<ValueError>("einsum: the axes '{}' of {} differ in extent", term.labels[axis], describe(shape));
    }
    const int dropped = static_cast<int>(twin);
    const Node positions =
        ir::cast(iota(with_extent(shape, dropped, ir::index(1)), static_cast<int>(axis)), DType::Int64);
    term.node = squeeze(gather(term.node, positions, dropped), std::vector{dropped});
    term.labels.erase(twin, 1);
  }
  return term;
}

/// The labels of one operand or of the result, where `...` stands for `dots(letters)` axes.
Labels parse_labels(std::string_view text, std::string_view equation, const std::function<int(int)>& dots) {
  Labels labels(text);
  std::erase(labels, ' ');
  const std::size_t at = labels.find("...");
  if (at != Labels::npos) labels.erase(at, 3);
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  if (!std::ranges::all_of(labels, is_letter)) fail<ValueError>("einsum: cannot read '{}' in '{}'", text, equation);
  if (at != Labels::npos) labels.insert(at, trailing_labels(dots(static_cast<int>(labels.size()))));
  return labels;
}

std::vector<Term> parse_operands(std::string_view equation, const Nodes& operands) {
  std::string_view rest = equation.substr(0, equation.find("->"));
  if (std::ranges::count(rest, ',') + 1 != std::ssize(operands)) {
    fail<ValueError>("einsum: '{}' does not describe {} operands", equation, operands.size());
  }
  std::vector<Term> terms;
  for (const Node& operand : operands) {
    const std::string_view text = rest.substr(0, rest.find(','));
    rest.remove_prefix(std::min(rest.size(), text.size() + 1));
    terms.push_back({operand, parse_labels(text, equation, [&](int letters) { return operand.rank() - letters; })});
    if (std::ssize(terms.back().labels) != operand.rank()) {
      fail<ValueError>("einsum: '{}' in '{}' does not fit the shape {}", text, equation, describe(operand.shape()));
    }
  }
  return terms;
}

Labels parse_result(std::string_view equation, const std::vector<Term>& terms) {
  std::map<char, int> uses;
  std::map<char, Node> extents;
  int dots = 0;
  for (const Term& term : terms) {
    for (int axis = 0; axis < term.node.rank(); ++axis) {
      const char label = term.labels[axis];
      ++uses[label];
      if (label <= ir::kMaxRank) dots = std::max<int>(dots, label);
      const Node& extent = term.node.shape()[axis];
      if (is_one(extent) || agree("einsum", extents.emplace(label, extent).first->second, extent)) continue;
      fail<ValueError>("einsum: in '{}', axis {} of {} should have extent {}", equation, axis,
                       describe(term.node.shape()), describe(extents.at(label)));
    }
  }
  const std::size_t arrow = equation.find("->");
  Labels result = trailing_labels(dots);
  if (arrow == std::string_view::npos) {
    for (const auto& [label, count] : uses) {
      if (count == 1 && label > ir::kMaxRank) result += label;
    }
    return result;
  }
  result = parse_labels(equation.substr(arrow + 2), equation, [&](int /*letters*/) { return dots; });
  for (const char label : result) {
    if (!uses.contains(label) || std::ranges::count(result, label) > 1) {
      fail<ValueError>("einsum: in '{}', '{}' must appear once in the result, and in an operand", equation, label);
    }
  }
  return result;
}

}  // namespace

Node wide_matmul(std::string_view op, const Node& a, const Node& b) {
  const auto shapes = [&] { return describe(a.shape()) + " @ " + describe(b.shape()); };
  if (a.rank() == 0 || b.rank() == 0) fail<ValueError>("{}: both operands need an axis: {}", op, shapes());
  const Node& inner = a.shape().back();
  if (!agree(op, inner, b.shape()[std::max(b.rank() - 2, 0)])) {
    fail<ValueError>("{}: inner dimensions differ: {}{}", op, shapes(),
                     inner == b.shape().back() ? ". Transpose the second operand?" : "");
  }
  for (int back = 3; back <= std::min(a.rank(), b.rank()); ++back) {
    const Node& left = a.shape()[a.rank() - back];
    const Node& right = b.shape()[b.rank() - back];
    if (!is_one(left) && !is_one(right) && !agree(op, left, right)) {
      fail<ValueError>("{}: batch dimensions do not broadcast: {}", op, shapes());
    }
  }
  const Labels rows = a.rank() > 1 ? "m" : "";
  const Labels columns = b.rank() > 1 ? "n" : "";
  return contract_pair(op, {a, trailing_labels(a.rank() - 2) + rows + "k"},
                       {b, trailing_labels(b.rank() - 2) + "k" + columns},
                       trailing_labels(std::max(a.rank(), b.rank()) - 2) + rows + columns);
}

Node matmul(const Node& a, const Node& b) {
  return convert(wide_matmul("matmul", a, b), promote(a.dtype(), b.dtype()));
}

Node linear(const Node& x, const Node& weight, const Node& bias) {
  if (x.rank() == 0 || weight.rank() != 2 || !agree("linear", x.shape().back(), weight.shape()[1])) {
    fail<ValueError>("linear: the input {} and the weight {} are not [..., in] and [out, in]", describe(x.shape()),
                     describe(weight.shape()));
  }
  DType dtype = promote(x.dtype(), weight.dtype());
  Node product = wide_matmul("linear", x, permute(weight, {1, 0}));
  if (bias) {
    dtype = promote(dtype, bias.dtype());
    const DType wide = accumulator_of(dtype);
    product = convert(product, wide) + broadcast_to("linear: bias", convert(bias, wide), product.shape());
  }
  return convert(product, dtype);
}

Node vecdot(const Node& a, const Node& b, int axis) {
  const int rank = std::min(a.rank(), b.rank());
  const int back = rank - normal_axis("vecdot", axis, rank);
  if (!agree("vecdot", a.shape()[a.rank() - back], b.shape()[b.rank() - back])) {
    fail<ValueError>("vecdot: {} and {} differ along axis {}", describe(a.shape()), describe(b.shape()), axis);
  }
  Labels kept = trailing_labels(static_cast<int>(broadcast_shapes("vecdot", {a.shape(), b.shape()}).size()));
  std::erase(kept, static_cast<char>(back));
  return convert(contract_pair("vecdot", {a, trailing_labels(a.rank())}, {b, trailing_labels(b.rank())}, kept),
                 promote(a.dtype(), b.dtype()));
}

Node tensordot(const Node& a, const Node& b, const std::vector<int>& a_axes, const std::vector<int>& b_axes) {
  const Ints left = normal_axes("tensordot", a_axes, a.rank());
  const Ints right = normal_axes("tensordot", b_axes, b.rank());
  Labels kept = trailing_labels(a.rank() + b.rank());
  const Term first{a, kept.substr(0, a.rank())};
  Term second{b, kept.substr(a.rank())};
  const auto same = [&](std::int64_t i, std::int64_t j) { return agree("tensordot", a.shape()[i], b.shape()[j]); };
  if (!std::ranges::equal(left, right, same)) {
    fail<ValueError>("tensordot: the contracted axes of {} and {} differ", describe(a.shape()), describe(b.shape()));
  }
  for (std::size_t i = 0; i < left.size(); ++i) {
    std::erase(kept, std::exchange(second.labels[right[i]], first.labels[left[i]]));
    std::erase(kept, first.labels[left[i]]);
  }
  return convert(contract_pair("tensordot", first, second, kept), promote(a.dtype(), b.dtype()));
}

Node einsum(std::string_view equation, const Nodes& operands) {
  std::vector<Term> terms = parse_operands(equation, operands);
  const Labels result = parse_result(equation, terms);
  DType dtype = operands.front().dtype();
  for (const Node& operand : operands) dtype = promote(dtype, operand.dtype());
  for (Term& term : terms) term = without_repeats({convert(term.node, accumulator_of(dtype)), term.labels});
  if (terms.size() == 1) return convert(contract("einsum", terms, result).node, dtype);

  Term running = terms.front();
  for (std::size_t next = 1; next + 1 < terms.size(); ++next) {
    Labels later = result;
    for (std::size_t i = next + 1; i < terms.size(); ++i) later += terms[i].labels;
    Labels kept;
    for (const char label : running.labels + terms[next].labels) {
      if (has(later, label) && !has(kept, label)) kept += label;
    }
    running = contract("einsum", {running, terms[next]}, kept);
    // Narrowing lets the next product of 16-bit operands use matrix instructions too.
    if (is_half(dtype)) running.node = widen(convert(running.node, dtype));
  }
  return convert(contract("einsum", {running, terms.back()}, result).node, dtype);
}

}  // namespace pellucid::ops

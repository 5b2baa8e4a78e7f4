#include "schedule/relayout.h"

#include <algorithm>

#include "ops/movement.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/linear.h"
#include "schedule/movement.h"

namespace pellucid::schedule {

using namespace ir;

Node Relayout::stored(const Node& x) const {
  Node result = x;
  for (const Node& view : views)
    result = view.is(Op::Permute) ? permute(result, view.as<Ints>()) : reshape(result, view.shape());
  if (unit == 1) return result;
  return pad(result, result.rank() - 1, ceil_div(result.shape().back(), unit) * unit, constant(x.dtype(), 0));
}

Node Relayout::restored(const Node& x) const {
  Node result = crop(stored(x), views.empty() ? x.shape() : views.back().shape());
  for (auto view = views.rbegin(); view != views.rend(); ++view) {
    result =
        view->is(Op::Permute) ? permute(result, ops::inverse(view->as<Ints>())) : reshape(result, (*view)[0].shape());
  }
  return result;
}

std::vector<Relayout> relayouts_for(const Node& view, const Node& base, int unit) {
  const bool is_computed = is_arithmetic(base.op()) || base.is(Op::Concat) || base.is(Op::Reduce) || base.is(Op::Call);
  if (!is_computed || base.rank() < 2) return {};
  Nodes chain;
  for (Node each = view; each != base; each = Node(each[0])) chain.push_back(each);
  std::ranges::reverse(chain);
  std::vector<Relayout> found;
  for (auto last = chain.begin(); last != chain.end() && is_invertible(*last) && !last->is(Op::After); ++last) {
    if (last->is(Op::Permute)) found.push_back({.views = {chain.begin(), last + 1}});
  }
  if (known_divisor(base.shape().back()) % unit != 0) found.push_back({.unit = unit});
  return found;
}

}  // namespace pellucid::schedule

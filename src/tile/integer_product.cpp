#include "tile/integer_product.h"

#include <algorithm>

#include "ir/pairs.h"
#include "pellucid/symbolic/simplify.h"
#include "pellucid/target/tables.h"
#include "tile/axes.h"

namespace pellucid::tile {
namespace {

using namespace ir;

/// A term is paired with the one in the same place of the other half of the sum, so that both halves are read in whole
/// vectors. The order of a sum of integers does not matter.
void pair_terms(Contraction& product, int lanes) {
  const Node& depth = product.k[0];
  const Node half = simplify(ceil_div(depth, 2 * lanes) * lanes);
  const Node k = range(static_cast<int>(product.k.number()), half);
  for (Node* operand : {&product.a, &product.b}) {
    const auto term = [&](const Node& position) {
      const Place at{product.k, position};
      return where(at.valid(), place(*operand, {at}), constant(DType::Int32, 0));
    };
    *operand = simplify(pair_of(term(k), term(k + half)));
  }
  product.k = k;
}

}  // namespace

IntegerProduct for_integer_row(Contraction product, const Target& target) {
  const DType sum = product.result.dtype();
  // Only as many bits of a factor count as the sum has.
  const auto is_short = [&](const Node& x) { return size_of(sum) <= 2 || x.bounds().within(bounds_of(DType::Int16)); };
  const auto pairs = std::ranges::find_if(target.matrix, [](const MatrixRow& row) {
    return row.scope == MatrixScope::Thread && row.operand == DType::Int16 && row.k == 2;
  });
  const bool paired = pairs != target.matrix.end() && is_short(product.a) && is_short(product.b);

  const Node wide = stand_in(0, DType::Int32);
  product.group = substitute(product.group, {{product.result, cast(wide, sum)}});
  product.result = wide;
  product.a = cast(product.a, DType::Int32);
  product.b = cast(product.b, DType::Int32);
  if (!paired) return {product, scalar_row(target, DType::Int32)};
  pair_terms(product, pairs->n);
  return {product, &*pairs};
}

}  // namespace pellucid::tile

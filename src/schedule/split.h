#pragma once

#include <array>

#include "schedule/movement.h"
#include "schedule/prepare.h"

/// Reductions with too few results to occupy the processors become stored partial results and a reduction of those.
/// Each function returns its node if that would not pay. Nothing is added in an order that varies.
namespace pellucid::schedule {

ir::Node split_reduction(const ir::Node& node, const Target& target, Prepared& notes);

/// `factors` are those of the product before they are widened, and `varying` the axes along which each differs.
ir::Node split_product(const ir::Node& node, const ir::Nodes& factors, const std::array<AxisSet, 2>& varying,
                       const Target& target, Prepared& notes);

/// A Permute of a split product, as the sum of shares that are stored in its order. The product's kernel can write any
/// order, and the kernel that adds the shares would have to transpose.
ir::Node permute_shares(const ir::Node& view, Prepared& notes);

/// A Slice of a split product, as the sum of those slices of its shares. So its user can add them.
ir::Node slice_shares(const ir::Node& view, Prepared& notes);

/// Splits the Output of an attention with one query: its keys are shared out among blocks.
ir::Node split_keys(const ir::Node& call, const Target& target, Prepared& notes);

}  // namespace pellucid::schedule

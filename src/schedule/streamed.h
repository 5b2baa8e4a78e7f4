#pragma once

#include "pellucid/ir/node.h"

/// How the Calls of attention and its gradients become kernels.
namespace pellucid::schedule {

/// The ranges that such a Call runs over beside its own axes, numbered from `first_id`: the one that it streams
/// along, and that of each product.
ir::Nodes streamed_ranges(const ir::Node& call, int first_id);

/// Where each of its operands is read, for its element at `coordinates`.
std::vector<ir::Nodes> streamed_coordinates(const ir::Node& call, const ir::Nodes& coordinates,
                                            const ir::Nodes& ranges);

/// That element, from those of the operands.
ir::Node streamed_value(const ir::Node& call, const ir::Nodes& operands, const ir::Nodes& ranges);

/// The name of a kernel around it, which selects the family.
std::string streamed_kernel(const ir::Node& call);

}  // namespace pellucid::schedule

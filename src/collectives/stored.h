#pragma once

#include "collectives/splits.h"
#include "pellucid/device/group.h"
#include "pellucid/ir/scalar.h"

namespace pellucid::collectives {

/// The extents, as constants.
Nodes bound_shape(const Nodes& shape, const ir::Bindings& bindings);

/// How a buffer lies on a group, seen as a tensor of that shape. Nothing if it is on another device, or if its pieces
/// follow no axis of the shape.
std::optional<Split> split_of(const Buffer& buffer, Device& group, const Nodes& shape, const ir::Bindings& bindings);

}  // namespace pellucid::collectives

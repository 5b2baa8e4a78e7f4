#pragma once

#include "tile/contraction.h"

namespace pellucid::tile {

/// Recognises a product for the matrix unit whose left operand is the windows of a stored, channels-last tensor, with
/// zeros around it. Its `a` is the View from which the copy engine gathers them, its `m` counts the windows of all
/// images, and its `k` the channels of all taps. The arguments are those of find_contraction.
std::optional<Contraction> find_convolution(const Node& reduce, const Nodes& kept, const Node& group,
                                            const Target& target);

}  // namespace pellucid::tile

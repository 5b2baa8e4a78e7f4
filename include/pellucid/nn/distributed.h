#pragma once

#include "pellucid/nn/module.h"
#include "pellucid/tensor/distributed.h"

/// Data-parallel training across processes.
namespace pellucid::distributed {

/// The mean of each gradient over all processes. They are bucketed from the model's last parameter to its first, which
/// is the order in which a backward pass finds them. So inside `jit`, buckets travel while that pass goes on.
nn::StateDict average_gradients(const nn::Module& model, const nn::StateDict& gradients,
                                const BucketOptions& buckets = {});

/// Gives the model the root's parameters and buffers.
void broadcast_state(nn::Module& model, int root = 0);

}  // namespace pellucid::distributed

#pragma once

#include "pellucid/nn/functions.h"

/// Attention for a front end whose backward pass is a graph of its own, which is not to run the forward pass again.
namespace pellucid::nn {

struct AttentionParts {
  Tensor output;
  Tensor peak;   ///< Of each query, in at least 32 bits: its highest score.
  Tensor total;  ///< Likewise: the sum of exp(score - peak), or 0 without keys.
};

AttentionParts attention_parts(const Tensor& q, const Tensor& k, const Tensor& v, const AttentionOptions& options = {});

/// `known.output`, with the first derivatives of the attention that gave it.
Tensor known_attention(const AttentionParts& known, const Tensor& q, const Tensor& k, const Tensor& v,
                       const AttentionOptions& options = {});

}  // namespace pellucid::nn

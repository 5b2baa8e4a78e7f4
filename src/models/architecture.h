#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

#include "formats/json.h"
#include "models/weights.h"

namespace pellucid::models {

inline constexpr std::int64_t kMaxExtent = 1 << 24;
inline constexpr std::int64_t kMaxLayers = 4096;

/// One run over some tokens.
struct Pass {
  Tensor ids;        ///< [batch, tokens]
  Size start;        ///< The number of tokens before them.
  Tensor positions;  ///< [batch or 1, tokens]. Absent if they count up from `start`.
  Tensor mask;       ///< Bools [batch, start + tokens], or absent.
  Tensors& cache;    ///< One for each layer, or none.
};

struct Network {
  /// [batch, tokens, width], before the last norm.
  std::function<Tensor(const Pass&)> hidden;
  /// From any rows of `hidden` to their logits.
  Layer head;
};

/// A config.json that has been understood, so that nothing large is downloaded for a model that cannot run.
struct Architecture {
  Config config;
  std::string base;  ///< What the names of the bare model's weights start with.
  std::function<Network(WeightReader&)> build;
};

/// Chooses by `model_type`.
Architecture architecture_of(const formats::Json& config);
Architecture gpt2_architecture(const formats::Json& config);
Architecture llama_architecture(const formats::Json& config);

/// A positive size from config.json.
std::int64_t extent_of(const formats::Json& value, std::optional<std::int64_t> otherwise = {});

/// The activation that transformers knows by this name.
Layer activation_of(const formats::Json& name, std::string_view otherwise);

/// [batch, tokens, heads * size] as [batch, heads, tokens, size].
Tensor split_heads(const Tensor& x, std::int64_t heads);

struct SelfAttention {
  std::string name;
  std::int64_t layer = 0;
  double scale = 1;
  std::optional<std::int64_t> window;  ///< A token attends to this many, itself included.
};

/// Causal attention of queries [batch, heads, tokens, size] over the cache and the new keys and values, which come as
/// one tensor [2, batch, key-value heads, tokens, size] so that one kernel adds them to the cache.
/// Gives [batch, tokens, heads * size].
Tensor attend(const Pass& pass, const Tensor& queries, const Tensor& keys_values, const SelfAttention& attention);

}  // namespace pellucid::models

#include <cmath>

#include "models/architecture.h"
#include "models/rotary.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"

namespace pellucid::models {
namespace {

using formats::Json;
using Windows = std::vector<std::optional<std::int64_t>>;

struct Llama {
  Config config;
  std::int64_t width;
  std::int64_t inner_width;
  std::int64_t heads;
  Layer activation;
  double epsilon;
  Rotary rotary;
  Windows windows;
  Bias projection_bias;
  Bias mix_bias;
  Bias feed_bias;
  bool norms_heads;
  bool tied;
};

struct Block {
  Tensor operator()(const Tensor& x, const Pass& pass, const Rotation& rotate) const {
    const Tensor input = attention_norm(x);
    const Tensor queries = rotate(query_norm(split_heads(query(input), heads)));
    const Tensor keys = rotate(key_norm(split_heads(key(input), key_value_heads)));
    const Tensor values = split_heads(value(input), key_value_heads);
    const Tensor y = x + mix(attend(pass, queries, stack({keys, values}), attention));
    const Tensor fed = feed_norm(y);
    return y + down(activation(gate(fed)) * up(fed));
  }

  std::int64_t heads;
  std::int64_t key_value_heads;
  SelfAttention attention;
  Layer attention_norm, query, key, value, mix, query_norm, key_norm;
  Layer feed_norm, gate, up, activation, down;
};

Block read_block(const Llama& model, std::int64_t layer, WeightReader& weights) {
  const std::string name = "layers." + std::to_string(layer);
  const std::int64_t head_size = model.config.head_size;
  const std::int64_t query_width = model.heads * head_size;
  const std::int64_t key_width = model.config.key_value_heads * head_size;
  const auto head_norm = [&](const char* part) -> Layer {
    if (model.norms_heads) return weights.rms_norm(name + part, head_size, model.epsilon);
    return [](const Tensor& x) { return x; };
  };
  return {
      .heads = model.heads,
      .key_value_heads = model.config.key_value_heads,
      .attention = {.name = name + ".self_attn",
                    .layer = layer,
                    .scale = 1 / std::sqrt(head_size),
                    .window = model.windows[layer]},
      .attention_norm = weights.rms_norm(name + ".input_layernorm", model.width, model.epsilon),
      .query = weights.linear(name + ".self_attn.q_proj", query_width, model.width, model.projection_bias),
      .key = weights.linear(name + ".self_attn.k_proj", key_width, model.width, model.projection_bias),
      .value = weights.linear(name + ".self_attn.v_proj", key_width, model.width, model.projection_bias),
      .mix = weights.linear(name + ".self_attn.o_proj", model.width, query_width, model.mix_bias),
      .query_norm = head_norm(".self_attn.q_norm"),
      .key_norm = head_norm(".self_attn.k_norm"),
      .feed_norm = weights.rms_norm(name + ".post_attention_layernorm", model.width, model.epsilon),
      .gate = weights.linear(name + ".mlp.gate_proj", model.inner_width, model.width, model.feed_bias),
      .up = weights.linear(name + ".mlp.up_proj", model.inner_width, model.width, model.feed_bias),
      .activation = model.activation,
      .down = weights.linear(name + ".mlp.down_proj", model.width, model.inner_width, model.feed_bias),
  };
}

Network build(const Llama& model, WeightReader& weights) {
  const auto vocabulary = weights.vocabulary("embed_tokens", model.config.vocabulary_size, model.width, model.tied);
  std::vector<Block> blocks;
  for (std::int64_t layer = 0; layer < model.config.layers; ++layer)
    blocks.push_back(read_block(model, layer, weights));
  const Layer norm = weights.rms_norm("norm", model.width, model.epsilon);

  const auto hidden = [vocabulary, blocks, rotary = model.rotary](const Pass& pass) {
    const Tensor in_order = expand_dims(arange(pass.start, pass.start + pass.ids.shape(1)), 0);
    const Rotation rotate(rotary, pass.positions.defined() ? pass.positions : in_order, vocabulary.embedding.device());
    Tensor x = nn::embedding(pass.ids, vocabulary.embedding);
    for (const Block& block : blocks) x = block(x, pass, rotate);
    return x;
  };
  return {hidden, [vocabulary, norm](const Tensor& x) { return nn::linear(norm(x), vocabulary.projection); }};
}

/// Mistral slides a window in every layer, and Qwen, if asked to, in the later ones.
Windows windows_of(const Json& config, std::string_view type, const Config& sizes) {
  Windows windows(sizes.layers);
  const bool is_qwen = type.starts_with("qwen");
  const Json size = config["sliding_window"];
  const bool slides = is_qwen ? config["use_sliding_window"].boolean_or(false) : type == "mistral";
  if (!slides || (size.is_present() && size.is_null())) return windows;
  const std::int64_t window = extent_of(size, 4096);
  if (window >= sizes.context_length) return windows;

  const std::vector<Json> kinds = config["layer_types"].elements();
  if (!kinds.empty() && std::ssize(kinds) != sizes.layers) config["layer_types"].refuse("must name every layer");
  const Json full_layers = config["max_window_layers"];
  const std::int64_t first = !is_qwen ? 0 : full_layers.is_null() ? 28 : full_layers.integer(0, kMaxLayers);
  for (std::int64_t layer = 0; layer < sizes.layers; ++layer) {
    if (kinds.empty() ? layer >= first : kinds[layer].string() == "sliding_attention") windows[layer] = window;
  }
  return windows;
}

}  // namespace

Architecture llama_architecture(const Json& config) {
  const std::string_view type = config["model_type"].string();
  const std::int64_t width = extent_of(config["hidden_size"]);
  const std::int64_t heads = extent_of(config["num_attention_heads"]);
  const std::int64_t key_value_heads = extent_of(config["num_key_value_heads"], heads);
  if (heads % key_value_heads != 0) config["num_key_value_heads"].refuse("must divide num_attention_heads");
  const std::int64_t head_size = extent_of(config["head_dim"], type == "qwen3" ? 128 : width / heads);
  if (head_size % 2 != 0 || head_size == 0) config["head_dim"].refuse("must be even, for rotary embeddings");

  const Rotary rotary = rotary_of(config, head_size, extent_of(config["max_position_embeddings"], 2048));
  const Config sizes = {.vocabulary_size = extent_of(config["vocab_size"]),
                        .context_length = rotary.context_length,
                        .layers = config["num_hidden_layers"].integer(1, kMaxLayers),
                        .key_value_heads = key_value_heads,
                        .head_size = head_size};
  const auto bias = [&](std::string_view name) { return config[name].boolean_or(false) ? Bias::With : Bias::Without; };
  const Llama model = {
      .config = sizes,
      .width = width,
      .inner_width = extent_of(config["intermediate_size"]),
      .heads = heads,
      .activation = activation_of(config["hidden_act"], "silu"),
      .epsilon = config["rms_norm_eps"].number_or(1e-6),
      .rotary = rotary,
      .windows = windows_of(config, type, sizes),
      .projection_bias = type == "qwen2" ? Bias::With : bias("attention_bias"),
      .mix_bias = type == "qwen2" ? Bias::Without : bias("attention_bias"),
      .feed_bias = bias("mlp_bias"),
      .norms_heads = type == "qwen3",
      .tied = config["tie_word_embeddings"].boolean_or(false),
  };
  return {sizes, "model.", [model](WeightReader& weights) { return build(model, weights); }};
}

}  // namespace pellucid::models

#include <cmath>

#include "models/architecture.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"

namespace pellucid::models {
namespace {

struct Gpt2 {
  Config config;
  std::int64_t width;
  std::int64_t inner_width;
  Layer activation;
  double epsilon;
  double scale;
  bool scales_by_depth;
  bool tied;
};

struct Block {
  Tensor operator()(const Tensor& x, const Pass& pass) const {
    const Tensor packed = reshape(project(attention_norm(x)), {x.shape(0), x.shape(1), 3, heads, x.shape(2) / heads});
    const Tensor qkv = permute_dims(packed, {2, 0, 3, 1, 4});
    const Tensor y = x + mix(attend(pass, qkv[0], qkv[Slice{1, 3}], attention));
    return y + down(activation(up(feed_norm(y))));
  }

  std::int64_t heads;
  SelfAttention attention;
  Layer attention_norm, project, mix;
  Layer feed_norm, up, activation, down;
};

Block read_block(const Gpt2& model, std::int64_t layer, WeightReader& weights) {
  const std::string name = "h." + std::to_string(layer);
  const auto conv1d = [&](const char* part, std::int64_t out, std::int64_t in) {
    return weights.linear(name + part, out, in, Bias::With, Stored::InOut);
  };
  return {
      .heads = model.config.key_value_heads,
      .attention = {.name = name + ".attn",
                    .layer = layer,
                    .scale = model.scale / static_cast<double>(model.scales_by_depth ? layer + 1 : 1)},
      .attention_norm = weights.layer_norm(name + ".ln_1", model.width, model.epsilon),
      .project = conv1d(".attn.c_attn", 3 * model.width, model.width),
      .mix = conv1d(".attn.c_proj", model.width, model.width),
      .feed_norm = weights.layer_norm(name + ".ln_2", model.width, model.epsilon),
      .up = conv1d(".mlp.c_fc", model.inner_width, model.width),
      .activation = model.activation,
      .down = conv1d(".mlp.c_proj", model.width, model.inner_width),
  };
}

Network build(const Gpt2& model, WeightReader& weights) {
  const auto vocabulary = weights.vocabulary("wte", model.config.vocabulary_size, model.width, model.tied);
  const Tensor& places = weights.table("wpe", model.config.context_length, model.width);
  std::vector<Block> blocks;
  for (std::int64_t layer = 0; layer < model.config.layers; ++layer)
    blocks.push_back(read_block(model, layer, weights));
  const Layer norm = weights.layer_norm("ln_f", model.width, model.epsilon);

  const auto hidden = [vocabulary, &places, blocks](const Pass& pass) {
    const Tensor place = pass.positions.defined() ? nn::embedding(pass.positions, places)
                                                  : places[Slice{pass.start, pass.start + pass.ids.shape(1)}];
    Tensor x = nn::embedding(pass.ids, vocabulary.embedding) + place;
    for (const Block& block : blocks) x = block(x, pass);
    return x;
  };
  return {hidden, [vocabulary, norm](const Tensor& x) { return nn::linear(norm(x), vocabulary.projection); }};
}

}  // namespace

Architecture gpt2_architecture(const formats::Json& config) {
  const std::int64_t width = extent_of(config["n_embd"], 768);
  const std::int64_t heads = extent_of(config["n_head"], 12);
  if (width % heads != 0) config["n_head"].refuse("must divide n_embd");
  const std::int64_t head_size = width / heads;
  const Gpt2 model = {
      .config = {.vocabulary_size = extent_of(config["vocab_size"], 50257),
                 .context_length = extent_of(config["n_positions"], 1024),
                 .layers = config["n_layer"].is_null() ? 12 : config["n_layer"].integer(1, kMaxLayers),
                 .key_value_heads = heads,
                 .head_size = head_size},
      .width = width,
      .inner_width = extent_of(config["n_inner"], 4 * width),
      .activation = activation_of(config["activation_function"], "gelu_new"),
      .epsilon = config["layer_norm_epsilon"].number_or(1e-5),
      .scale = config["scale_attn_weights"].boolean_or(true) ? 1 / std::sqrt(head_size) : 1,
      .scales_by_depth = config["scale_attn_by_inverse_layer_idx"].boolean_or(false),
      .tied = config["tie_word_embeddings"].boolean_or(true),
  };
  return {model.config, "transformer.", [model](WeightReader& weights) { return build(model, weights); }};
}

}  // namespace pellucid::models

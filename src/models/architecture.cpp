#include "models/architecture.h"

#include <array>

#include "base/fail.h"
#include "formats/file.h"
#include "pellucid/nn/functions.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/names.h"

namespace pellucid::models {
namespace {

using formats::Json;

constexpr std::array<std::pair<std::string_view, Architecture (*)(const Json&)>, 5> kArchitectures = {{
    {"gpt2", gpt2_architecture},
    {"llama", llama_architecture},
    {"mistral", llama_architecture},
    {"qwen2", llama_architecture},
    {"qwen3", llama_architecture},
}};

/// What a query may attend to besides being causal. Absent if there is no such limit.
Tensor visible_keys(const Pass& pass, const Size& end, std::optional<std::int64_t> window) {
  const Tensor unpadded = pass.mask.defined() ? expand_dims(pass.mask, {1, 2}) : Tensor();
  if (!window) return unpadded;
  const Tensor recent = expand_dims(arange(pass.start, end), 1) - arange(end) < *window;
  return unpadded.defined() ? unpadded & recent : recent;
}

}  // namespace

Architecture architecture_of(const Json& config) {
  const std::string_view type = config["model_type"].string();
  std::string supported;
  for (const auto& [name, describe] : kArchitectures) {
    supported += fmt::format("{}{}", supported.empty() ? "" : ", ", name);
    if (name != type) continue;
    if (const Json quantization = config["quantization_config"]; !quantization.is_null()) {
      quantization.refuse("is set, and quantised weights are not supported");
    }
    Architecture architecture = describe(config);
    architecture.config.architecture = type;
    return architecture;
  }
  config["model_type"].refuse(
      fmt::format("is {}, an unknown architecture. Supported are {}.", formats::quoted(type), supported));
}

std::int64_t extent_of(const Json& value, std::optional<std::int64_t> otherwise) {
  return value.is_null() && otherwise ? *otherwise : value.integer(1, kMaxExtent);
}

Layer activation_of(const Json& name, std::string_view otherwise) {
  const std::string_view text = name.string_or(otherwise);
  if (text == "silu" || text == "swish") return nn::silu;
  if (text == "relu") return nn::relu;
  if (text == "gelu") return [](const Tensor& x) { return nn::gelu(x); };
  if (text == "gelu_new" || text == "gelu_pytorch_tanh" || text == "gelu_fast") {
    return [](const Tensor& x) { return nn::gelu(x, {.approximate = nn::Approximate::Tanh}); };
  }
  name.refuse(fmt::format("is {}. Supported are gelu, gelu_new, relu and silu.", formats::quoted(text)));
}

Tensor split_heads(const Tensor& x, std::int64_t heads) {
  return swapaxes(reshape(x, {x.shape(0), x.shape(1), heads, x.shape(2) / heads}), 1, 2);
}

Tensor attend(const Pass& pass, const Tensor& queries, const Tensor& keys_values, const SelfAttention& attention) {
  const NameScope scope(attention.name);
  const Size end = pass.start + queries.shape(2);
  Tensor seen = keys_values;
  if (!pass.cache.empty()) {
    Tensor& cache = pass.cache[attention.layer];
    cache.set({ellipsis, Slice{pass.start, end}, Slice{}}, keys_values);
    seen = cache[{ellipsis, Slice{0, end}, Slice{}}];
  }
  const Tensor mixed =
      nn::attention(queries, seen[0], seen[1],
                    {.mask = visible_keys(pass, end, attention.window), .causal = true, .scale = attention.scale});
  return reshape(swapaxes(mixed, 1, 2), {mixed.shape(0), mixed.shape(2), mixed.shape(1) * mixed.shape(3)});
}

}  // namespace pellucid::models

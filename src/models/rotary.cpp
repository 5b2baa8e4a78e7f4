#include "models/rotary.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/fail.h"
#include "formats/file.h"
#include "models/architecture.h"
#include "pellucid/tensor/array.h"

namespace pellucid::models {
namespace {

using formats::Json;

constexpr double kTurn = 2 * std::numbers::pi;

double positive(const Json& value, std::optional<double> otherwise = {}) {
  const double number = value.is_null() && otherwise ? *otherwise : value.number();
  if (number <= 0) value.refuse("must be above 0");
  return number;
}

/// Slows each frequency by `factor`, but for the share of it, from 0 to 1, that `kept` gives.
void slow_down(Rotary& rotary, double factor, const std::function<double(int pair, double frequency)>& kept) {
  for (int pair = 0; pair < std::ssize(rotary.frequencies); ++pair) {
    const double frequency = rotary.frequencies[pair];
    const double share = std::clamp(kept(pair, frequency), 0.0, 1.0);
    rotary.frequencies[pair] = static_cast<float>(frequency * (share + (1 - share) / factor));
  }
}

void extend_context(Rotary& rotary, double length) {
  rotary.context_length =
      std::max(rotary.context_length, static_cast<std::int64_t>(std::min<double>(length, kMaxExtent)));
}

/// Pairs that turn many times within the trained length keep their speed.
void scale_llama3(Rotary& rotary, const Json& rope, double trained_length) {
  const double low = positive(rope["low_freq_factor"]);
  const double high = positive(rope["high_freq_factor"]);
  if (high < low) rope["high_freq_factor"].refuse("must not be below low_freq_factor");
  slow_down(rotary, positive(rope["factor"]), [&](int, double frequency) {
    return (trained_length * frequency / kTurn - low) / std::max(high - low, 1e-9);
  });
}

void scale_yarn(Rotary& rotary, const Json& rope, double trained_length, double base) {
  const double factor = positive(rope["factor"], static_cast<double>(rotary.context_length) / trained_length);
  const auto pairs = static_cast<double>(rotary.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(trained_length / (times * kTurn)) / std::log(base);
  };
  double low = pair_that_turns(positive(rope["beta_fast"], 32));
  double high = pair_that_turns(positive(rope["beta_slow"], 1));
  if (rope["truncate"].boolean_or(true)) {
    low = std::floor(low);
    high = std::ceil(high);
  }
  low = std::max(low, 0.0);
  high = std::min(high, 2 * pairs - 1);
  slow_down(rotary, factor, [&](int pair, double) { return 1 - (pair - low) / (high == low ? 1e-3 : high - low); });

  const auto gain = [&](double weight) { return factor <= 1 ? 1 : 0.1 * weight * std::log(factor) + 1; };
  const double weight = rope["mscale"].number_or(0);
  const double weight_of_all = rope["mscale_all_dim"].number_or(0);
  const bool is_weighted = weight != 0 && weight_of_all != 0;
  rotary.amplitude = rope["attention_factor"].number_or(is_weighted ? gain(weight) / gain(weight_of_all) : gain(1));
  extend_context(rotary, factor * trained_length);
}

}  // namespace

Rotary rotary_of(const Json& config, std::int64_t head_size, std::int64_t max_positions) {
  const Json rope = config[config["rope_scaling"].members().empty() ? "rope_parameters" : "rope_scaling"];
  const auto setting = [&](std::string_view name) { return rope[name].is_null() ? config[name] : rope[name]; };
  if (setting("partial_rotary_factor").number_or(1) != 1) setting("partial_rotary_factor").refuse("must be 1");
  for (const Json& member : rope.members()) {
    if (member.type() == Json::Type::Object) member.refuse("sets rotary embeddings by layer, which is not supported");
  }

  const double base = setting("rope_theta").number_or(10000);
  if (base <= 1) setting("rope_theta").refuse("must be above 1");
  Rotary rotary = {.context_length = max_positions};
  for (std::int64_t element = 0; element < head_size; element += 2) {
    // In float32, as the models were trained: a frequency's rounding is multiplied by the position.
    const float exponent = static_cast<float>(element) / static_cast<float>(head_size);
    rotary.frequencies.push_back(1 / std::pow(static_cast<float>(base), exponent));
  }

  const Json type = rope[rope["rope_type"].is_null() ? "type" : "rope_type"];
  const auto trained_length =
      static_cast<double>(extent_of(setting("original_max_position_embeddings"), max_positions));
  const std::string_view name = type.string_or("default");
  if (name == "linear") {
    slow_down(rotary, positive(rope["factor"]), [](int, double) { return 0; });
    extend_context(rotary, positive(rope["factor"]) * trained_length);
  } else if (name == "llama3") {
    scale_llama3(rotary, rope, trained_length);
  } else if (name == "yarn") {
    scale_yarn(rotary, rope, trained_length, base);
  } else if (name != "default" && name != "dynamic") {
    // Dynamic scaling changes nothing up to max_position_embeddings, which stays the limit.
    type.refuse(fmt::format("is {}. Supported are default, dynamic, linear, llama3 and yarn.", formats::quoted(name)));
  }
  return rotary;
}

// The first of a pair turns backwards, which gives its sine the minus sign that the rotation needs.
Rotation::Rotation(const Rotary& rotary, const Tensor& positions, const std::string& device) {
  std::vector<float> signed_frequencies;
  for (const float sign : {-1.0F, 1.0F}) {
    for (const float frequency : rotary.frequencies) signed_frequencies.push_back(sign * frequency);
  }
  const Tensor angles = expand_dims(astype(positions, DType::Float32), {1, 3, 4}) *
                        asarray(signed_frequencies, {2, rotary.frequencies.size()}, {.device = device});
  cosine_ = cos(angles) * rotary.amplitude;
  sine_ = sin(angles) * rotary.amplitude;
}

Tensor Rotation::operator()(const Tensor& x) const {
  const Tensor pairs = reshape(x, {x.shape(0), x.shape(1), x.shape(2), 2, x.shape(3) / 2});
  return reshape(astype(pairs * cosine_ + flip(pairs, 3) * sine_, x.dtype()), x.shape());
}

}  // namespace pellucid::models

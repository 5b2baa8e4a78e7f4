#include "models/runner.h"

#include "base/fail.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/graph.h"

namespace pellucid::models {
namespace {

Tensor with_batch_axis(const Tensor& x) { return x.defined() && x.ndim() == 1 ? expand_dims(x, 0) : x; }

/// Whether two sizes are known to differ. The others are checked when a jitted function is called.
bool differ(const Size& a, const Size& b) { return (a - b).min() > 0 || (a - b).max() < 0; }

/// Checks [batch or 1, length] or [length].
void check_rows(std::string_view name, const Tensor& x, const Size& batch, const Size& length) {
  if (!x.defined()) return;
  const bool rows_fit = x.ndim() == 1 || (x.ndim() == 2 && (x.shape(0) == 1 || !differ(x.shape(0), batch)));
  if (!rows_fit || differ(x.shape(-1), length)) {
    fail<ValueError>("model: {} must have the shape {}, not {}", name, to_string(Shape{batch, length}),
                     to_string(x.shape()));
  }
}

}  // namespace

void Cache::truncate(std::int64_t length) {
  if (length < 0 || length > length_) {
    fail<ValueError>("truncate: the cache holds {} tokens, and cannot keep {}", length_, length);
  }
  length_ = length;
}

Runner::Runner(const Architecture& architecture, Checkpoint checkpoint, const LoadOptions& options)
    : config_(architecture.config) {
  WeightReader reader(std::move(checkpoint), architecture.base, options, weights_);
  network_ = architecture.build(reader);
  one_token_ = make_step(std::nullopt, "decode");
  many_tokens_ = make_step(Dim{.name = "tokens", .min = 1, .max = config_.context_length}, "prefill");
}

Runner::Step Runner::make_step(const std::optional<Dim>& tokens, const std::string& name) const {
  enum Position : std::uint8_t { kIds, kPositions, kMask, kCache, kStart };
  const std::int64_t context = config_.context_length;
  JitOptions options = {
      .dynamic = {{.argument = kMask, .axis = -1, .dim = {.name = "keys", .min = 1, .max = context}},
                  {.argument = kCache, .axis = 3, .dim = {.name = "capacity", .min = 1, .max = context}}},
      .integers = {{.argument = kStart, .dim = {.name = "start", .max = context - 1}}},
      .name = name,
      // Decoding reads the weights as they are stored, so packed ones would be a second copy.
      .precompute = false};
  if (tokens) {
    options.dynamic.push_back({.argument = kIds, .axis = -1, .dim = *tokens});
    options.dynamic.push_back({.argument = kPositions, .axis = -1, .dim = *tokens});
  }

  const auto step = [this](const Tensor& ids, const Tensor& positions, const Tensor& mask, Tensors& cache, Size start,
                           Output output, Sampler::Method method, const Tensor& settings, Tensor& random_state) {
    Pass pass = {.ids = with_batch_axis(ids),
                 .start = cache.empty() ? 0 : start,
                 .positions = with_batch_axis(positions),
                 .cache = cache};
    const Size length = ids.shape(-1);
    if (mask.defined()) pass.mask = with_batch_axis(mask)[{Slice{}, Slice{0, pass.start + length}}] != 0;

    Tensor result = network_.hidden(pass);
    if (output == Output::Logits) {
      result = network_.head(result);
    } else {
      Sampler sampler;
      sampler.method = method;
      sampler.settings = settings;
      if (random_state.defined()) sampler.state.alias(random_state);
      result = sampler(network_.head(result[{Slice{}, Slice{length - 1, length}}]));
    }
    return ids.ndim() == 1 ? squeeze(result, 0) : result;
  };
  return {step, std::move(options)};
}

Cache Runner::new_cache(std::int64_t batch, std::int64_t max_length) const {
  if (batch < 1 || batch > kMaxExtent) fail<ValueError>("new_cache: a batch cannot have {} sequences", batch);
  if (max_length < 1 || max_length > config_.context_length) {
    fail<ValueError>("new_cache: max_length is {}, and must lie between 1 and the model's context length of {}",
                     max_length, config_.context_length);
  }
  const Shape shape = {2, batch, config_.key_value_heads, max_length, config_.head_size};
  std::int64_t elements = 1;
  for (const Size& extent : shape) {
    if (__builtin_mul_overflow(elements, extent.value(), &elements)) {
      fail<MemoryError>("new_cache: no device has room for a cache of {} in each layer", to_string(shape));
    }
  }
  // Filling it would take a kernel for each size, and touch pages that a short text never needs.
  Tensors layers;
  for (std::int64_t layer = 0; layer < config_.layers; ++layer) {
    layers.push_back(from_buffer(pellucid::device(device()).create_buffer(elements, dtype()), shape));
  }
  return Cache(std::move(layers));
}

Size Runner::start_of(const CallOptions& options) const {
  if (options.cache == nullptr) {
    if (options.start) fail<ValueError>("model: `start` counts the tokens of a cache, and there is none");
    return 0;
  }
  if (is_capturing()) {
    if (options.start) return *options.start;
    fail<ValueError>(
        "model: a replay cannot advance a cache. Call the model outside jit, since it is jitted already, or pass "
        "`start` as a run-time integer.");
  }
  const std::int64_t start = options.start.value_or(options.cache->length()).value();
  if (start < 0 || start > options.cache->length()) {
    fail<ValueError>("model: start is {}, but the cache holds {} tokens", start, options.cache->length());
  }
  return start;
}

void Runner::check(const Tensor& ids, const Size& start, const CallOptions& options) const {
  if (!ids.defined() || ids.ndim() < 1 || ids.ndim() > 2 || ids.size() == 0) {
    fail<ValueError>("model: ids must have the shape [batch, tokens] and hold a token, not {}",
                     ids.defined() ? to_string(ids.shape()) : "nothing");
  }
  if (!is_integer(ids.dtype())) fail<TypeError>("model: ids must be integers, not {}", name_of(ids.dtype()));
  if (options.positions.defined() && !is_integer(options.positions.dtype())) {
    fail<TypeError>("model: positions must be integers, not {}", name_of(options.positions.dtype()));
  }
  const Size batch = ids.ndim() == 2 ? ids.shape(0) : 1;
  const Size end = start + ids.shape(-1);
  if (end.min() > config_.context_length) {
    fail<ValueError>("model: {} tokens are past the context length of {}", to_string(end), config_.context_length);
  }
  check_rows("positions", options.positions, batch, ids.shape(-1));
  check_rows("the mask", options.mask, batch, end);

  const Cache* cache = options.cache;
  if (cache == nullptr) return;
  const Tensor& layer = cache->layers_.front();
  if (std::ssize(cache->layers_) != config_.layers || layer.shape(2) != config_.key_value_heads ||
      layer.shape(4) != config_.head_size || layer.dtype() != dtype() || layer.device() != device()) {
    fail<ValueError>("model: the cache was made for another model, type or device. Use this model's new_cache.");
  }
  if (differ(batch, cache->batch())) {
    fail<ValueError>("model: the ids are a batch of {}, and the cache one of {}", to_string(batch), cache->batch());
  }
  if (const std::int64_t room = layer.shape(3).max(); end.min() > room) {
    fail<ValueError>("model: {} tokens do not fit a cache whose max_length is {}", to_string(end), room);
  }
}

Tensor Runner::run(const Tensor& ids, Sampler* sampler, const CallOptions& options) const {
  const Size start = start_of(options);
  check(ids, start, options);

  const std::string here = device();
  const auto moved = [&](const Tensor& x) { return x.defined() ? x.to(here) : x; };
  Tensors no_cache;
  Sampler no_sampler;
  Sampler& choice = sampler != nullptr ? *sampler : no_sampler;
  const Step& step = ids.shape(-1) == 1 ? one_token_ : many_tokens_;
  Cache* cache = options.cache;
  // A call that fails may have overwritten what follows `start`.
  if (cache != nullptr && !is_capturing()) cache->length_ = start.value();
  Tensor result =
      step(moved(ids), moved(options.positions), moved(options.mask), cache ? cache->layers_ : no_cache, start,
           sampler != nullptr ? Output::Token : Output::Logits, choice.method, choice.settings, choice.state);
  if (cache != nullptr && !is_capturing()) cache->length_ += ids.shape(-1).value();
  return result;
}

}  // namespace pellucid::models

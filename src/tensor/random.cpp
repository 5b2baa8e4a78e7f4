#include "pellucid/tensor/random.h"

#include <array>
#include <map>

#include "base/fail.h"
#include "base/lasting.h"
#include "ops/random.h"
#include "pellucid/base/threads.h"
#include "tensor/builder.h"
#include "tensor/capture.h"

namespace pellucid::random {
namespace {

using ir::Node;
using Words = std::array<std::uint64_t, 2>;

struct Generators {
  ForkSafeMutex mutex{ForkSafeMutex::Hold::Long};
  std::uint64_t seed = 0;
  std::map<std::string, Tensor> states;
};

Generators& generators() {
  return lasting([] { return Generators(); });
}

Contents stored(const Words& words, Device& device) {
  const BufferPtr buffer = device.create_buffer(2, DType::UInt64);
  buffer->copy_in(words.data(), sizeof words);
  return contents_of(buffer, {ir::index(2)});
}

Tensor& state_of(Device& device) {
  Generators& all = generators();
  const std::lock_guard lock(all.mutex);
  Tensor& state = all.states[device.name()];
  if (!state.defined()) state.alias(Cell::outside_capture(stored({all.seed, 0}, device)));
  return state;
}

void check_state(const Tensor& state) {
  if (state.dtype() != DType::UInt64 || state.shape() != Shape{2}) {
    fail<ValueError>("a random state is uint64 [2], not {} {}", name_of(state.dtype()), to_string(state.shape()));
  }
}

/// The state for one draw, after which `state` is that of the next.
Tensor next(Tensor& state) {
  check_state(state);
  if (Capture::current() != nullptr) {
    Tensor current = state;
    state = map_node("random", current, ops::advanced);
    return current;
  }
  // Outside a capture the state is advanced on the host, so that every draw has the same graph and no history.
  for (Cell& cell = Cell::of(state);;) {
    const Contents seen = cell.read();
    Words words{};
    Cell::tensor(seen).copy_to<std::uint64_t>(words);
    Device& where = device_or_default(seen.device);
    if (cell.replace(seen.node, stored({words[0], words[1] + 1}, where))) return Cell::tensor(stored(words, where));
  }
}

template <class Draw>
Tensor draw(std::string_view op, const DrawOptions& options, const Draw& build) {
  if (options.dtype) check_dtype(op, *options.dtype);
  Builder builder(op, options.device);
  return builder.tensor(
      build(builder.node(next(options.state != nullptr ? *options.state : state_of(device_named(options.device))))));
}

}  // namespace

void seed(std::uint64_t seed) {
  if (Capture::current() != nullptr) state_of(device_or_default(nullptr));
  // A write may wait for another thread's call, so it is made without the lock.
  std::vector<std::pair<std::string, Tensor*>> states;
  {
    Generators& all = generators();
    const std::lock_guard lock(all.mutex);
    all.seed = seed;
    for (auto& [name, state] : all.states) {
      if (state.defined()) states.emplace_back(name, &state);
    }
  }
  for (const auto& [name, state] : states) {
    Device& where = device(name);
    // A jitted function works on one device.
    if (Capture::current() == nullptr || &where == &device_or_default(nullptr))
      Cell::of(*state).write(stored({seed, 0}, where));
  }
}

Tensor get_state(const std::string& device) { return state_of(device_named(device)); }

void set_state(const Tensor& state) {
  check_state(state);
  state_of(device(state.device())) = state.to(state.device());
}

Tensor new_state(std::uint64_t seed, const std::string& device) {
  return Cell::tensor(stored({seed, 0}, device_named(device)));
}

Tensor uniform(const Shape& shape, const DrawOptions& options) {
  return draw("uniform", options, [&](const Node& state) {
    return ops::uniform(state, nodes_of(shape), options.dtype.value_or(DType::Float32));
  });
}

Tensor normal(const Shape& shape, const DrawOptions& options) {
  return draw("normal", options, [&](const Node& state) {
    return ops::normal(state, nodes_of(shape), options.dtype.value_or(DType::Float32));
  });
}

Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const DrawOptions& options) {
  return draw("randint", options, [&](const Node& state) {
    return ops::randint(state, low, high, nodes_of(shape), options.dtype.value_or(DType::Int64));
  });
}

Tensor categorical(const Tensor& logits, const CategoricalOptions& options) {
  Builder builder("categorical");
  const Node scores = builder.node(logits);
  const Node state = builder.node(next(options.state != nullptr ? *options.state : state_of(device(logits.device()))));
  return builder.tensor(ops::categorical(state, scores, options.axis));
}

}  // namespace pellucid::random

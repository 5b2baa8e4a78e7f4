#include <bit>

#include "onnx/operator.h"
#include "pellucid/tensor/random.h"

/// Operators that draw random numbers.
namespace pellucid::onnx {
namespace {

/// A node with a seed has a state of its own, which starts anew in each call. The others advance the device's.
template <class Draw>
Tensor drawn(const Call& c, const Draw& draw) {
  if (!c.has_attribute("seed")) return draw(nullptr);
  Tensor state = random::new_state(std::bit_cast<std::uint64_t>(c.real("seed", 0)), c.device);
  return draw(&state);
}

/// In the shape and type of the input if there is one, and otherwise in those that the attributes give.
Tensor like(const Call& c, Tensor (*distribution)(const Shape&, const random::DrawOptions&), double offset,
            double scale) {
  const DType dtype = c.dtype("dtype", c.has(0) ? c[0].dtype() : DType::Float32);
  if (!is_float(dtype)) fail<TypeError>("it draws floats, and not {}", name_of(dtype));
  const Shape shape = c.has(0) ? c[0].shape() : c.list("shape", 0);
  const Tensor unit = drawn(c, [&](Tensor* state) { return distribution(shape, {dtype, c.device, state}); });
  return unit * scale + offset;
}

Tensor normal(const Call& c) { return like(c, random::normal, c.real("mean", 0), c.real("scale", 1)); }

Tensor uniform(const Call& c) {
  return like(c, random::uniform, c.real("low", 0), c.real("high", 1) - c.real("low", 0));
}

Tensor multinomial(const Call& c) {
  if (c[0].ndim() != 2) fail<ValueError>("needs a row of logits for each of a batch");
  const Tensor logits = broadcast_to(expand_dims(c[0], 1), {c[0].shape(0), c.integer("sample_size", 1), c[0].shape(1)});
  const Tensor classes = drawn(c, [&](Tensor* state) { return random::categorical(logits, {.state = state}); });
  return astype(classes, c.dtype("dtype", DType::Int32));
}

constexpr Operator kOperators[] = {
    {"Multinomial", "dtype=type sample_size seed", multinomial},
    {"RandomNormal", "dtype=type mean scale seed shape", normal},
    {"RandomNormalLike", "dtype=type mean scale seed", normal},
    {"RandomUniform", "dtype=type high low seed shape", uniform},
    {"RandomUniformLike", "dtype=type high low seed", uniform},
};

}  // namespace

Operators random_operators() { return kOperators; }

}  // namespace pellucid::onnx

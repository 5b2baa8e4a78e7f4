#pragma once

#include <cstdint>
#include <string>

#include "pellucid/tensor/axes.h"
#include "pellucid/tensor/creation.h"

/// Counter-based random numbers (Philox 4x32-10). One seed gives the same bits on every device.
///
/// A state is a uint64 tensor of two elements: the seed, and the number of draws so far. Each device has one, which
/// jitted functions advance like any other tensor that they write.
namespace pellucid::random {

/// Restarts every device's sequence.
void seed(std::uint64_t seed);
Tensor get_state(const std::string& device = {});
/// Sets the state of the device that `state` is on.
void set_state(const Tensor& state);
/// A state of the caller's own, for a sequence that nothing else draws from.
Tensor new_state(std::uint64_t seed, const std::string& device = {});

struct DrawOptions {
  std::optional<DType> dtype;
  std::string device;
  Tensor* state = nullptr;  ///< Is drawn from and advanced, instead of the device's.
};

struct CategoricalOptions {
  int axis = -1;
  Tensor* state = nullptr;
};

/// In [0, 1).
Tensor uniform(const Shape& shape, const DrawOptions& options = {});
/// With mean 0 and variance 1.
Tensor normal(const Shape& shape, const DrawOptions& options = {});
/// In [low, high).
Tensor randint(std::int64_t low, std::int64_t high, const Shape& shape, const DrawOptions& options = {});
/// One int64 position along the axis, with probabilities softmax(logits). The axis is dropped.
Tensor categorical(const Tensor& logits, const CategoricalOptions& options = {});

}  // namespace pellucid::random

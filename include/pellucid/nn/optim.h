#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "pellucid/nn/module.h"

/// Optimizers with PyTorch's definitions and defaults, and schedules for their learning rates.
namespace pellucid::optim {

using nn::StateDict;

/// Updates the parameters that a model has when the optimizer is made, so move, convert and tie them first. Its state
/// is float32 for 16-bit parameters.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer() = default;

  /// Takes gradients by the names of their parameters. A parameter without one stays as it is. After an error
  /// nothing has changed.
  void step(const StateDict& gradients);

  /// "lr", and "<parameter>.<name>" for the state of each parameter, under PyTorch's names.
  [[nodiscard]] StateDict state_dict() const;
  void load_state_dict(const StateDict& state);

  /// A number, or a tensor without axes. A jitted step sees what is assigned to it, and recompiles nothing.
  Tensor lr;

 protected:
  /// Each parameter has a tensor of zeros for each of `moments`, and with `counts` an int64 "step" after them.
  Optimizer(nn::Module& model, double lr, const std::vector<std::string>& moments, bool counts);

  /// The first changes a parameter's state, and the second then gives its next value. All floats have one type.
  virtual void advance(const Tensor& parameter, const Tensor& gradient, Tensors& state) const = 0;
  [[nodiscard]] virtual Tensor update(const Tensor& parameter, const Tensor& gradient, const Tensor& rate,
                                      const Tensors& state) const = 0;

 private:
  struct Slot {
    Tensor parameter;  ///< A second name for the model's.
    Tensors state;
  };

  std::map<std::string, Slot> slots_;
  nn::Module saved_;
};

struct SGDOptions {
  double lr = 1e-3;
  double momentum = 0;
  double weight_decay = 0;
  bool nesterov = false;
};

class SGD : public Optimizer {
 public:
  explicit SGD(nn::Module& model, const SGDOptions& options = {});

 private:
  void advance(const Tensor& parameter, const Tensor& gradient, Tensors& state) const override;
  [[nodiscard]] Tensor update(const Tensor& parameter, const Tensor& gradient, const Tensor& rate,
                              const Tensors& state) const override;

  SGDOptions options_;
};

struct AdamOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled_weight_decay = false;  ///< Shrinks the parameter, instead of adding to its gradient.
};

class Adam : public Optimizer {
 public:
  explicit Adam(nn::Module& model, const AdamOptions& options = {});

 private:
  void advance(const Tensor& parameter, const Tensor& gradient, Tensors& state) const override;
  [[nodiscard]] Tensor update(const Tensor& parameter, const Tensor& gradient, const Tensor& rate,
                              const Tensors& state) const override;

  AdamOptions options_;
};

struct AdamWOptions {
  double lr = 1e-3;
  std::pair<double, double> betas = {0.9, 0.999};
  double eps = 1e-8;
  double weight_decay = 1e-2;
};

class AdamW : public Adam {
 public:
  explicit AdamW(nn::Module& model, const AdamWOptions& options = {})
      : Adam(model, {options.lr, options.betas, options.eps, options.weight_decay, true}) {}
};

struct Clipped {
  StateDict gradients;
  Tensor norm;  ///< Of all gradients together, before clipping.
};

/// Scales the gradients so that their Euclidean norm is at most `max_norm`.
Clipped clip_grad_norm(const StateDict& gradients, const Tensor& max_norm);

/// `total + weight * gradients` by name, in float32 for 16-bit gradients. A name may be in one of them alone, so an
/// empty `total` starts a sum. Outside jit it is computed at once, so that no batch's gradients stay alive.
StateDict accumulate(const StateDict& total, const StateDict& gradients, double weight = 1);

/// The learning rate for a step, which counts from 0.
using Schedule = std::function<double(std::int64_t step)>;

/// These two reach `end` at step `steps`, and stay there.
Schedule linear_schedule(double start, double end, std::int64_t steps);
Schedule cosine_decay(double start, std::int64_t steps, double end = 0);
/// Multiplies by `rate` after every `step_size` steps.
Schedule step_decay(double start, double rate, std::int64_t step_size);
/// Schedule i + 1 takes over at step boundaries[i], and counts from there.
Schedule join_schedules(std::vector<Schedule> schedules, std::vector<std::int64_t> boundaries);

}  // namespace pellucid::optim

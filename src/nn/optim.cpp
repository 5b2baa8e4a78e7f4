#include "pellucid/nn/optim.h"

#include <algorithm>
#include <cmath>
#include <numbers>

#include "base/fail.h"
#include "pellucid/device/buffer.h"
#include "pellucid/tensor/array.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"

namespace pellucid::optim {
namespace {

void check_not_negative(std::string_view name, double value) {
  if (!(value >= 0)) fail<ValueError>("optim: {} is {}, but must be at least 0", name, value);
}

void check_steps(std::string_view op, std::int64_t steps) {
  if (steps < 1) fail<ValueError>("{}: needs at least one step, not {}", op, steps);
}

double progress(std::int64_t step, std::int64_t steps) {
  return static_cast<double>(std::clamp<std::int64_t>(step, 0, steps)) / static_cast<double>(steps);
}

Tensor with_decay(const Tensor& gradient, const Tensor& parameter, double decay) {
  return decay != 0 ? gradient + parameter * decay : gradient;
}

/// `next` as a write to all of `old`, which lets a replay keep it in the same memory.
Tensor written_over(const Tensor& old, const Tensor& next) {
  if (!is_capturing()) return next;
  Builder builder("step");
  const ir::Node target = builder.node(old);
  const ir::Node origin = ir::tuple(ir::Nodes(target.rank(), ir::index(0)));
  return builder.tensor({ir::Op::Update, target.dtype(), {target, builder.node(next), origin}, Ints(target.rank(), 1)});
}

}  // namespace

Optimizer::Optimizer(nn::Module& model, double lr, const std::vector<std::string>& moments, bool counts) : lr(lr) {
  check_not_negative("lr", lr);
  for (const auto& [name, parameter] : model.named_parameters()) {
    Slot& slot = slots_[name];
    slot.parameter.alias(*parameter);
    while (slot.state.size() < moments.size())
      slot.state.push_back(zeros_like(*parameter, {.dtype = widened(parameter->dtype())}));
    if (counts) slot.state.push_back(zeros({}, {.dtype = DType::Int64, .device = parameter->device()}));
    for (std::size_t i = 0; i < slot.state.size(); ++i) {
      saved_.register_buffer(fmt::format("{}.{}", name, i < moments.size() ? moments[i] : "step"), slot.state[i]);
    }
  }
  if (slots_.empty()) fail<ValueError>("optim: the model has no parameters");
}

void Optimizer::step(const StateDict& gradients) {
  if (lr.ndim() != 0) fail<ValueError>("step: lr is a number, not of the shape {}", to_string(lr.shape()));
  std::map<std::pair<std::string, DType>, Tensor> rates;
  std::vector<std::pair<Tensor*, Tensor>> writes;
  for (const auto& [name, gradient] : gradients) {
    const auto found = slots_.find(name);
    if (found == slots_.end()) fail<ValueError>("step: the optimizer has no parameter {}", name);
    auto& [parameter, state] = found->second;
    if (gradient.shape() != parameter.shape()) {
      fail<ValueError>("step: {} has the shape {}, but its gradient has {}", name, to_string(parameter.shape()),
                       to_string(gradient.shape()));
    }
    const DType wide = widened(parameter.dtype());
    Tensor& rate = rates[{parameter.device(), wide}];
    if (!rate.defined()) {
      // Outside jit a number would be a constant of the kernels.
      const bool constant = lr.is_number() && !is_capturing();
      rate =
          constant ? asarray({lr.item<double>()}, {}, {.dtype = wide, .device = parameter.device()}) : astype(lr, wide);
    }
    Tensors next = state;
    const Tensor before = astype(parameter, wide);
    const Tensor slope = astype(gradient, wide);
    advance(before, slope, next);
    // The parameter reads the state as it is stored, so that nothing needs the old state after it is overwritten.
    for (std::size_t i = 0; i < state.size(); ++i) {
      next[i] = written_over(state[i], next[i]);
      writes.emplace_back(&state[i], next[i]);
    }
    writes.emplace_back(&parameter,
                        written_over(parameter, astype(update(before, slope, rate, next), parameter.dtype())));
  }
  if (!is_capturing()) {
    std::vector<Cell*> cells;
    for (const auto& [variable, value] : writes) cells.push_back(&Cell::of(value));
    evaluate(cells);
    // A device that queues its work tells of a bad index only when it is waited for.
    for (const auto& [variable, value] : writes) {
      if (const BufferPtr buffer = materialize("step", value); buffer->errors()) buffer->wait();
    }
  }
  for (const auto& [variable, value] : writes) *variable = value;
}

StateDict Optimizer::state_dict() const {
  StateDict state = saved_.state_dict();
  state.emplace("lr", astype(lr, DType::Float64));
  return state;
}

void Optimizer::load_state_dict(const StateDict& state) {
  StateDict rest = state;
  const auto rate = rest.extract("lr");
  if (!rate) fail<ValueError>("load_state_dict: missing lr");
  const auto value = rate.mapped().item<double>();
  saved_.load_state_dict(rest);
  lr = value;
}

SGD::SGD(nn::Module& model, const SGDOptions& options)
    : Optimizer(model, options.lr, std::vector<std::string>(options.momentum != 0 ? 1 : 0, "momentum_buffer"), false),
      options_(options) {
  check_not_negative("momentum", options.momentum);
  check_not_negative("weight_decay", options.weight_decay);
  if (options.nesterov && options.momentum == 0) fail<ValueError>("optim: nesterov needs a momentum");
}

void SGD::advance(const Tensor& parameter, const Tensor& gradient, Tensors& state) const {
  if (!state.empty()) state[0] = state[0] * options_.momentum + with_decay(gradient, parameter, options_.weight_decay);
}

Tensor SGD::update(const Tensor& parameter, const Tensor& gradient, const Tensor& rate, const Tensors& state) const {
  Tensor direction = with_decay(gradient, parameter, options_.weight_decay);
  if (!state.empty()) direction = options_.nesterov ? direction + state[0] * options_.momentum : state[0];
  return parameter - rate * direction;
}

Adam::Adam(nn::Module& model, const AdamOptions& options)
    : Optimizer(model, options.lr, {"exp_avg", "exp_avg_sq"}, true), options_(options) {
  for (const double beta : {options.betas.first, options.betas.second}) {
    if (!(beta >= 0 && beta < 1)) fail<ValueError>("optim: a beta is {}, which is not in [0, 1)", beta);
  }
  check_not_negative("eps", options.eps);
  check_not_negative("weight_decay", options.weight_decay);
}

void Adam::advance(const Tensor& parameter, const Tensor& gradient, Tensors& state) const {
  const auto [first, second] = options_.betas;
  const Tensor slope = with_decay(gradient, parameter, options_.decoupled_weight_decay ? 0 : options_.weight_decay);
  state[0] = state[0] * first + slope * (1 - first);
  state[1] = state[1] * second + square(slope) * (1 - second);
  state[2] = state[2] + 1;
}

Tensor Adam::update(const Tensor& parameter, const Tensor& /*gradient*/, const Tensor& rate,
                    const Tensors& state) const {
  const auto [first, second] = options_.betas;
  const double decay = options_.decoupled_weight_decay ? options_.weight_decay : 0;
  // 1 - beta^step, in a form that keeps its digits for a beta close to 1.
  const auto correction = [&](double beta) { return -expm1(astype(state[2], parameter.dtype()) * std::log(beta)); };
  const Tensor spread = sqrt(state[1]) * rsqrt(correction(second)) + options_.eps;
  const Tensor shrunk = decay != 0 ? parameter * (1 - rate * decay) : parameter;
  return shrunk - rate / correction(first) * (state[0] / spread);
}

Clipped clip_grad_norm(const StateDict& gradients, const Tensor& max_norm) {
  Tensors squares;
  for (const auto& [name, gradient] : gradients)
    squares.push_back(sum(square(astype(gradient, widened(gradient.dtype())))));
  Clipped result{.norm = squares.empty() ? zeros({}) : sqrt(sum(stack(squares)))};
  const Tensor factor = minimum(max_norm / (result.norm + 1e-6), 1);
  for (const auto& [name, gradient] : gradients)
    result.gradients.emplace(name, astype(gradient * factor, gradient.dtype()));
  return result;
}

StateDict accumulate(const StateDict& total, const StateDict& gradients, double weight) {
  StateDict sums = total;
  std::vector<Cell*> cells;
  for (const auto& [name, gradient] : gradients) {
    Tensor term = astype(gradient, widened(gradient.dtype()));
    if (weight != 1) term = term * weight;
    const auto [sum, fresh] = sums.try_emplace(name, term);
    if (sum->second.shape() != gradient.shape()) {
      fail<ValueError>("accumulate: {} has the shape {} in the total, but its gradient has {}", name,
                       to_string(sum->second.shape()), to_string(gradient.shape()));
    }
    if (!fresh) sum->second = sum->second + term;
    cells.push_back(&Cell::of(sum->second));
  }
  if (is_eager()) evaluate(cells);
  return sums;
}

Schedule linear_schedule(double start, double end, std::int64_t steps) {
  check_steps("linear_schedule", steps);
  return [=](std::int64_t step) { return std::lerp(start, end, progress(step, steps)); };
}

Schedule cosine_decay(double start, std::int64_t steps, double end) {
  check_steps("cosine_decay", steps);
  return [=](std::int64_t step) {
    return std::lerp(end, start, (1 + std::cos(std::numbers::pi * progress(step, steps))) / 2);
  };
}

Schedule step_decay(double start, double rate, std::int64_t step_size) {
  check_steps("step_decay", step_size);
  return [=](std::int64_t step) { return start * std::pow(rate, std::max<std::int64_t>(step, 0) / step_size); };
}

Schedule join_schedules(std::vector<Schedule> schedules, std::vector<std::int64_t> boundaries) {
  if (schedules.size() != boundaries.size() + 1 || !std::ranges::is_sorted(boundaries)) {
    fail<ValueError>("join_schedules: needs ascending boundaries, and one schedule more than there are boundaries");
  }
  return [schedules = std::move(schedules), boundaries = std::move(boundaries)](std::int64_t step) {
    const auto passed = std::ranges::upper_bound(boundaries, step) - boundaries.begin();
    return schedules[passed](passed == 0 ? step : step - boundaries[passed - 1]);
  };
}

}  // namespace pellucid::optim

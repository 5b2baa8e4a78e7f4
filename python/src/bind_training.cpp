#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "gil.h"
#include "pellucid/nn/convolution.h"
#include "pellucid/nn/optim.h"
#include "pellucid/nn/training.h"
#include "pellucid/tensor/gradients.h"
#include "reduction.h"

namespace pellucid::python {
namespace {

using Numbers = std::vector<std::int64_t>;
using nn::StateDict;

void bind_gradients(nb::module_& training) {
  training.def("differentiate", [](const nb::callable& function, const Tensors& inputs, bool values) {
    Differentiated found = differentiate(
        [&](const Tensors& marked) { return nb::cast<Tensors>(call_python(function, marked)); }, inputs, {values});
    return std::pair(std::move(found.values), std::move(found.gradients));
  });
  training.def("module_gradients", [](nn::Module& model, const nb::callable& function) {
    nn::LossAndGradients found =
        nn::value_and_grad(model, std::function<Tensors()>([&] { return nb::cast<Tensors>(call_python(function)); }));
    found.others.insert(found.others.begin(), found.loss);
    return std::pair(std::move(found.others), std::move(found.gradients));
  });
  training.def("stop_gradient", &stop_gradient);
  training.def("custom_gradient", [](const std::function<Tensor(const Tensors&)>& function, const GradientRule& rule,
                                     const Tensors& inputs) { return custom_gradient(function, rule)(inputs); });
  training.def("checkpoint", [](const nb::callable& function, const Tensors& inputs) {
    return checkpoint([&](const Tensors& marked) { return nb::cast<Tensors>(call_python(function, marked)); })(inputs);
  });

  struct Autocast {
    std::optional<AutocastScope> scope;
  };
  nb::class_<Autocast>(training, "Autocast")
      .def(
          "__init__",
          [](Autocast* self, const DTypeArgument& type) { (new (self) Autocast)->scope.emplace(type.dtype); },
          "dtype"_a.none())
      .def("close", [](Autocast& self) { self.scope.reset(); });
}

template <class Layer, auto kFunction>
void bind_convolution(nb::module_& training, const std::string& name) {
  training.def(
      name.c_str(),
      [](const Tensor& x, const Tensor& weight, const Operand& bias, const Numbers& stride, const Numbers& padding,
         const Numbers& output_padding, const Numbers& dilation, std::int64_t groups) {
        return kFunction(x, weight, bias, {stride, padding, output_padding, dilation, groups});
      },
      "x"_a, "weight"_a, "bias"_a.none(), "stride"_a, "padding"_a, "output_padding"_a, "dilation"_a, "groups"_a);
  training.def((name + "_state").c_str(), [](std::int64_t in, std::int64_t out, const Numbers& kernel,
                                             std::int64_t groups, bool bias, DType dtype,
                                             const DeviceArgument& device) {
    return Layer(in, out, kernel, {.groups = groups, .bias = bias, .dtype = dtype, .device = device.name}).state_dict();
  });
}

void bind_layers(nb::module_& training) {
  bind_convolution<nn::Conv1d, nn::conv1d>(training, "conv1d");
  bind_convolution<nn::Conv2d, nn::conv2d>(training, "conv2d");
  bind_convolution<nn::ConvTranspose2d, nn::conv_transpose2d>(training, "conv_transpose2d");
  training.def("max_pool2d", [](const Tensor& x, const Numbers& kernel, const Numbers& stride, const Numbers& padding,
                                const Numbers& dilation, bool ceil_mode) {
    return nn::max_pool2d(x, kernel, {stride, padding, dilation, ceil_mode});
  });
  training.def("avg_pool2d", [](const Tensor& x, const Numbers& kernel, const Numbers& stride, const Numbers& padding,
                                bool ceil_mode, bool count_padding) {
    return nn::avg_pool2d(x, kernel, {stride, padding, ceil_mode, count_padding});
  });
  training.def("leaky_relu", &nn::leaky_relu, "x"_a, "negative_slope"_a = 0.01,
               "x above 0, and x * negative_slope below.");
  training.def("elu", &nn::elu, "x"_a, "alpha"_a = 1.0, "x above 0, and alpha * (exp(x) - 1) below.");
  const auto loss = [&](const char* name, Tensor (*function)(const Tensor&, const Tensor&, nn::Reduction),
                        const char* doc) {
    training.def(
        name,
        [name, function](const Tensor& input, const Tensor& target, const std::string& reduction) {
          return function(input, target, reduction_named(name, reduction));
        },
        "input"_a, "target"_a, "reduction"_a = "mean", doc);
  };
  loss("mse_loss", nn::mse_loss, "The squared difference.");
  loss("l1_loss", nn::l1_loss, "The absolute difference.");
  training.def(
      "huber_loss",
      [](const Tensor& input, const Tensor& target, const std::string& reduction, double delta) {
        return nn::huber_loss(input, target, reduction_named("huber_loss", reduction), delta);
      },
      "input"_a, "target"_a, "reduction"_a = "mean", "delta"_a = 1.0,
      "Half the squared difference up to delta, and linear from there on.");
  loss("binary_cross_entropy_with_logits", nn::binary_cross_entropy_with_logits,
       "The cross entropy of sigmoid(input) against probabilities.");
  training.def(
      "batch_norm",
      [](const Tensor& x, Tensor* mean, Tensor* variance, const Operand& weight, const Operand& bias, bool is_training,
         double momentum, double eps) {
        Tensor absent;
        return nn::batch_norm(x, mean != nullptr ? *mean : absent, variance != nullptr ? *variance : absent, weight,
                              bias, {is_training, momentum, eps});
      },
      "x"_a, "running_mean"_a.none(), "running_var"_a.none(), "weight"_a = nb::none(), "bias"_a = nb::none(),
      "training"_a = false, "momentum"_a = 0.1, "eps"_a = 1e-5,
      "Normalises each channel of [batch, channels, ...]. While training, it also updates the running statistics.");
  training.def(
      "group_norm",
      [](const Tensor& x, std::int64_t groups, const Operand& weight, const Operand& bias, double eps) {
        return nn::group_norm(x, groups, weight, bias, eps);
      },
      "x"_a, "num_groups"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5,
      "Normalises each group of channels in each sample of [batch, channels, ...].");
  training.def(
      "multi_head_attention",
      [](const Tensor& q, const Tensor& k, const Tensor& v, std::int64_t heads, const Tensor& weight,
         const Operand& bias, const Operand& mask,
         bool causal) { return nn::multi_head_attention(q, k, v, heads, weight, bias, {mask, causal}); },
      "q"_a, "k"_a, "v"_a, "heads"_a, "weight"_a, "bias"_a.none(), "mask"_a.none(), "causal"_a);
  training.def("attention_state", [](std::int64_t features, std::int64_t heads, bool bias, DType dtype,
                                     const DeviceArgument& device) {
    return nn::MultiheadAttention(features, heads, {.bias = bias, .dtype = dtype, .device = device.name}).state_dict();
  });
}

void bind_optim(nb::module_& training) {
  using optim::Optimizer;
  nb::class_<Optimizer>(training, "Optimizer")
      .def("step", &Optimizer::step)
      .def("state_dict", &Optimizer::state_dict)
      .def("load_state_dict", &Optimizer::load_state_dict)
      .def_prop_rw(
          "lr",
          [](const Optimizer& self) {
            return self.lr.is_number() && !is_capturing() ? item_of(self.lr) : nb::cast(Tensor(self.lr));
          },
          [](Optimizer& self, const Operand& lr) { self.lr = static_cast<const Tensor&>(lr); });
  training.def("sgd", [](nn::Module& model, double lr, double momentum, double decay, bool nesterov) -> Optimizer* {
    return new optim::SGD(model, {lr, momentum, decay, nesterov});
  });
  training.def("adam",
               [](nn::Module& model, double lr, std::pair<double, double> betas, double eps, double decay,
                  bool decoupled) -> Optimizer* { return new optim::Adam(model, {lr, betas, eps, decay, decoupled}); });
  training.def(
      "clip_grad_norm",
      [](const StateDict& gradients, const Operand& max_norm) {
        optim::Clipped clipped = optim::clip_grad_norm(gradients, max_norm);
        return std::pair(std::move(clipped.gradients), std::move(clipped.norm));
      },
      "grads"_a, "max_norm"_a, "The gradients, scaled to a Euclidean norm of at most max_norm, and their norm before.");
  training.def("accumulate", &optim::accumulate, "total"_a, "grads"_a, "weight"_a = 1.0,
               "total + weight * grads by name, in float32 for 16-bit gradients. An empty total starts a sum.");
  training.def("linear_schedule", &optim::linear_schedule, "start"_a, "end"_a, "steps"_a,
               "A function from the step to a rate that moves evenly to `end`, and stays there.");
  training.def("cosine_decay", &optim::cosine_decay, "start"_a, "steps"_a, "end"_a = 0.0,
               "A function from the step to a rate that follows half a cosine to `end`, and stays there.");
  training.def("step_decay", &optim::step_decay, "start"_a, "rate"_a, "step_size"_a,
               "A function from the step to a rate that is multiplied by `rate` after every `step_size` steps.");
  training.def("join_schedules", &optim::join_schedules, "schedules"_a, "boundaries"_a,
               "Schedule i + 1 takes over at step boundaries[i], and counts from there.");
}

void bind_training(nb::module_& core) {
  nb::module_ training = core.def_submodule("_training");
  bind_gradients(training);
  bind_layers(training);
  bind_optim(training);
}

const Binding binding(bind_training);

}  // namespace
}  // namespace pellucid::python

#include <nanobind/stl/map.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "pellucid/nn/attention_parts.h"
#include "pellucid/nn/functions.h"
#include "pellucid/nn/layers.h"
#include "reduction.h"

namespace pellucid::python {
namespace {

using nn::Module;

void bind_functions(nb::module_& functions) {
  const auto activation = [&](const char* name, Tensor (*function)(const Tensor&), const char* doc) {
    functions.def(name, [function](const Operand& x) { return function(x); }, "x"_a, doc);
  };
  activation("relu", nn::relu, "max(x, 0).");
  activation("sigmoid", nn::sigmoid, "1 / (1 + exp(-x)).");
  activation("softplus", nn::softplus, "log(1 + exp(x)).");
  activation("silu", nn::silu, "x * sigmoid(x).");
  functions.def(
      "gelu",
      [](const Operand& x, const std::string& approximate) {
        if (approximate != "none" && approximate != "tanh") throw ValueError("gelu: approximate is 'none' or 'tanh'");
        return nn::gelu(x, {approximate == "tanh" ? nn::Approximate::Tanh : nn::Approximate::None});
      },
      "x"_a, "approximate"_a = "none", "x times the normal distribution function of x, or its tanh form.");
  functions.def(
      "softmax", [](const Tensor& x, int axis) { return nn::softmax(x, {axis}); }, "x"_a, "axis"_a = -1,
      "exp(x) over its sum along an axis.");
  functions.def(
      "log_softmax", [](const Tensor& x, int axis) { return nn::log_softmax(x, {axis}); }, "x"_a, "axis"_a = -1,
      "The logarithm of softmax.");
  functions.def(
      "linear", [](const Tensor& x, const Tensor& weight, const Operand& bias) { return nn::linear(x, weight, bias); },
      "x"_a, "weight"_a, "bias"_a = nb::none(), "x @ weight.T + bias.");
  functions.def("embedding", &nn::embedding, "ids"_a, "weight"_a, "The rows of weight that the ids name.");
  functions.def(
      "layer_norm",
      [](const Tensor& x, const Operand& weight, const Operand& bias, double eps) {
        return nn::layer_norm(x, weight, bias, eps);
      },
      "x"_a, "weight"_a = nb::none(), "bias"_a = nb::none(), "eps"_a = 1e-5,
      "Gives mean 0 and variance 1 to the last axis, or to the axes that weight has.");
  functions.def(
      "rms_norm", [](const Tensor& x, const Operand& weight, double eps) { return nn::rms_norm(x, weight, eps); },
      "x"_a, "weight"_a = nb::none(), "eps"_a = 1e-5,
      "Gives mean square 1 to the last axis, or to the axes that weight has.");
  functions.def(
      "attention",
      [](const Tensor& q, const Tensor& k, const Tensor& v, const Operand& mask, bool causal, const Operand& scale) {
        return nn::attention(q, k, v, {mask, causal, scale});
      },
      "q"_a, "k"_a, "v"_a, "mask"_a = nb::none(), "causal"_a = false, "scale"_a = nb::none(),
      "softmax(q @ k.mT * scale + mask) @ v over [batch, heads, length, d], where k and v may have fewer heads. A bool "
      "mask says which keys to keep. With causal, the queries are the last positions. A query with no key gives "
      "zeros.");
  functions.def(
      "_attention_parts",
      [](const Tensor& q, const Tensor& k, const Tensor& v, const Operand& mask, bool causal, const Operand& scale) {
        const nn::AttentionParts parts = nn::attention_parts(q, k, v, {mask, causal, scale});
        return Tensors{parts.output, parts.peak, parts.total};
      },
      "q"_a, "k"_a, "v"_a, "mask"_a.none(), "causal"_a, "scale"_a.none());
  functions.def(
      "_known_attention",
      [](const Tensors& parts, const Tensor& q, const Tensor& k, const Tensor& v, const Operand& mask, bool causal,
         const Operand& scale) {
        return nn::known_attention({parts.at(0), parts.at(1), parts.at(2)}, q, k, v, {mask, causal, scale});
      },
      "parts"_a, "q"_a, "k"_a, "v"_a, "mask"_a.none(), "causal"_a, "scale"_a.none());
  functions.def("dropout", &nn::dropout, "x"_a, "p"_a = 0.5, "training"_a = true,
                "Zeroes each element with probability p, and scales the others by 1 / (1 - p).");
  functions.def(
      "cross_entropy",
      [](const Tensor& logits, const Tensor& targets, std::int64_t ignored, const std::string& reduction,
         double smoothing) {
        return nn::cross_entropy(logits, targets, {ignored, reduction_named("cross_entropy", reduction), smoothing});
      },
      "logits"_a, "targets"_a, nb::kw_only(), "ignore_index"_a = -100, "reduction"_a = "mean",
      "label_smoothing"_a = 0.0,
      "The loss of logits, whose last axis is the classes, against class numbers or probabilities.");
}

/// The tensors themselves and not copies, so that writing to one changes the module.
nb::list named_parameters(nb::handle_t<Module> self) {
  nb::list named;
  for (const auto& [name, tensor] : nb::cast<const Module&>(self).named_parameters()) {
    const nb::object known = nb::find(tensor);
    named.append(
        nb::make_tuple(name, known.is_valid() ? known : nb::cast(tensor, nb::rv_policy::reference_internal, self)));
  }
  return named;
}

void bind_module(nb::module_& functions) {
  nb::class_<Module> module(functions, "NativeModule", "A tree of named tensors.");
  module.def(nb::init<>());
  module.def("_register_parameter", &Module::register_parameter).def("_register_buffer", &Module::register_buffer);
  module.def("_register_module", &Module::register_module).def("_unregister", &Module::unregister);
  module.def("named_parameters", &named_parameters, "The parameters with their names. Tied ones are listed once.");
  module.def(
      "parameters",
      [](nb::handle self) {
        nb::list tensors;
        for (const nb::handle pair : self.attr("named_parameters")()) tensors.append(pair[1]);
        return tensors;
      },
      "The parameters. Tied ones are listed once.");
  module.def("state_dict", &Module::state_dict, "The values of all parameters and buffers, by PyTorch's names.");
  module.def(
      "load_state_dict",
      [](Module& self, const nb::dict& given, bool strict) {
        nn::StateDict state;
        for (const auto [name, value] : given) state.emplace(nb::cast<std::string>(name), as_tensor(value));
        const nn::LoadReport report = self.load_state_dict(state, {strict});
        return std::pair(report.missing, report.unexpected);
      },
      "state"_a, "strict"_a = true,
      "Takes the values of tensors or arrays, in the module's types and on its devices. Returns the missing and the "
      "unexpected names, which with strict are errors.");
  module.def("tie", &Module::tie, "name"_a, "source"_a, "From now on the parameter `name` is the parameter `source`.");
  module.def(
      "to",
      [](nb::handle_t<Module> self, nb::handle target) {
        auto& native = nb::cast<Module&>(self);
        if (DTypeArgument type; load(target, type)) {
          native.to(type.dtype.value_or(DType::Float32));
        } else if (DeviceArgument device; load(target, device)) {
          native.to(device.name);
        } else {
          throw TypeError("to: takes a device or a float type");
        }
        return self;
      },
      "target"_a, "Moves every tensor to a device, or converts every float tensor to a type.");
  module.def(
      "train",
      [](nb::handle_t<Module> self, bool mode) {
        nb::cast<Module&>(self).train(mode);
        return self;
      },
      "mode"_a = true, "Sets `training` on this module and all inside it.");
  module.def("eval", [](nb::handle self) { return self.attr("train")(false); }, "train(False).");
  module.def_prop_ro("training", &Module::training, "Whether layers such as Dropout act as in training.");
}

/// The first values of the layers that the package's Python source defines.
void bind_initial_values(nb::module_& functions) {
  functions.def(
      "linear_state",
      [](std::int64_t in, std::int64_t out, bool bias, DType dtype, const DeviceArgument& device) {
        return nn::Linear(in, out, {.bias = bias, .dtype = dtype, .device = device.name}).state_dict();
      },
      "inputs"_a, "outputs"_a, "bias"_a, "dtype"_a, "device"_a.none());
  functions.def(
      "embedding_state",
      [](std::int64_t count, std::int64_t size, DType dtype, const DeviceArgument& device) {
        return nn::Embedding(count, size, {.dtype = dtype, .device = device.name}).state_dict();
      },
      "count"_a, "size"_a, "dtype"_a, "device"_a.none());
}

}  // namespace

void bind_nn(nb::module_& core) {
  nb::module_ functions = core.def_submodule("_nn");
  bind_functions(functions);
  bind_module(functions);
  bind_initial_values(functions);
}

}  // namespace pellucid::python

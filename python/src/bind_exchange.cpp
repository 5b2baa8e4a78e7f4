#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include <algorithm>

#include "bindings.h"
#include "gil.h"
#include "pellucid/device/group.h"
#include "pellucid/device/streams.h"
#include "pellucid/tensor/graph.h"
#include "pellucid/tensor/index_check.h"

namespace pellucid::python {
namespace {

using Code = nb::dlpack::dtype_code;
using Bytes = nb::ndarray<std::uint8_t, nb::c_contig, nb::device::cpu>;
using ConstantBytes = nb::ndarray<const std::uint8_t, nb::c_contig, nb::device::cpu>;
using Place = std::pair<int, int>;  // DLPack's device type and number.

constexpr int kHost = nb::device::cpu::value;
constexpr int kCuda = nb::device::cuda::value;
constexpr int kPinnedHost = nb::device::cuda_host::value;

nb::dlpack::dtype dlpack_type(DType dtype) {
  Code code = is_signed(dtype) ? Code::Int : Code::UInt;
  if (is_float(dtype)) code = dtype == DType::BFloat16 ? Code::Bfloat : Code::Float;
  if (dtype == DType::Bool) code = Code::Bool;
  return {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(dtype)), 1};
}

DType dtype_from(nb::dlpack::dtype given) {
  for (int i = 0; i < static_cast<int>(DType::Index); ++i) {
    if (dlpack_type(static_cast<DType>(i)) == given) return static_cast<DType>(i);
  }
  throw TypeError("from_dlpack: no tensor has elements of DLPack's type " + std::to_string(given.code) + " with " +
                  std::to_string(given.bits) + " bits");
}

Place place_of(const Device& device) {
  if (device.uses_host_memory()) return {kHost, 0};
  const std::string& name = device.name();
  if (!name.starts_with("CUDA") || is_group(device))
    throw nb::buffer_error((name + " cannot share memory. Copy with to(\"cpu\").").c_str());
  return {kCuda, name == "CUDA" ? 0 : std::stoi(name.substr(name.find(':') + 1))};
}

std::string name_of(const Place& place) {
  if (place.first == kHost || place.first == kPinnedHost) return "CPU";
  if (place.first == kCuda) return "CUDA:" + std::to_string(place.second);
  throw nb::buffer_error(("no device has memory of DLPack's type " + std::to_string(place.first)).c_str());
}

/// The queue of the library that reads a tensor.
struct Consumer {
  void* stream = nullptr;  ///< Null if it orders its work itself, or the device has no streams.
  bool lasting = false;    ///< The stream outlives the memory.
};

/// Holds memory for another library, whose work on it may still be queued when it lets go.
struct Lent {
  BufferPtr buffer;
  Consumer consumer;

  Lent(BufferPtr buffer, Consumer consumer) : buffer(std::move(buffer)), consumer(consumer) {}
  Lent(const Lent&) = delete;
  Lent& operator=(const Lent&) = delete;
  ~Lent() {
    try {
      take_over(buffer->device(), consumer.lasting ? consumer.stream : nullptr);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed says so at its next use.
    }
  }
};

/// The host waits only for values that an index out of range may have spoilt, since that must raise here.
void make_ready(const std::vector<BufferPtr>& buffers, const Consumer& consumer, bool indices_fit = false) {
  const auto doubtful = [&](const BufferPtr& buffer) { return !indices_fit && buffer->errors() != nullptr; };
  if (const auto first = std::ranges::find_if(buffers, doubtful); first != buffers.end()) {
    (*first)->wait();
  } else if (consumer.stream != nullptr && !buffers.empty()) {
    hand_over(buffers.front()->device(), consumer.stream);
  }
}

/// Axis `i` of the dense buffer, whose extents are `stored`, becomes axis `order[i]` of the array.
template <class Array>
nb::object array_over(const BufferPtr& buffer, const Shape& stored, const std::vector<int>& order, Consumer consumer) {
  std::vector<std::size_t> shape(stored.size());
  std::vector<std::int64_t> strides(stored.size());
  for (std::int64_t i = std::ssize(stored) - 1, stride = 1; i >= 0; stride *= stored[i--].value()) {
    const std::size_t axis = order.empty() ? i : order.at(i);
    shape.at(axis) = stored[i].value();
    strides[axis] = stride;
  }
  const auto [type, number] = place_of(buffer->device());
  const nb::capsule owner(new Lent(buffer, consumer), [](void* held) noexcept { delete static_cast<Lent*>(held); });
  return nb::cast(Array(buffer->address(), shape.size(), shape.data(), owner, strides.data(),
                        dlpack_type(buffer->dtype()), type, number));
}

/// DLPack's numbers are CUDA's own, with 1 and 2 for the default streams, and -1 to ask for no ordering.
Consumer consumer_of(std::optional<std::intptr_t> stream) {
  const std::intptr_t number = stream.value_or(0) == 0 ? 1 : *stream;
  if (number < -1) throw ValueError("__dlpack__: a stream is -1, or the number of a CUDA stream");
  return {number == -1 ? nullptr : reinterpret_cast<void*>(number), number == 1};
}

nb::object to_dlpack(const Tensor& x, std::optional<std::intptr_t> stream, nb::handle max_version,
                     const std::optional<Place>& wanted, std::optional<bool> copy) {
  const bool moves = wanted && *wanted != place_of(device(x.device()));
  if (moves && copy == false) throw nb::buffer_error("__dlpack__: another device needs a copy");
  const std::string target = moves ? name_of(*wanted) : x.device();
  const Consumer consumer = consumer_of(stream);
  BufferPtr buffer;
  {
    const ReleaseGil waiting;
    // A second handle on the value makes share_buffer() copy it.
    buffer = moves || copy == true ? share_buffer(asarray(x, {.device = target})) : share_buffer(x);
    make_ready({buffer}, consumer);
  }
  const nb::object array = buffer->spec().read_only
                               ? array_over<nb::ndarray<nb::array_api, nb::ro>>(buffer, x.shape(), {}, consumer)
                               : array_over<nb::ndarray<nb::array_api>>(buffer, x.shape(), {}, consumer);
  return array.attr("__dlpack__")("max_version"_a = max_version);
}

/// A bool on its way to the host, which does not wait for what is queued after it.
struct Reading {
  std::function<void(void*)> finish;

  explicit Reading(const Tensor& flag) {
    if (flag.dtype() != DType::Bool || !flag.shape().empty()) throw TypeError("a reading is of one bool");
    finish = start_reading(share_buffer(flag));
  }

  [[nodiscard]] bool get() const {
    std::uint8_t value = 0;
    finish(&value);
    return value != 0;
  }
};

/// DLPack capsules of the results of one call, with the axes of each in an order, for a stream that lasts.
nb::list lend(const std::vector<const Tensor*>& tensors, const std::vector<std::vector<int>>& orders,
              std::intptr_t stream, const Reading* indices_fit) {
  const Consumer consumer{consumer_of(stream).stream, true};
  std::vector<BufferPtr> buffers;
  {
    const ReleaseGil waiting;
    for (const Tensor* tensor : tensors) buffers.push_back(share_buffer(*tensor));
    make_ready(buffers, consumer, indices_fit != nullptr && indices_fit->get());
  }
  nb::list capsules;
  for (std::size_t i = 0; i < buffers.size(); ++i)
    capsules.append(array_over<nb::ndarray<>>(buffers[i], tensors[i]->shape(), orders.at(i), consumer));
  return capsules;
}

/// A tensor over dense memory that the caller keeps alive for as long as anything reads it.
Tensor at_address(std::uintptr_t address, DType dtype, const Shape& shape, Device& on) {
  std::int64_t count = 1;
  for (const Size& extent : shape) count *= extent.value();
  return from_buffer(on.create_buffer(count, dtype, {.external = reinterpret_cast<void*>(address)}), shape);
}

nb::object capsule_of(nb::handle object, const Device& device) {
  nb::dict keywords;
  if (!device.uses_host_memory()) {
    // DLPack spells the default stream 1.
    keywords["stream"] = std::max<std::uintptr_t>(reinterpret_cast<std::uintptr_t>(device.native_stream()), 1);
  }
  try {
    return object.attr("__dlpack__")("max_version"_a = nb::make_tuple(1, 0), **keywords);
  } catch (const nb::python_error& error) {
    if (!error.matches(PyExc_TypeError)) throw;
  }
  return object.attr("__dlpack__")(**keywords);
}

/// Holds another library's memory, which it may reuse as soon as this lets go.
struct Loan {
  nb::ndarray<nb::ro> array;
  Device* device;

  Loan(nb::ndarray<nb::ro> lent, Device& user) : array(std::move(lent)), device(&user) {}
  Loan(const Loan&) = delete;
  Loan& operator=(const Loan&) = delete;
  ~Loan() {
    try {
      if (!device->uses_host_memory()) device->synchronize();
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a device that has failed runs nothing, and says so at its
                              // next use.
    }
  }
};

Tensor from_dlpack(nb::handle object, const DeviceArgument& target, std::optional<bool> copy) {
  if (!nb::hasattr(object, "__dlpack__")) throw TypeError("from_dlpack: the object has no __dlpack__. Use asarray.");
  const auto [type, number] = nb::cast<std::pair<nb::object, int>>(object.attr("__dlpack_device__")());
  const Place place{nb::cast<int>(nb::int_(type)), number};
  const bool on_host = name_of(place) == "CPU";
  Device& to = device(target.name.empty() ? name_of(place) : target.name);
  Device& from = on_host && to.uses_host_memory() ? to : device(name_of(place));

  const nb::object capsule = capsule_of(object, from);
  nb::ndarray<> writable;
  const bool read_only = !nb::try_cast(capsule, writable, false);
  const auto array = read_only ? nb::cast<nb::ndarray<nb::ro>>(capsule, false) : nb::ndarray<nb::ro>(writable);
  const DType dtype = dtype_from(array.dtype());
  const Shape shape(array.shape_ptr(), array.shape_ptr() + array.ndim());
  if (array.size() == 0) return zeros(shape, {dtype, to.name()});
  const std::vector<std::int64_t> strides(array.stride_ptr(), array.stride_ptr() + array.ndim());
  std::int64_t lowest = 0;
  std::int64_t highest = 0;
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    (strides[axis] < 0 ? lowest : highest) += (shape[axis].value() - 1) * strides[axis];
  }
  auto* start = const_cast<std::byte*>(static_cast<const std::byte*>(array.data())) + lowest * size_of(dtype);
  BufferPtr buffer = from.create_buffer(highest - lowest + 1, dtype, {.external = start, .read_only = read_only},
                                        std::make_shared<const Loan>(array, from));

  const bool aligned = reinterpret_cast<std::uintptr_t>(start) % (on_host ? size_of(dtype) : 16) == 0;
  if (copy == true || &from != &to || !aligned) {
    if (copy == false)
      throw nb::buffer_error("from_dlpack: the memory is on another device or not aligned, so it needs a copy");
    const BufferPtr source = std::exchange(buffer, to.create_buffer(buffer->size(), dtype));
    buffer->copy_from(*source);
  }
  return from_buffer(buffer, shape, strides, -lowest);
}

}  // namespace

Tensor as_tensor(nb::handle object, const TensorOptions& options) {
  if (Operand operand;
      !object.is_none() && (nb::isinstance<Tensor>(object) || !nb::hasattr(object, "dtype")) && operand.load(object)) {
    return asarray(operand, options);
  }
  return nb::cast<Tensor>(helper("pellucid._host", "to_tensor")(object, options.dtype, options.device));
}

void bind_exchange(nb::module_& core, nb::class_<Tensor>& tensor) {
  core.def("_from_bytes",
           [](const ConstantBytes& bytes, DType dtype, const Shape& shape, const DeviceArgument& device) {
             check_element_count(shape, bytes.size() / size_of(dtype));
             const ReleaseGil copying;
             return asarray(bytes.data(), dtype, shape, {.device = device.name});
           });
  core.def("_read_bytes", [](const Tensor& x, DType dtype, const Bytes& bytes) {
    const ReleaseGil waiting;
    x.read(dtype, bytes.data(), bytes.size() / size_of(dtype));
  });
  core.def(
      "asarray",
      [](nb::handle object, const DTypeArgument& dtype, const DeviceArgument& device, std::optional<bool> copy) {
        if (copy == false && !nb::isinstance<Tensor>(object))
          throw ValueError("asarray: always copies. Use from_dlpack.");
        return as_tensor(object, {dtype.dtype, device.name});
      },
      "obj"_a, "dtype"_a = nb::none(), "device"_a = nb::none(), nb::kw_only(), "copy"_a = nb::none(),
      "A tensor with a copy of a number, nested lists, a NumPy array or anything with DLPack. Python's floats become "
      "float32, and its ints int64.");
  nb::class_<Reading>(core, "_Reading").def(nb::init<const Tensor&>(), nb::call_guard<ReleaseGil>());
  core.def("_indices_fit", [](const Tensors& results) {
    const Tensor flag = indices_fit(results);
    return flag.defined() ? std::optional(flag) : std::nullopt;
  });
  core.def("_lend", &lend, "tensors"_a, "orders"_a, "stream"_a, "indices_fit"_a.none());
  core.def("_at_address", &at_address);
  core.def("_take_over_from", [](Device& on, std::intptr_t stream) { take_over(on, consumer_of(stream).stream); });
  core.def("_device_names", &devices);
  core.attr("_MAX_RANK") = ir::kMaxRank;
  core.def("from_dlpack", &from_dlpack, "x"_a, nb::kw_only(), "device"_a = nb::none(), "copy"_a = nb::none(),
           "A tensor that shares the memory of another library's array.");

  tensor.def("__dlpack__", &to_dlpack, nb::kw_only(), "stream"_a = nb::none(), "max_version"_a = nb::none(),
             "dl_device"_a = nb::none(), "copy"_a = nb::none());
  tensor.def("__dlpack_device__", [](const Tensor& self) { return place_of(device(self.device())); });

  const auto forward = [&](const char* name, const char* function, const char* doc) {
    tensor.def(
        name,
        [function](nb::handle self, const nb::args& args, const nb::kwargs& kwargs) {
          return helper("pellucid._host", function)(self, *args, **kwargs);
        },
        doc);
  };
  forward("numpy", "to_numpy", "A copy as a NumPy array. Without ml_dtypes, bfloat16 becomes float32.");
  forward("tolist", "to_list", "The elements as nested lists of Python numbers.");
  forward("__array__", "to_array", "NumPy's protocol for conversions.");
  forward("__array_namespace__", "namespace_of", "The module with the array functions.");
  forward("__reduce__", "reduce", "Pickles the values, the type and the device.");
  forward("__repr__", "describe", "The values, the type and the device.");
  forward("__format__", "format_tensor", "Formats a tensor without axes as its number.");
  // NumPy's operators then leave `array + tensor` to the tensor.
  tensor.attr("__array_priority__") = 1000;
}

}  // namespace pellucid::python

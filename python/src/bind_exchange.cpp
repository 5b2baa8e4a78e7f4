#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>

#include "bindings.h"
#include "pellucid/tensor/graph.h"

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
  if (!name.starts_with("CUDA"))
    throw nb::buffer_error((name + " cannot share memory. Copy with to(\"cpu\").").c_str());
  return {kCuda, name == "CUDA" ? 0 : std::stoi(name.substr(name.find(':') + 1))};
}

std::string name_of(const Place& place) {
  if (place.first == kHost || place.first == kPinnedHost) return "CPU";
  if (place.first == kCuda) return "CUDA:" + std::to_string(place.second);
  throw nb::buffer_error(("no device has memory of DLPack's type " + std::to_string(place.first)).c_str());
}

// It waits for the value, so that whichever stream the consumer uses may read it at once.
nb::object to_dlpack(const Tensor& x, nb::handle /*stream*/, nb::handle max_version, const std::optional<Place>& wanted,
                     std::optional<bool> copy) {
  const bool moves = wanted && *wanted != place_of(device(x.device()));
  if (moves && copy == false) throw nb::buffer_error("__dlpack__: another device needs a copy");
  const std::string target = moves ? name_of(*wanted) : x.device();
  auto buffer = std::make_unique<BufferPtr>();
  {
    const nb::gil_scoped_release waiting;
    // A second handle on the value makes share_buffer() copy it.
    *buffer = moves || copy == true ? share_buffer(asarray(x, {.device = target})) : share_buffer(x);
    (*buffer)->wait();
  }
  std::vector<std::size_t> shape;
  for (const Size& extent : x.shape()) shape.push_back(extent.value());
  const auto [type, number] = place_of((*buffer)->device());
  void* address = (*buffer)->address();
  const bool read_only = (*buffer)->spec().read_only;
  const nb::capsule owner(buffer.release(), [](void* held) noexcept { delete static_cast<BufferPtr*>(held); });
  const auto exported = [&]<class Array>(std::type_identity<Array>) {
    return nb::cast(Array(address, shape.size(), shape.data(), owner, nullptr, dlpack_type(x.dtype()), type, number));
  };
  const nb::object array = read_only ? exported(std::type_identity<nb::ndarray<nb::array_api, nb::ro>>())
                                     : exported(std::type_identity<nb::ndarray<nb::array_api>>());
  return array.attr("__dlpack__")("max_version"_a = max_version);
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
             const nb::gil_scoped_release copying;
             return asarray(bytes.data(), dtype, shape, {.device = device.name});
           });
  core.def("_read_bytes", [](const Tensor& x, DType dtype, const Bytes& bytes) {
    const nb::gil_scoped_release waiting;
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

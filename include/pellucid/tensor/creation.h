#pragma once

#include <initializer_list>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "pellucid/tensor/tensor.h"

namespace pellucid {

/// Without a device, data goes to the default one, and a tensor that is only a formula (zeros, arange) joins the
/// device of the first tensor that it meets. The default types are float32 and int64.
struct TensorOptions {
  std::optional<DType> dtype;
  std::string device;
};

/// Copies dense row-major elements of type `dtype` from host memory.
Tensor asarray(const void* data, DType dtype, const Shape& shape, const TensorOptions& options = {});

/// Like asarray, but a device that can read `data` where it lies does so. Pellucid never writes to it, and holds
/// `owner` for as long as it may read. The caller must not change it meanwhile.
Tensor borrow(const void* data, DType dtype, const Shape& shape, std::shared_ptr<const void> owner,
              const TensorOptions& options = {});

/// Throws ValueError unless `shape` has `count` elements.
void check_element_count(const Shape& shape, std::size_t count);

template <class T>
Tensor asarray(std::span<const T> data, const Shape& shape, const TensorOptions& options = {}) {
  check_element_count(shape, data.size());
  return asarray(data.data(), dtype_of<T>(), shape, options);
}
template <class T>
Tensor asarray(const std::vector<T>& data, const Shape& shape, const TensorOptions& options = {}) {
  return asarray(std::span<const T>(data), shape, options);
}
template <class T>
Tensor asarray(std::initializer_list<T> data, const Shape& shape, const TensorOptions& options = {}) {
  return asarray(std::span<const T>(data.begin(), data.size()), shape, options);
}
/// With one axis.
template <class T>
Tensor asarray(const std::vector<T>& data) {
  return asarray(data, {data.size()});
}
template <class T>
Tensor asarray(std::initializer_list<T> data) {
  return asarray(data, {data.size()});
}
/// Converts and moves a tensor. A number becomes an ordinary tensor without axes, and memory that another library
/// sees is copied.
Tensor asarray(const Tensor& x, const TensorOptions& options = {});

template <class T>
Tensor borrow(std::span<const T> data, const Shape& shape, std::shared_ptr<const void> owner = {},
              const TensorOptions& options = {}) {
  check_element_count(shape, data.size());
  return borrow(data.data(), dtype_of<T>(), shape, std::move(owner), options);
}

Tensor full(const Shape& shape, const Tensor& value, const TensorOptions& options = {});
Tensor zeros(const Shape& shape, const TensorOptions& options = {});
Tensor ones(const Shape& shape, const TensorOptions& options = {});
/// Its elements are unspecified.
Tensor empty(const Shape& shape, const TensorOptions& options = {});
Tensor full_like(const Tensor& x, const Tensor& value, const TensorOptions& options = {});
Tensor zeros_like(const Tensor& x, const TensorOptions& options = {});
Tensor ones_like(const Tensor& x, const TensorOptions& options = {});
Tensor empty_like(const Tensor& x, const TensorOptions& options = {});

Tensor arange(const Size& stop, const TensorOptions& options = {});
Tensor arange(const Size& start, const Size& stop, std::int64_t step = 1, const TensorOptions& options = {});
/// arange with ends or a step that are not whole.
Tensor arange_real(double start, double stop, double step, const TensorOptions& options = {});
Tensor linspace(double start, double stop, std::int64_t count, bool endpoint = true, const TensorOptions& options = {});
/// Ones on the `k`th diagonal.
Tensor eye(const Size& rows, const std::optional<Size>& columns = {}, const Size& k = 0,
           const TensorOptions& options = {});
Tensor tril(const Tensor& x, const Size& k = 0);
Tensor triu(const Tensor& x, const Size& k = 0);

enum class GridIndexing : std::uint8_t { Cartesian, Matrix };
Tensors meshgrid(const Tensors& vectors, GridIndexing indexing = GridIndexing::Cartesian);

}  // namespace pellucid

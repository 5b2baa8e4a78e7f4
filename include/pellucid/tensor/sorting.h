#pragma once

#include <cstdint>

#include "pellucid/tensor/tensor.h"

/// Sorting, searching and sets. Sorts are stable, and NaN is the greatest value.
namespace pellucid {

struct SortOptions {
  int axis = -1;
  bool descending = false;
};

struct TopkOptions {
  int axis = -1;
  bool largest = true;
};

struct Topk {
  Tensor values;
  Tensor indices;
};

enum class Side : std::uint8_t { Left, Right };

struct SearchOptions {
  Side side = Side::Left;
  Tensor sorter;  ///< The positions that sort the haystack, if it is not sorted.
};

struct Unique {
  Tensor values;
  Tensor indices;
  Tensor inverse_indices;
  Tensor counts;
};

Tensor sort(const Tensor& x, const SortOptions& options = {});
Tensor argsort(const Tensor& x, const SortOptions& options = {});
/// The `k` largest or smallest elements, in order.
Topk topk(const Tensor& x, const Size& k, const TopkOptions& options = {});
Tensor searchsorted(const Tensor& haystack, const Tensor& needles, const SearchOptions& options = {});
Tensor isin(const Tensor& x, const Tensor& set);

/// The shapes of these depend on data, so they compute their argument at once, and a jitted function cannot use them.
Tensors nonzero(const Tensor& x);
Unique unique_all(const Tensor& x);
Tensor unique_values(const Tensor& x);

}  // namespace pellucid

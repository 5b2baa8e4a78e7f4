#include "ops/indexing.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "ops/movement.h"
#include "pellucid/tensor/creation.h"
#include "pellucid/tensor/scatter.h"
#include "pellucid/tensor/sorting.h"
#include "tensor/builder.h"
#include "tensor/evaluate.h"

namespace pellucid {
namespace {

using ir::Node;
using ir::Nodes;
using Kind = ops::IndexItem::Kind;

const Tensor* mask_of(const Index& index) {
  const auto* tensor = std::get_if<Tensor>(&index.item());
  return tensor != nullptr && tensor->dtype() == DType::Bool ? tensor : nullptr;
}

int axes_of(const Index& index) {
  if (const Tensor* mask = mask_of(index)) return mask->ndim();
  return std::holds_alternative<NewAxis>(index.item()) || std::holds_alternative<Ellipsis>(index.item()) ? 0 : 1;
}

/// The first axis of `x` that item `i` indexes, which for a mask is checked against the mask's shape.
int first_axis(const Node& x, const std::vector<Index>& indices, std::size_t i) {
  int before = 0;
  int all = 0;
  bool from_end = false;
  for (std::size_t j = 0; j < indices.size(); ++j) {
    all += axes_of(indices[j]);
    if (j < i) before += axes_of(indices[j]);
    from_end = from_end || (j < i && std::holds_alternative<Ellipsis>(indices[j].item()));
  }
  if (all > x.rank()) fail<IndexError>("{} indices are too many for the shape {}", all, ops::describe(x.shape()));
  const int first = from_end ? before + x.rank() - all : before;
  if (const Tensor* mask = mask_of(indices[i])) {
    const Nodes shape = mask->node().shape();
    const auto same = [](const Node& a, const Node& b) { return ops::agree("index", a, b); };
    if (!std::equal(shape.begin(), shape.end(), x.shape().begin() + first, same)) {
      fail<IndexError>("a mask of shape {} does not fit {} from axis {}", ops::describe(shape),
                       ops::describe(x.shape()), first);
    }
  }
  return first;
}

Node node_or_null(const std::optional<Size>& size) { return size ? size->node() : Node(); }

/// The items for ops. A mask without axes indexes a new axis of extent 1, which this adds to `x`.
std::vector<ops::IndexItem> items_of(Builder& builder, Node& x, const std::vector<Index>& indices) {
  const Node original = x;
  std::vector<ops::IndexItem> items;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const Index::Item& item = indices[i].item();
    if (const Tensor* mask = mask_of(indices[i])) {
      const int axis = first_axis(original, indices, i);
      if (mask->ndim() == 0) {
        x = ops::unsqueeze(x, axis + x.rank() - original.rank());
        items.push_back({Kind::Array, builder.node(zeros({mask->item<int>()}, {.dtype = DType::Int64}))});
        continue;
      }
      for (const Tensor& positions : nonzero(*mask)) items.push_back({Kind::Array, builder.node(positions)});
    } else if (const auto* tensor = std::get_if<Tensor>(&item)) {
      items.push_back({Kind::Array, builder.node(*tensor)});
    } else if (const auto* position = std::get_if<Size>(&item)) {
      items.push_back({Kind::Position, position->node()});
    } else if (const auto* slice = std::get_if<Slice>(&item)) {
      items.push_back({Kind::Range, node_or_null(slice->start), node_or_null(slice->stop), slice->step});
    } else {
      items.push_back({std::holds_alternative<NewAxis>(item) ? Kind::NewAxis : Kind::Ellipsis});
    }
  }
  return items;
}

/// The position of the only mask, if all other items take whole axes.
std::optional<std::size_t> only_mask(const std::vector<Index>& indices) {
  std::optional<std::size_t> found;
  for (std::size_t i = 0; i < indices.size(); ++i) {
    const auto* slice = std::get_if<Slice>(&indices[i].item());
    if (slice != nullptr && !slice->start && !slice->stop && slice->step == 1) continue;
    if (std::holds_alternative<Ellipsis>(indices[i].item())) continue;
    if (found || mask_of(indices[i]) == nullptr) return std::nullopt;
    found = i;
  }
  return found;
}

Node assigned(Builder& builder, const Node& x, const std::vector<Index>& indices, const Node& value) {
  // With one value for all that a mask selects, their number does not matter, so the mask need not be read.
  if (const std::optional<std::size_t> i = only_mask(indices)) {
    const int first = first_axis(x, indices, *i);
    Node mask = builder.node(*mask_of(indices[*i]));
    const int after = x.rank() - first - mask.rank();
    if (value.rank() <= after) {
      for (int axis = 0; axis < after; ++axis) mask = ops::unsqueeze(mask, mask.rank());
      return ir::where(ops::broadcast_to("assignment", mask, x.shape()),
                       ops::source_for("assignment", value, x.shape()), x);
    }
  }
  Node indexed = x;
  const std::vector<ops::IndexItem> items = items_of(builder, indexed, indices);
  return ops::reshape(ops::set_item(indexed, items, value), x.shape());
}

/// Each write is a kernel of its own, so a loop of them is computed in short runs, which soon share one executable.
bool ends_run_of_writes(const Node& x) {
  constexpr int kRun = 8;
  const Node* at = &x;
  for (int writes = 0; writes < kRun; ++writes, at = &(*at)[0]) {
    if (!at->is(ir::Op::Update) && !at->is(ir::Op::Scatter)) return false;
  }
  return true;
}

}  // namespace

Tensor Tensor::operator[](const Index& index) const { return get({index}); }

Tensor Tensor::operator[](std::initializer_list<Index> indices) const { return get(indices); }

Tensor Tensor::get(const std::vector<Index>& indices) const {
  Builder builder("index");
  Node x = builder.node(*this);
  const std::vector<ops::IndexItem> items = items_of(builder, x, indices);
  return builder.tensor(ops::get_item(x, items));
}

void Tensor::set(const std::vector<Index>& indices, const Tensor& value) & {
  if (is_eager() && ends_run_of_writes(node())) {
    evaluate({cell_.get()}, Cell::of(value).read().device);
  }
  Builder builder("assignment");
  const Node x = builder.node(*this);
  *this = builder.tensor(assigned(builder, x, indices, ops::convert("assignment", builder.value(value), x.dtype())));
}

Tensor scatter(const Tensor& x, const std::vector<Index>& indices, const Tensor& values, Scatter how) {
  constexpr std::array kOps{ir::Op::Add, ir::Op::Mul, ir::Op::Max, ir::Op::Min};
  if (x.dtype() == DType::Bool) fail<TypeError>("scatter: does not take bools");
  Builder builder("scatter");
  Node indexed = builder.node(x);
  const ir::Nodes shape = indexed.shape();
  const std::vector<ops::IndexItem> items = items_of(builder, indexed, indices);
  if (std::ranges::count(items, ops::IndexItem::Kind::Array, &ops::IndexItem::kind) == 0)
    fail<ValueError>("scatter: none of the indices is a tensor with axes");
  const Node given = ops::convert("scatter", builder.value(values), x.dtype());
  return builder.tensor(
      ops::reshape(ops::set_item(indexed, items, given, kOps.at(static_cast<std::size_t>(how))), shape));
}

}  // namespace pellucid

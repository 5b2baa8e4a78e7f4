#include "tile/feed.h"

#include <algorithm>

#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {

using namespace ir;

Nodes matrix_loads(const Node& group, const Node& row, const Node& column) {
  Nodes loads = toposort(group, [](const Node& node) { return !node.is(Op::Load); });
  std::erase_if(
      loads, [&](const Node& access) { return !is_matrix_load(access, row, column) || size_of(access.dtype()) < 2; });
  return loads;
}

std::optional<Feed::Shape> Feed::fit(const Contraction& product, const Node& group, int rows, int widest_piece,
                                     std::int64_t room, const CopyEngine& engine) {
  constexpr int kNarrowestPiece = 16;
  constexpr int kDeepest = 4;
  Shape shape{.rows = rows};
  int loaded = 0;
  int widest = 0;
  for (const Node& access : matrix_loads(group, product.m, product.n)) {
    const std::optional<StridedView> view = find_view(access, product.batch, product.m, product.n, engine);
    if (!view || view->transposed) return std::nullopt;
    shape.loads.emplace_back(access, *view);
    loaded += size_of(access.dtype());
    widest = std::max(widest, size_of(access.dtype()));
  }
  if (loaded == 0) return std::nullopt;
  int stored = 0;
  for (const Node& output : group.sources()) stored = std::max(stored, size_of(output[1].dtype()));
  for (shape.columns = widest_piece; shape.columns >= kNarrowestPiece; shape.columns /= 2) {
    const std::int64_t elements = std::int64_t{rows} * shape.columns;
    shape.depth = static_cast<int>(std::min<std::int64_t>((room / elements - 2 * stored) / loaded, kDeepest));
    if (shape.depth >= 2 && shape.columns * std::max(widest, stored) <= engine.swizzle) return shape;
  }
  return std::nullopt;
}

Feed::Feed(Builder& builder, Shape shape)
    : builder_(builder), shape_(std::move(shape)), ring_(builder.ring(shape_.depth)) {
  for (const auto& [access, view] : shape_.loads) {
    const Layout layout = panels(shape_.rows, shape_.columns, shape_.columns, shape_.columns * size_of(access.dtype()));
    tiles_.push_back(builder.shared(access.dtype(), shape_.rows, shape_.columns, layout, ring_));
  }
}

LoadedTiles Feed::take(const Layout& piece, const Places& batch, const Node& row, const Node& column) const {
  Nodes copies;
  for (const auto& [access, view] : shape_.loads) {
    copies.push_back(
        statement(Op::CopyIn, {tiles_[copies.size()], view.view, view.origin(batch, row, column)}, std::int64_t{1}));
  }
  builder_.emit(Op::Produce, {ring_, statement(Op::Block, copies)});
  builder_.emit(Op::Consume, {ring_});
  LoadedTiles taken;
  for (const auto& [access, view] : shape_.loads) {
    const Node& tile = tiles_[taken.size()];
    taken.emplace_back(access, builder_.tabulate(access.dtype(), piece,
                                                 [&](const Node& r, const Node& c) { return read(tile, r, c); }));
  }
  builder_.emit(Op::Release, {ring_});
  return taken;
}

}  // namespace pellucid::tile

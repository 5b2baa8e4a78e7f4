#include "base/lasting.h"
#include "ir/windows.h"
#include "layout/gathered.h"
#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace rules {
namespace {

bool is_tile(const Node& n) { return n.is(Op::Tile) && argument<TileInfo>(n) != nullptr; }

bool is_view(const Node& n) { return n.is(Op::View) && (n.size() == 4 || sweeps_of(n)); }

bool has_digits(const Layout& layout) {
  const auto is_digit = [](const Digit& x) { return x.axis >= Digit::kReplicated && x.axis <= 1 && x.extent >= 1; };
  return std::ranges::all_of(layout.slots, is_digit) && std::ranges::all_of(layout.threads, is_digit);
}

/// The rows and columns of a tile, or its columns and rows.
std::pair<int, int> extents_of(const Node& tile, bool transposed = false) {
  const auto& info = tile.as<TileInfo>();
  return transposed ? std::pair(info.columns, info.rows) : std::pair(info.rows, info.columns);
}

bool copies(const Node& n, Space space) {
  return is_void(n) && takes(n, {is_tile, is_view, is_coordinates}) && n[0].as<TileInfo>().space == space &&
         n[0].dtype() == n[1][0].dtype() && n[2].size() == n[1][2].size();
}

bool names_panels(const Node& copy) {
  const auto* part = argument<Ints>(copy);
  if (part == nullptr || part->size() != 3) return false;
  const auto& tile = copy[0].as<TileInfo>();
  const auto [sharers, first, count] = std::array{(*part)[0], (*part)[1], (*part)[2]};
  if (sharers < 1 || first < 0 || count < 1 || count > tile.columns - first) return false;
  const int panel = tile.layout.vector_width();
  return first % panel == 0 && (count % panel == 0 || first + count == tile.columns);
}

bool folds(const Node& n) {
  if (!is_void(n) || !is_reduction(n) || !takes(n, {is_tile, is_tile}) || n[0].dtype() != n[1].dtype()) return false;
  const Ints& axes = n.as<ReduceInfo>().axes;
  const auto [rows, columns] = extents_of(n[1]);
  return n[1].as<TileInfo>().space == Space::Registers &&
         ((axes == Ints{0} && extents_of(n[0]) == std::pair(1, columns)) ||
          (axes == Ints{1} && extents_of(n[0]) == std::pair(rows, 1)));
}

bool unpacks(const Node& n) {
  if (!is_void(n) || !takes(n, {is_tile, is_tile}) || n[0].dtype() != n[1].dtype()) return false;
  const auto& to = n[0].as<TileInfo>();
  const auto& from = n[1].as<TileInfo>();
  const bool layouts = from.space == Space::Fragments
                           ? to.layout == from.layout
                           : from.space == Space::Registers && to.layout == gathered(from.layout);
  return to.space == Space::Registers && layouts && extents_of(n[0]) == extents_of(n[1]);
}

Rules structure_rules() {
  return {
      require("a grid has a body that uses only its own ranges, and a number of blocks", {Op::Grid},
              [](const Node& n) {
                const auto* info = argument<GridInfo>(n);
                return info != nullptr && info->threads >= 1 && info->cluster >= 1 && is_void(n) &&
                       takes(n, {is_statement, is_whole}) && n.ranges() == 0;
              }),
      require("a for loop has a range and a body", {Op::For},
              [](const Node& n) { return is_void(n) && takes(n, {is<Op::Range>, is_statement}); }),
      require("an if has a bool and one or two branches", {Op::If},
              [](const Node& n) {
                return is_void(n) && n.size() <= 3 && takes(n, {is_condition, is_statement}, is_statement);
              }),
      require("a turn has a body", {Op::Turn}, [](const Node& n) { return is_void(n) && takes(n, {is_statement}); }),
      require("a ring has a depth", {Op::Ring},
              [](const Node& n) {
                return argument<RingInfo>(n) != nullptr && n.as<RingInfo>().depth >= 1 && n.size() == 0;
              }),
      require("a producer has a ring and a body", {Op::Produce},
              [](const Node& n) { return is_void(n) && takes(n, {is<Op::Ring>, is_statement}); }),
      require("a consumer names its ring", {Op::Consume, Op::Release},
              [](const Node& n) { return is_void(n) && takes(n, {is<Op::Ring>}); }),
  };
}

Rules tile_rules() {
  return {
      require("an element has a tile, a row and a column", {Op::Element},
              [](const Node& n) { return takes(n, {is_tile, is_whole, is_whole}) && n.type() == n[0].type(); }),
      require("a map has a group, two ranges and a layout", {Op::Map},
              [](const Node& n) {
                return is_void(n) && argument<Layout>(n) != nullptr && has_digits(n.as<Layout>()) &&
                       takes(n, {is<Op::Group>, is<Op::Range>, is<Op::Range>});
              }),
      require("a fold reduces one axis of a register tile", {Op::Fold}, folds),
      view_rule(),
      require("a copy in fills a shared tile from a view of its type", {Op::CopyIn},
              [](const Node& n) { return copies(n, Space::Shared) && (has_number(n, 1) || names_panels(n)); }),
      require("a copy out writes a register tile to a view of its type", {Op::CopyOut},
              [](const Node& n) { return copies(n, Space::Registers) && !sweeps_of(n[1]); }),
      require("fragments are unpacked into a register tile of their type and layout, or gathered", {Op::Unpack},
              unpacks),
      require("a wait for products names tiles", {Op::MmaWait},
              [](const Node& n) { return is_void(n) && has_number(n, 0) && takes(n, {}, is_tile); }),
  };
}

}  // namespace

SpecRule view_rule() {
  return require(
      "a view has a stride for each of two or more extents, and the last is 1", {Op::View}, [](const Node& n) {
        return argument<ViewInfo>(n) != nullptr && is_view(n) &&
               takes(n, {is<Op::Param>, is_whole, is_coordinates}, is_coordinates) && n[2].size() >= 2 &&
               n[2].size() == n[3].size() && n[3].sources().back().bounds() == Bounds{1, 1} && n.ranges() == 0;
      });
}

Rules tile_product_rules() {
  return {
      require("a tile has a shape and a layout, and at most a ring", {Op::Tile},
              [](const Node& n) {
                const auto* info = argument<TileInfo>(n);
                return info != nullptr && info->rows >= 1 && info->columns >= 1 && has_digits(info->layout) &&
                       n.dtype() != DType::Void && n.size() <= 1 && takes(n, {}, is<Op::Ring>);
              }),
      require("a product of tiles has agreeing shapes", {Op::Mma},
              [](const Node& n) {
                const auto* info = argument<MmaInfo>(n);
                if (info == nullptr || !is_void(n) || !takes(n, {is_tile, is_tile, is_tile, is_condition}))
                  return false;
                const auto [m, a_depth] = extents_of(n[1], info->a_transposed);
                const auto [columns, b_depth] = extents_of(n[2], info->b_transposed);
                return a_depth == b_depth && extents_of(n[0]) == std::pair(m, columns);
              }),
  };
}

}  // namespace rules

const Spec& tile_spec() {
  using namespace rules;
  return lasting([] {
    return Spec("tile", loop_nest_rules() + structure_rules() + tile_rules() + tile_product_rules()) + shared_spec();
  });
}

}  // namespace pellucid::ir

#pragma once

#include "pellucid/target/target.h"
#include "tile/builder.h"
#include "tile/plan.h"

namespace pellucid::tile {

/// The plan of a kernel in which a lane owns one of `rows`, and keeps `elements` values for it in shared memory.
/// Throws ValueError if the target cannot multiply in that type.
Plan plan_row_lanes(const Node& rows, std::int64_t elements, DType type, const Target& target);

/// Such a plan with the other steps and widths that it can take.
Plans vary_row_lanes(const Plan& usual);

/// Builds kernels whose tiles have a column for each of the block's rows, which one lane owns. So nothing is exchanged
/// between lanes, and the other operand of a product is broadcast from where it lies.
class RowLanes {
 public:
  /// The other operand of a product: the factor for a line of the result, and a line of the tile that it multiplies.
  using Factor = std::function<Node(const Place& line, const Node& along)>;

  RowLanes(Builder& builder, const Plan& plan, DType type);

  /// That many lines of a register tile, or of a shared one.
  [[nodiscard]] Layout lines(int count) const;
  Node shared_lines(std::int64_t count);
  void over_lines(const Node& count, const MapBody& body);

  /// Fills a line of `tile` for each point of `range`. `value` takes that point, and the lane.
  void load(const Node& tile, const Node& range, const std::function<Node(const Place&, const Node&)>& value);
  /// Runs `stores` for each point of `range` and each lane, with what the tiles hold there.
  void unload(const Nodes& tiles, const Node& range,
              const std::function<Node(const Place&, const Node&, const Nodes&)>& stores);

  /// Sets line i of `result`, for i below `count`, to start(i) plus the sum over `depth` lines of factor * tile.
  /// `line` says which range those lines run along, and where they begin.
  void multiply(const Node& result, const Place& line, const Node& count, const MapBody& start, const Factor& factor,
                const Node& tile, const Node& depth);

 private:
  void over_squares(const Node& range, const std::function<void(const Layout&, const Place&, const Node&)>& body);

  Builder& builder_;
  const Plan& plan_;
  DType type_;
  Node sums_;
};

}  // namespace pellucid::tile

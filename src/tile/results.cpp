#include "tile/results.h"

#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/linear.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {

using namespace ir;

Epilogue::Epilogue(Builder& builder, Node group, Places batch, Place row, Place column, Layout layout,
                   const CopyEngine& engine)
    : builder_(builder),
      group_(std::move(group)),
      batch_(std::move(batch)),
      row_(std::move(row)),
      column_(std::move(column)),
      strip_(std::move(layout)) {
  Nodes batch_ranges;
  for (const Place& each : batch_) batch_ranges.push_back(each.range);
  int widest = 1;
  for (const Node& output : group_.sources()) {
    const std::optional<StridedView> view = find_view(output, batch_ranges, row_.range, column_.range, engine);
    const int bytes = size_of(output[1].dtype());
    // The engine writes whole units, so a row that ends inside one would spill into its neighbour.
    if (view && !view->transposed && bytes >= 2 && known_divisor(column_.range[0]) * bytes % engine.alignment == 0) {
      copied_.emplace_back(output[1], *view);
      widest = std::max(widest, bytes);
    } else {
      direct_.push_back(output);
    }
  }
  if (copied_.empty()) return;
  // A strip of columns at a time, so that its copy runs while the next strip is computed.
  const int columns = strip_.extent(1);
  strip_ = strip_.sliced(1, std::gcd(engine.swizzle / widest, columns));
  strips_ = columns / strip_.extent(1);
}

Node Epilogue::at(const Node& expression, const Node& r, const Node& c, const NodeMap<Node>& values) const {
  return place(expression, batch_ + Places{row_.moved(r), column_.moved(c)}, values);
}

void Epilogue::load_early(int registers) {
  int bytes = 0;
  for (const Node& access : toposort(group_, [](const Node& node) { return !node.is(Op::Load); })) {
    if (!access.is(Op::Load) || access.size() > 1 || reads_memory(access[0]) || size_of(access.dtype()) < 2) continue;
    const bool from_result = std::ranges::any_of(find_all(access, Op::Symbol), is_stand_in);
    if (from_result || !depends_on(access, row_.range) || !is_contiguous(access, column_.range)) continue;
    loads_.push_back(access);
    bytes += strip_.slot_count() * size_of(access.dtype());
  }
  ahead_ = bytes == 0 ? 0 : 4 * registers / bytes;
  if (ahead_ == 0) loads_.clear();
  load_up_to(ahead_);
}

void Epilogue::load_up_to(int strips) {
  while (std::ssize(loaded_) < std::min(strips, strips_)) {
    const int first = static_cast<int>(loaded_.size()) * strip_.extent(1);
    Nodes& tiles = loaded_.emplace_back();
    for (const Node& access : loads_) {
      tiles.push_back(builder_.tabulate(access.dtype(), strip_,
                                        [&](const Node& r, const Node& c) { return at(access, r, c + first, {}); }));
    }
  }
}

void Epilogue::write_strip(int strip, const Results& results) {
  const int first = strip * strip_.extent(1);
  Nodes tiles;
  builder_.map(strip_, [&](const Node& r, const Node& c) {
    const Node column = first == 0 ? c : c + first;
    NodeMap<Node> values;
    for (const auto& [result, value] : results) values.emplace(result, value(r, column));
    for (std::size_t i = 0; i < loads_.size(); ++i) values.emplace(loads_[i], read(loaded_[strip][i], r, c));
    Nodes stores = at(statement(Op::Group, direct_), r, column, values).sources();
    for (const auto& [stored, view] : copied_) {
      tiles.push_back(builder_.registers(stored.dtype(), strip_));
      stores.push_back(tile::write(tiles.back(), r, c, at(stored, r, column, values)));
    }
    return statement(Op::Group, stores);
  });
  for (std::size_t i = 0; i < tiles.size(); ++i) {
    const StridedView& view = copied_[i].second;
    builder_.emit(Op::CopyOut, {tiles[i], view.view, view.origin(batch_, row_.coordinate, column_.coordinate + first)});
  }
}

void Epilogue::write(const Results& results) {
  for (int strip = 0; strip < strips_; ++strip) {
    write_strip(strip, results);
    load_up_to(ahead_ + 2 * (strip + 1));
  }
}

void write_results(Builder& builder, const Node& group, const Places& batch, const Place& row, const Place& column,
                   const Layout& layout, const Node& result, const MapBody& value, const CopyEngine& engine) {
  Epilogue(builder, group, batch, row, column, layout, engine).write({{result, value}});
}

}  // namespace pellucid::tile

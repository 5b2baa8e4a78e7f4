#include "tile/results.h"

#include <algorithm>
#include <numeric>

#include "pellucid/symbolic/linear.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"

namespace pellucid::tile {

using namespace ir;

Epilogue::Epilogue(Builder& builder, Node group, Places batch, Place row, Place column, const Layout& layout,
                   const CopyEngine& engine, int piece_columns)
    : builder_(builder),
      group_(std::move(group)),
      batch_(std::move(batch)),
      row_(std::move(row)),
      column_(std::move(column)),
      strip_(layout),
      loads_(matrix_loads(group_, row_.range, column_.range)) {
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
  // A strip of columns at a time, so that its copy runs while the next strip is computed.
  if (!copied_.empty()) strip_ = layout.sliced(1, std::gcd(engine.swizzle / widest, layout.extent(1)));
  piece_ = piece_columns == 0 ? strip_ : strip_.sliced(1, std::gcd(piece_columns, strip_.extent(1)));
  // The assembler would put off a piece until its strip is copied, and then lack the registers for what it has loaded.
  if (!loads_.empty()) strip_ = piece_;
  pieces_ = layout.extent(1) / piece_.extent(1);
}

Node Epilogue::at(const Node& expression, const Node& r, const Node& c, const NodeMap<Node>& values) const {
  return place(expression, batch_ + Places{row_.moved(r), column_.moved(c)}, values);
}

bool Epilogue::load_early(int registers) {
  for (const Node& access : loads_) load_bytes_ += piece_.slot_count() * size_of(access.dtype());
  spare_bytes_ = 4 * registers;
  if (load_bytes_ > spare_bytes_) load_bytes_ = 0;
  load_ahead();
  return load_bytes_ != 0;
}

void Epilogue::load_ahead() {
  for (; load_bytes_ != 0 && std::ssize(loaded_) < pieces_ && spare_bytes_ >= load_bytes_;
       spare_bytes_ -= load_bytes_) {
    const int first = static_cast<int>(loaded_.size()) * piece_.extent(1);
    LoadedTiles& tiles = loaded_.emplace_back();
    for (const Node& access : loads_) {
      tiles.emplace_back(access, builder_.tabulate(access.dtype(), piece_, [&](const Node& r, const Node& c) {
        return at(access, r, c + first, {});
      }));
    }
  }
}

void Epilogue::write_piece(const Results& results) {
  const int first = written_ * piece_.extent(1);
  const int within = first % strip_.extent(1);
  if (within == 0) {
    strips_.clear();
    for (const auto& [stored, view] : copied_) strips_.push_back(builder_.registers(stored.dtype(), strip_));
  }
  const LoadedTiles loaded = feed_ != nullptr ? feed_->take(piece_, batch_, row_.coordinate, column_.coordinate + first)
                             : load_bytes_ != 0 ? loaded_[written_]
                                                : LoadedTiles();
  const auto moved = [](const Node& c, int by) { return by == 0 ? c : c + by; };
  builder_.map(piece_, [&](const Node& r, const Node& c) {
    const Node column = moved(c, first);
    NodeMap<Node> values;
    for (const auto& [result, value] : results) values.emplace(result, value(r, column));
    for (const auto& [access, tile] : loaded) values.emplace(access, read(tile, r, c));
    Nodes stores = at(statement(Op::Group, direct_), r, column, values).sources();
    for (std::size_t i = 0; i < copied_.size(); ++i)
      stores.push_back(tile::write(strips_[i], r, moved(c, within), at(copied_[i].first, r, column, values)));
    return statement(Op::Group, stores);
  });
  if (within + piece_.extent(1) < strip_.extent(1)) return;
  for (std::size_t i = 0; i < copied_.size(); ++i) {
    const StridedView& view = copied_[i].second;
    builder_.emit(Op::CopyOut,
                  {strips_[i], view.view, view.origin(batch_, row_.coordinate, column_.coordinate + (first - within))});
  }
}

void Epilogue::write_up_to(int end, const Results& results) {
  for (; written_ < end; ++written_) {
    write_piece(results);
    // Its loads are done with, and so are its results, of at least two bytes each.
    spare_bytes_ += load_bytes_ + 2 * piece_.slot_count();
    load_ahead();
  }
}

void write_results(Builder& builder, const Node& group, const Places& batch, const Place& row, const Place& column,
                   const Layout& layout, const Node& result, const MapBody& value, const CopyEngine& engine) {
  Epilogue(builder, group, batch, row, column, layout, engine).write({{result, value}});
}

}  // namespace pellucid::tile

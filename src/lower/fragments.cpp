#include "lower/fragments.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "tile/builder.h"

namespace pellucid::lower {
namespace {

using namespace ir;
using tile::layout_of;
using Route = OperandFacts::Route;

/// The tile of fragments that a Map stores to, or null.
Node filled_by(const Node& map) {
  for (const Node& access : map[0].sources()) {
    if (access[0].is(Op::Element) && access[0][0].as<TileInfo>().space == Space::Fragments) return access[0][0];
  }
  return {};
}

/// How many elements lie between the starts of a shared tile's rows.
int pitch_of(const Node& tile) { return layout_of(tile).slot_of({1, 0}); }

OperandPlace place_of(const Node& tile, bool transposed) {
  if (tile.as<TileInfo>().space != Space::Shared) return {OperandPlace::Memory::Registers, transposed};
  return {OperandPlace::Memory::Shared, transposed, layout_of(tile).swizzle,
          pitch_of(tile) * size_of(tile.dtype()) % 16 == 0};
}

Node zeroed(const Node& registers) {
  Nodes stores;
  for (std::int64_t i = 0; i < registers.as<StorageInfo>().size; ++i)
    stores.push_back(store(address(registers, i), vector_of(Nodes(registers.lanes(), constant(registers.dtype(), 0)))));
  return block_of(stores);
}

/// The part of an Mma that one instruction is deep.
struct Slice {
  Nodes loads;
  Nodes rows;
  Nodes columns;
};

Node products_of(const Slice& slice, const Nodes& sums, const MatrixRow& row) {
  const std::size_t width = slice.columns.size();
  Nodes steps;
  for (std::size_t i = 0; i < slice.rows.size(); ++i) {
    for (std::size_t turn = 0; turn < width; ++turn) {
      // Back and forth, so that neighbouring instructions always share an operand.
      const std::size_t j = i % 2 == 0 ? turn : width - 1 - turn;
      steps.push_back(statement(Op::FragmentMma, {sums[i * width + j], slice.rows[i], slice.columns[j]},
                                MmaInfo{row.name, row.m, row.n, row.k}));
    }
  }
  return block_of(steps);
}

}  // namespace

Fragments::Fragments(const Node& body, const Context& context) : context_(context) {
  for (const Node& product : find_all(body, Op::Mma)) {
    const Node& tile = product[0];
    const MatrixRow* row = find_row(context.target, product.as<MmaInfo>().instruction, product[1].dtype(),
                                    product[2].dtype(), tile.dtype());
    if (row == nullptr || row->scope != MatrixScope::Subgroup || accumulators_.contains(tile.as<TileInfo>().id))
      continue;
    const Layout& layout = layout_of(tile);
    const int last = layout.slot_count() - 1;
    Accumulator sums{row, layout, layout.coordinate(0, last, 0) / row->m + 1,
                     layout.coordinate(1, last, 0) / row->n + 1};
    for (int i = 0; i < sums.height * sums.width; ++i) {
      if (row->opaque) {
        sums.fragments.push_back(fragment(tile.dtype(), FragmentUse::Accumulator, row->m, row->n));
        continue;
      }
      const Node held = context.storage.of(tile);
      const int slot = layout.slot_of({i / sums.width * row->m, i % sums.width * row->n});
      sums.fragments.push_back(address(held, slot / held.lanes()));
    }
    accumulators_.emplace(tile.as<TileInfo>().id, std::move(sums));
  }
}

bool Fragments::takes(const Node& node) const {
  if (node.is(Op::Mma)) return accumulators_.contains(node[0].as<TileInfo>().id);
  return node.is(Op::Unpack) || (node.is(Op::Map) && filled_by(node));
}

Node Fragments::lower(const Node& node, Nodes between) {
  if (node.is(Op::Mma)) return multiply(node, between);
  if (node.is(Op::Unpack)) {
    between.push_back(of(node[1]).row->opaque ? unpack(node) : gather(node));
  } else if (node[0].size() == 1 && node[0][0].size() == 2 && node[0][0][1].is(Op::Const)) {
    between.push_back(fill(of(filled_by(node)), node[0][0][1]));
  } else {
    fail<InternalError>("a tile of fragments can only be filled with a constant");
  }
  return block_of(std::move(between));
}

bool Fragments::may_defer(const Node& product, const Node& body) const {
  if (!product.is(Op::Mma) || !takes(product) || !is_constant(product[3], 1)) return false;
  const auto is_shared = [](const Node& tile) { return tile.as<TileInfo>().space == Space::Shared; };
  const auto uses_sums = [&](const Node& inner) {
    return std::ranges::count(find_all(inner, Op::Tile), product[0]) != 0;
  };
  const MatrixRow& row = *of(product[0]).row;
  return !row.opaque && product.as<MmaInfo>().k > row.k && is_shared(product[1]) && is_shared(product[2]) &&
         std::ranges::count_if(body.sources(), uses_sums) == 1;
}

Node Fragments::around(const Node& loop, const std::function<Node()>& lower_loop) {
  const Nodes& inner = loop[1].sources();
  const auto product = std::ranges::find_if(inner, [&](const Node& each) { return may_defer(each, loop[1]); });
  if (!loop[1].is(Op::Block) || product == inner.end()) return lower_loop();
  deferred_.emplace(*product, Deferred());
  const Node lowered = lower_loop();
  const Deferred ends = std::move(deferred_.at(*product));
  deferred_.erase(*product);
  return block_of({block_of(ends.before), lowered, block_of(ends.after)});
}

Node Fragments::fragment(DType dtype, FragmentUse use, int rows, int columns) {
  return {Op::Fragment, dtype, {}, FragmentInfo{next_id_++, use, rows, columns}};
}

Node Fragments::fill(const Accumulator& sums, const Node& value) const {
  Nodes steps;
  for (const Node& place : sums.fragments) {
    if (sums.row->opaque) {
      steps.push_back(statement(Op::FragmentFill, {place, value}));
      continue;
    }
    for (int i = 0; i < fragment_layout(*sums.row).slot_count() / place.lanes(); ++i)
      steps.push_back(store(address(place[0], place[1].number() + i), vector_of(Nodes(place.lanes(), value))));
  }
  return block_of(steps);
}

Node Fragments::multiply(const Node& node, const Nodes& between) {
  const auto& whole = node.as<MmaInfo>();
  const Accumulator& sums = of(node[0]);
  const MatrixRow& row = *sums.row;
  const auto first = [&](int axis) {
    return context_.simplify(thread_coordinate(sums.layout, axis, context_.thread / row.threads * row.threads));
  };
  const Side a{MatrixOperand::A, node[1], whole.a_transposed, row.m, sums.height, first(0)};
  const Side b{MatrixOperand::B, node[2], whole.b_transposed, row.n, sums.width, first(1)};

  Nodes steps;
  if (!is_constant(node[3], 1))
    steps.push_back(only_if(logical_not(node[3]), {fill(sums, constant(row.accumulator, 0))}));
  std::vector<Slice> slices;
  for (int k = 0; k < whole.k; k += row.k) {
    Slice& slice = slices.emplace_back();
    slice.rows = load(row, a, k, slice.loads);
    slice.columns = load(row, b, k, slice.loads);
  }
  const auto count = std::ssize(slices);
  const auto deferred = deferred_.find(node);
  const bool lags = deferred != deferred_.end();
  if (lags) {
    const Slice& last = slices.back();
    deferred->second = {{zeroed(last.rows[0][0]), zeroed(last.columns[0][0])},
                        {products_of(last, sums.fragments, row)}};
  }
  for (std::int64_t i = 0; i < count; ++i) {
    steps.push_back(block_of(slices[i].loads));
    steps.insert(steps.end(), between.begin() + std::ssize(between) * i / count,
                 between.begin() + std::ssize(between) * (i + 1) / count);
    steps.push_back(products_of(slices[lags ? (i + count - 1) % count : i], sums.fragments, row));
  }
  return block_of(steps);
}

Nodes Fragments::load(const MatrixRow& row, const Side& side, int k, Nodes& steps) {
  Storage& storage = context_.storage;
  const DType dtype = side.tile.dtype();
  const bool is_a = side.operand == MatrixOperand::A;
  const OperandFacts facts =
      operand_facts(context_.target, row, side.operand, place_of(side.tile, side.transposed), side.count * side.size);
  if (facts.route == Route::Declined) fail<InternalError>("{} cannot take an operand where it lies", row.name);
  const auto element = [&](int number, const Operand& down, const Operand& along) {
    const Node outer = side.first + index(std::int64_t{number} * side.size) + down;
    const Node inner = index(k) + along;
    const Node at =
        side.transposed ? storage.element(side.tile, inner, outer) : storage.element(side.tile, outer, inner);
    return context_.simplify(storage.swizzle(context_.simplify(at)));
  };

  Nodes places;
  if (facts.route == Route::InPlace) {
    const Node held = storage.of(side.tile);
    for (int i = 0; i < side.count; ++i)
      places.push_back(address(held, layout_of(side.tile).slot_of({std::int64_t{i} * side.size, k}) / held.lanes()));
    return places;
  }
  if (facts.route == Route::Whole) {
    for (int i = 0; i < side.count; ++i) {
      places.push_back(is_a ? fragment(dtype, FragmentUse::A, row.m, row.k)
                            : fragment(dtype, FragmentUse::B, row.k, row.n));
      steps.push_back(statement(Op::FragmentLoad, {places.back(), element(i, 0, 0), index(pitch_of(side.tile))},
                                std::int64_t{facts.transposing}));
    }
    return places;
  }

  const Layout layout = fragment_layout(side.operand, dtype);
  const int lanes = layout.vector_width();
  const int words = layout.slot_count() / lanes;
  const Node held = storage.registers({dtype, lanes}, std::int64_t{side.count} * words);
  for (int i = 0; i < side.count; ++i) places.push_back(address(held, i * words));
  if (facts.route == Route::SpecialLoad) {
    // Each 8x8 matrix becomes one word, and eight threads name its rows.
    const int matrices = words * facts.fragments_per_load;
    const Node matrix = context_.thread / 8 % matrices;
    const Node line = context_.thread % 8;
    const Node down = (is_a ? matrix % 2 : matrix / 2) * 8;
    const Node along = (is_a ? matrix / 2 : matrix % 2) * (row.k / 2);
    for (int i = 0; i < side.count; i += facts.fragments_per_load) {
      const Node from = side.transposed ? element(i, down, along + line) : element(i, down + line, along);
      steps.push_back(statement(Op::LoadMatrices, {places[i], from}, Ints{matrices, facts.transposing ? 1 : 0}));
    }
    return places;
  }
  const auto coordinate = [&](int axis, int slot) {
    return thread_coordinate(layout, axis, context_.thread) + layout.coordinate(axis, slot, 0);
  };
  for (int word = 0; word < side.count * words; ++word) {
    Nodes values;
    for (int slot = word % words * lanes; std::ssize(values) < lanes; ++slot)
      values.push_back(ir::load(element(word / words, coordinate(0, slot), coordinate(1, slot))));
    steps.push_back(store(address(held, word), vector_of(values)));
  }
  return places;
}

/// Four threads transpose their pairs of four fragments, by one exchange for each bit of their number.
Node Fragments::gather(const Node& node) {
  const Layout& from = layout_of(node[1]);
  const Layout& to = layout_of(node[0]);
  const Node source = context_.storage.of(node[1]);
  const Node result = context_.storage.of(node[0]);
  Nodes stores;
  for (int slot = 0; slot < from.slot_count(); ++slot) {
    const int row = from.coordinate(0, slot, 0);
    const int column = from.coordinate(1, slot, 0);
    if (column % 32 >= 8) continue;
    Nodes values;
    for (int i = 0; i < 4; ++i) values.push_back(ir::load(address(source, from.slot_of({row, column + 8 * i}))));
    for (const int bit : {1, 2}) {
      const Node lower = eq(context_.thread / bit % 2, 0);
      for (const int i : {0, 3 - bit}) {
        const Node sent = where(lower, values[i + bit], values[i]);
        const Node received(Op::Exchange, sent.type(), {sent}, std::int64_t{bit});
        values[i] = where(lower, values[i], received);
        values[i + bit] = where(lower, received, values[i + bit]);
      }
    }
    for (int i = 0; i < 4; ++i) stores.push_back(store(address(result, to.slot_of({row, column + 2 * i})), values[i]));
  }
  return statement(Op::Group, stores);
}

/// Each subgroup passes its fragments through a room of its own, one at a time.
Node Fragments::unpack(const Node& node) {
  const Accumulator& sums = of(node[1]);
  const MatrixRow& row = *sums.row;
  const int size = row.m * row.n;
  const Node room =
      context_.storage.local(row.accumulator, std::int64_t{sums.layout.thread_count()} / row.threads * size);
  const Node start = context_.thread / row.threads * size;
  const Node together = statement(Op::Barrier, {}, Scope::Subgroup);
  Nodes steps;
  for (int i = 0; i < sums.height * sums.width; ++i) {
    const Node collect = tile::make_map(fragment_layout(row), [&](const Node& r, const Node& c) {
      return tile::write(node[0], r + i / sums.width * row.m, c + i % sums.width * row.n,
                         ir::load(address(room, start + r * row.n + c)));
    });
    steps.insert(steps.end(), {statement(Op::FragmentStore, {address(room, start), sums.fragments[i], index(row.n)},
                                         std::int64_t{0}),
                               together, lower_map(collect, context_), together});
  }
  return block_of(steps);
}

}  // namespace pellucid::lower

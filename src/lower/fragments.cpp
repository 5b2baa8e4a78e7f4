#include "lower/fragments.h"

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
    between.push_back(unpack(node));
  } else if (node[0].size() == 1 && node[0][0].size() == 2 && node[0][0][1].is(Op::Const)) {
    between.push_back(fill(of(filled_by(node)), node[0][0][1]));
  } else {
    fail<InternalError>("a tile of fragments can only be filled with a constant");
  }
  return block_of(std::move(between));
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
  for (int k = 0; k < whole.k; k += row.k) {
    const Nodes rows = load(row, a, k, steps);
    const Nodes columns = load(row, b, k, steps);
    steps.insert(steps.end(), between.begin() + std::ssize(between) * k / whole.k,
                 between.begin() + std::ssize(between) * (k + row.k) / whole.k);
    for (int i = 0; i < sums.height; ++i) {
      for (int turn = 0; turn < sums.width; ++turn) {
        // Back and forth, so that neighbouring instructions always share an operand.
        const int j = i % 2 == 0 ? turn : sums.width - 1 - turn;
        steps.push_back(statement(Op::FragmentMma, {sums.fragments[i * sums.width + j], rows[i], columns[j]},
                                  MmaInfo{row.name, row.m, row.n, row.k}));
      }
    }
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

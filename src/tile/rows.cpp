#include "tile/rows.h"

#include <algorithm>

#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/mirror.h"

namespace pellucid::tile {
namespace {

using namespace ir;

bool is_turned(const Node& access, const Node& row, const Node& column) {
  return access.is(Op::Load) && is_contiguous(access, row) && depends_on(access[0], column) &&
         !is_contiguous(access, column);
}

/// Replaces each reduction that is no tally by a stand-in, and returns the ranges that they run over.
Nodes detach_reductions(const Node& kernel, Rows& rows) {
  Nodes columns;
  NodeMap<int> passes;
  rows.group = transform(kernel[0], [&](const Node& node, Nodes sources) {
    int pass = 0;
    for (const Node& source : node.sources()) pass = std::max(pass, passes.at(source));
    passes.emplace(node, node.is(Op::Reduce) ? pass + 1 : pass);
    if (!node.is(Op::Reduce) || node[1] == rows.row) return node.with_sources(std::move(sources));
    columns.assign(sources.begin() + 1, sources.end());
    rows.reductions.push_back(
        {node.as<ReduceInfo>().op, pass, sources[0], stand_in(static_cast<int>(rows.reductions.size()), node.dtype())});
    return rows.reductions.back().result;
  });
  return columns;
}

/// Where a kernel keeps the ranges of its columns, a store for a whole row is gated to the first of them.
void detach_row_stores(Rows& rows, const Nodes& columns, bool kept) {
  const bool possible = !rows.reductions.empty() && (!kept || product(extents_of(columns)).min() > 0);
  NodeMap<Node> first;
  for (const Node& column : columns) first.emplace(column, index(0));
  Nodes of_elements;
  Nodes of_rows;
  for (const Node& store : rows.group.sources()) {
    const bool of_row = possible && ((store[0].ranges() | store[1].ranges()) & bits_of(columns)) == 0;
    (of_row ? of_rows : of_elements).push_back(of_row ? simplify(substitute(store, first)) : store);
  }
  rows.group = statement(Op::Group, of_elements);
  rows.row_group = statement(Op::Group, of_rows);
  rows.stores_columns = !of_elements.empty();
}

/// If swapping the halves of a range only swaps reductions, makes neighbouring rows of each two that it swaps.
void pair_rows(Rows& rows, Nodes& outer) {
  for (auto range = outer.begin(); range != outer.end() && rows.reductions.size() > 1; ++range) {
    if (!Mirror::fits(*range)) continue;
    const Mirror mirror(*range);
    NodeSet values;
    for (const Reduction& reduction : rows.reductions) values.insert(mirror.straight(reduction.value));
    rows.paired = std::ranges::any_of(rows.reductions, [&](const Reduction& reduction) {
      const Node swapped = mirror.swapped(reduction.value);
      return swapped != mirror.straight(reduction.value) && values.contains(swapped);
    });
    if (!rows.paired) continue;
    for (Reduction& reduction : rows.reductions) reduction.value = mirror.straight(reduction.value);
    for (Node* group : {&rows.group, &rows.row_group}) *group = mirror.straight(*group);
    *range = mirror.rest;
    outer.push_back(mirror.half);
    return;
  }
}

void find_shared_reductions(Rows& rows) {
  for (Reduction& reduction : rows.reductions) {
    const Nodes inputs = find_all(reduction.value, Op::Symbol);
    const auto differs = [&](const Reduction& other) {
      return !other.shared && std::ranges::count(inputs, other.result) != 0;
    };
    reduction.shared = !depends_on(reduction.value, rows.row) && !reads_stores(rows, reduction) &&
                       std::ranges::none_of(rows.reductions, differs);
  }
}

Rows tallied_rows(const Node& kernel, const Target& target) {
  Rows rows{.batch = {kernel[1]}, .row = kernel[2], .column = kernel[3]};
  detach_reductions(kernel, rows);
  Nodes others;
  for (const Node& store : rows.group.sources()) {
    if (store[1].is(Op::Reduce)) {
      rows.tallies.push_back({store[1].as<ReduceInfo>().op, store[1][0], store[0]});
    } else {
      others.push_back(store);
    }
  }
  rows.group = statement(Op::Group, others);
  detach_row_stores(rows, {rows.column}, true);
  rows.stores_columns = true;
  rows.vector = vector_width(rows.body(), rows.column, target);
  find_shared_reductions(rows);
  return rows;
}

}  // namespace

Rows rows_of(const Node& kernel, const Target& target) {
  if (kernel.as<std::string>() == kTallied) return tallied_rows(kernel, target);
  Rows rows;
  Nodes columns = detach_reductions(kernel, rows);
  Nodes outer(kernel.sources().begin() + 1, kernel.sources().end());
  const bool reduces = !rows.reductions.empty();
  const auto is_column = [&](const Node& range) { return (bits_of(columns) & bit_of(range)) != 0; };
  detach_row_stores(rows, columns, std::erase_if(outer, is_column) > 0);

  if (target.max_threads > 1 && !rows.stores_columns) pair_rows(rows, outer);

  Node body = rows.body();
  Node unused = tuple({});
  outer = coalesce(outer, body, unused);
  if (!reduces && !outer.empty()) {
    columns = {outer.back()};
    outer.pop_back();
  }
  rows.column = join(columns, 0, body, unused);

  const auto across =
      std::ranges::max_element(outer, {}, [&](const Node& range) { return contiguous_bytes(body, range); });
  if (across != outer.end()) {
    const std::int64_t width = typical(rows.column[0]);
    const std::int64_t height = typical((*across)[0]);
    if (reduces) {
      const bool narrow = target.vector_arithmetic && width < 8 && height > width;
      if (narrow || (height >= 4 && contiguous_bytes(body, *across) > contiguous_bytes(body, rows.column)))
        rows.form = Form::AlongRows;
    } else if (width >= 8 && height >= 8 && std::ranges::any_of(accesses_of(body), [&](const Node& x) {
                 return is_turned(x, *across, rows.column);
               })) {
      rows.form = Form::Transposing;
    }
  }
  if (rows.form == Form::AlongColumns) {
    rows.row = join(outer, 1, body, unused);
  } else {
    rows.row = *across;
    outer.erase(across);
    rows.batch = outer;
  }
  rows.vector = vector_width(body, rows.form == Form::AlongRows ? rows.row : rows.column, target);
  rows.group = body[0];
  rows.row_group = body[1];
  for (std::size_t i = 0; i < rows.reductions.size(); ++i) rows.reductions[i].value = body[i + 2];
  find_shared_reductions(rows);
  return rows;
}

bool reads_stores(const Rows& rows, const Reduction& reduction) {
  const NodeSet stored = buffers_stored_by(tuple({rows.group, rows.row_group}));
  return std::ranges::any_of(find_all(reduction.value, Op::Param), [&](const Node& x) { return stored.contains(x); });
}

Nodes matrix_loads(const Rows& rows) {
  Nodes loads = find_all(rows.body(), Op::Load);
  std::erase_if(loads, [&](const Node& access) { return !is_matrix_load(access, rows.row, rows.column); });
  return loads;
}

Nodes turned_loads(const Rows& rows) {
  Nodes loads = accesses_of(rows.group);
  std::erase_if(loads, [&](const Node& access) { return !is_turned(access, rows.row, rows.column); });
  return loads;
}

}  // namespace pellucid::tile

#include "lower/tiles.h"

#include <algorithm>

#include "base/fail.h"
#include "ir/copies.h"
#include "lower/fragments.h"
#include "lower/prefetch.h"
#include "pellucid/ir/build.h"
#include "tile/builder.h"

namespace pellucid::lower {
namespace {

using namespace ir;
using tile::layout_of;

Node combine(Op op, Nodes values) {
  for (std::size_t count = values.size(); count > 1; count = (count + 1) / 2) {
    for (std::size_t i = 0; i < count / 2; ++i) values[i] = binary(op, values[i], values[i + (count + 1) / 2]);
  }
  return values[0];
}

Node across_lanes(Op op, Node value) {
  for (int distance = value.lanes() / 2; distance > 0; distance /= 2) {
    Ints picks;
    for (int i = 0; i < value.lanes(); ++i) picks.push_back(i ^ distance);
    value = binary(op, value, Node(Op::Shuffle, value.type(), {value, value}, picks));
  }
  return lane_of(value, 0);
}

class TileLowering {
 public:
  TileLowering(const Node& body, const Context& context)
      : context_(context), storage_(context.storage), fragments_(body, context) {
    for (const Node& copy : find_all(body, Op::CopyOut))
      widest_copy_ = std::max(widest_copy_, copy[0].as<TileInfo>().columns * size_of(copy[0].dtype()));
  }

  Node lower(const Node& node, bool repeated) {
    // Background copies are issued among the products that follow them, so that the matrix unit does not idle
    // meanwhile.
    if (fragments_.takes(node))
      return fragments_.lower(node, branches_ == fetch_branches_ ? std::exchange(fetch_.copies, {}) : Nodes());
    Nodes sources = node.sources();
    switch (node.op()) {
      case Op::Produce: return start_fetch(node);
      case Op::Release: return end_fetch();
      case Op::Map: return lower_map(node, context_);
      case Op::Fold: return fold(node, repeated);
      case Op::CopyIn: return copy_in(node);
      case Op::CopyOut: return copy_out(node);
      case Op::Mma: return multiply(node);
      case Op::Barrier: return is_constant(context_.thread, 0) ? block_of({}) : node;
      case Op::MmaWait:
        for (Node& source : sources) source = storage_.of(source);
        break;
      case Op::For: return fragments_.around(node, [&] { return lower_inside(node, true); });
      case Op::Block: return lower_inside(node, repeated);
      case Op::If:
        sources[0] = with_shared_addresses(node[0]);
        return lower_inside(node.with_sources(std::move(sources)), repeated);
      default: break;
    }
    return node.with_sources(std::move(sources));
  }

  /// Adds what the copies out need before and after the body.
  [[nodiscard]] Node enclose(const Node& body) const {
    if (!copies_) return body;
    return block_of({store(copies_, constant(DType::UInt32, 0)), body,
                     by_one_lane({statement(Op::BulkWait, {}, std::int64_t{0})})});
  }

 private:
  /// A condition is the same for a whole block, so the only tiles that it reads are shared ones.
  [[nodiscard]] Node with_shared_addresses(const Node& condition) const {
    return transform(condition, [&](const Node& node, Nodes sources) {
      return node.is(Op::Element) ? storage_.element(node[0], sources[1], sources[2])
                                  : node.with_sources(std::move(sources));
    });
  }

  Node lower_inside(const Node& node, bool repeated) {
    Nodes sources = node.sources();
    branches_ += node.is(Op::Block) ? 0 : 1;
    for (Node& source : sources) {
      if (source.dtype() == DType::Void) source = lower(source, repeated);
    }
    branches_ -= node.is(Op::Block) ? 0 : 1;
    return node.with_sources(std::move(sources));
  }

  Node start_fetch(const Node& produce) {
    fetch_ = split_fetch(context_.simplify(lower(produce[1], true)), storage_, context_.target);
    fetch_branches_ = branches_;
    const Node loads = statement(Op::Group, fetch_.start);
    // A fetch that the very next step needs has no time to lose.
    return produce[0].as<RingInfo>().depth > 2 ? loads : block_of({block_of(std::exchange(fetch_.copies, {})), loads});
  }

  Node end_fetch() {
    Nodes steps = std::exchange(fetch_.copies, {});
    if (context_.target.async_copies) steps.push_back(statement(Op::AsyncCommit));
    steps.push_back(statement(Op::Group, fetch_.end));
    return block_of(steps);
  }

  /// Reduces within each thread, then by exchanges within each subgroup, then through shared memory.
  Node fold(const Node& node, bool repeated) {
    const Op op = node.as<ReduceInfo>().op;
    const int axis = static_cast<int>(node.as<ReduceInfo>().axes.at(0));
    const Layout& layout = layout_of(node[1]);
    const Node source = storage_.of(node[1]);
    const Node result = storage_.of(node[0]);
    std::vector<Nodes> parts(result.as<StorageInfo>().size);
    for (int slot = 0; slot < layout.slot_count(); slot += source.lanes()) {
      Ints at{layout.coordinate(0, slot, 0), layout.coordinate(1, slot, 0)};
      at[axis] = 0;
      parts.at(layout_of(node[0]).slot_of(at) / result.lanes()).push_back(load(address(source, slot / source.lanes())));
    }
    Nodes values;
    for (Nodes& part : parts) {
      const Node value = combine(op, std::move(part));
      values.push_back(value.lanes() > result.lanes() ? across_lanes(op, value) : value);
    }

    // Each bit of the thread number tells lanes of one result apart, or subgroups of one result, or results.
    Node lane = index(0);
    Node subgroup = index(0);
    Node owner = index(0);
    int subgroups = 1;
    int owners = 1;
    for (int bit = 1; bit < layout.thread_count(); bit *= 2) {
      const Node set = context_.thread / bit % 2;
      if (layout.coordinate(axis, 0, bit) == 0) {
        owner = owner + set * std::exchange(owners, 2 * owners);
      } else if (bit >= context_.target.subgroup) {
        subgroup = subgroup + set * std::exchange(subgroups, 2 * subgroups);
      } else {
        lane = lane + set * bit;
        for (Node& value : values)
          value = binary(op, value, Node(Op::Exchange, value.type(), {value}, std::int64_t{bit}));
      }
    }
    const Node barrier = statement(Op::Barrier, {}, Scope::Block);
    Nodes steps;
    if (subgroups > 1) {
      const Node room = storage_.local(result.dtype(), static_cast<std::int64_t>(values.size()) * owners * subgroups);
      Nodes stores;
      for (std::size_t i = 0; i < values.size(); ++i) {
        const auto place = [&](const Operand& from) {
          return address(room, (from + index(static_cast<std::int64_t>(i)) * subgroups) * owners + owner);
        };
        stores.push_back(store(place(subgroup), values[i], eq(lane, 0)));
        Nodes partial;
        for (int from = 0; from < subgroups; ++from) partial.push_back(load(place(from)));
        values[i] = combine(op, partial);
      }
      steps = {statement(Op::Group, stores), barrier};
    }
    for (std::size_t i = 0; i < values.size(); ++i) values[i] = store(address(result, i), values[i]);
    steps.push_back(statement(Op::Group, values));
    if (subgroups > 1 && repeated) steps.push_back(barrier);
    return block_of(steps);
  }

  static Node boxed(const Node& view, int rows, int columns, int swizzle) {
    return {Op::View, view.type(), view.sources(), ViewInfo{rows, columns, swizzle}};
  }

  static Node bulk(Op op, Nodes sources, const Node& origin, const Operand& row, int column, Argument argument = {}) {
    sources.insert(sources.end(), origin.sources().begin(), origin.sources().end());
    sources[sources.size() - 2] = sources[sources.size() - 2] + row;
    sources.back() = sources.back() + column;
    return statement(op, std::move(sources), std::move(argument));
  }

  /// A box for each panel. Blocks that share the tile copy a share of its rows each, to all of them.
  Node copy_in(const Node& node) {
    const auto& info = node[0].as<TileInfo>();
    const auto [sharers, first_column, columns] = info_of_copy(node);
    const int rows = info.rows / sharers;
    const int panel = info.layout.vector_width();
    const Node view = boxed(node[1], rows, panel, info.layout.swizzle);
    const Node first_row = context_.block % sharers * rows;
    Nodes copies;
    for (int column = 0; column < columns; column += panel) {
      const Node to = storage_.element(node[0], first_row, index(first_column + column));
      copies.push_back(bulk(Op::BulkLoad, {to, view, node[3]}, node[2], first_row, column, std::int64_t{sharers}));
    }
    return block_of(copies);
  }

  [[nodiscard]] Node by_one_lane(Nodes statements) const {
    return only_if(eq(context_.thread % context_.target.subgroup, 0), std::move(statements));
  }

  /// Each subgroup stages its own rows and copies them out by itself, in two buffers in turn, so none waits for
  /// another.
  Node copy_out(const Node& node) {
    const auto& info = node[0].as<TileInfo>();
    const DType dtype = node[0].dtype();
    const int row_bytes = info.columns * size_of(dtype);
    const int subgroups = info.layout.thread_count() / context_.target.subgroup;
    const int rows = info.rows / subgroups;
    if (!copies_) {
      copies_ = address(storage_.registers(DType::UInt32, 1), 0);
      staging_ = storage_.local(DType::UInt8, std::int64_t{2} * info.rows * widest_copy_, widest_copy_);
    }
    // Whatever its type, a subgroup's strip starts at the same byte, so only its own earlier copies can be in the way.
    const Node room = storage_.alias(staging_, dtype, row_bytes);
    const Node subgroup = context_.thread / context_.target.subgroup % subgroups;
    const Node start =
        (cast(load(copies_) % 2, DType::Index) * subgroups + subgroup) * (rows * widest_copy_ / size_of(dtype));
    const Node stage = tile::make_map(info.layout, [&](const Node& r, const Node& c) {
      return store(address(room, start + r % rows * info.columns + c), tile::read(node[0], r, c));
    });
    const Node copy = bulk(Op::BulkStore, {address(room, start), boxed(node[1], rows, info.columns, row_bytes)},
                           node[2], subgroup * rows, 0);
    const Node together = statement(Op::Barrier, {}, Scope::Subgroup);
    return block_of({by_one_lane({statement(Op::BulkWait, {}, std::int64_t{1})}), together, lower_map(stage, context_),
                     statement(Op::ProxyFence), together, by_one_lane({copy}), store(copies_, load(copies_) + 1)});
  }

  Node multiply(const Node& node) {
    const auto& whole = node.as<MmaInfo>();
    const auto row = std::ranges::find(context_.target.matrix, whole.instruction, &MatrixRow::name);
    if (row == context_.target.matrix.end())
      fail<InternalError>("{} has no instruction {}", context_.target.name, whole.instruction);
    const auto panel_of = [](const Node& tile) { return tile.as<TileInfo>().rows * layout_of(tile).vector_width(); };
    const auto operand = [&](const Node& tile, bool transposed, const Node& first, int k) {
      return transposed ? storage_.element(tile, index(k), first) : storage_.element(tile, first, index(k));
    };
    const Node accumulator = storage_.of(node[0]);
    const Node a = storage_.of(node[1]);
    const bool a_in_registers = a.is(Op::Register);
    MmaInfo one = whole;
    one.m = row->m;
    one.k = row->k;
    one.a_panel = a_in_registers ? 0 : panel_of(node[1]);
    one.b_panel = panel_of(node[2]);
    const Node first_row = context_.thread / row->threads % (whole.m / row->m) * row->m;

    Nodes steps{statement(Op::MmaFence, a_in_registers ? Nodes{accumulator, a} : Nodes{accumulator})};
    for (int k = 0; k < whole.k; k += row->k) {
      const Node a_address = a_in_registers ? address(a, layout_of(node[1]).slot_of({0, k}) / a.lanes())
                                            : operand(node[1], whole.a_transposed, first_row, k);
      const Node b_address = operand(node[2], whole.b_transposed, index(0), k);
      steps.push_back(statement(
          Op::MmaIssue, {address(accumulator, 0), a_address, b_address, k == 0 ? node[3] : boolean(true)}, one));
    }
    steps.push_back(statement(Op::MmaCommit));
    return block_of(steps);
  }

  const Context& context_;
  Storage& storage_;
  Fragments fragments_;
  Fetch fetch_;       ///< What is left of the fetch in progress.
  int branches_ = 0;  ///< The loops and branches around the statement, and around that fetch.
  int fetch_branches_ = 0;
  Node copies_;  ///< The address of the count of copies out.
  Node staging_;
  int widest_copy_ = 0;  ///< The bytes of a row of the widest.
};

}  // namespace

Node lower_tiles(const Node& body, const Context& context) {
  TileLowering lowering(body, context);
  return lowering.enclose(lowering.lower(body, false));
}

}  // namespace pellucid::lower

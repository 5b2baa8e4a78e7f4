#include "lower/prefetch.h"

#include <algorithm>

#include "base/fail.h"
#include "pellucid/ir/build.h"

namespace pellucid::lower {
namespace {

using namespace ir;

Node block_barrier() { return statement(Op::Barrier, {}, Scope::Block); }

bool loads_param(const Node& node) { return node.is(Op::Load) && node[0][0].is(Op::Param); }

Node at_stage(const Node& body, const Node& ring, const Node& stage) {
  return transform(body, [&](const Node& node, Nodes sources) {
    if (node.is(Op::Tile) && sources == Nodes{ring}) sources.push_back(stage);
    return node.with_sources(std::move(sources));
  });
}

/// A Produce for another step. Past the last step it reads nothing, which needs no branch in the loop.
Node produce_for(const Node& produce, const Node& variable, const Node& step) {
  const Node exists = lt(step, variable[0]);
  const auto visit = [&](const Node& node, Nodes sources) {
    if (node == variable) return step;
    if (loads_param(node) && node.size() == 1) return load(sources[0], exists);
    if (loads_param(node) || node.is(Op::CheckIndex)) sources[2] = sources[2] & exists;
    return node.with_sources(std::move(sources));
  };
  return at_stage(transform(produce, visit), produce[0], step % produce[0].as<RingInfo>().depth);
}

/// The one Produce among a loop's own statements, if its ring has several stages and is consumed and released there.
Node pipelined_in(const Node& loop) {
  const Nodes& statements = loop[1].sources();
  const auto found = std::ranges::find(statements, Op::Produce, &Node::op);
  if (!loop[1].is(Op::Block) || found == statements.end() || find_all(loop, Op::Produce).size() != 1) return {};
  const auto once = [&](Op op) { return std::ranges::count(statements, statement(op, {(*found)[0]})) == 1; };
  return (*found)[0].as<RingInfo>().depth > 1 && once(Op::Consume) && once(Op::Release) ? *found : Node();
}

Node stagger(const Node& loop, const Node& produce, const Target& target) {
  const Node& step = loop[0];
  const Node& ring = produce[0];
  const int ahead = ring.as<RingInfo>().depth - 1;
  const auto await = [&](std::int64_t running) {
    return target.async_copies ? block_of({statement(Op::AsyncWait, {}, running), block_barrier()}) : block_barrier();
  };
  const bool in_place = std::ranges::any_of(find_all(produce, Op::Store), [](const Node& access) {
    return access[0].is(Op::Element) && access[0][0].size() == 0 && access[0][0].as<TileInfo>().space == Space::Shared;
  });
  if (in_place && (target.async_copies || ahead > 1))
    fail<InternalError>("a tile outside its ring can only be fetched one step ahead, through registers");
  Nodes whole;
  for (int first = 0; first < ahead; ++first)
    whole.insert(whole.end(), {produce_for(produce, step, index(first)), statement(Op::Release, {ring})});
  Nodes body;
  for (const Node& inner : loop[1].sources()) {
    if (inner == statement(Op::Consume, {ring})) {
      // The barrier also says that the stage of the step before is free.
      body.insert(body.end(), {await(ahead - 1), produce_for(produce, step, step + ahead)});
    } else if (inner != produce) {
      if (in_place && inner == statement(Op::Release, {ring})) body.push_back(block_barrier());
      body.push_back(at_stage(inner, ring, step % (ahead + 1)));
    }
  }
  whole.insert(whole.end(), {loop.with_sources({step, block_of(body)}), await(0)});
  return block_of(whole);
}

/// The AsyncCopy that does what a store does, or null.
Node as_copy(const Node& access) {
  const Node& value = access[1];
  const std::int64_t bytes = std::int64_t{value.lanes()} * size_of(value.dtype());
  if (access.size() > 2 || !loads_param(value) || bytes < 4) return {};
  const auto is_zero = [](const Node& x) { return x == constant(x.dtype(), 0); };
  const bool zeros = value.size() == 1 || is_zero(value[1]) ||
                     (value[1].is(Op::Vector) && std::ranges::all_of(value[1].sources(), is_zero));
  return zeros ? statement(Op::AsyncCopy, {access[0], value[0], gate_of(value)}, bytes) : Node();
}

}  // namespace

Node run_ahead(const Node& grid, const Target& target) {
  NodeSet staggered;
  const Node ahead = transform(grid, [&](const Node& node, Nodes sources) {
    Node rebuilt = node.with_sources(std::move(sources));
    const Node produce = node.is(Op::For) ? pipelined_in(rebuilt) : Node();
    return produce && staggered.insert(produce[0]).second ? stagger(rebuilt, produce, target) : rebuilt;
  });
  return transform(ahead, [&](const Node& node, Nodes sources) {
    const bool plain = node.size() > 0 && !staggered.contains(node[0]);
    if (node.is(Op::Turn) || (plain && node.is(Op::Produce))) return sources.back();
    if (plain && (node.is(Op::Consume) || node.is(Op::Release))) return block_barrier();
    return node.with_sources(std::move(sources));
  });
}

Fetch split_fetch(const Node& body, Storage& storage, const Target& target) {
  Fetch fetch;
  NodeMap<Node> held;
  const auto hold = [&](const Node& node, Nodes sources) {
    if (!loads_param(node)) return node.with_sources(std::move(sources));
    Node& place = held[node];
    if (!place) {
      place = address(storage.registers(node.type(), 1), 0);
      fetch.start.push_back(store(place, node));
    }
    return load(place);
  };
  for (const Node& access : find_all(body, Op::Store)) {
    if (const Node copy = target.async_copies && access[0][0].is(Op::Local) ? as_copy(access) : Node()) {
      fetch.copies.push_back(copy);
    } else {
      fetch.end.push_back(transform(access, hold, [](const Node& node) { return !loads_param(node); }));
    }
  }
  return fetch;
}

}  // namespace pellucid::lower

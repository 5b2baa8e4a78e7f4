#include "schedule/merge.h"

#include <algorithm>

#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "schedule/fuse.h"
#include "schedule/tally.h"
#include "symbolic/coordinates.h"
#include "tile/axes.h"
#include "tile/chain.h"
#include "tile/contraction.h"
#include "tile/rows.h"

namespace pellucid::schedule {
namespace {

using namespace ir;
using Kind = Outline::Kind;

/// A reduction over fewer elements than this costs little, however few blocks it has.
constexpr std::int64_t kShortRows = 1 << 16;

const Node& buffer_of(const Node& access) { return access[0][0]; }
const Node& offset_of(const Node& access) { return access[0][1]; }

std::int64_t bytes_of(const Node& buffer) { return typical(buffer.shape()[0]) * size_of(buffer.dtype()); }

std::int64_t bytes_read(const Node& kernel) {
  std::int64_t bytes = 0;
  for (const Node& buffer : find_all(kernel, Op::Param)) bytes += bytes_of(buffer);
  return bytes;
}

Node store_to(const Node& group, const Node& buffer) {
  const auto found = std::ranges::find(group.sources(), buffer, buffer_of);
  return found == group.sources().end() ? Node() : *found;
}

Node gated(const Node& group, const Node& gate) {
  Nodes stores;
  for (const Node& each : group.sources()) stores.push_back(store(each[0], each[1], simplify(gate_of(each) & gate)));
  return statement(Op::Group, stores);
}

bool starts_with(const Nodes& whole, const Nodes& part) {
  return part.size() <= whole.size() && std::equal(part.begin(), part.end(), whole.begin());
}

bool agree(const Nodes& a, const Nodes& b) { return starts_with(a, b) || starts_with(b, a); }

/// A kernel that lacks the ranges of the columns stores at the first column only.
std::optional<Aligned> align_rows(Aligned both, const Outline& a, const Outline& b, const Target& target) {
  const RangeSet reduced = a.reduced | b.reduced;
  if (!agree(a.ranges, b.ranges) || (a.reduced != 0 && b.reduced != 0 && a.reduced != b.reduced)) return std::nullopt;
  const bool first_is_short = a.kept.size() < b.kept.size();
  both.kept = first_is_short ? b.kept : a.kept;
  Nodes rows = both.kept;
  std::erase_if(rows, [&](const Node& range) { return (reduced & bit_of(range)) != 0; });
  const bool spreads_wide = (first_is_short ? b : a).kind == Kind::Map || a.kind != b.kind;
  if (spreads_wide && rows.size() < both.kept.size() && typical(product(extents_of(rows))) < target.processors &&
      typical(product(extents_of(both.kept))) > kShortRows) {
    return std::nullopt;
  }
  if (a.kept.size() == b.kept.size()) return both;

  const Nodes columns(both.kept.begin() + std::ssize(first_is_short ? a.kept : b.kept), both.kept.end());
  if (bits_of(columns) != reduced || product(extents_of(columns)).min() < 1) return std::nullopt;
  Node gate = boolean(true);
  for (const Node& column : columns) gate = gate & eq(column, 0);
  Node& group = first_is_short ? both.first : both.second;
  group = gated(group, gate);
  return both;
}

/// The kernels of an attention's statistics have a width of one.
std::optional<Aligned> align_streams(Aligned both, Outline a, Outline b) {
  if (a.kept.size() != b.kept.size()) return std::nullopt;
  const std::size_t last = a.kept.size() - 1;
  const Node width = is_constant(a.kept[last][0], 1) ? b.kept[last] : a.kept[last];
  for (const auto& [outline, group] : {std::pair(&a, &both.first), std::pair(&b, &both.second)}) {
    Node& own = outline->ranges[last];
    if (own == width || !is_constant(own[0], 1) || outline->kind != Kind::Attention) continue;
    *group = gated(substitute(*group, {{own, index(0)}}), eq(width, 0));
    own = width;
  }
  if (!agree(a.ranges, b.ranges)) return std::nullopt;
  both.kept.assign(a.ranges.begin(), a.ranges.begin() + std::ssize(a.kept));
  return both;
}

/// Runs an elementwise kernel at the elements that the first one stores, whatever shape each of them gives those.
std::optional<Aligned> align_epilogue(Aligned both, const Outline& a, const Outline& b) {
  const Nodes extents = extents_of(b.kept);
  const Node in_order = simplify(flatten(b.kept, extents));
  for (const Node& access : find_all(both.second, Op::Load)) {
    const Node source = store_to(both.first, buffer_of(access));
    if (!source || offset_of(access) != in_order) continue;
    Nodes covered = a.kept;
    std::erase_if(covered, [&](const Node& range) { return !depends_on(source[0], range); });
    const Node& elements = buffer_of(access).shape()[0];
    if (product(extents_of(covered)) != elements || product(extents) != elements) return std::nullopt;
    // Stores in another order would take the vectors, or the copy engine, from a kernel that has them.
    const bool one_for_each_row = a.kind == Kind::Rows && (source[0].ranges() & a.reduced) == 0;
    const auto follows = [&](const Node& other) { return offset_of(other) == in_order; };
    if (!one_for_each_row && !std::ranges::all_of(both.second.sources(), follows)) return std::nullopt;

    Nodes sizes;
    for (const Node& extent : extents) sizes.push_back(simplify(maximum(extent, 1)));
    const Nodes coordinates = unflatten(offset_of(source), sizes);
    NodeMap<Node> renaming;
    for (std::size_t i = 0; i < b.kept.size(); ++i) renaming.emplace(b.kept[i], coordinates[i]);
    for (const Node& place : find_all(both.second, Op::Index)) {
      if (place[1] == in_order) renaming.emplace(place, address(place[0], offset_of(source)));
    }
    both.second = gated(simplify(substitute(both.second, renaming)), gate_of(source));
    both.kept = a.kept;
    return both;
  }
  return std::nullopt;
}

/// `second` with the values that `first` stores in place of its loads of them, or null if it needs other elements.
Node forwarded(const Aligned& both, bool same_gates) {
  bool possible = true;
  const Node result = transform(both.second, [&](const Node& node, Nodes sources) {
    const Node source = node.is(Op::Load) || node.is(Op::Store) ? store_to(both.first, buffer_of(node)) : Node();
    if (!source) return node.with_sources(std::move(sources));
    possible = possible && node.is(Op::Load) && sources[0] == source[0] &&
               (!same_gates || gate_of(source) == gate_of(both.second[0]));
    if (!possible) return node;
    return sources.size() > 1 ? where(sources[2], source[1], sources[1]) : source[1];
  });
  return possible ? result : Node();
}

/// Whether each point of a kernel reads of a buffer only the element that it alone writes.
bool is_private(const Nodes& loads, const Node& buffer, const Node& written) {
  return std::ranges::all_of(loads, [&](const Node& access) {
    return buffer_of(access) != buffer || (offset_of(access) == offset_of(written) && written.size() == 2);
  });
}

int operations_of(const Node& group) {
  return static_cast<int>(std::ranges::count_if(toposort(group), [](const Node& node) {
    return is_arithmetic(node.op()) && !node.is(Op::Cast) && node[0].dtype() != DType::Index;
  }));
}

/// Whether a store needs an attention's output and its statistics, which a kernel holds apart. Heads of size 1 give
/// them one shape.
bool mixes_statistics(const Node& store) {
  const Nodes epilogue = toposort(store, [](const Node& node) { return !node.is(Op::Reduce) && !node.is(Op::Attend); });
  return std::ranges::count(epilogue, Op::Attend, &Node::op) != 0 &&
         std::ranges::count(epilogue, Op::Reduce, &Node::op) != 0;
}

/// Whether the family of `host` can take the merged stores.
bool suits(const Outline& host, const Node& group) {
  if (operations_of(group) > kMaxKernelSize) return false;
  const Nodes sums = find_all(group, Op::Reduce);
  if (host.kind == Kind::Chain) {
    const auto is_mix = [&](const Node& sum) { return sum[1] == host.ranges[host.kept.size()]; };
    const auto mixes = std::ranges::count_if(sums, is_mix);
    return mixes <= (host.kept.back()[0].max() <= tile::kMaxSharedWidth ? 2 : 1) && std::ssize(sums) - mixes <= 2;
  }
  if (host.kind == Kind::Attention) {
    const Nodes outputs = find_all(group, Op::Attend);
    NodeSet scores;
    for (const Node& output : outputs) scores.insert(output[0]);
    for (const Node& sum : sums) {
      if (sum.as<ReduceInfo>().op == Op::Max) scores.insert(sum[0]);
    }
    return outputs.size() <= 1 && scores.size() == 1 && std::ranges::none_of(group.sources(), mixes_statistics);
  }
  if (host.kind != Kind::Product) return true;
  // A product's few threads cannot hide the wait for much more than its operands.
  const Nodes epilogue = toposort(group, [](const Node& node) { return !node.is(Op::Reduce); });
  const auto is_whole = [&](const Node& node) { return node.is(Op::Load) && node.ranges() == group.ranges(); };
  return group.size() <= 2 && std::ranges::count_if(epilogue, is_whole) <= 2;
}

Gain gain_of(const Aligned& both) {
  const Nodes own = find_all(both.first, Op::Load);
  const std::int64_t least = std::min(bytes_read(both.first), bytes_read(both.second));
  std::int64_t shared = 0;
  for (const Node& access : find_all(both.second, Op::Load)) {
    if (store_to(both.first, buffer_of(access))) return Gain::Stores;
    if (std::ranges::count(own, access) != 0) shared += bytes_of(buffer_of(access));
  }
  return shared > 0 && 8 * shared >= least ? Gain::Loads : Gain::Launch;
}

std::optional<Merged> join(const Node& name_from, const Outline& host, const std::optional<Aligned>& both) {
  if (!both) return std::nullopt;
  const Node second = forwarded(*both, host.kind == Kind::Attention);
  if (!second) return std::nullopt;
  Nodes stores = both->first.sources();
  stores.insert(stores.end(), second.sources().begin(), second.sources().end());
  const Node group = simplify(statement(Op::Group, stores));
  const Nodes loads = find_all(group, Op::Load);
  const auto is_safe = [&](const Node& written) { return is_private(loads, buffer_of(written), written); };
  if (!std::ranges::all_of(group.sources(), is_safe) || !suits(host, group)) return std::nullopt;
  Nodes sources{group};
  sources.insert(sources.end(), both->kept.begin(), both->kept.end());
  return Merged{name_from.with_sources(sources), gain_of(*both)};
}

}  // namespace

Outline outline_of(const Node& kernel) {
  if (!kernel.is(Op::Kernel)) return {};
  Outline outline{.kept = {kernel.sources().begin() + 1, kernel.sources().end()}};
  Nodes reductions;
  for (const Node& node : toposort(kernel)) {
    if (node.is(Op::Scan) || node.is(Op::Sort)) return {};
    if (node.is(Op::Range)) outline.ranges.push_back(node);
    if (node.is(Op::Reduce)) outline.reduced |= bits_of({node.sources().begin() + 1, node.sources().end()});
    if (node.is(Op::Reduce) || node.is(Op::Attend)) reductions.push_back(node);
  }
  std::ranges::sort(outline.ranges, {}, &Node::number);
  const auto& name = kernel.as<std::string>();
  if (name == "fused") {
    const bool product = reductions.size() == 1 && tile::find_contraction(reductions[0], outline.kept, kernel[0]);
    outline.kind = product ? Kind::Product : reductions.empty() ? Kind::Map : Kind::Rows;
    outline.sums_columns =
        outline.kind == Kind::Rows && outline.kept.size() == 2 && (outline.reduced & bits_of(outline.kept)) == 0 &&
        tile::contiguous_bytes(kernel, outline.kept[1]) > tile::contiguous_bytes(kernel, outline.ranges.back());
  } else if (name == tile::kTallied) {
    outline.kind = Kind::Tallied;
  } else if (!reductions.empty() && (name == "attention" || name == "chain")) {
    outline.kind = name == "chain" ? Kind::Chain : Kind::Attention;
  }
  return outline;
}

std::optional<Merged> merge(const Node& first, const Node& second, const Target& target) {
  const Outline a = outline_of(first);
  const Outline b = outline_of(second);
  if (a.kind == Kind::Fixed || b.kind == Kind::Fixed) return std::nullopt;
  const Aligned both{first[0], second[0]};
  const auto tallied = [&]() -> std::optional<Merged> {
    const Node named = statement(Op::Kernel, first.sources(), std::string(tile::kTallied));
    const std::optional<Merged> joined = join(named, a, align_tallies(both, a, b, target));
    return joined && joined->gain != Gain::Launch ? std::optional(Merged{joined->kernel, Gain::Tally}) : std::nullopt;
  };
  if (a.kind == Kind::Tallied || b.kind == Kind::Tallied) return tallied();
  std::optional<Merged> merged;
  if (a.kind <= Kind::Rows && b.kind <= Kind::Rows) {
    merged = join(first, a, align_rows(both, a, b, target));
  } else if (a.kind == b.kind && a.kind != Kind::Product) {
    merged = join(first, a, align_streams(both, a, b));
    // Only the statistics' own epilogues read each other. Nothing that is streamed may come from this launch.
    if (merged && a.kind == Kind::Chain && merged->gain != Gain::Loads) merged.reset();
  }
  if (!merged && b.kind == Kind::Map) merged = join(first, a, align_epilogue(both, a, b));
  return merged ? merged : tallied();
}

bool may_share(const Node& kernel, const Node& input, const Node& output) {
  const Node written = store_to(kernel[0], output);
  return input.dtype() == output.dtype() && input.shape() == output.shape() && written &&
         is_private(find_all(kernel, Op::Load), input, written);
}

}  // namespace pellucid::schedule

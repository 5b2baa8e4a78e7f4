#include "ir/custom.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"

namespace pellucid::ir {
namespace {

std::string scalar_name(std::size_t number) { return fmt::format("scalar {}", number); }

}  // namespace

Node make_custom(const CustomKernel& kernel, const std::vector<std::pair<Node, Node>>& scalars, const Nodes& tensors) {
  NodeMap<Node> renamed;
  Nodes values;
  for (const Node& symbol : find_all(kernel.grid, Op::Symbol)) {
    SymbolInfo info = symbol.as<SymbolInfo>();
    info.name = scalar_name(values.size());
    renamed.emplace(symbol, Node(Op::Symbol, symbol.type(), {}, info));
    const auto given = std::ranges::find(scalars, symbol, &std::pair<Node, Node>::first);
    values.push_back(given != scalars.end() ? given->second : symbol);
  }
  const Node grid = substitute(kernel.grid, renamed);
  Nodes sources{tuple(std::move(values))};
  sources.insert(sources.end(), tensors.begin(), tensors.end());
  return statement(Op::Custom, std::move(sources),
                   to_text(grid.with_sources({grid[0], grid[1], index(kernel.subgroup)})));
}

CustomKernel kernel_of(const Node& custom) {
  const Node parsed = parse_node(custom.as<std::string>());
  if (!parsed.is(Op::Grid) || parsed.size() != 3 || !integer_of(parsed[2]))
    fail<ValueError>("a custom kernel is a grid with a body, a number of blocks and the width of its subgroups");
  NodeMap<Node> values;
  for (const Node& symbol : find_all(parsed, Op::Symbol)) {
    for (std::size_t i = 0; i < custom[0].size(); ++i) {
      if (symbol.as<SymbolInfo>().name == scalar_name(i)) values.emplace(symbol, custom[0][i]);
    }
  }
  return {substitute(parsed.with_sources({parsed[0], parsed[1]}), values), static_cast<int>(parsed[2].number())};
}

std::vector<int> written_slots(const Node& grid) {
  std::set<int> slots;
  for (const Node& node : toposort(grid)) {
    const bool writes = node.is(Op::Store) || node.is(Op::Atomic) || node.is(Op::FragmentStore);
    if (writes && node[0][0].is(Op::Param)) slots.insert(static_cast<int>(node[0][0].number()));
  }
  return {slots.begin(), slots.end()};
}

Node output_of(const Node& custom, int slot) {
  return {Op::Output, custom[slot + 1].type(), {custom}, std::int64_t{slot}};
}

std::int64_t local_bytes_of(const Node& root) {
  std::int64_t end = 0;
  for (const Node& local : find_all(root, Op::Local)) {
    const auto& info = local.as<StorageInfo>();
    end = std::max(end, info.offset + info.size * size_of(local.dtype()) * local.lanes());
  }
  return end;
}

Node old_value_of(const Node& tensor) {
  if (tensor.is(Op::Output)) return tensor[0][tensor.number() + 1];
  return tensor.is(Op::Update) || tensor.is(Op::Scatter) ? tensor[0] : Node();
}

}  // namespace pellucid::ir

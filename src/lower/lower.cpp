#include "lower/lower.h"

#include <fmt/core.h>

#include <algorithm>

#include "ir/custom.h"
#include "lower/linearize.h"
#include "lower/math.h"
#include "lower/pipeline.h"
#include "lower/tiles.h"
#include "lower/widths.h"
#include "pellucid/symbolic/simplify.h"

namespace pellucid::lower {

using namespace ir;

namespace {

RuleSet missing_conversions(const Target& target) {
  std::vector<Rule> rules = half_conversion_rules().rules();
  if (has_feature(target, "f16c")) std::erase_if(rules, [](const Rule& rule) { return rule.name == "widen-float16"; });
  return RuleSet(std::move(rules));
}

}  // namespace

Program lower(const Node& grid, const Nodes& buffers, const Target& target, const Observer& after_pass) {
  const auto pass = [&](std::string_view name, Node result) {
    if (after_pass) after_pass(name, result);
    return result;
  };
  RuleSet math = half_route_rules() + (target.math_library ? approximation_rules() : polynomial_rules());
  if (std::ranges::count(target.missing_types, DType::Float64) != 0) math = single_route_rules() + math;
  if (!target.half_conversions) math = math + missing_conversions(target);

  Storage storage(target);
  Rewriter simplify(simplify_rules());
  const Node pipelined = pass("pipeline", pipeline(pass("math", rewrite(grid, math)), storage, target));
  const auto& info = pipelined.as<GridInfo>();
  const Context context{target, storage, simplify, Node(Op::Launch, DType::Index, {grid[1]}, LaunchAxis::Block),
                        thread_number(info.threads)};
  const Node per_thread = pass("threads", simplify(lower_tiles(pipelined[0], context)));
  const Node body = pass("widths", choose_widths(per_thread, target));

  Program program{.name = info.name,
                  .instructions = linearize(body, target),
                  .buffers = buffers,
                  .blocks = grid[1],
                  .threads = info.threads,
                  .cluster = info.cluster,
                  .local_bytes = std::max(storage.local_bytes(), local_bytes_of(grid))};
  std::uint64_t digest = grid.hash();
  for (const char letter : target.name) digest = digest * 31 + letter;
  for (const Node& node : program.instructions) {
    if (node.is(Op::Symbol)) program.scalars.push_back(node);
    if (node.is(Op::View)) program.views.push_back(node);
    digest = digest * 0x100000001b3 + node.hash();
  }
  program.name += fmt::format("_{:012x}", digest >> 16);
  return program;
}

}  // namespace pellucid::lower

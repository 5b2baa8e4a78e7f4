#include "pellucid/ir/op.h"

#include <algorithm>
#include <array>

namespace pellucid::ir {
namespace {

// clang-format off
constexpr auto kNames = std::to_array<std::string_view>({
    "const", "symbol", "bind", "tuple", "buffer", "param", "neg", "floor", "sqrt", "exp", "exp2", "log", "sin",
    "cos", "tanh", "erf", "add", "sub", "mul", "div", "floor_div", "mod", "pow", "max", "min", "and", "or", "xor",
    "shl", "shr", "lt", "le", "eq", "fma", "where", "cast", "narrow", "bitcast", "iota", "reshape", "expand",
    "after",
    "permute", "slice", "concat", "gather", "update", "scatter", "call",
    "custom", "output", "device", "copy", "shard", "all_reduce",
    "all_gather", "reduce_scatter", "broadcast",
    "reduce", "scan", "sort", "attend", "range", "index", "load", "store", "check_index", "group", "kernel", "grid",
    "launch", "block", "for", "if", "tile", "element", "map", "fold", "view", "copy_in", "copy_out", "mma",
    "unpack", "ring",
    "produce", "consume", "release", "turn", "end", "else", "end_if", "local", "register", "vector", "extract",
    "shuffle", "exchange", "from_lane", "atomic",
    "barrier", "prefetch",
    "fragment", "fragment_fill", "fragment_load", "fragment_store", "fragment_mma", "load_matrices", "async_copy",
    "async_commit", "async_wait",
    "signal_init", "signal_arrive", "signal_expect", "signal_wait", "team_sync",
    "team_arrive", "bulk_load", "bulk_store", "bulk_wait", "proxy_fence", "mma_fence", "mma_issue", "mma_commit",
    "mma_wait", "set_registers",
});
// clang-format on
static_assert(kNames.size() == kOpCount);

}  // namespace

std::string_view name_of(Op op) { return kNames.at(static_cast<std::size_t>(op)); }

std::optional<Op> op_named(std::string_view name) {
  const auto* found = std::ranges::find(kNames, name);
  if (found == kNames.end()) return std::nullopt;
  return static_cast<Op>(found - kNames.begin());
}

}  // namespace pellucid::ir

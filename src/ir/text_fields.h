#pragma once

#include <array>
#include <string_view>
#include <variant>

#include "pellucid/ir/argument.h"

/// The names that arguments have in the text form. The printer and the parser both read them from here.
namespace pellucid::ir::text {

inline constexpr std::string_view kVersion = "1";

/// The word that opens each alternative of Argument. The first few are told apart by their spelling.
inline constexpr auto kTags =
    std::to_array<std::string_view>({"", "", "", "", "", "accuracy", "axis", "scope", "symbol", "buffer", "reduce",
                                     "grid", "tile", "layout", "view", "ring", "mma", "storage", "fragment"});
static_assert(kTags.size() == std::variant_size_v<Argument>);

constexpr auto words(Accuracy) { return std::to_array<std::string_view>({"half"}); }
constexpr auto words(LaunchAxis) { return std::to_array<std::string_view>({"block", "thread"}); }
constexpr auto words(Scope) { return std::to_array<std::string_view>({"subgroup", "block", "cluster"}); }
constexpr auto words(Space) { return std::to_array<std::string_view>({"registers", "shared", "fragments"}); }
constexpr auto words(FragmentUse) { return std::to_array<std::string_view>({"a", "b", "accumulator"}); }
constexpr auto words(bool) { return std::to_array<std::string_view>({"false", "true"}); }

template <class T>
concept Worded = (std::is_enum_v<T> && !std::is_same_v<T, Op>) || std::is_same_v<T, bool>;

void fields(SymbolInfo& x, auto& field) {
  field("name", x.name);
  field("min", x.min);
  field("max", x.max);
  field("multiple_of", x.multiple_of);
}

void fields(BufferInfo& x, auto& field) {
  field("id", x.id);
  field("device", x.device);
}

void fields(ReduceInfo& x, auto& field) {
  field("op", x.op);
  field("axes", x.axes);
}

void fields(GridInfo& x, auto& field) {
  field("name", x.name);
  field("threads", x.threads);
  field("cluster", x.cluster);
}

void fields(Layout& x, auto& field) {
  field("slots", x.slots);
  field("threads", x.threads);
  field("swizzle", x.swizzle);
}

void fields(TileInfo& x, auto& field) {
  field("id", x.id);
  field("space", x.space);
  field("rows", x.rows);
  field("columns", x.columns);
  fields(x.layout, field);
}

void fields(ViewInfo& x, auto& field) {
  field("box_rows", x.box_rows);
  field("box_columns", x.box_columns);
  field("swizzle", x.swizzle);
}

void fields(RingInfo& x, auto& field) {
  field("id", x.id);
  field("depth", x.depth);
}

void fields(MmaInfo& x, auto& field) {
  field("instruction", x.instruction);
  field("m", x.m);
  field("n", x.n);
  field("k", x.k);
  field("a_transposed", x.a_transposed);
  field("b_transposed", x.b_transposed);
  field("a_panel", x.a_panel);
  field("b_panel", x.b_panel);
}

void fields(FragmentInfo& x, auto& field) {
  field("id", x.id);
  field("use", x.use);
  field("rows", x.rows);
  field("columns", x.columns);
}

void fields(StorageInfo& x, auto& field) {
  field("id", x.id);
  field("size", x.size);
  field("offset", x.offset);
}

}  // namespace pellucid::ir::text

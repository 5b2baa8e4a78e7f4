#pragma once

#include <string>
#include <string_view>

#include "pellucid/ir/program.h"

/// The text form of every stage. docs/ir.md has its grammar.
namespace pellucid::ir {

/// A graph with one line for each node, after its sources. The last line is the root.
std::string to_text(const Node& root);
/// A program's instructions in order, indented by scope.
std::string to_text(const Program& program);

/// The inverses of `to_text`. They throw ValueError, with the line and column, for text that does not parse.
Node parse_node(std::string_view text);
Program parse_program(std::string_view text);

/// One line for a message: the node as a nested expression, with whatever lies deeper than `depth` left out.
std::string summary(const Node& node, int depth = 3);

/// Such as "float32" or "bfloat16x8".
std::string name_of(Type type);

}  // namespace pellucid::ir

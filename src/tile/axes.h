#pragma once

#include "pellucid/target/target.h"
#include "tile/builder.h"

/// What the families do to a kernel's ranges before they tile them.
namespace pellucid::tile {

/// Joins neighbouring ranges wherever that leaves no new division in `judged`, and rewrites both expressions to suit.
Nodes coalesce(const Nodes& ranges, Node& judged, Node& other);

/// Joins ranges into one, whatever that costs. With no ranges, makes one of extent 1 with the id `spare`.
Node join(const Nodes& ranges, int spare, Node& expression, Node& other);

/// A scalar that stands for a value which a family computes apart, such as a reduction.
Node stand_in(int number, DType dtype);
bool is_stand_in(const Node& node);

/// The Loads and Stores of an expression.
Nodes accesses_of(const Node& expression);

/// Whether neighbouring values of `range` access neighbouring elements.
bool is_contiguous(const Node& access, const Node& range);

/// Whether it is a Load without a gate that runs along `column` and differs with `row`, and can start before the
/// stand-ins and any other load are known.
bool is_matrix_load(const Node& access, const Node& row, const Node& column);

/// About how many bytes of buffers the expression reads or writes contiguously along `range`.
double contiguous_bytes(const Node& expression, const Node& range);

/// How many elements along `range` to access at once.
int vector_width(const Node& expression, const Node& range, const Target& target);

/// Whether an expression holds a Load or a CheckIndex, which counts since only a Map can report it.
bool reads_memory(const Node& expression);

/// acc op value, as one Fma where that is a float product added on.
Node accumulate(ir::Op op, const Node& accumulator, const Node& value);

/// A kernel's name: what it does, and those of its extents that are known.
std::string kernel_name(std::string_view kind, const Nodes& ranges);

}  // namespace pellucid::tile

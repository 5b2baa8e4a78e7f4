#pragma once

#include <string>
#include <string_view>

#include "pellucid/ir/node.h"

/// Instructions of x86 that C's vector extensions cannot ask for, or that GCC does not find.
namespace pellucid::render {

/// The body of a function of the vectors `a`, `b` and `c` that does `operation` with one instruction where the compiler
/// has a builtin for it, and otherwise runs `portable`. Empty if there is no such instruction.
///
/// The operations are "convert", "floor", "sqrt", "pair_products", "add_pair_products", which adds those to `c`, and
/// "max" and "min", which give `b` if either is NaN. `result` is the name of the type that the function returns.
std::string x86_body(std::string_view operation, ir::Type from, DType to, std::string_view result,
                     std::string_view portable);

}  // namespace pellucid::render

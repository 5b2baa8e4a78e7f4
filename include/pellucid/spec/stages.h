#pragma once

#include "pellucid/ir/program.h"
#include "pellucid/spec/spec.h"

namespace pellucid::ir {

/// What holds at every stage. Each stage's spec is its own rules followed by these.
const Spec& shared_spec();

const Spec& tensor_spec();
const Spec& kernel_spec();
const Spec& tile_spec();
const Spec& program_spec();

/// Accepts what any stage accepts, and the forms that exist only between two passes.
const Spec& full_spec();

/// Holds a program's instructions against program_spec(), and checks what no single node shows: that loops and branches
/// nest, that every source is listed and in scope, and that Locals fit the block. Throws VerificationFailed.
void verify_program(const Program& program, std::string_view pass = {});

}  // namespace pellucid::ir

#pragma once

#include "pellucid/ir/op.h"

namespace pellucid::interp {

bool evaluates_tensor_op(ir::Op op);

}  // namespace pellucid::interp

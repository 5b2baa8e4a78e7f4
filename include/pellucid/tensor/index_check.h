#pragma once

#include "pellucid/tensor/tensor.h"

namespace pellucid {

/// One bool. If it is true, computing `results` meets no index out of range, so a host that has read it need not wait
/// for them to learn that. It holds nothing if they use no index, or one that is not quick to work out from integers
/// alone.
Tensor indices_fit(const Tensors& results);

}  // namespace pellucid

#pragma once

/// Tensor, and every function of tensors.

#include "pellucid/tensor/creation.h"
#include "pellucid/tensor/elementwise.h"
#include "pellucid/tensor/jit.h"
#include "pellucid/tensor/manipulation.h"
#include "pellucid/tensor/random.h"
#include "pellucid/tensor/reduction.h"
#include "pellucid/tensor/sorting.h"
#include "pellucid/tensor/tensor.h"

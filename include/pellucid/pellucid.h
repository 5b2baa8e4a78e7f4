#pragma once

/// Everything that a program needs to build and run models. The compiler's own headers are included one by one.

#include "pellucid/base/decisions.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/counters.h"
#include "pellucid/formats/npy.h"
#include "pellucid/formats/safetensors.h"
#include "pellucid/models/model.h"
#include "pellucid/nn/convolution.h"
#include "pellucid/nn/functions.h"
#include "pellucid/nn/layers.h"
#include "pellucid/nn/module.h"
#include "pellucid/nn/optim.h"
#include "pellucid/nn/training.h"
#include "pellucid/onnx/model.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/explain.h"
#include "pellucid/tensor/gradients.h"
#include "pellucid/tensor/names.h"
#include "pellucid/tensor/verify.h"

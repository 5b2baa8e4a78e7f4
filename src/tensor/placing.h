#pragma once

#include "tensor/cell.h"

namespace pellucid {

/// Where an op runs whose operands are on these devices: on a group, if the other is a member. Otherwise null.
Device* common_device(Device& a, Device& b);

}  // namespace pellucid

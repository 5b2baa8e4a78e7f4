#pragma once

#include "pellucid/rewrite/rewrite.h"

namespace pellucid::lower {

/// Reaches the 16-bit floats through float32 alone, which is all that hardware converts.
const ir::RuleSet& half_route_rules();

/// Rules that come before those on a target without float64.
const ir::RuleSet& single_route_rules();

/// Converts between float32 and the 16-bit floats with integer arithmetic.
const ir::RuleSet& half_conversion_rules();

/// Writes float32 exp, log, tanh and erf as polynomials without branches, so that they vectorise. Each is within
/// three units in the last place.
const ir::RuleSet& polynomial_rules();

/// Brings functions whose result is rounded to 16 bits down to the exp2 and tanh that hardware approximates.
const ir::RuleSet& approximation_rules();

}  // namespace pellucid::lower

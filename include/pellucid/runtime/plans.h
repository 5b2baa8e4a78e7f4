#pragma once

#include <map>
#include <string>

#include "pellucid/device/device.h"
#include "pellucid/target/numerics.h"

/// The plans that this process uses in place of the defaults, by kernel, device and numerics policy. tune() adds to
/// them, and so does the file that PELLUCID_PLANS names. Every executable follows a change from its next call on.
namespace pellucid {

/// Adds the plans of a file. Throws FileError, and changes nothing, if it is unreadable, damaged or of another version.
void pin_plans(const std::string& path);

/// Writes all plans, as write_text() does: a file is replaced whole or not at all.
void save_plans(const std::string& path);

/// Throws what save_plans() would, and writes nothing. Ask before a long search.
void check_plans_path(const std::string& path);

void clear_plans();

/// For CompileOptions::plans.
std::map<std::string, std::string> plans_for(const Device& device, const Numerics& numerics);
/// The same for a target that no device here has, from whichever machines with that target they were tuned on.
std::map<std::string, std::string> plans_for_target(const std::string& target, const Numerics& numerics);

}  // namespace pellucid

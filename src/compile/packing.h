#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "pellucid/compile/compile.h"

/// What compile() takes and gives, as bytes. Only the build that wrote them can read them.
namespace pellucid {

/// Equal exactly when compile() is given the same, apart from its graph.
std::string pack(const Target& target, const CompileOptions& options);

std::string pack(const ir::Node& outputs, const Compiled& compiled);

/// Nothing if the bytes are for another graph. Throws FileError if they end early or name what is not there.
std::optional<Compiled> unpack(const ir::Node& outputs, std::string_view bytes);

}  // namespace pellucid

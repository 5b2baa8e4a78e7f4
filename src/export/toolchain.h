#pragma once

#include <map>
#include <string>
#include <vector>

#include "pellucid/compile/compile.h"
#include "pellucid/device/device.h"

namespace pellucid::exporting {

struct SourceFile {
  std::string name;
  std::string text;
  std::vector<std::string> flags;  ///< Beyond those of every file. Only a name that ends in ".c" is compiled.
};

/// A target, with the plans that are pinned for it.
struct Machine {
  Target target;
  std::map<std::string, std::string> plans;
};

/// As the function's own device or this machine's processor describes the target, if it is theirs, since plans depend
/// on what they measure. Throws ValueError for one that cannot be exported to.
Machine machine_for(const std::string& name, const Device& own, const Numerics& numerics);

/// The kernels of one target as files for a C compiler.
struct KernelCode {
  std::vector<SourceFile> files;
  std::string declarations;
  std::string runs_here;            ///< The name of a function among the declarations, or "NULL" for a GPU.
  std::vector<std::string> fields;  ///< For each kernel, the `entry` and the `images` of its pel_kernel.
};

/// `prefix` starts the names of the files and of the symbols.
KernelCode kernel_code(const Compiled& compiled, const Target& target, const std::string& prefix);

/// The bytes of the shared library.
std::string build_library(const std::string& name, const std::vector<SourceFile>& files);
/// Does the same.
SourceFile makefile_for(const std::string& name, const std::vector<SourceFile>& files);

}  // namespace pellucid::exporting

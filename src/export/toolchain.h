#pragma once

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

/// The target as the device or this machine's processor describes it, if it is theirs, since plans depend on what they
/// measure. Throws ValueError for one that cannot be exported to.
Target export_target(const std::string& name, const Device& device);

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

#pragma once

#include <string>
#include <vector>

/// Finding the optional libraries that are opened at run time.
namespace pellucid {

/// The folder of the library or program that holds an address. Empty if it is not known.
std::string folder_of_symbol(const void* symbol);

/// The lib folders of the active virtual and conda environments, and of the one that holds the program.
std::vector<std::string> environment_folders();

/// Where pip puts packages: in those environments, and beside Pellucid's own Python package.
std::vector<std::string> site_folders();

/// Opens a library from the loader's own path, or else from the first folder that has it. Null if none does.
void* open_library(const std::string& name, const std::vector<std::string>& folders, int flags);

}  // namespace pellucid

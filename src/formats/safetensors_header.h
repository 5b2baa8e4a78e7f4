#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/file.h"
#include "pellucid/base/dtype.h"

namespace pellucid::formats {

struct StoredTensor {
  std::string name;
  std::optional<DType> dtype;  ///< Nothing for a type that Pellucid lacks, such as an 8-bit float.
  std::string type_name;
  std::vector<std::int64_t> shape;
  std::uint64_t offset = 0;  ///< From the start of the file.
  std::uint64_t bytes = 0;
};

struct SafetensorsHeader {
  std::vector<StoredTensor> tensors;  ///< In the order of their data.
  std::map<std::string, std::string> metadata;
};

/// Throws FileError unless the tensors have distinct names and fill the rest of the file exactly.
SafetensorsHeader read_safetensors_header(const File& file);

/// The bytes that come before the data. Takes each tensor's name, dtype, shape and size, and lays them end to end.
std::string write_safetensors_header(const SafetensorsHeader& header);

}  // namespace pellucid::formats

#pragma once

#include <map>
#include <memory>
#include <string>
#include <vector>

#include "pellucid/tensor/tensor.h"

namespace pellucid {

using Metadata = std::map<std::string, std::string>;

struct ReadOptions {
  /// Whether a device that works in the host's memory uses the file's pages where they lie. The file may then be
  /// deleted or replaced by renaming, as `save` does, but must not be overwritten while the tensors live.
  bool mmap = true;
  std::string device;
};

struct SaveOptions {
  Metadata metadata;
};

/// The checked headers of one or more safetensors files, whose tensors are read one at a time. Each tensor has a
/// mapping of its own, so dropping it gives its pages back.
class Checkpoint {
 public:
  /// Takes a safetensors file, a `.safetensors.index.json`, or a folder that holds either.
  explicit Checkpoint(const std::string& path);

  /// The names of the files that an index lists, each once.
  static std::vector<std::string> shards_of(const std::string& index_path);

  [[nodiscard]] const std::string& path() const;
  [[nodiscard]] const Metadata& metadata() const;
  /// Sorted.
  [[nodiscard]] std::vector<std::string> names() const;
  [[nodiscard]] bool contains(const std::string& name) const;

  /// These throw FileError for a name that is missing, or a type that Pellucid lacks.
  [[nodiscard]] Shape shape(const std::string& name) const;
  [[nodiscard]] DType dtype(const std::string& name) const;
  [[nodiscard]] Tensor read(const std::string& name, const ReadOptions& options = {}) const;

 private:
  struct Contents;
  std::shared_ptr<const Contents> contents_;
};

/// Every tensor of a Checkpoint.
std::map<std::string, Tensor> load(const std::string& path, const ReadOptions& options = {});

/// Writes one safetensors file. Whatever happens meanwhile, `path` holds either its old contents or all the new.
void save(const std::string& path, const std::map<std::string, Tensor>& tensors, const SaveOptions& options = {});

}  // namespace pellucid

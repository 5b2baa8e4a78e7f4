#pragma once

#include <optional>
#include <string>

namespace pellucid::models {

/// Where a model's files are: a folder or, if there is no such folder, a repository on the Hugging Face hub.
///
/// The hub's files go to the cache that the huggingface_hub package keeps. All come from one commit: the one that
/// the cache has for the revision, else the hub's. A cached file is used without asking the hub.
class Repository {
 public:
  /// `revision` is a branch, a tag or a commit. Opens no connection.
  explicit Repository(std::string name_or_folder, std::string revision = "main");

  /// The path of a file that is already on this machine.
  [[nodiscard]] std::optional<std::string> local(const std::string& file) const;
  /// The path of a file, after downloading it if need be. Nothing if the repository has no such file.
  std::optional<std::string> find(const std::string& file);
  /// The same, but a missing file is a FileError.
  std::string fetch(const std::string& file);

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] bool is_folder() const { return storage_.empty(); }
  /// The folder that holds the local files. For the hub, known once there is one.
  [[nodiscard]] std::string folder() const;

 private:
  std::optional<std::string> download(const std::string& file);
  void pin(const std::string& commit);

  std::string name_;
  std::string revision_;
  std::string storage_;  ///< The repository's folder in the cache.
  std::string commit_;
};

}  // namespace pellucid::models

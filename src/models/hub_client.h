#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "formats/file.h"
#include "models/http.h"

namespace pellucid::models {

/// HF_HOME, or where huggingface_hub puts it by default.
std::optional<std::string> hugging_face_home();

/// A switch that holds a path, with a leading ~ expanded.
std::optional<std::string> path_switch(std::string_view name);

/// What the hub says of one file. Both names are safe to use in a path.
struct RemoteFile {
  bool exists = false;
  std::string commit;  ///< Empty if the file is missing and the hub did not say from which commit.
  std::string etag;
  std::optional<std::uint64_t> size;
};

/// The requests for one file of a repository. Tries again where that can help, and otherwise throws FileError.
class HubClient {
 public:
  HubClient(std::string repository, std::string revision, std::string file);

  RemoteFile describe() const;

  /// Appends what `partial` lacks of the file, which must come from the commit that `remote` names.
  void download(const RemoteFile& remote, formats::File& partial) const;

 private:
  std::string url_at(const std::string& revision) const;
  bool is_hub(const std::string& url) const;
  HttpResponse follow(HttpRequest request) const;
  [[noreturn]] void refuse(const HttpResponse& response) const;

  std::string repository_;
  std::string revision_;
  std::string file_;
  std::string endpoint_;
  std::optional<std::string> token_;
};

}  // namespace pellucid::models

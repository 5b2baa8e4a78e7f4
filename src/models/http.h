#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace pellucid::models {

struct HttpResponse {
  enum class Failure : std::uint8_t {
    None,
    Interrupted,  ///< A time-out or a broken connection, which another try may get past.
    Unreachable,
  };

  /// Empty if it is absent. `name` is in lower case.
  std::string header(const std::string& name) const;
  bool is_success() const { return status >= 200 && status < 300; }

  long status = 0;
  std::map<std::string, std::string> headers;
  std::string redirect;  ///< Where a redirect leads, as an absolute URL.
  Failure failure = Failure::None;
  std::string reason;  ///< Of the failure.
};

struct HttpRequest {
  std::string url;
  std::vector<std::string> headers;
  long timeout_seconds = 10;  ///< For connecting, and for any stretch without data.
  /// Takes the body of a successful response, piece by piece, and may throw. Without it, the request is a HEAD.
  std::function<void(const HttpResponse&, std::string_view)> receive;
};

/// Makes one request and follows no redirect. Opens libcurl on first use, and throws FileError if there is none.
HttpResponse send(const HttpRequest& request);

}  // namespace pellucid::models

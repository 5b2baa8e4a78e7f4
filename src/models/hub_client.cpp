#include "models/hub_client.h"

#include <unistd.h>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <cstdio>
#include <thread>
#include <utility>

#include "base/fail.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/switches.h"

namespace pellucid::models {
namespace {

using Clock = std::chrono::steady_clock;
using Failure = HttpResponse::Failure;

constexpr int kMaxRedirects = 10;
constexpr int kMaxTries = 5;

std::optional<std::uint64_t> number_in(std::string_view text) {
  std::uint64_t number = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
  return error == std::errc() ? std::optional(number) : std::nullopt;
}

bool is_hash(std::string_view text) {
  return !text.empty() && text.size() <= 128 && text.find_first_not_of("0123456789abcdefABCDEF-") == text.npos;
}

std::string percent_encoded(std::string_view text) {
  std::string result;
  for (const unsigned char c : text) {
    const bool plain =
        (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') || c == '-' || c == '.' || c == '_';
    result += plain ? std::string(1, static_cast<char>(c)) : fmt::format("%{:02X}", c);
  }
  return result;
}

/// The scheme, the host and the port.
std::string_view origin_of(std::string_view url) { return url.substr(0, url.find_first_of("/?#", url.find("//") + 2)); }

long timeout_switch(std::string_view name) {
  const std::int64_t seconds = integer_switch(name, 0, INT64_MAX).value_or(0);
  return seconds == 0 ? 10 : std::min<std::int64_t>(seconds, 24 * 60 * 60);
}

std::optional<std::string> find_token() {
  if (flag_switch("HF_HUB_DISABLE_IMPLICIT_TOKEN")) return std::nullopt;
  std::optional<std::string> token = secret_switch("HF_TOKEN");
  if (!token) token = secret_switch("HUGGING_FACE_HUB_TOKEN");
  if (!token) {
    std::optional<std::string> path = path_switch("HF_TOKEN_PATH");
    if (const auto home = hugging_face_home(); !path && home) path = *home + "/token";
    if (!path || ::access(path->c_str(), R_OK) != 0) return std::nullopt;
    token = formats::read_file(*path, 1 << 16);
  }
  // A line break would end the header that the token goes in, and an editor may have put a byte-order mark first.
  std::erase_if(*token, [](unsigned char c) { return c <= ' ' || c > '~'; });
  return token->empty() ? std::nullopt : token;
}

bool may_pass(const HttpResponse& response) {
  if (response.failure != Failure::None) return response.failure == Failure::Interrupted;
  return response.status == 408 || response.status == 429 || response.status >= 500;
}

/// Waits as long as the hub asks, up to a minute, or twice as long as after the try before.
void wait_after(const HttpResponse& response, int failed_tries) {
  const std::optional<std::uint64_t> asked = number_in(response.header("retry-after"));
  const std::chrono::milliseconds wait(asked ? std::min<std::uint64_t>(*asked, 60) * 1000
                                             : std::uint64_t{125} << failed_tries);
  for (const auto end = Clock::now() + wait; Clock::now() < end; check_interrupt())
    std::this_thread::sleep_for(std::chrono::milliseconds(25));
}

/// A bar on a terminal, and one line elsewhere. Small files show nothing.
class Progress {
 public:
  Progress(std::string name, std::uint64_t total)
      : name_(std::move(name)),
        total_(total),
        shown_(total >= 4'000'000 && !flag_switch("HF_HUB_DISABLE_PROGRESS_BARS")) {}
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress() {
    if (drawn_) std::fputc('\n', stderr);
  }

  void reach(std::uint64_t done) {
    const Clock::time_point now = Clock::now();
    if (!shown_ || (drawn_ && done < total_ && now - last_ < std::chrono::milliseconds(100))) return;
    if (!drawn_) first_ = {now, done};
    last_ = now;
    if (::isatty(STDERR_FILENO) == 0) {
      std::fputs(fmt::format("Downloading {} ({:.0f} MB)\n", name_, total_ / 1e6).c_str(), stderr);
      shown_ = false;
      return;
    }
    const double seconds = std::max(std::chrono::duration<double>(now - first_.first).count(), 1e-3);
    const double speed = (done - std::min(done, first_.second)) / seconds;
    const std::string line = fmt::format("\r{:.32} [{:<20}] {:.0f}/{:.0f} MB, {:.0f} MB/s\x1b[K", name_,
                                         std::string(20.0 * done / total_, '='), done / 1e6, total_ / 1e6, speed / 1e6);
    std::fputs(line.c_str(), stderr);
    drawn_ = true;
  }

 private:
  std::string name_;
  std::uint64_t total_;
  bool shown_;
  bool drawn_ = false;
  std::pair<Clock::time_point, std::uint64_t> first_;
  Clock::time_point last_;
};

}  // namespace

std::optional<std::string> path_switch(std::string_view name) {
  std::optional<std::string> path = text_switch(name);
  if (path && (*path == "~" || path->starts_with("~/"))) {
    if (const auto home = text_switch("HOME")) path->replace(0, 1, *home);
  }
  return path;
}

std::optional<std::string> hugging_face_home() {
  if (auto home = path_switch("HF_HOME")) return home;
  if (const auto caches = path_switch("XDG_CACHE_HOME")) return *caches + "/huggingface";
  if (const auto home = text_switch("HOME")) return *home + "/.cache/huggingface";
  return std::nullopt;
}

HubClient::HubClient(std::string repository, std::string revision, std::string file)
    : repository_(std::move(repository)),
      revision_(std::move(revision)),
      file_(std::move(file)),
      endpoint_(text_switch("HF_ENDPOINT").value_or("https://huggingface.co")),
      token_(find_token()) {
  while (endpoint_.ends_with('/')) endpoint_.pop_back();
}

std::string HubClient::url_at(const std::string& revision) const {
  return fmt::format("{}/{}/resolve/{}/{}", endpoint_, repository_, percent_encoded(revision), percent_encoded(file_));
}

bool HubClient::is_hub(const std::string& url) const { return origin_of(url) == origin_of(endpoint_); }

// A HEAD stops at the hub's redirect to its storage, since that answer is the one that describes the file.
HttpResponse HubClient::follow(HttpRequest request) const {
  const std::vector<std::string> common = request.headers;
  for (int hops = 0; hops <= kMaxRedirects; ++hops) {
    request.headers = common;
    request.headers.emplace_back("Accept-Encoding: identity");
    if (token_ && is_hub(request.url)) request.headers.push_back("Authorization: Bearer " + *token_);
    HttpResponse response = send(request);
    const bool describes = !request.receive && !response.header("x-linked-etag").empty() && !is_hub(response.redirect);
    if (response.redirect.empty() || describes) return response;
    if (request.url.starts_with("https://") && !response.redirect.starts_with("https://")) {
      return {.failure = Failure::Unreachable, .reason = "it was redirected away from https"};
    }
    request.url = response.redirect;
  }
  return {.failure = Failure::Unreachable, .reason = "it was redirected too often"};
}

void HubClient::refuse(const HttpResponse& response) const {
  const std::string code = response.header("x-error-code");
  if (response.failure != Failure::None) {
    fail<FileError>("cannot download {} of {}, which is not in the cache: {}", file_, repository_, response.reason);
  }
  if (code == "RevisionNotFound") fail<FileError>("{} has no revision {}", repository_, formats::quoted(revision_));
  if (code == "GatedRepo") {
    fail<FileError>("{} is gated. Accept its terms on the hub, and set HF_TOKEN to your access token.", repository_);
  }
  if (response.status == 401 || response.status == 403 || code == "RepoNotFound") {
    fail<FileError>("{} is neither a folder nor a model that the hub gives out (HTTP {}). Check the name{}.",
                    repository_, response.status,
                    token_ ? " and your access token" : ", or set HF_TOKEN for a private model");
  }
  fail<FileError>("cannot download {} of {}: the hub answered HTTP {}{}", file_, repository_, response.status,
                  response.status == 429 ? ", too many requests. Try again later." : "");
}

RemoteFile HubClient::describe() const {
  HttpResponse response;
  for (int tries = 1;; ++tries) {
    response = follow({.url = url_at(revision_), .timeout_seconds = timeout_switch("HF_HUB_ETAG_TIMEOUT")});
    if (!may_pass(response) || tries == kMaxTries) break;
    wait_after(response, tries);
  }
  if (response.failure != Failure::None) refuse(response);

  RemoteFile remote = {.commit = response.header("x-repo-commit")};
  if (!is_hash(remote.commit)) remote.commit.clear();
  const std::string code = response.header("x-error-code");
  if (response.status == 404 && (code.empty() || code == "EntryNotFound")) return remote;
  if (!response.is_success() && response.redirect.empty()) refuse(response);

  remote.exists = true;
  remote.etag = response.header("x-linked-etag").empty() ? response.header("etag") : response.header("x-linked-etag");
  if (remote.etag.starts_with("W/")) remote.etag.erase(0, 2);
  std::erase(remote.etag, '"');
  remote.size = number_in(response.header("x-linked-size"));
  if (!remote.size && response.is_success()) remote.size = number_in(response.header("content-length"));
  if (remote.commit.empty() || !is_hash(remote.etag)) {
    fail<FileError>("cannot download {} of {}: the answer names no commit and hash. Is a proxy or HF_ENDPOINT wrong?",
                    file_, repository_);
  }
  return remote;
}

void HubClient::download(const RemoteFile& remote, formats::File& partial) const {
  if (!remote.size || partial.size() > *remote.size) partial.clear();
  std::uint64_t have = partial.size();
  std::uint64_t furthest = have;
  Progress progress(file_, remote.size.value_or(0));

  for (int failed_tries = 0; have != remote.size;) {
    HttpRequest request = {.url = url_at(remote.commit), .timeout_seconds = timeout_switch("HF_HUB_DOWNLOAD_TIMEOUT")};
    if (have > 0) request.headers.push_back(fmt::format("Range: bytes={}-", have));
    bool started = false;
    request.receive = [&](const HttpResponse& response, std::string_view piece) {
      if (!std::exchange(started, true)) {
        if (response.status != 206) {
          partial.clear();
          have = 0;
        } else if (!response.header("content-range").starts_with(fmt::format("bytes {}-", have))) {
          fail<FileError>("cannot download {} of {}: the server sent another part than it was asked for", file_,
                          repository_);
        }
      }
      if (remote.size && have + piece.size() > *remote.size) {
        partial.clear();
        fail<FileError>("cannot download {} of {}: the server sent more than its {} bytes", file_, repository_,
                        *remote.size);
      }
      partial.append(piece);
      have += piece.size();
      progress.reach(have);
    };

    HttpResponse response = follow(request);
    if (response.failure == Failure::None && response.is_success()) {
      if (have == remote.size.value_or(have)) return;
      response.failure = Failure::Interrupted;
      response.reason = fmt::format("the server stopped after {} of {} bytes", have, *remote.size);
    }
    failed_tries = have > furthest ? 1 : failed_tries + 1;
    furthest = std::max(furthest, have);
    if (!may_pass(response) || failed_tries == kMaxTries) refuse(response);
    wait_after(response, failed_tries);
  }
}

}  // namespace pellucid::models

#include "models/http.h"

#include <curl/curl.h>
#include <dlfcn.h>

#include <array>
#include <exception>
#include <memory>
#include <new>

#include "base/fail.h"
#include "pellucid/base/interrupts.h"
#include "pellucid/base/switches.h"

namespace pellucid::models {
namespace {

class Curl {
 public:
  static const Curl& get() {
    static const Curl curl;
    return curl;
  }

 private:
  Curl() {
    if (const CURLcode code = global_init(CURL_GLOBAL_DEFAULT); code != CURLE_OK) {
      fail<FileError>("libcurl did not start: {}", easy_strerror(code));
    }
  }

  static void* open() {
    for (const char* name : {"libcurl.so.4", "libcurl-gnutls.so.4"}) {
      if (void* library = ::dlopen(name, RTLD_NOW | RTLD_LOCAL)) return library;
    }
    fail<FileError>("downloading needs libcurl.so.4. Install it (apt install libcurl4), or give a model's folder.");
  }

  void* symbol(const char* name) const {
    void* address = ::dlsym(library_, name);
    if (address == nullptr) fail<FileError>("libcurl lacks {}", name);
    return address;
  }

  void* library_ = open();

 public:
#define PELLUCID_CURL_FUNCTION(name) \
  decltype(&curl_##name) name = reinterpret_cast<decltype(&curl_##name)>(symbol("curl_" #name))
  PELLUCID_CURL_FUNCTION(global_init);
  PELLUCID_CURL_FUNCTION(easy_init);
  PELLUCID_CURL_FUNCTION(easy_cleanup);
  PELLUCID_CURL_FUNCTION(easy_setopt);
  PELLUCID_CURL_FUNCTION(easy_perform);
  PELLUCID_CURL_FUNCTION(easy_getinfo);
  PELLUCID_CURL_FUNCTION(easy_strerror);
  PELLUCID_CURL_FUNCTION(slist_append);
  PELLUCID_CURL_FUNCTION(slist_free_all);
#undef PELLUCID_CURL_FUNCTION
};

struct Transfer {
  /// An exception must not pass through libcurl's frames.
  template <void (Transfer::*kTake)(std::string_view)>
  static std::size_t callback(char* data, std::size_t size, std::size_t count, void* self) {
    auto* transfer = static_cast<Transfer*>(self);
    try {
      (transfer->*kTake)({data, size * count});
      return size * count;
    } catch (...) {
      transfer->error = std::current_exception();
      return 0;
    }
  }

  /// libcurl calls it about once a second also while nothing arrives.
  static int progress(void* self, curl_off_t /*to_get*/, curl_off_t /*got*/, curl_off_t /*to_send*/,
                      curl_off_t /*sent*/) {
    try {
      check_interrupt();
      return 0;
    } catch (...) {
      static_cast<Transfer*>(self)->error = std::current_exception();
      return 1;
    }
  }

  void take_header(std::string_view line) {
    // A proxy's answer and "100 Continue" come first, with headers of their own.
    if (line.starts_with("HTTP/")) response.headers.clear();
    Curl::get().easy_getinfo(handle, CURLINFO_RESPONSE_CODE, &response.status);
    const std::size_t colon = line.find(':');
    const std::size_t start = line.find_first_not_of(" \t\r\n", colon + 1);
    if (colon == std::string_view::npos || start == std::string_view::npos) return;
    std::string name(line.substr(0, colon));
    for (char& c : name) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    response.headers[name] = line.substr(start, line.find_last_not_of(" \t\r\n") + 1 - start);
  }

  void take_body(std::string_view piece) {
    if (request.receive && response.is_success()) request.receive(response, piece);
  }

  const HttpRequest& request;
  CURL* handle;
  HttpResponse response;
  std::exception_ptr error;
};

HttpResponse::Failure failure_of(CURLcode code) {
  switch (code) {
    case CURLE_OK: return HttpResponse::Failure::None;
    case CURLE_OPERATION_TIMEDOUT:
    case CURLE_PARTIAL_FILE:
    case CURLE_GOT_NOTHING:
    case CURLE_RECV_ERROR:
    case CURLE_SEND_ERROR:
    case CURLE_SSL_CONNECT_ERROR:
    case CURLE_HTTP2:
    case CURLE_HTTP2_STREAM: return HttpResponse::Failure::Interrupted;
    default: return HttpResponse::Failure::Unreachable;
  }
}

}  // namespace

std::string HttpResponse::header(const std::string& name) const {
  const auto found = headers.find(name);
  return found == headers.end() ? "" : found->second;
}

HttpResponse send(const HttpRequest& request) {
  if (!request.url.starts_with("https://") && !request.url.starts_with("http://")) {
    return {.failure = HttpResponse::Failure::Unreachable, .reason = "the address is neither http:// nor https://"};
  }
  const Curl& curl = Curl::get();
  std::unique_ptr<curl_slist, void (*)(curl_slist*)> headers(nullptr, curl.slist_free_all);
  for (const std::string& header : request.headers) {
    curl_slist* list = curl.slist_append(headers.get(), header.c_str());
    if (list == nullptr) throw std::bad_alloc();
    if (!headers) headers.reset(list);
  }
  std::array<char, CURL_ERROR_SIZE> reason{};
  const std::unique_ptr<CURL, void (*)(CURL*)> handle(curl.easy_init(), curl.easy_cleanup);
  if (!handle) throw std::bad_alloc();

  Transfer transfer = {.request = request, .handle = handle.get()};
  const auto set = [&](CURLoption option, auto value) {
    if (const CURLcode code = curl.easy_setopt(handle.get(), option, value); code != CURLE_OK) {
      fail<FileError>("libcurl refused option {}: {}", static_cast<int>(option), curl.easy_strerror(code));
    }
  };
  set(CURLOPT_URL, request.url.c_str());
  set(CURLOPT_HTTPHEADER, headers.get());
  set(CURLOPT_USERAGENT, "pellucid");
  set(CURLOPT_NOBODY, request.receive ? 0L : 1L);
  set(CURLOPT_NOSIGNAL, 1L);
  set(CURLOPT_CONNECTTIMEOUT, request.timeout_seconds);
  set(CURLOPT_LOW_SPEED_LIMIT, 1L);
  set(CURLOPT_LOW_SPEED_TIME, request.timeout_seconds);
  set(CURLOPT_BUFFERSIZE, 512L << 10);
  set(CURLOPT_ERRORBUFFER, reason.data());
  set(CURLOPT_HEADERFUNCTION, &Transfer::callback<&Transfer::take_header>);
  set(CURLOPT_HEADERDATA, &transfer);
  set(CURLOPT_WRITEFUNCTION, &Transfer::callback<&Transfer::take_body>);
  set(CURLOPT_WRITEDATA, &transfer);
  set(CURLOPT_XFERINFOFUNCTION, &Transfer::progress);
  set(CURLOPT_XFERINFODATA, &transfer);
  set(CURLOPT_NOPROGRESS, 0L);
  for (const char* name : {"REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"}) {
    if (const auto bundle = text_switch(name)) set(CURLOPT_CAINFO, bundle->c_str());
  }

  const CURLcode code = curl.easy_perform(handle.get());
  if (transfer.error) std::rethrow_exception(transfer.error);
  transfer.response.failure = failure_of(code);
  if (code != CURLE_OK) transfer.response.reason = reason[0] != '\0' ? reason.data() : curl.easy_strerror(code);
  char* redirect = nullptr;
  curl.easy_getinfo(handle.get(), CURLINFO_REDIRECT_URL, &redirect);
  if (redirect != nullptr) transfer.response.redirect = redirect;
  return std::move(transfer.response);
}

}  // namespace pellucid::models

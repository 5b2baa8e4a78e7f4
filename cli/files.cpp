#include "files.h"

#include <fmt/core.h>

#include <array>
#include <cerrno>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <system_error>

#include "pellucid/base/error.h"

namespace pellucid::cli {
namespace {

constexpr std::size_t kLongestText = std::size_t{64} << 20;

struct Close {
  void operator()(std::FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<std::FILE, Close>;

[[noreturn]] void cannot_read(const std::string& path, int code = errno) {
  throw FileError(fmt::format("cannot read {}: {}", path, std::generic_category().message(code)));
}

}  // namespace

std::string read_text(const std::string& path) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) cannot_read(path);
  std::string text;
  std::array<char, 16384> piece{};
  while (const std::size_t count = std::fread(piece.data(), 1, piece.size(), file.get())) {
    text.append(piece.data(), count);
    if (text.size() > kLongestText) cannot_read(path, EFBIG);
  }
  if (std::ferror(file.get()) != 0) cannot_read(path);
  return text;
}

void make_folder(const std::string& path) {
  std::error_code failure;
  std::filesystem::create_directories(path, failure);
  if (failure) throw FileError(fmt::format("cannot make the folder {}: {}", path, failure.message()));
}

}  // namespace pellucid::cli

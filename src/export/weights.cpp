#include "export/weights.h"

#include <fmt/core.h>

#include <bit>
#include <cstring>

#include "base/digest.h"

namespace pellucid::exporting {
namespace {

constexpr std::string_view kMagic = "PELLUCID";
constexpr std::uint64_t kVersion = 1;

/// Short enough for the runtime to need no library, and quick beside reading the file.
std::uint64_t checksum_of(const std::string& bytes) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < bytes.size(); i += sizeof sum) {
    std::uint64_t word = 0;
    std::memcpy(&word, &bytes[i], sizeof word);
    sum = (std::rotl(sum, 29) ^ word) * 0x9e3779b97f4a7c15;
  }
  return sum;
}

}  // namespace

std::string WeightsFile::padded(const Weight& weight) {
  std::string bytes((weight.bytes + kAlignment - 1) / kAlignment * kAlignment, '\0');
  weight.buffer->copy_out(bytes.data(), weight.bytes);
  return bytes;
}

std::string WeightsFile::add(const BufferPtr& buffer, std::size_t bytes) {
  const std::string contents = padded({buffer, bytes});
  const auto [entry, fresh] = by_digest_.try_emplace(digest({contents, std::to_string(bytes)}));
  if (!fresh) return entry->second;
  entry->second = fmt::format("{{{}, {}, UINT64_C({:#x})}}", end_, bytes, checksum_of(contents));
  weights_.push_back({buffer, bytes});
  digests_ += entry->first;
  end_ += contents.size();
  return entry->second;
}

std::string WeightsFile::header() const {
  return fmt::format(R"({{"{}", {}, {}, "{}"}})", kMagic, kVersion, end_, digest({digests_}));
}

void WeightsFile::write(AtomicFile& file) const {
  std::string start(kMagic);
  for (const std::uint64_t number : {kVersion, end_})
    start.append(reinterpret_cast<const char*>(&number), sizeof number);
  start += digest({digests_});
  start.resize(kAlignment);
  file.append(start);
  for (const Weight& weight : weights_) file.append(padded(weight));
}

}  // namespace pellucid::exporting

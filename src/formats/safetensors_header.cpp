#include "formats/safetensors_header.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <set>

#include "base/fail.h"
#include "base/json_writing.h"
#include "formats/json.h"
#include "formats/tensor_data.h"
#include "formats/utf8.h"
#include "pellucid/ir/node.h"

namespace pellucid::formats {
namespace {

static_assert(std::endian::native == std::endian::little, "safetensors data is used without swapping bytes");

constexpr std::string_view kMetadataKey = "__metadata__";
constexpr std::size_t kLengthBytes = 8;

constexpr std::array<std::pair<std::string_view, DType>, 13> kTypes = {{
    {"BOOL", DType::Bool},
    {"I8", DType::Int8},
    {"I16", DType::Int16},
    {"I32", DType::Int32},
    {"I64", DType::Int64},
    {"U8", DType::UInt8},
    {"U16", DType::UInt16},
    {"U32", DType::UInt32},
    {"U64", DType::UInt64},
    {"F16", DType::Float16},
    {"BF16", DType::BFloat16},
    {"F32", DType::Float32},
    {"F64", DType::Float64},
}};

/// Says what a file is instead, where its first bytes tell.
[[noreturn]] void refuse_other_format(const std::string& path, std::string_view start) {
  refuse_known_format(path, start, "a safetensors file");
  if (start.size() <= kLengthBytes) fail<FileError>("{} is truncated: it has only {} bytes", path, start.size());
  fail<FileError>("{} is not a safetensors file", path);
}

StoredTensor read_entry(const Json& entry, std::uint64_t data_start) {
  StoredTensor tensor = {.name = std::string(entry.key()), .type_name = std::string(entry["dtype"].string())};
  for (const auto& [name, dtype] : kTypes) {
    if (name == tensor.type_name) tensor.dtype = dtype;
  }

  if (entry["shape"].is_null()) entry["shape"].refuse("is missing");
  const std::vector<Json> extents = entry["shape"].elements();
  if (extents.size() > ir::kMaxRank)
    entry.refuse(fmt::format("has {} axes, and the limit is {}", extents.size(), ir::kMaxRank));
  for (const Json& extent : extents) tensor.shape.push_back(extent.integer(0, kMaxElements));
  const std::optional<std::uint64_t> needed = bytes_of(tensor.dtype.value_or(DType::UInt8), tensor.shape);
  if (!needed) entry.refuse(fmt::format("has more than the limit of {} elements", kMaxElements));

  const std::vector<Json> offsets = entry["data_offsets"].elements();
  if (offsets.size() != 2) entry["data_offsets"].refuse("must be a start and an end");
  const std::int64_t start = offsets[0].integer(0, INT64_MAX / 2);
  tensor.offset = data_start + start;
  tensor.bytes = offsets[1].integer(start, INT64_MAX / 2) - start;
  if (tensor.dtype && *needed != tensor.bytes) {
    entry.refuse(fmt::format("has {} bytes of data, but its type and shape need {}", tensor.bytes, *needed));
  }
  return tensor;
}

void check_coverage(const File& file, const std::vector<StoredTensor>& tensors, std::uint64_t data_start) {
  std::uint64_t end = data_start;
  for (const StoredTensor& tensor : tensors) {
    if (tensor.offset != end) {
      fail<FileError>("{} is corrupt: the data of {} {} the data before it", file.path(), formats::quoted(tensor.name),
                      tensor.offset < end ? "overlaps" : "leaves a gap after");
    }
    end += tensor.bytes;
  }
  const std::uint64_t size = file.size();
  if (size < end) {
    fail<FileError>("{} is truncated: it has {} of its {} bytes. Download or copy it again.", file.path(), size, end);
  }
  if (size > end) fail<FileError>("{} is corrupt: {} bytes follow its last tensor", file.path(), size - end);
}

}  // namespace

SafetensorsHeader read_safetensors_header(const File& file) {
  const std::uint64_t size = file.size();
  const std::string start = file.read(0, std::min<std::uint64_t>(size, 32));
  if (start.size() <= kLengthBytes || start[kLengthBytes] != '{') refuse_other_format(file.path(), start);

  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), kLengthBytes);
  if (length > kMaxJsonBytes) {
    fail<FileError>("{} claims a header of {} bytes, and the limit is {}", file.path(), length, kMaxJsonBytes);
  }
  const std::uint64_t data_start = kLengthBytes + length;
  if (data_start > size) {
    fail<FileError>("{} is truncated: it ends inside its header, after {} bytes. Download or copy it again.",
                    file.path(), size);
  }

  const JsonDocument document(file.read(kLengthBytes, length), "the header of " + file.path());
  SafetensorsHeader header;
  std::set<std::string_view> names;
  for (const Json& entry : document.root().members()) {
    if (!names.insert(entry.key()).second) entry.refuse("is listed twice");
    if (entry.key() == kMetadataKey) {
      for (const Json& item : entry.members()) header.metadata[std::string(item.key())] = item.string();
    } else {
      header.tensors.push_back(read_entry(entry, data_start));
    }
  }
  std::sort(header.tensors.begin(), header.tensors.end(), [](const StoredTensor& a, const StoredTensor& b) {
    return std::pair(a.offset, a.bytes) < std::pair(b.offset, b.bytes);
  });
  check_coverage(file, header.tensors, data_start);
  return header;
}

std::string write_safetensors_header(const SafetensorsHeader& header) {
  const auto add = [](std::string& list, const std::string& item) { list += (list.empty() ? "" : ",") + item; };
  std::string members;
  if (!header.metadata.empty()) {
    std::string items;
    for (const auto& [key, value] : header.metadata) add(items, json_string(key) + ":" + json_string(value));
    members = fmt::format("\"{}\":{{{}}}", kMetadataKey, items);
  }
  std::uint64_t offset = 0;
  for (const StoredTensor& tensor : header.tensors) {
    if (tensor.name == kMetadataKey) fail<ValueError>("save: safetensors reserves the name {}", kMetadataKey);
    std::string extents;
    for (const std::int64_t extent : tensor.shape) add(extents, std::to_string(extent));
    const auto* type = std::find_if(kTypes.begin(), kTypes.end(), [&](auto row) { return row.second == tensor.dtype; });
    add(members, fmt::format(R"({}:{{"dtype":"{}","shape":[{}],"data_offsets":[{},{}]}})", json_string(tensor.name),
                             type->first, extents, offset, offset + tensor.bytes));
    offset += tensor.bytes;
  }

  if (find_invalid_utf8(members)) fail<ValueError>("save: names and metadata must be UTF-8");

  // Data that starts on a cache line can be used where it is mapped.
  std::string bytes = std::string(kLengthBytes, '\0') + "{" + members + "}";
  bytes.resize((bytes.size() + 63) / 64 * 64, ' ');
  const std::uint64_t length = bytes.size() - kLengthBytes;
  if (length > kMaxJsonBytes) {
    fail<ValueError>("save: the names and metadata take {} bytes, and the limit is {}", length, kMaxJsonBytes);
  }
  std::memcpy(bytes.data(), &length, kLengthBytes);
  return bytes;
}

}  // namespace pellucid::formats

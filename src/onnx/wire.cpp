#include "onnx/wire.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>

#include "base/fail.h"
#include "formats/tensor_data.h"
#include "pellucid/tensor/creation.h"

namespace pellucid::onnx {
namespace {

constexpr std::size_t kMostFields = 4'000'000;

enum WireType : std::uint8_t { kVarint = 0, kEightBytes = 1, kCounted = 2, kFourBytes = 5 };

// The numbers of the fields in onnx.proto.
enum TensorField : std::uint8_t {
  kDims = 1,
  kDataType = 2,
  kFloatData = 4,
  kInt32Data = 5,
  kInt64Data = 7,
  kName = 8,
  kRawData = 9,
  kDoubleData = 10,
  kUInt64Data = 11,
  kExternalData = 13,
  kDataLocation = 14,
};
enum EntryField : std::uint8_t { kKey = 1, kValue = 2 };

/// TensorProto.DataType, by number.
constexpr std::array kTypeNames = {
    "no type",   "float32",    "uint8",      "int8",         "uint16",         "int16",      "int32",
    "int64",     "string",     "bool",       "float16",      "float64",        "uint32",     "uint64",
    "complex64", "complex128", "bfloat16",   "float8e4m3fn", "float8e4m3fnuz", "float8e5m2", "float8e5m2fnuz",
    "uint4",     "int4",       "float4e2m1", "float8e8m0",   "uint2",          "int2"};

[[noreturn]] void refuse_encoding() { throw Malformed("it is cut short, or is no protocol buffer"); }

std::string_view take_bytes(std::string_view& rest, std::uint64_t count) {
  if (count > rest.size()) refuse_encoding();
  const std::string_view taken = rest.substr(0, count);
  rest.remove_prefix(count);
  return taken;
}

std::uint64_t take_varint(std::string_view& rest) {
  std::uint64_t value = 0;
  for (int shift = 0; shift < 64; shift += 7) {
    const auto byte = static_cast<unsigned char>(take_bytes(rest, 1).front());
    value |= std::uint64_t{byte & 0x7FU} << shift;
    if (byte < 0x80) return value;
  }
  refuse_encoding();
}

/// The elements of a tensor that lists them in the field for their type.
std::string listed_bytes(const Message& tensor, DType dtype) {
  if (dtype == DType::Float32) return tensor.concatenated(kFloatData);
  if (dtype == DType::Float64) return tensor.concatenated(kDoubleData);
  const bool is_wide_unsigned = dtype == DType::UInt32 || dtype == DType::UInt64;
  std::string bytes;
  for (std::int64_t bits : tensor.integers(dtype == DType::Int64 ? kInt64Data
                                           : is_wide_unsigned    ? kUInt64Data
                                                                 : kInt32Data)) {
    if (dtype == DType::Bool) bits = bits != 0 ? 1 : 0;
    bytes.append(reinterpret_cast<const char*>(&bits), size_of(dtype));
  }
  return bytes;
}

struct External {
  std::string location;
  std::uint64_t offset = 0;
  std::optional<std::uint64_t> length;
};

External external_data_of(const Message& tensor) {
  External external;
  for (const Message& entry : tensor.messages(kExternalData)) {
    const std::string_view key = entry.bytes(kKey);
    const std::string text = entry.text(kValue);
    if (key == "location") external.location = text;
    if (key != "offset" && key != "length") continue;
    std::uint64_t& number = key == "offset" ? external.offset : external.length.emplace();
    const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), number);
    if (error != std::errc() || *end != '\0') throw Malformed(fmt::format("{} is no {}", formats::quoted(text), key));
  }
  // The name is judged and not where it leads, since a Hugging Face cache links each file into another folder.
  const std::string& name = external.location;
  if (name.empty() || name.starts_with('/') || ("/" + name + "/").find("/../") != std::string::npos ||
      name.find('\0') != std::string::npos) {
    throw Malformed(fmt::format("the external data {} is not inside the model's folder", formats::quoted(name)));
  }
  return external;
}

/// Bare weights may begin with any byte, so a signature of one or two counts only in a file that is too short anyway.
void refuse_stand_in(const formats::File& file, bool is_short) {
  const std::string start = file.read(0, std::min<std::uint64_t>(file.size(), 32));
  formats::refuse_lfs_pointer(file.path(), start);
  if (is_short || start.starts_with("PK\x03\x04")) {
    formats::refuse_known_format(file.path(), start, "the external data of an ONNX model");
  }
}

}  // namespace

Message::Message(std::string_view bytes) : size_(bytes.size()) {
  while (!bytes.empty()) {
    const std::uint64_t key = take_varint(bytes);
    if (key >> 3 == 0 || key > UINT32_MAX) refuse_encoding();
    if (fields_.size() == kMostFields) throw Malformed(fmt::format("a message has more than {} fields", kMostFields));
    Field& field = fields_.emplace_back(Field{static_cast<int>(key >> 3)});
    switch (key & 7) {
      case kVarint: field.varint = static_cast<std::int64_t>(take_varint(bytes)); break;
      case kEightBytes: field.bytes = take_bytes(bytes, 8); break;
      case kCounted: field.bytes = take_bytes(bytes, take_varint(bytes)); break;
      case kFourBytes: field.bytes = take_bytes(bytes, 4); break;
      default: refuse_encoding();
    }
  }
}

bool Message::has(int number) const { return std::ranges::count(fields_, number, &Field::number) != 0; }

std::int64_t Message::integer(int number) const {
  const Integers all = integers(number);
  return all.empty() ? 0 : all.back();
}

std::string_view Message::bytes(int number) const {
  std::string_view last;
  for (const Field& field : fields_) last = field.number == number ? field.bytes : last;
  return last;
}

Integers Message::integers(int number) const {
  Integers all;
  for (const Field& field : fields_) {
    if (field.number != number) continue;
    if (field.varint) all.push_back(*field.varint);
    for (std::string_view rest = field.bytes; !rest.empty();)
      all.push_back(static_cast<std::int64_t>(take_varint(rest)));
  }
  return all;
}

std::string Message::concatenated(int number) const {
  std::string all;
  for (const Field& field : fields_) {
    if (field.number == number) all += field.bytes;
  }
  return all;
}

Reals Message::floats(int number) const {
  const std::string all = concatenated(number);
  if (all.size() % sizeof(float) != 0) refuse_encoding();
  Reals reals;
  for (std::size_t at = 0; at < all.size(); at += sizeof(float)) {
    float real = 0;
    std::memcpy(&real, &all[at], sizeof real);
    reals.push_back(real);
  }
  return reals;
}

std::vector<std::string> Message::texts(int number) const {
  std::vector<std::string> all;
  for (const Field& field : fields_) {
    if (field.number == number) all.emplace_back(field.bytes);
  }
  return all;
}

std::vector<Message> Message::messages(int number) const {
  std::vector<Message> all;
  for (const Field& field : fields_) {
    if (field.number == number) all.emplace_back(field.bytes);
  }
  return all;
}

std::string type_name(std::int64_t number) {
  return number >= 0 && number < std::ssize(kTypeNames) ? kTypeNames[number] : fmt::format("type {}", number);
}

std::optional<DType> dtype_numbered(std::int64_t number) { return dtype_named(type_name(number)); }

Weights::Weights(const std::string& path, bool mmap) : file_(formats::File::to_read(path)), mmap_(mmap) {
  const std::uint64_t size = file_.size();
  if (size == 0) throw Malformed("it is empty");
  mapping_ = file_.map(0, size);
  if (!mapping_) fail<FileError>("cannot map {} into memory", path);
  bytes_ = {reinterpret_cast<const char*>(mapping_.get()), size};
  formats::refuse_known_format(path, bytes_, "an ONNX model");
}

std::string Weights::name_of(const Message& tensor) { return tensor.text(kName); }

std::int64_t Weights::type_of(const Message& tensor) { return tensor.integer(kDataType); }

void Weights::read(const Message& tensor, const std::string& device, Value& into) const {
  const DType dtype = dtype_numbered(type_of(tensor)).value();
  const Integers extents = tensor.integers(kDims);
  const std::string name = formats::quoted(name_of(tensor));
  const std::optional<std::uint64_t> size = formats::bytes_of(dtype, extents);
  if (!size) throw Malformed(fmt::format("the tensor {} has a shape that no tensor can have", name));
  const Shape shape(extents.begin(), extents.end());
  const auto expect = [&](std::uint64_t found) {
    if (found != *size) throw Malformed(fmt::format("the tensor {} has {} bytes, and needs {}", name, found, *size));
  };

  // Small tensors are read on the host too, so that knowing their elements asks nothing of the device.
  const std::uint64_t count = *size / size_of(dtype);
  const bool is_small = count <= kMostKnownElements;
  std::string bytes;
  const auto read_from = [&](const formats::File& file, std::uint64_t offset) {
    into.tensor = formats::read_tensor(file, offset, dtype, shape, {.mmap = mmap_, .device = device});
    if (is_small) bytes = file.read(offset, *size);
  };
  if (tensor.integer(kDataLocation) == 1) {
    const External external = external_data_of(tensor);
    const auto file = formats::File::to_read(formats::folder_of(path()) + "/" + external.location);
    expect(external.length.value_or(*size));
    const bool is_short = external.offset > file.size() || *size > file.size() - external.offset;
    refuse_stand_in(file, is_short);
    if (is_short) fail<FileError>("{} is cut short: the tensor {} lies past its end", file.path(), name);
    read_from(file, external.offset);
  } else if (const std::string_view raw = tensor.bytes(kRawData); !raw.empty()) {
    expect(raw.size());
    read_from(file_, raw.data() - bytes_.data());
  } else {
    bytes = listed_bytes(tensor, dtype);
    expect(bytes.size());
    into.tensor = asarray(bytes.data(), dtype, shape, {.device = device});
  }
  if (!is_small || dtype == DType::UInt64) return;

  if (is_float(dtype)) into.reals.emplace();
  if (!is_float(dtype)) into.sizes.emplace();
  for (std::uint64_t i = 0; i < count; ++i) {
    std::int64_t bits = 0;
    std::memcpy(&bits, &bytes[i * size_of(dtype)], size_of(dtype));
    if (dtype == DType::Float64) {
      into.reals->push_back(std::bit_cast<double>(bits));
    } else if (dtype == DType::Float32) {
      into.reals->push_back(std::bit_cast<float>(static_cast<std::uint32_t>(bits)));
    } else if (is_half(dtype)) {
      into.reals->push_back(half_value(dtype, static_cast<std::uint16_t>(bits)));
    } else {
      into.sizes->emplace_back(dtype == DType::Bool ? std::min<std::int64_t>(bits, 1) : wrap_to(dtype, bits));
    }
  }
}

}  // namespace pellucid::onnx

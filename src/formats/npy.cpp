#include "pellucid/formats/npy.h"

#include <algorithm>
#include <charconv>
#include <cstring>

#include "base/atomic_file.h"
#include "base/fail.h"
#include "formats/tensor_data.h"
#include "pellucid/tensor/creation.h"

namespace pellucid {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr std::uint64_t kLongestHeader = 1 << 20;

struct Header {
  DType dtype = DType::Bool;
  bool big_endian = false;
  bool fortran_order = false;
  std::vector<std::int64_t> shape;
};

/// NumPy's code without the byte order, such as "f4".
std::string code_of(DType dtype) {
  const char kind = dtype == DType::Bool ? 'b' : is_float(dtype) ? 'f' : is_signed(dtype) ? 'i' : 'u';
  return kind + std::to_string(size_of(dtype));
}

std::string_view after_any(std::string_view text, std::string_view skipped) {
  return text.substr(std::min(text.find_first_not_of(skipped), text.size()));
}

/// The header is a Python dict with three keys.
Header parse_header(const std::string& path, std::string_view text) {
  const auto field = [&](std::string_view key) {
    const std::size_t at = text.find(key);
    if (at == std::string_view::npos) fail<FileError>("{}: its header has no {}", path, key);
    return after_any(text.substr(at + key.size()), "'\": ");
  };
  Header header;
  std::string_view type = field("descr");
  type = type.substr(0, type.find_first_of("'\""));
  header.big_endian = type.starts_with('>');
  while (code_of(header.dtype) != after_any(type, "<>|=")) {
    if (header.dtype == DType::Float64) {
      fail<FileError>("{}: no tensor has elements of type {}", path, formats::quoted(type));
    }
    header.dtype = static_cast<DType>(static_cast<int>(header.dtype) + 1);
  }

  const std::string_view order = field("fortran_order");
  header.fortran_order = order.starts_with("True");
  if (!header.fortran_order && !order.starts_with("False")) fail<FileError>("{}: fortran_order is no bool", path);

  // Python 2 wrote an L after an extent.
  for (std::string_view rest = after_any(field("shape"), "( "); !rest.starts_with(')');) {
    const auto [end, error] = std::from_chars(rest.data(), rest.data() + rest.size(), header.shape.emplace_back());
    if (error != std::errc()) fail<FileError>("{}: its shape is no tuple of integers", path);
    rest = after_any(rest.substr(end - rest.data()), "L, ");
  }
  return header;
}

}  // namespace

Tensor load_npy(const std::string& path, const std::string& device) {
  const auto file = formats::File::to_read(path);
  const std::string start = file.read(0, std::min<std::uint64_t>(file.size(), 64));
  if (!start.starts_with(kMagic)) formats::refuse_known_format(path, start, "a .npy file");
  if (start.size() < 12 || !start.starts_with(kMagic)) fail<FileError>("{} is not a .npy file", path);
  const int version = static_cast<unsigned char>(start[6]);
  if (version < 1 || version > 3) fail<FileError>("{} has version {} of .npy, and 1 to 3 are known", path, version);
  const std::size_t length_bytes = version == 1 ? 2 : 4;
  std::uint64_t length = 0;
  std::memcpy(&length, &start[8], length_bytes);
  const std::uint64_t offset = 8 + length_bytes + length;
  if (length > kLongestHeader || offset > file.size()) fail<FileError>("{}: its header cannot be that long", path);

  Header header = parse_header(path, file.read(8 + length_bytes, length));
  const std::optional<std::uint64_t> size = formats::bytes_of(header.dtype, header.shape);
  if (!size) fail<FileError>("{}: no tensor can have its shape", path);
  if (*size > file.size() - offset) {
    fail<FileError>("{} is cut short: it has {} of {} bytes of data", path, file.size() - offset, *size);
  }
  if (header.fortran_order) std::ranges::reverse(header.shape);
  const Shape shape(header.shape.begin(), header.shape.end());
  const int width = size_of(header.dtype);
  const auto swapped = [&] {
    std::string bytes = file.read(offset, *size);
    for (auto at = bytes.begin(); at != bytes.end(); at += width) std::reverse(at, at + width);
    return asarray(bytes.data(), header.dtype, shape, {.device = device});
  };
  const Tensor stored = header.big_endian && width > 1 ? swapped()
                                                       : formats::read_tensor(file, offset, header.dtype, shape,
                                                                              {.mmap = false, .device = device});
  return header.fortran_order ? stored.T() : stored;
}

void save_npy(const std::string& path, const Tensor& tensor) {
  const DType dtype = tensor.dtype() == DType::BFloat16 ? DType::Float32 : tensor.dtype();
  const std::int64_t count = tensor.size().value();
  std::string bytes(count * size_of(dtype), '\0');
  tensor.read(dtype, bytes.data(), count);

  std::string extents;
  for (const Size& extent : tensor.shape()) extents += fmt::format("{}, ", extent.value());
  std::string header =
      fmt::format("{{'descr': '<{}', 'fortran_order': False, 'shape': ({}), }}", code_of(dtype), extents);
  // The data starts at a multiple of 64 bytes.
  header.append(63 - (10 + header.size()) % 64, ' ').push_back('\n');
  AtomicFile file(path);
  file.append(kMagic);
  file.append(std::string{1, 0, static_cast<char>(header.size() & 255), static_cast<char>(header.size() >> 8)});
  file.append(header);
  file.append(bytes);
  file.commit();
}

}  // namespace pellucid

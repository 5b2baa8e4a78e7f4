#include "compile/packing.h"

#include <algorithm>
#include <cstring>

#include "base/fail.h"
#include "pellucid/ir/graph.h"

namespace pellucid {

/// Outside the unnamed namespace, where a function that is never defined draws a warning.
struct AnyField {
  template <class T>
  operator T() const;
};

namespace {

using ir::Node;

template <class T, class... Fields>
constexpr std::size_t field_count() {
  if constexpr (requires { T{Fields{}..., AnyField{}}; }) {
    return field_count<T, Fields..., AnyField>();
  } else {
    return sizeof...(Fields);
  }
}

/// Calls `visit` with all members of a plain struct, so that one which is added later cannot be forgotten here.
template <class T>
void with_fields(T& x, const auto& visit) {
  constexpr std::size_t kCount = field_count<std::remove_const_t<T>>();
  static_assert(kCount <= 32, "Add a line below.");
#define PELLUCID_FIELDS(count, ...)  \
  if constexpr (kCount == (count)) { \
    auto& [__VA_ARGS__] = x;         \
    visit(__VA_ARGS__);              \
  }
  PELLUCID_FIELDS(1, a)
  PELLUCID_FIELDS(2, a, b)
  PELLUCID_FIELDS(3, a, b, c)
  PELLUCID_FIELDS(4, a, b, c, d)
  PELLUCID_FIELDS(5, a, b, c, d, e)
  PELLUCID_FIELDS(6, a, b, c, d, e, f)
  PELLUCID_FIELDS(7, a, b, c, d, e, f, g)
  PELLUCID_FIELDS(8, a, b, c, d, e, f, g, h)
  PELLUCID_FIELDS(9, a, b, c, d, e, f, g, h, i)
  PELLUCID_FIELDS(10, a, b, c, d, e, f, g, h, i, j)
  PELLUCID_FIELDS(11, a, b, c, d, e, f, g, h, i, j, k)
  PELLUCID_FIELDS(12, a, b, c, d, e, f, g, h, i, j, k, l)
  PELLUCID_FIELDS(13, a, b, c, d, e, f, g, h, i, j, k, l, m)
  PELLUCID_FIELDS(14, a, b, c, d, e, f, g, h, i, j, k, l, m, n)
  PELLUCID_FIELDS(15, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o)
  PELLUCID_FIELDS(16, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p)
  PELLUCID_FIELDS(17, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q)
  PELLUCID_FIELDS(18, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r)
  PELLUCID_FIELDS(19, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s)
  PELLUCID_FIELDS(20, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t)
  PELLUCID_FIELDS(21, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u)
  PELLUCID_FIELDS(22, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v)
  PELLUCID_FIELDS(23, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w)
  PELLUCID_FIELDS(24, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y)
  PELLUCID_FIELDS(25, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z)
  PELLUCID_FIELDS(26, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa)
  PELLUCID_FIELDS(27, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb)
  PELLUCID_FIELDS(28, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb, cc)
  PELLUCID_FIELDS(29, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb, cc, dd)
  PELLUCID_FIELDS(30, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb, cc, dd, ee)
  PELLUCID_FIELDS(31, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb, cc, dd, ee, ff)
  PELLUCID_FIELDS(32, a, b, c, d, e, f, g, h, i, j, k, l, m, n, o, p, q, r, s, t, u, v, w, y, z, aa, bb, cc, dd, ee, ff,
                  gg)
#undef PELLUCID_FIELDS
}

template <class T>
concept Whole = std::is_integral_v<T> || std::is_enum_v<T>;

/// A node is the count of nodes that are new to the stream, those in dependency order, and then its own number.
class Writer {
 public:
  std::string bytes;

  template <Whole T>
  void put(T value) {
    auto rest = static_cast<std::uint64_t>(value);
    for (; rest >= 128; rest >>= 7) bytes += static_cast<char>(rest | 128);
    bytes += static_cast<char>(rest);
  }
  void put(double value) { put(std::bit_cast<std::uint64_t>(value)); }
  void put(const std::string& text) {
    put(text.size());
    bytes += text;
  }
  template <class T>
  void put(const std::vector<T>& items) {
    put(items.size());
    for (const T& item : items) put(item);
  }
  template <class T>
  void put(const std::optional<T>& item) {
    put(item.has_value());
    if (item) put(*item);
  }
  void put(const ir::BufferInfo& /*buffer*/) { fail<InternalError>("a compiled graph holds a buffer"); }
  template <class T>
    requires std::is_aggregate_v<T>
  void put(const T& record) {
    with_fields(record, [&](const auto&... fields) { (put(fields), ...); });
  }

  void put(const Node& root) {
    const auto is_new = [&](const Node& node) { return !numbers_.contains(node); };
    ir::Nodes fresh = root && is_new(root) ? toposort(root, is_new) : ir::Nodes{};
    std::erase_if(fresh, std::not_fn(is_new));
    put(fresh.size());
    for (const Node& node : fresh) {
      put(node.op());
      put(node.dtype());
      put(node.lanes());
      put(node.size());
      for (const Node& source : node.sources()) put(numbers_.at(source));
      put(node.argument().index());
      std::visit([&](const auto& argument) { put(argument); }, node.argument());
      numbers_.emplace(node, numbers_.size() + 1);
    }
    put(root ? numbers_.at(root) : 0);
  }

 private:
  ir::NodeMap<std::size_t> numbers_;
};

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  template <Whole T>
  void get(T& value) {
    value = static_cast<T>(number());
  }
  void get(double& value) { value = std::bit_cast<double>(number()); }
  void get(std::string& text) {
    const std::size_t size = below(rest_.size());
    text = rest_.substr(0, size);
    rest_.remove_prefix(text.size());
  }
  template <class T>
  void get(std::vector<T>& items) {
    items.resize(below(rest_.size()));
    for (T& item : items) get(item);
  }
  template <class T>
  void get(std::optional<T>& item) {
    if (number() != 0) get(item.emplace());
  }
  static void get(ir::BufferInfo& /*buffer*/) { refuse(); }
  template <class T>
    requires std::is_aggregate_v<T>
  void get(T& record) {
    with_fields(record, [&](auto&... fields) { (get(fields), ...); });
  }

  void get(Node& root) {
    for (std::size_t count = below(rest_.size()); count > 0; --count) {
      const auto op = static_cast<ir::Op>(below(ir::kOpCount));
      ir::Type type;
      type.dtype = static_cast<DType>(below(static_cast<std::size_t>(DType::Void) + 1));
      get(type.lanes);
      ir::Nodes sources(below(rest_.size()));
      for (Node& source : sources) source = nodes_[below(nodes_.size())];
      if (!std::ranges::all_of(sources, [](const Node& source) { return bool{source}; })) refuse();
      ir::Argument argument;
      get_argument(argument, below(kKinds), std::make_index_sequence<kKinds>());
      nodes_.emplace_back(op, type, std::move(sources), std::move(argument));
    }
    root = nodes_[below(nodes_.size())];
  }

 private:
  static constexpr std::size_t kKinds = std::variant_size_v<ir::Argument>;

  [[noreturn]] static void refuse() { fail<FileError>("a stored schedule is damaged"); }

  std::uint64_t number() {
    std::uint64_t value = 0;
    for (int shift = 0; shift < 64 && !rest_.empty(); shift += 7) {
      const auto byte = static_cast<unsigned char>(rest_.front());
      rest_.remove_prefix(1);
      value |= std::uint64_t{byte & 127U} << shift;
      if (byte < 128) return value;
    }
    refuse();
  }

  std::size_t below(std::size_t limit) {
    const std::uint64_t value = number();
    if (value >= limit) refuse();
    return value;
  }

  template <std::size_t... kIndices>
  void get_argument(ir::Argument& argument, std::size_t kind, std::index_sequence<kIndices...> /*all*/) {
    ((kind == kIndices ? get(argument.emplace<kIndices>()) : void()), ...);
  }

  std::string_view rest_;
  ir::Nodes nodes_{Node()};
};

}  // namespace

std::string pack(const Target& target, const CompileOptions& options) {
  static_assert(field_count<CompileOptions>() == 5, "A new option that changes the result belongs here.");
  Writer writer;
  writer.put(target);
  writer.put(options.numerics);
  writer.put(options.donated);
  for (const auto& [kernel, plan] : options.plans) {
    writer.put(kernel);
    writer.put(plan);
  }
  return std::move(writer.bytes);
}

std::string pack(const Node& outputs, const Compiled& compiled) {
  Writer writer;
  writer.put(outputs);
  writer.put(compiled);
  return std::move(writer.bytes);
}

std::optional<Compiled> unpack(const Node& outputs, std::string_view bytes) {
  Reader reader(bytes);
  Node stored;
  reader.get(stored);
  if (stored != outputs) return std::nullopt;
  Compiled compiled;
  reader.get(compiled);
  return compiled;
}

}  // namespace pellucid

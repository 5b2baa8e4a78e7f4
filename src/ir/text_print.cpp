#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>

#include "base/fail.h"
#include "ir/facts.h"
#include "ir/text_fields.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"

namespace pellucid::ir {
namespace {

template <class Items, class Spell>
std::string joined(const Items& items, const Spell& spell) {
  std::string out;
  for (const auto& item : items) out += (out.empty() ? "" : ", ") + spell(item);
  return out;
}

/// The shortest decimal that reads back as the same value of `dtype`.
std::string spell_real(double value, DType dtype) {
  if (std::isnan(value)) {
    const auto bits = std::bit_cast<std::uint64_t>(value);
    return bits == 0x7ff8000000000000 ? "nan" : fmt::format("nan.{:x}", bits);
  }
  std::string out = fmt::format("{}", static_cast<float>(value));
  double back = 0;
  std::from_chars(out.data(), out.data() + out.size(), back);
  if (round_to(dtype, back) != value) out = fmt::format("{}", value);
  return out.find_first_of(".en") == std::string::npos ? out + ".0" : out;
}

struct Speller {
  std::string out;

  static std::string spell(std::monostate) { return ""; }
  static std::string spell(double value) { return spell_real(value, DType::Float64); }
  static std::string spell(Op op) { return std::string(name_of(op)); }
  static std::string spell(const Digit& x) { return fmt::format("({}, {}, {})", x.axis, x.extent, x.place); }

  static std::string spell(const std::string& value) {
    std::string quoted = "\"";
    for (const char c : value) {
      const bool plain = c >= ' ' && c <= '~' && c != '"' && c != '\\';
      quoted += plain ? std::string(1, c) : fmt::format("\\{:02x}", static_cast<unsigned char>(c));
    }
    return quoted + '"';
  }

  template <class T>
  static std::string spell(const std::vector<T>& items) {
    return "[" + joined(items, [](const T& item) { return spell(item); }) + "]";
  }

  template <class T>
  static std::string spell(T value) {
    if constexpr (text::Worded<T>) {
      return std::string(text::words(value).at(static_cast<std::size_t>(value)));
    } else if constexpr (std::is_integral_v<T>) {
      return std::to_string(value);
    } else {
      Speller speller;
      text::fields(value, speller);
      return speller.out;
    }
  }

  template <class T>
  void operator()(std::string_view name, const T& value) {
    out += fmt::format("{}{}={}", out.empty() ? "" : " ", name, spell(value));
  }
};

std::string spell_argument(const Argument& argument) {
  if (std::holds_alternative<std::monostate>(argument)) return "";
  const std::string_view tag = text::kTags.at(argument.index());
  const std::string value = std::visit([](const auto& x) { return Speller::spell(x); }, argument);
  return fmt::format("{{{}{}{}}}", tag, tag.empty() ? "" : " ", value);
}

std::string spell_literal(const Node& node) {
  const DType dtype = node.dtype();
  if (dtype == DType::Bool) return Speller::spell(node.number() != 0);
  if (dtype == DType::Index) return std::to_string(node.number());
  const std::string value = is_float(dtype) ? spell_real(node.as<double>(), dtype) : std::to_string(node.number());
  return fmt::format("{}:{}", value, name_of(dtype));
}

/// Whether the node is a Tuple without Tuples in it, which is written in brackets where it is used.
bool is_list(const Node& node) {
  return node.is(Op::Tuple) && node.type() == Type() && std::holds_alternative<std::monostate>(node.argument()) &&
         std::ranges::none_of(node.sources(), [](const Node& item) { return item.is(Op::Tuple); });
}

class Printer {
 public:
  std::string out;

  /// Gives a line to each node under `root` that needs one and has none yet.
  void define_all(const Node& root) {
    for (const Node& node : toposort(root, [&](const Node& node) { return !names_.contains(node); })) {
      if (!is_literal(node) && !is_list(node) && !names_.contains(node)) line(node, true);
    }
  }

  void line(const Node& node, bool named, int depth = 0) {
    out.append(2 * static_cast<std::size_t>(depth), ' ');
    if (named) out += fmt::format("%{} = ", names_.try_emplace(node, names_.size()).first->second);
    out += name_of(node.op());
    if (node.type() != Type()) out += " " + name_of(node.type());
    if (node.size() > 0) out += " " + list(node.sources());
    if (const std::string argument = spell_argument(node.argument()); !argument.empty()) out += " " + argument;
    out += '\n';
  }

  [[nodiscard]] std::string list(const Nodes& nodes) const {
    return "(" + joined(nodes, [&](const Node& node) { return use(node); }) + ")";
  }

 private:
  [[nodiscard]] std::string item(const Node& node) const {
    return is_literal(node) ? spell_literal(node) : fmt::format("%{}", names_.at(node));
  }

  [[nodiscard]] std::string use(const Node& node) const {
    return is_list(node) ? "[" + joined(node.sources(), [&](const Node& x) { return item(x); }) + "]" : item(node);
  }

  NodeMap<std::size_t> names_;
};

}  // namespace

std::string name_of(Type type) {
  return type.lanes == 1 ? std::string(name_of(type.dtype)) : fmt::format("{}x{}", name_of(type.dtype), type.lanes);
}

std::string to_text(const Node& root) {
  Printer printer;
  printer.out = fmt::format("pellucid graph {}\n", text::kVersion);
  printer.define_all(root);
  if (is_literal(root) || is_list(root)) printer.line(root, true);
  return printer.out;
}

std::string to_text(const Program& program) {
  Printer printer;
  printer.out = fmt::format("pellucid program {}\nname {}\nthreads {}\ncluster {}\nlocal_bytes {}\n", text::kVersion,
                            Speller::spell(program.name), program.threads, program.cluster, program.local_bytes);
  const auto header = [&](std::string_view key, const Nodes& nodes) {
    for (const Node& node : nodes) printer.define_all(node);
    printer.out += fmt::format("{} {}\n", key, printer.list(nodes));
  };
  header("buffers", program.buffers);
  header("scalars", program.scalars);
  header("views", program.views);
  header("blocks", program.blocks ? Nodes{program.blocks} : Nodes{});

  NodeSet listed;
  NodeSet used;
  for (const Node& node : program.instructions) {
    for (const Node& source : node.sources()) {
      if (used.insert(source).second && (!listed.contains(source) || is_list(source))) printer.define_all(source);
    }
    listed.insert(node);
  }

  printer.out += "instructions\n";
  int depth = 1;
  for (const Node& node : program.instructions) {
    if (node.is(Op::End) || node.is(Op::Else) || node.is(Op::EndIf)) depth = std::max(depth - 1, 1);
    printer.line(node, used.contains(node) && !is_literal(node), depth);
    if (node.is(Op::Range) || node.is(Op::If) || node.is(Op::Else)) ++depth;
  }
  return printer.out;
}

std::string summary(const Node& node, int depth) {
  constexpr std::size_t kMostSources = 6;
  struct Frame {
    const Node* node;
    std::size_t next;
  };
  std::string out;
  std::vector<Frame> stack;
  const auto open = [&](const Node& x) {
    if (is_literal(x)) {
      out += spell_literal(x);
      return;
    }
    out += name_of(x.op());
    if (x.type() != Type() && (stack.empty() || !is_arithmetic(x.op()))) out += ":" + name_of(x.type());
    if (const auto* tile = std::get_if<TileInfo>(&x.argument())) {
      out += fmt::format("{{{}, {}x{}}}", tile->id, tile->rows, tile->columns);
    } else if (!std::holds_alternative<Layout>(x.argument())) {
      out += spell_argument(x.argument());
    }
    if (x.size() == 0) return;
    out += std::ssize(stack) < depth ? "(" : "(...)";
    if (std::ssize(stack) < depth) stack.push_back({&x, 0});
  };
  open(node);
  while (!stack.empty()) {
    const Node& top = *stack.back().node;
    const std::size_t next = stack.back().next++;
    if (next == std::min(top.size(), kMostSources)) {
      out += next < top.size() ? ", ...)" : ")";
      stack.pop_back();
    } else {
      out += next > 0 ? ", " : "";
      open(top[next]);
    }
  }
  return out;
}

}  // namespace pellucid::ir

#include <algorithm>
#include <bit>
#include <charconv>
#include <cmath>
#include <unordered_map>

#include "base/fail.h"
#include "ir/text_fields.h"
#include "pellucid/ir/build.h"
#include "pellucid/ir/text.h"

namespace pellucid::ir {
namespace {

template <class T, class... Base>
std::optional<T> number_in(std::string_view word, Base... base) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value, base...);
  return error == std::errc() && end == word.data() + word.size() ? std::optional(value) : std::nullopt;
}

std::optional<double> real_in(std::string_view word) {
  if (!word.starts_with("nan.")) return number_in<double>(word);
  const double value = std::bit_cast<double>(number_in<std::uint64_t>(word.substr(4), 16).value_or(0));
  return std::isnan(value) ? std::optional(value) : std::nullopt;
}

/// Cuts text into lines, words, strings and marks.
class Scanner {
 public:
  explicit Scanner(std::string_view text) : text_(text) {}

  [[noreturn]] void refuse(std::string_view message) const {
    const std::string_view before = text_.substr(0, token_);
    fail<ValueError>("IR text, line {}, column {}: {}", std::ranges::count(before, '\n') + 1,
                     token_ - before.rfind('\n'), message);
  }

  [[noreturn]] void expected(std::string_view what) {
    at_ = token_;
    const std::string_view word = peek_word();
    if (at_line_end()) refuse(fmt::format("expected {}, but the line ends", what));
    refuse(fmt::format("expected {}, not '{}'", what, word.empty() ? text_.substr(at_, 1) : word.substr(0, 40)));
  }

  /// The next character that is not a space or a comment. A newline at the end of the text.
  char peek() {
    at_ = std::min(text_.find_first_not_of(" \t\r", at_), text_.size());
    if (at_ < text_.size() && text_[at_] == '#') at_ = std::min(text_.find('\n', at_), text_.size());
    token_ = at_;
    return at_ < text_.size() ? text_[at_] : '\n';
  }

  bool at_line_end() { return peek() == '\n'; }

  /// Skips empty lines. Returns false at the end of the text.
  bool next_line() {
    while (at_line_end() && at_ < text_.size()) ++at_;
    return at_ < text_.size();
  }

  void end_line() {
    if (!at_line_end()) expected("the end of the line");
  }

  bool accept(char mark) {
    if (peek() != mark) return false;
    ++at_;
    return true;
  }

  void expect(char mark) {
    if (!accept(mark)) expected(fmt::format("'{}'", mark));
  }

  std::string_view peek_word() {
    peek();
    const auto in_word = [](unsigned char c) {
      return std::isalnum(c) != 0 || c == '_' || c == '.' || c == '+' || c == '-';
    };
    std::size_t end = at_;
    while (end < text_.size() && in_word(text_[end])) ++end;
    return text_.substr(at_, end - at_);
  }

  std::string_view word() {
    const std::string_view word = peek_word();
    at_ += word.size();
    return word;
  }

  bool accept(std::string_view wanted) { return peek_word() == wanted && !word().empty(); }

  std::string string() {
    expect('"');
    std::string value;
    for (; at_ < text_.size() && text_[at_] != '"' && text_[at_] != '\n'; ++at_) {
      if (text_[at_] != '\\') {
        value += text_[at_];
        continue;
      }
      const std::optional<unsigned char> code = number_in<unsigned char>(text_.substr(at_ + 1, 2), 16);
      if (!code) refuse("a backslash in a string takes two hexadecimal digits");
      value += static_cast<char>(*code);
      at_ += 2;
    }
    if (at_ >= text_.size() || text_[at_++] != '"') refuse("the string is not closed");
    return value;
  }

  /// Reads items between two marks, with commas between them.
  template <class Item>
  void sequence(char open, char close, const Item& item) {
    expect(open);
    if (accept(close)) return;
    do {
      item();
    } while (accept(','));
    expect(close);
  }

 private:
  std::string_view text_;
  std::size_t at_ = 0;
  std::size_t token_ = 0;  ///< The start of what was looked at last, where an error points.
};

/// Reads the values of arguments.
struct Reader {
  Scanner& in;

  void read(std::monostate&) {}
  void read(std::string& value) { value = in.string(); }
  void read(double& value) { value = found(real_in(in.word()), "a number"); }
  void read(Op& op) { op = found(op_named(in.word()), "the name of an op"); }

  void read(Digit& digit) {
    in.expect('(');
    read(digit.axis);
    in.expect(',');
    read(digit.extent);
    in.expect(',');
    read(digit.place);
    in.expect(')');
  }

  template <class T>
  void read(std::vector<T>& items) {
    in.sequence('[', ']', [&] { read(items.emplace_back()); });
  }

  template <class T>
  void read(T& value) {
    if constexpr (text::Worded<T>) {
      const auto words = text::words(T{});
      const auto* word = std::ranges::find(words, in.word());
      if (word == words.end()) in.expected(fmt::format("a word such as '{}'", words[0]));
      value = static_cast<T>(word - words.begin());
    } else if constexpr (std::is_integral_v<T>) {
      value = found(number_in<T>(in.word()), fmt::format("an integer of {} bits", 8 * sizeof(T)));
    } else {
      text::fields(value, *this);
    }
  }

  /// A field that is left out keeps its default.
  template <class T>
  void operator()(std::string_view name, T& value) {
    if (!in.accept(name)) return;
    in.expect('=');
    read(value);
  }

  template <class T>
  T found(const std::optional<T>& value, std::string_view what) {
    if (!value) in.expected(what);
    return *value;
  }
};

template <std::size_t... Alternatives>
Argument blank_argument(std::size_t alternative, std::index_sequence<Alternatives...>) {
  return std::array{Argument(std::in_place_index<Alternatives>)...}.at(alternative);
}

class Parser {
 public:
  Scanner in;
  Reader reader{in};

  explicit Parser(std::string_view text) : in(text) {}

  /// The first line, which may be left out.
  void header(std::string_view kind) {
    if (!in.next_line() || !in.accept("pellucid")) return;
    if (!in.accept(kind)) in.expected(fmt::format("'{}'", kind));
    if (!in.accept(text::kVersion)) in.expected(fmt::format("version {} of the text form", text::kVersion));
    in.end_line();
  }

  Node line() {
    std::string_view name;
    if (in.accept('%')) {
      name = in.word();
      if (name.empty()) in.expected("a name");
      in.expect('=');
    }
    Op op{};
    reader.read(op);
    const Type type = in.peek_word().empty() ? Type() : this->type();
    Nodes sources = in.peek() == '(' ? list() : Nodes{};
    Node node(op, type, std::move(sources), in.accept('{') ? argument() : Argument());
    in.end_line();
    if (!name.empty()) names_[name] = node;
    return node;
  }

  Nodes list() {
    Nodes nodes;
    in.sequence('(', ')', [&] {
      if (in.peek() != '[') return nodes.push_back(item());
      Nodes items;
      in.sequence('[', ']', [&] { items.push_back(item()); });
      nodes.push_back(tuple(std::move(items)));
    });
    return nodes;
  }

 private:
  Type type() {
    const std::string_view word = in.word();
    if (const std::optional<DType> scalar = dtype_named(word)) return *scalar;
    const std::size_t cross = word.rfind('x');
    const std::optional<DType> dtype = dtype_named(word.substr(0, cross));
    const std::optional<int> lanes = number_in<int>(word.substr(cross + 1));
    if (!dtype || !lanes) in.expected("a type such as 'float32' or 'float32x4'");
    return {*dtype, *lanes};
  }

  Node item() {
    if (in.accept('%')) {
      const std::string_view name = in.word();
      if (!names_.contains(name)) in.refuse(fmt::format("%{} is not defined on an earlier line", name));
      return names_.at(name);
    }
    const std::string_view word = in.word();
    if (word == "true" || word == "false") return boolean(word == "true");
    const std::optional<double> real = real_in(word);
    if (!real) in.expected("a %name or a constant");
    const DType dtype = in.accept(':') ? reader.found(dtype_named(in.word()), "a scalar type") : DType::Index;
    if (is_float(dtype)) return {Op::Const, dtype, {}, std::isnan(*real) ? *real : round_to(dtype, *real)};
    const std::optional<std::int64_t> whole = number_in<std::int64_t>(word);
    if (!whole || dtype == DType::Void || wrap_to(dtype, *whole) != *whole) {
      in.refuse(fmt::format("{} is not a value of type {}", word, name_of(dtype)));
    }
    return constant(dtype, *whole);
  }

  /// An argument after its opening brace.
  Argument argument() {
    Argument argument;
    const std::string_view word = in.peek_word();
    if (in.peek() == '[') {
      argument = Ints();
    } else if (in.peek() == '"') {
      argument = std::string();
    } else if (!word.empty() && word.find_first_not_of("-0123456789") == std::string_view::npos) {
      argument = std::int64_t{};
    } else if (real_in(word)) {
      argument = double{};
    } else {
      const auto* tag = std::ranges::find(text::kTags, in.word());
      if (word.empty() || tag == text::kTags.end()) in.expected("an argument");
      argument = blank_argument(tag - text::kTags.begin(), std::make_index_sequence<text::kTags.size()>());
    }
    std::visit([&](auto& value) { reader.read(value); }, argument);
    in.expect('}');
    return argument;
  }

  std::unordered_map<std::string_view, Node> names_;
};

}  // namespace

Node parse_node(std::string_view text) {
  Parser parser(text);
  parser.header("graph");
  Node root;
  while (parser.in.next_line()) root = parser.line();
  if (!root) parser.in.refuse("the text holds no node");
  return root;
}

Program parse_program(std::string_view text) {
  Parser parser(text);
  Scanner& in = parser.in;
  parser.header("program");
  Program program;
  for (; in.next_line() && !in.accept("instructions"); in.end_line()) {
    if (in.peek() == '%') {
      parser.line();
    } else if (in.accept("name")) {
      parser.reader.read(program.name);
    } else if (in.accept("threads")) {
      parser.reader.read(program.threads);
    } else if (in.accept("cluster")) {
      parser.reader.read(program.cluster);
    } else if (in.accept("local_bytes")) {
      parser.reader.read(program.local_bytes);
    } else if (in.accept("buffers")) {
      program.buffers = parser.list();
    } else if (in.accept("scalars")) {
      program.scalars = parser.list();
    } else if (in.accept("views")) {
      program.views = parser.list();
    } else if (in.accept("blocks")) {
      const Nodes blocks = parser.list();
      if (blocks.size() > 1) in.refuse("'blocks' takes one expression");
      program.blocks = blocks.empty() ? Node() : blocks[0];
    } else {
      in.expected("a field of the program, a %name or 'instructions'");
    }
  }
  in.end_line();
  while (in.next_line()) program.instructions.push_back(parser.line());
  return program;
}

}  // namespace pellucid::ir

#include "formats/json.h"

#include <bit>
#include <nlohmann/json.hpp>
#include <utility>

#include "base/fail.h"
#include "base/json_writing.h"
#include "formats/file.h"

namespace pellucid::formats {

/// Values in the order in which they start in the text.
struct JsonTree {
  struct Text {
    std::uint32_t start = 0;
    std::uint32_t size = 0;
  };

  struct Value {
    Json::Type type;
    std::uint32_t parent;
    std::uint32_t end;  ///< Just past the last value inside it.
    Text key;
    std::int64_t bits;
  };

  std::string_view operator[](Text text) const { return std::string_view(strings).substr(text.start, text.size); }

  std::string source;
  std::string strings;
  std::vector<Value> values;
};

namespace {

using Type = Json::Type;

/// Takes the events of nlohmann's parser.
class Builder {
 public:
  explicit Builder(JsonTree& tree) : tree_(tree) {}

  bool null() { return add(Type::Null, 0); }
  bool boolean(bool value) { return add(Type::Bool, value); }
  bool number_integer(std::int64_t value) { return add(Type::Integer, value); }
  bool number_unsigned(std::uint64_t value) {
    if (std::in_range<std::int64_t>(value)) return number_integer(static_cast<std::int64_t>(value));
    return number_float(static_cast<double>(value), {});
  }
  bool number_float(double value, const std::string&) { return add(Type::Float, std::bit_cast<std::int64_t>(value)); }
  bool string(const std::string& value) { return add(Type::String, std::bit_cast<std::int64_t>(store(value))); }
  static bool binary(const nlohmann::json::binary_t&) { return false; }
  bool key(const std::string& name) {
    key_ = store(name);
    return true;
  }
  bool start_object(std::size_t) { return open(Type::Object); }
  bool start_array(std::size_t) { return open(Type::Array); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool parse_error(std::size_t position, const std::string&, const std::exception& error) const {
    // The message ends with the text that was being read, which may be long or not printable.
    std::string_view message = error.what();
    message = message.substr(0, message.find("; last read"));
    const std::size_t place = message.find("at line");
    fail<FileError>("{} is not valid JSON {}", tree_.source,
                    place == std::string_view::npos ? fmt::format("at byte {}", position) : message.substr(place));
  }

 private:
  JsonTree::Text store(const std::string& text) {
    const auto start = static_cast<std::uint32_t>(tree_.strings.size());
    tree_.strings += text;
    return {start, static_cast<std::uint32_t>(text.size())};
  }

  bool add(Type type, std::int64_t bits) {
    if (tree_.values.size() == kMaxJsonValues) {
      fail<FileError>("{} holds more than the limit of {} JSON values", tree_.source, kMaxJsonValues);
    }
    const auto index = static_cast<std::uint32_t>(tree_.values.size());
    tree_.values.push_back({type, open_.empty() ? 0 : open_.back(), index + 1, std::exchange(key_, {}), bits});
    return true;
  }

  bool open(Type type) {
    if (open_.size() == kMaxJsonDepth) {
      fail<FileError>("{} nests deeper than the limit of {} levels", tree_.source, kMaxJsonDepth);
    }
    add(type, 0);
    open_.push_back(tree_.values.size() - 1);
    return true;
  }

  bool close() {
    tree_.values[open_.back()].end = tree_.values.size();
    open_.pop_back();
    return true;
  }

  JsonTree& tree_;
  JsonTree::Text key_;
  std::vector<std::uint32_t> open_;
};

/// Such as `model.merges[3]`.
std::string path_to(const JsonTree& tree, std::uint32_t index) {
  std::string path;
  for (; index != 0; index = tree.values[index].parent) {
    const std::uint32_t parent = tree.values[index].parent;
    if (tree.values[parent].type == Type::Array) {
      std::size_t position = 0;
      for (std::uint32_t at = parent + 1; at != index; at = tree.values[at].end) ++position;
      path.insert(0, fmt::format("[{}]", position));
    } else {
      path.insert(0, fmt::format("{}{}", parent == 0 ? "" : ".", tree[tree.values[index].key]));
    }
  }
  return path;
}

}  // namespace

JsonDocument::JsonDocument(std::string_view text, std::string source) {
  if (text.size() > kMaxJsonBytes) {
    fail<FileError>("{} has {} bytes of JSON, and the limit is {}", source, text.size(), kMaxJsonBytes);
  }
  if (text.starts_with("\xFF\xFE") || text.starts_with("\xFE\xFF")) {
    fail<FileError>("{} is encoded as UTF-16. Save it as UTF-8.", source);
  }
  auto tree = std::make_shared<JsonTree>();
  tree->source = std::move(source);
  Builder builder(*tree);
  nlohmann::json::sax_parse(text.data(), text.data() + text.size(), &builder);
  tree_ = std::move(tree);
}

JsonDocument JsonDocument::read(const std::string& path) {
  const std::string text = read_file(path, kMaxJsonBytes);
  refuse_known_format(path, text, "JSON");
  return {text, path};
}

Json::Type Json::type() const { return is_present() ? tree_->values[index_].type : Type::Null; }

Json Json::operator[](std::string_view name) const {
  Json found(tree_, index_, name);
  if (is_null()) return found;
  expect(Type::Object, "an object");
  for (std::uint32_t at = index_ + 1; at != tree_->values[index_].end; at = tree_->values[at].end) {
    if ((*tree_)[tree_->values[at].key] == name) found = {tree_, at};
  }
  return found;
}

std::vector<Json> Json::members() const {
  if (is_null()) return {};
  expect(Type::Object, "an object");
  return children();
}

std::vector<Json> Json::elements() const {
  if (is_null()) return {};
  expect(Type::Array, "a list");
  return children();
}

std::vector<Json> Json::children() const {
  std::vector<Json> result;
  for (std::uint32_t at = index_ + 1; at != tree_->values[index_].end; at = tree_->values[at].end) {
    result.push_back({tree_, at});
  }
  return result;
}

std::string_view Json::key() const { return is_present() ? (*tree_)[tree_->values[index_].key] : absent_; }

bool Json::boolean() const {
  expect(Type::Bool, "true or false");
  return tree_->values[index_].bits != 0;
}

std::int64_t Json::integer(std::int64_t min, std::int64_t max) const {
  expect(Type::Integer, "an integer");
  const std::int64_t value = tree_->values[index_].bits;
  if (value < min || value > max) refuse(fmt::format("is {}, but must lie between {} and {}", value, min, max));
  return value;
}

double Json::number() const {
  if (type() == Type::Integer) return static_cast<double>(tree_->values[index_].bits);
  expect(Type::Float, "a number");
  return std::bit_cast<double>(tree_->values[index_].bits);
}

std::string_view Json::string() const {
  expect(Type::String, "a string");
  return (*tree_)[std::bit_cast<JsonTree::Text>(tree_->values[index_].bits)];
}

std::string Json::text() const {
  switch (type()) {
    case Type::Null: return "null";
    case Type::Bool: return boolean() ? "true" : "false";
    case Type::Integer: return std::to_string(tree_->values[index_].bits);
    case Type::String: return json_string(string());
    case Type::Float: {
      const std::string digits = fmt::format("{}", number());
      return digits.find_first_of(".e") == std::string::npos ? digits + ".0" : digits;
    }
    case Type::Array:
    case Type::Object: break;
  }
  const bool is_object = type() == Type::Object;
  std::string inside;
  for (const Json& child : children()) {
    if (!inside.empty()) inside += ", ";
    if (is_object) inside += json_string(child.key()) + ": ";
    inside += child.text();
  }
  return is_object ? fmt::format("{{{}}}", inside) : fmt::format("[{}]", inside);
}

void Json::expect(Type wanted, std::string_view description) const {
  if (type() == wanted) return;
  refuse(is_present() ? fmt::format("must be {}", description) : "is missing");
}

void Json::refuse(std::string_view problem) const {
  std::string path = path_to(*tree_, index_);
  if (!is_present()) path += fmt::format("{}{}", path.empty() ? "" : ".", absent_);
  fail<FileError>("{}: {} {}", tree_->source, path.empty() ? "the top level" : formats::quoted(path), problem);
}

}  // namespace pellucid::formats

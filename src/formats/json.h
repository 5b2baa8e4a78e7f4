#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace pellucid::formats {

inline constexpr std::uint64_t kMaxJsonBytes = 100'000'000;
inline constexpr std::size_t kMaxJsonDepth = 64;
inline constexpr std::size_t kMaxJsonValues = 8'000'000;

struct JsonTree;

/// A value of a JsonDocument, valid while the document lives. An absent member reads as null. Asking for the wrong
/// type throws a FileError that names the file and the member, so readers state only what they expect.
class Json {
 public:
  enum class Type : std::uint8_t { Null, Bool, Integer, Float, String, Array, Object };

  Type type() const;
  bool is_null() const { return type() == Type::Null; }
  /// Whether it is written in the file, if only as null.
  bool is_present() const { return absent_.empty(); }

  /// Of members with one name, the last counts, as in Python. Null has no members.
  Json operator[](std::string_view name) const;
  /// The members of an object, or the elements of an array, in the file's order. Null has none.
  std::vector<Json> members() const;
  std::vector<Json> elements() const;
  /// The name that this member has in its object.
  std::string_view key() const;

  bool boolean() const;
  std::int64_t integer(std::int64_t min, std::int64_t max) const;
  double number() const;
  std::string_view string() const;

  bool boolean_or(bool otherwise) const { return is_null() ? otherwise : boolean(); }
  double number_or(double otherwise) const { return is_null() ? otherwise : number(); }
  std::string_view string_or(std::string_view otherwise) const { return is_null() ? otherwise : string(); }

  /// The value as JSON text on one line.
  std::string text() const;

  /// Throws "<file>: <member> <problem>".
  [[noreturn]] void refuse(std::string_view problem) const;

 private:
  friend class JsonDocument;
  Json(const JsonTree* tree, std::uint32_t index, std::string_view absent = {})
      : tree_(tree), index_(index), absent_(absent) {}

  void expect(Type wanted, std::string_view description) const;
  std::vector<Json> children() const;

  const JsonTree* tree_;
  std::uint32_t index_;      ///< For an absent member, of the value that lacks it.
  std::string_view absent_;  ///< The name that was asked for in vain.
};

/// Parsed JSON, stored flat so that a vocabulary of a hundred thousand members costs a few allocations.
class JsonDocument {
 public:
  /// `source` names the text in errors. A byte-order mark is skipped.
  JsonDocument(std::string_view text, std::string source);
  static JsonDocument read(const std::string& path);

  Json root() const { return {tree_.get(), 0}; }

 private:
  std::shared_ptr<const JsonTree> tree_;
};

}  // namespace pellucid::formats

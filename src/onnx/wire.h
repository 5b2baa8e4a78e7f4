#pragma once

#include <stdexcept>
#include <string_view>

#include "formats/file.h"
#include "onnx/graph.h"

namespace pellucid::onnx {

/// Says what is wrong with a file, and becomes a FileError that names it.
class Malformed : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The fields of one protocol buffer message, by number. It points into the bytes that it was made from. A missing
/// field is zero or empty, and a repeated one may be packed or not.
class Message {
 public:
  explicit Message(std::string_view bytes);

  /// Of its encoding, in bytes.
  [[nodiscard]] std::size_t size() const { return size_; }
  [[nodiscard]] bool has(int number) const;
  [[nodiscard]] std::int64_t integer(int number) const;
  [[nodiscard]] std::string_view bytes(int number) const;
  [[nodiscard]] std::string text(int number) const { return std::string(bytes(number)); }
  [[nodiscard]] Message message(int number) const { return Message(bytes(number)); }

  [[nodiscard]] Integers integers(int number) const;
  [[nodiscard]] Reals floats(int number) const;
  /// The bytes of all the floats or doubles of a field.
  [[nodiscard]] std::string concatenated(int number) const;
  [[nodiscard]] std::vector<std::string> texts(int number) const;
  [[nodiscard]] std::vector<Message> messages(int number) const;

 private:
  struct Field {
    int number = 0;
    std::optional<std::int64_t> varint;
    std::string_view bytes;
  };

  std::size_t size_;
  std::vector<Field> fields_;
};

/// The name of a number in TensorProto.DataType, for messages.
std::string type_name(std::int64_t number);

/// Reads TensorProto messages, whose data lies in the model's file or in files beside it.
class Weights {
 public:
  Weights(const std::string& path, bool mmap);

  [[nodiscard]] const std::string& path() const { return file_.path(); }
  [[nodiscard]] std::string_view model_bytes() const { return bytes_; }

  static std::string name_of(const Message& tensor);
  static std::int64_t type_of(const Message& tensor);
  void read(const Message& tensor, const std::string& device, Value& into) const;

 private:
  formats::File file_;
  std::shared_ptr<std::byte> mapping_;
  std::string_view bytes_;
  bool mmap_;
};

}  // namespace pellucid::onnx

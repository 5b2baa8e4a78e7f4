#pragma once

#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"

namespace pellucid::models {

/// The steps of a stage of a tokenizer.json: none for null, and for a "Sequence" those in its member `list`.
std::vector<formats::Json> steps_of(const formats::Json& stage, std::string_view list);

/// Throws an error that names the step's type and those that are `supported`.
[[noreturn]] void refuse_step(const formats::Json& step, std::string_view supported);

/// The "pre_tokenizer" of a tokenizer.json, which cuts text into the words that tokens stay inside.
class WordSplitter {
 public:
  /// A vocabulary of bytes needs the ByteLevel step, and no other takes it.
  WordSplitter(const formats::Json& stage, bool of_bytes);
  ~WordSplitter();

  /// `text` must be UTF-8.
  void split(std::string_view text, const std::function<void(std::string_view word)>& take) const;

 private:
  struct Cut;

  std::vector<Cut> cuts_;
  bool add_prefix_space_ = false;
  std::unique_ptr<Cut> last_cut_;  ///< ByteLevel's own pattern, which comes after its prefix space.
};

}  // namespace pellucid::models

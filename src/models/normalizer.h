#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "formats/json.h"

namespace pellucid::models {

/// Unicode's White_Space.
bool is_space(char32_t c);

/// The "normalizer" of a tokenizer.json: Unicode's normal forms, and BERT's cleaning and lowering.
class Normalizer {
 public:
  explicit Normalizer(const formats::Json& stage);
  std::string operator()(std::string_view text) const;

 private:
  std::vector<std::function<std::string(std::string_view)>> steps_;
};

}  // namespace pellucid::models

// What only the C++ interface offers. tests/python compares models and tokenizers with their references.
#include <gtest/gtest.h>

#include "base/posix.h"
#include "formats/file.h"
#include "formats/json.h"
#include "pellucid/pellucid.h"

namespace pellucid {
namespace {

/// The tokens are "a", the four bytes of U+1F600, and the byte 0xFF.
Tokenizer tokenizer_in(const std::string& folder) {
  formats::write_file(folder + "/tokenizer.json", R"({
    "model": {"type": "BPE", "vocab": {"a": 0, "ð": 1, "Ł": 2, "ĺ": 3, "Ģ": 4, "ÿ": 5}, "merges": []},
    "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": false}})");
  return Tokenizer::load(folder);
}

TEST(TextDecoder, HoldsBytesBackUntilTheirCharacterIsWhole) {
  const posix::TemporaryFolder folder;
  TextDecoder decoder(tokenizer_in(folder.path()));
  std::vector<std::string> pieces;
  for (const int id : {0, 1, 2, 3, 4, 1, 2, 0, 5, 1}) pieces.push_back(decoder.push(id));
  EXPECT_EQ(pieces, (std::vector<std::string>{"a", "", "", "", "😀", "", "", "\uFFFDa", "\uFFFD", ""}));
  EXPECT_EQ(decoder.finish(), "\uFFFD");
  EXPECT_EQ(decoder.finish(), "");
}

TEST(Tokenizer, RefusesTextThatIsNotUtf8) {
  const posix::TemporaryFolder folder;
  const Tokenizer tokenizer = tokenizer_in(folder.path());
  EXPECT_EQ(tokenizer.encode("a😀"), (std::vector<std::int64_t>{0, 1, 2, 3, 4}));
  // Unfinished, overlong twice, a surrogate, past U+10FFFF, and a stray continuation.
  for (const char* text : {"a\xF0\x9F", "\xC0\x80", "\xE0\x80\x80", "\xED\xA0\x80", "\xF4\x90\x80\x80", "\x80"}) {
    EXPECT_THROW(tokenizer.encode(text), ValueError);
  }
}

TEST(Json, WritesBackWhatItRead) {
  const std::string text = R"({"a": [1, -2.5, 1e-05, 3.0, true, null], "b\"": {"c": "é\u000a"}, "d": []})";
  EXPECT_EQ(formats::JsonDocument(text, "text").root().text(), text);
}

TEST(Model, AStreamOutlivesItsModel) {
  // With no weights in its layer and equal positions, a tied model's likeliest token is the one that it was given.
  std::map<std::string, Tensor> weights = {{"wte.weight", eye(4)}, {"wpe.weight", zeros({8, 4})}};
  for (const std::string norm : {"h.0.ln_1", "h.0.ln_2", "ln_f"}) {
    weights[norm + ".weight"] = ones({4});
    weights[norm + ".bias"] = zeros({4});
  }
  for (const std::string layer : {"attn.c_attn", "attn.c_proj", "mlp.c_fc", "mlp.c_proj"}) {
    const int out = layer == "attn.c_attn" ? 12 : 4;
    weights["h.0." + layer + ".weight"] = zeros({4, out});
    weights["h.0." + layer + ".bias"] = zeros({out});
  }
  const posix::TemporaryFolder folder;
  save(folder.path() + "/model.safetensors", weights);
  formats::write_file(folder.path() + "/config.json", R"({"model_type": "gpt2", "vocab_size": 4, "n_positions": 8,
    "n_embd": 4, "n_inner": 4, "n_head": 2, "n_layer": 1})");

  const std::vector<std::int64_t> prompt = {1, 3, 2};
  models::TokenStream stream = models::load(folder.path()).stream(prompt, {.max_tokens = 2});
  EXPECT_EQ(stream.next(), 2);
  EXPECT_EQ(stream.next(), 2);
  EXPECT_EQ(stream.next(), std::nullopt);
  EXPECT_EQ(stream.stop_reason(), models::StopReason::MaxTokens);
}

}  // namespace
}  // namespace pellucid

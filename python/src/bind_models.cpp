#include <nanobind/stl/map.h>
#include <nanobind/stl/string_view.h>

#include <memory>
#include <utility>
#include <variant>

#include "bindings.h"
#include "gil.h"
#include "pellucid/formats/safetensors.h"
#include "pellucid/models/model.h"

namespace pellucid::python {
namespace {

using Ids = std::vector<std::int64_t>;
using models::Cache;
using models::Model;

/// A str, bytes or os.PathLike, as the bytes that the file system takes.
std::string path_of(nb::handle path) {
  PyObject* encoded = nullptr;
  if (PyUnicode_FSConverter(path.ptr(), static_cast<void*>(&encoded)) == 0) throw nb::python_error();
  return nb::steal<nb::bytes>(encoded).c_str();
}

/// A sequence of ints, an array or a tensor.
Ids ids_of(nb::handle object) {
  if (Ids ids; (nb::isinstance<nb::list>(object) || nb::isinstance<nb::tuple>(object)) && nb::try_cast(object, ids))
    return ids;
  const Tensor ids = as_tensor(object);
  if (ids.ndim() != 1 || !is_integer(ids.dtype())) throw TypeError("token ids must be one sequence of integers");
  const ReleaseGil release;
  return ids.to_vector<std::int64_t>();
}

template <class Work>
auto without_gil(const Work& work) {
  const ReleaseGil release;
  return work();
}

void bind_files(nb::module_& core) {
  core.def(
      "load",
      [](nb::handle path, bool mmap, const DeviceArgument& device) {
        const std::string place = path_of(path);
        return without_gil([&] { return pellucid::load(place, {.mmap = mmap, .device = device.name}); });
      },
      "path"_a, "mmap"_a = true, nb::kw_only(), "device"_a = nb::none(),
      "A dict of the tensors in a safetensors file or a folder of shards. With mmap, the file must not be overwritten "
      "in place while they live.");
  core.def("_save", [](nb::handle path, const std::map<std::string, Tensor>& tensors, const Metadata& metadata) {
    const std::string place = path_of(path);
    without_gil([&] { save(place, tensors, {.metadata = metadata}); });
  });
}

void bind_tokenizer(nb::module_& core) {
  nb::class_<Tokenizer> tokenizer(core, "Tokenizer", "A byte-level BPE or WordPiece tokenizer.");
  tokenizer.def_static(
      "load",
      [](nb::handle name) {
        const std::string place = path_of(name);
        return without_gil([&] { return Tokenizer::load(place); });
      },
      "name_or_path"_a, "Reads a tokenizer.json, that of a folder, or that of a model on the Hugging Face hub.");
  tokenizer.def(
      "encode", [](const Tokenizer& self, const std::string& text, bool add) { return self.encode(text, {add}); },
      "text"_a, nb::kw_only(), "add_special_tokens"_a = true, nb::call_guard<ReleaseGil>(), "The ids of a text.");
  tokenizer.def(
      "decode", [](const Tokenizer& self, nb::handle ids, bool skip) { return self.decode(ids_of(ids), {skip}); },
      "ids"_a, nb::kw_only(), "skip_special_tokens"_a = false,
      "The text of ids. Bytes that are not UTF-8 become U+FFFD.");
  tokenizer.def("id_of", &Tokenizer::id_of, "token"_a, "The id of a token as tokenizer.json spells it, or None.");
  tokenizer.def_prop_ro("size", &Tokenizer::size, "One more than the largest id.");
}

/// Either kind of stream as an iterator.
class Stream {
 public:
  template <class Kind>
  explicit Stream(Kind stream) : stream_(std::move(stream)) {}

  nb::object next() {
    // Functions such as list() run no bytecode between items, so nothing else would see a Ctrl-C.
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
    check_idle();
    running_ = true;
    const std::unique_ptr<bool, void (*)(bool*)> done(&running_, [](bool* running) { *running = false; });
    const auto advance = [](auto& stream) { return nb::cast(without_gil([&] { return stream.next(); })); };
    nb::object item = std::visit(advance, stream_);
    if (item.is_none()) throw nb::stop_iteration();
    return item;
  }

  const models::TokenStream& tokens() const {
    check_idle();
    const auto* text = std::get_if<models::TextStream>(&stream_);
    return text != nullptr ? text->tokens() : std::get<models::TokenStream>(stream_);
  }

 private:
  void check_idle() const {
    if (running_) throw ValueError("the stream is running in another thread");
  }

  std::variant<models::TokenStream, models::TextStream> stream_;
  bool running_ = false;
};

void bind_stream(nb::module_& module) {
  nb::class_<Stream> stream(module, "Stream", "An iterator over what a model generates.");
  stream.def("__iter__", [](nb::handle self) { return self; }).def("__next__", &Stream::next);
  stream.def_prop_ro("prompt_tokens", [](const Stream& self) { return self.tokens().prompt_tokens(); });
  stream.def_prop_ro("generated_tokens", [](const Stream& self) { return self.tokens().generated_tokens(); });
  stream.def_prop_ro(
      "stop_reason",
      [](const Stream& self) {
        const std::optional<models::StopReason> reason = self.tokens().stop_reason();
        return reason ? std::optional<std::string>(name_of(*reason)) : std::nullopt;
      },
      "'end_token', 'max_tokens' or 'context_length', and None while more is to come.");
}

void bind_config_and_cache(nb::module_& module) {
  using models::Config;
  nb::class_<Config>(module, "Config", "A model's sizes and special tokens.")
      .def_ro("architecture", &Config::architecture)
      .def_ro("vocabulary_size", &Config::vocabulary_size)
      .def_ro("context_length", &Config::context_length)
      .def_ro("layers", &Config::layers)
      .def_ro("key_value_heads", &Config::key_value_heads)
      .def_ro("head_size", &Config::head_size)
      .def_ro("begin_token", &Config::begin_token)
      .def_ro("end_tokens", &Config::end_tokens);

  const auto copy = [](const Cache& self) { return without_gil([&] { return self; }); };
  nb::class_<Cache>(module, "Cache", "The keys and values of the tokens that a model has seen.")
      .def_prop_ro("length", &Cache::length)
      .def_prop_ro("max_length", &Cache::max_length)
      .def_prop_ro("batch", &Cache::batch)
      .def("truncate", &Cache::truncate, "length"_a, "Forgets all but the first tokens.")
      .def("copy", copy, "An independent cache with the same tokens.")
      .def("__copy__", copy)
      .def("__deepcopy__", [copy](const Cache& self, nb::handle) { return copy(self); });
}

Tensor call(const Model& self, nb::handle ids, Cache* cache, nb::handle mask, nb::handle positions,
            const std::optional<Size>& start) {
  const auto tensor_of = [&](nb::handle object) {
    if (object.is_none()) return Tensor();
    return nb::isinstance<Tensor>(object) ? Tensor(nb::cast<const Tensor&>(object))
                                          : as_tensor(object, {.device = self.device()});
  };
  const Tensor tokens = tensor_of(ids);
  const models::CallOptions options = {cache, tensor_of(mask), tensor_of(positions), start};
  return without_gil([&] { return self(tokens, options); });
}

Stream stream_of(const Model& self, nb::handle prompt, std::int64_t max_tokens, std::optional<double> temperature,
                 std::int64_t top_k, double top_p, std::optional<std::uint64_t> seed, bool stop_at_end_token) {
  const models::GenerateOptions options = {max_tokens, temperature, top_k, top_p, seed, stop_at_end_token};
  if (nb::isinstance<nb::str>(prompt)) {
    const nb::bytes utf8(prompt.attr("encode")());
    const auto text = std::string(utf8.c_str(), utf8.size());
    return Stream(without_gil([&] { return self.stream(text, options); }));
  }
  const Ids ids = ids_of(prompt);
  return Stream(without_gil([&] { return self.stream(ids, options); }));
}

void bind_model(nb::module_& module) {
  nb::class_<Model, nn::Module> model(module, "Model", "A causal language model.");
  model.def_prop_ro("config", &Model::config).def_prop_ro("device", &Model::device).def_prop_ro("dtype", &Model::dtype);
  model.def_prop_ro("tokenizer", [](const Model& self) { return without_gil([&] { return self.tokenizer(); }); });
  model.def("__call__", &call, "ids"_a, nb::kw_only(), "cache"_a = nb::none(), "mask"_a = nb::none(),
            "positions"_a = nb::none(), "start"_a = nb::none(),
            "The logits [batch, tokens, vocabulary] of ids [batch, tokens], which follow the tokens of the cache and "
            "are added to it. The mask is [batch, cached and new tokens], with 0 for padding.");
  model.def("new_cache", &Model::new_cache, "batch"_a, "max_length"_a, "An empty cache.");
  model.def(
      "save",
      [](const Model& self, nb::handle folder) {
        const std::string place = path_of(folder);
        without_gil([&] { self.save(place); });
      },
      "folder"_a, "Writes a folder that transformers loads.");

  const auto def_generating = [&](const char* name, auto function, const char* doc) {
    const models::GenerateOptions usual;
    model.def(name, function, "prompt"_a, "max_tokens"_a = usual.max_tokens, nb::kw_only(),
              "temperature"_a = nb::none(), "top_k"_a = usual.top_k, "top_p"_a = usual.top_p, "seed"_a = nb::none(),
              "stop_at_end_token"_a = usual.stop_at_end_token, doc);
  };
  def_generating("stream", &stream_of,
                 "Yields what follows the prompt: pieces of text after a str, and ids after ids.");
  def_generating(
      "generate",
      [](const Model& self, nb::handle prompt, std::int64_t max_tokens, std::optional<double> temperature,
         std::int64_t top_k, double top_p, std::optional<std::uint64_t> seed, bool stop_at_end_token) -> nb::object {
        nb::list items(
            nb::cast(stream_of(self, prompt, max_tokens, temperature, top_k, top_p, seed, stop_at_end_token)));
        return nb::isinstance<nb::str>(prompt) ? nb::str("").attr("join")(items) : items;
      },
      "What follows the prompt: a str after a str, and a list of ids after ids. Greedy unless temperature, top_k or "
      "top_p is given.");

  module.def(
      "load",
      [](nb::handle name, const DeviceArgument& device, const DTypeArgument& dtype, bool mmap,
         const std::string& revision) {
        const std::string place = path_of(name);
        return without_gil([&] { return new Model(place, {device.name, dtype.dtype, mmap, revision}); });
      },
      "name_or_folder"_a, "device"_a = nb::none(), "dtype"_a = nb::none(), nb::kw_only(), "mmap"_a = true,
      "revision"_a = models::LoadOptions().revision, nb::rv_policy::take_ownership,
      "Loads a folder, or a model on the Hugging Face hub. The type defaults to that of the stored weights.");
}

void bind_models(nb::module_& core) {
  bind_files(core);
  bind_tokenizer(core);
  nb::module_ module = core.def_submodule("_models");
  bind_stream(module);
  bind_config_and_cache(module);
  bind_model(module);
}

const Binding binding(bind_models);

}  // namespace
}  // namespace pellucid::python

#include "pellucid/models/model.h"

#include <array>
#include <mutex>

#include "base/fail.h"
#include "base/json_writing.h"
#include "formats/file.h"
#include "formats/json.h"
#include "models/runner.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/device.h"
#include "pellucid/models/hub.h"

namespace pellucid::models {
namespace {

using formats::Json;
using formats::JsonDocument;

/// What a model may have besides its config.json and its weights.
constexpr std::array kCompanions = {"generation_config.json", "tokenizer.json", "tokenizer_config.json"};

/// The weights come last, so that once they are cached the hub need not be asked what else there is.
std::string fetch_checkpoint(Repository& repository) {
  const std::string whole = "model.safetensors";
  const std::string index = whole + ".index.json";
  if (repository.is_folder()) return repository.folder();
  if (!repository.local(whole) && !repository.local(index)) {
    for (const char* name : kCompanions) repository.find(name);
    if (!repository.find(whole) && !repository.find(index)) {
      fail<FileError>(
          "{} has no weights in safetensors. Pickles such as pytorch_model.bin are not read, since they can run code.",
          repository.name());
    }
  }
  if (const auto path = repository.local(whole)) return *path;
  for (const std::string& shard : Checkpoint::shards_of(repository.fetch(index))) repository.fetch(shard);
  return repository.fetch(index);
}

/// Keeps what `config` has where `file` is silent. Ids outside the vocabulary are leftovers of a class's defaults.
void read_special_tokens(const Json& file, Config& config) {
  if (const Json begin = file["bos_token_id"]; !begin.is_null()) {
    const std::int64_t id = begin.integer(INT64_MIN, INT64_MAX);
    if (id >= 0 && id < config.vocabulary_size) config.begin_token = id;
  }
  const Json ends = file["eos_token_id"];
  if (ends.is_null()) return;
  config.end_tokens.clear();
  for (const Json& id : ends.type() == Json::Type::Array ? ends.elements() : std::vector{ends}) {
    config.end_tokens.push_back(id.integer(INT64_MIN, INT64_MAX));
  }
}

/// The text of config.json with the weights' type, under the names of both transformers 4 and 5.
std::string config_with(const Json& config, DType dtype) {
  std::string text = "{\n";
  for (const Json& member : config.members()) {
    if (member.key() == "dtype" || member.key() == "torch_dtype") continue;
    text += fmt::format("  {}: {},\n", json_string(member.key()), member.text());
  }
  return text + fmt::format("  \"dtype\": \"{0}\",\n  \"torch_dtype\": \"{0}\"\n}}\n", name_of(dtype));
}

}  // namespace

struct Model::Source {
  explicit Source(Repository place)
      : repository(std::move(place)), config(JsonDocument::read(repository.fetch("config.json"))) {}

  Repository repository;
  JsonDocument config;
  ForkSafeMutex mutex{ForkSafeMutex::Hold::Long};
  std::optional<Tokenizer> tokenizer;
};

Model::Model(const std::string& name_or_folder, const LoadOptions& options) {
  if (options.dtype && !is_float(*options.dtype)) {
    fail<TypeError>("models.load: the dtype must be a float, not {}", name_of(*options.dtype));
  }
  source_ = std::make_shared<Source>(Repository(name_or_folder, options.revision));
  Architecture architecture = architecture_of(source_->config.root());
  // A device that does not open is reported before the weights are downloaded.
  LoadOptions resolved = options;
  resolved.device = (options.device.empty() ? default_device() : pellucid::device(options.device)).name();
  Checkpoint checkpoint(fetch_checkpoint(source_->repository));

  read_special_tokens(source_->config.root(), architecture.config);
  if (const auto path = source_->repository.local("generation_config.json")) {
    read_special_tokens(JsonDocument::read(*path).root(), architecture.config);
  }
  runner_ = std::make_shared<Runner>(architecture, std::move(checkpoint), resolved);
  for (Weight& weight : runner_->weights()) register_parameter(weight.name, weight.tensor);
  eval();
}

const Config& Model::config() const { return runner_->config(); }

std::string Model::device() const { return runner_->device(); }

DType Model::dtype() const { return runner_->dtype(); }

Tokenizer Model::tokenizer() const {
  const std::lock_guard lock(source_->mutex);
  if (!source_->tokenizer) source_->tokenizer = Tokenizer::load(source_->repository.fetch("tokenizer.json"));
  return *source_->tokenizer;
}

Tensor Model::operator()(const Tensor& ids, const CallOptions& options) const {
  return runner_->run(ids, nullptr, options);
}

Tensor Model::next_token(const Tensor& ids, Sampler& sampler, const CallOptions& options) const {
  return runner_->run(ids, &sampler, options);
}

Cache Model::new_cache(std::int64_t batch, std::int64_t max_length) const {
  return runner_->new_cache(batch, max_length);
}

void Model::save(const std::string& folder) const {
  formats::make_folders(folder);
  std::map<std::string, Tensor> tensors;
  for (const Weight& weight : runner_->weights()) {
    tensors.emplace(weight.name, weight.stored == Stored::InOut ? weight.tensor.T() : weight.tensor);
  }
  pellucid::save(folder + "/model.safetensors", tensors, {.metadata = {{"format", "pt"}}});
  for (const std::string name : kCompanions) {
    if (const auto path = source_->repository.local(name)) {
      formats::write_file(folder + "/" + name, formats::read_file(*path, formats::kMaxJsonBytes));
    }
  }
  formats::write_file(folder + "/config.json", config_with(source_->config.root(), dtype()));
}

}  // namespace pellucid::models

#include "pellucid/formats/safetensors.h"

#include <algorithm>
#include <set>

#include "base/atomic_file.h"
#include "base/fail.h"
#include "formats/file.h"
#include "formats/json.h"
#include "formats/safetensors_header.h"
#include "formats/tensor_data.h"
#include "pellucid/tensor/jit.h"

namespace pellucid {
namespace {

using formats::File;
using formats::StoredTensor;

/// The file that stands for a folder: transformers' two names first, then the only candidate.
std::string checkpoint_in(const std::string& folder) {
  for (const char* name : {"/model.safetensors", "/model.safetensors.index.json"}) {
    if (formats::is_file(folder + name)) return folder + name;
  }
  const std::vector<std::string> names = posix::list_folder(folder);
  for (const char* ending : {".safetensors.index.json", ".safetensors"}) {
    const auto fits = [&](const std::string& name) { return name.ends_with(ending) && !name.starts_with('.'); };
    const auto count = std::count_if(names.begin(), names.end(), fits);
    if (count == 1) return folder + "/" + *std::find_if(names.begin(), names.end(), fits);
    if (count > 1) {
      fail<FileError>("{} holds {} {} files, and no model.safetensors.index.json that says which belong together",
                      folder, count, ending);
    }
  }
  for (const std::string& name : names) {
    if (name.starts_with("pytorch_model") || name.ends_with(".pt") || name.ends_with(".pth")) {
      fail<FileError>(
          "{} holds its weights only as a pickle, {}, and loading one can run code. Convert it to safetensors.", folder,
          formats::quoted(name));
    }
  }
  fail<FileError>("{} holds no weights: it has neither model.safetensors nor model.safetensors.index.json", folder);
}

/// The shard of each tensor.
std::map<std::string, std::string> read_index(const std::string& path) {
  const auto document = formats::JsonDocument::read(path);
  const formats::Json weight_map = document.root()["weight_map"];
  if (weight_map.is_null()) weight_map.refuse("is missing");
  std::map<std::string, std::string> shards;
  for (const formats::Json& entry : weight_map.members()) {
    if (!formats::is_plain_name(entry.string())) entry.refuse("must name a file in the same folder");
    shards[std::string(entry.key())] = entry.string();
  }
  return shards;
}

}  // namespace

struct Checkpoint::Contents {
  struct Entry {
    std::shared_ptr<const File> file;
    StoredTensor stored;
  };

  /// Takes the tensors that `wanted` accepts.
  template <class Filter>
  void add_file(const std::string& file_path, const Filter& wanted) {
    const auto file = std::make_shared<const File>(File::to_read(file_path));
    formats::SafetensorsHeader header = formats::read_safetensors_header(*file);
    metadata.merge(header.metadata);
    for (const StoredTensor& stored : header.tensors) {
      if (wanted(stored.name)) entries[stored.name] = {file, stored};
    }
  }

  void add_shards() {
    const std::map<std::string, std::string> index = read_index(path);
    std::set<std::string> opened;
    for (const auto& item : index) {
      const std::string shard_path = formats::folder_of(path) + "/" + item.second;
      if (opened.insert(item.second).second) {
        if (!formats::is_file(shard_path)) fail<FileError>("{} is missing, and {} lists it", shard_path, path);
        add_file(shard_path,
                 [&](const std::string& name) { return index.contains(name) && index.at(name) == item.second; });
      }
      if (!entries.contains(item.first)) {
        fail<FileError>("{} has no tensor {}, though {} says so", shard_path, formats::quoted(item.first), path);
      }
    }
  }

  const Entry& at(const std::string& name) const {
    const auto found = entries.find(name);
    if (found == entries.end()) fail<FileError>("{} has no tensor {}", path, formats::quoted(name));
    if (!found->second.stored.dtype) {
      fail<FileError>("{}: the tensor {} has the type {}, which is not supported", found->second.file->path(),
                      formats::quoted(name), formats::quoted(found->second.stored.type_name));
    }
    return found->second;
  }

  std::string path;
  Metadata metadata;
  std::map<std::string, Entry> entries;
};

Checkpoint::Checkpoint(const std::string& path) {
  auto contents = std::make_shared<Contents>();
  contents->path = formats::is_folder(path) ? checkpoint_in(path) : path;
  if (contents->path.ends_with(".index.json")) {
    contents->add_shards();
  } else {
    contents->add_file(contents->path, [](const std::string&) { return true; });
  }
  contents_ = std::move(contents);
}

std::vector<std::string> Checkpoint::shards_of(const std::string& index_path) {
  std::set<std::string> shards;
  for (const auto& [name, shard] : read_index(index_path)) shards.insert(shard);
  return {shards.begin(), shards.end()};
}

const std::string& Checkpoint::path() const { return contents_->path; }

const Metadata& Checkpoint::metadata() const { return contents_->metadata; }

std::vector<std::string> Checkpoint::names() const {
  std::vector<std::string> names;
  for (const auto& [name, entry] : contents_->entries) names.push_back(name);
  return names;
}

bool Checkpoint::contains(const std::string& name) const { return contents_->entries.contains(name); }

Shape Checkpoint::shape(const std::string& name) const {
  const std::vector<std::int64_t>& extents = contents_->at(name).stored.shape;
  return {extents.begin(), extents.end()};
}

DType Checkpoint::dtype(const std::string& name) const { return *contents_->at(name).stored.dtype; }

Tensor Checkpoint::read(const std::string& name, const ReadOptions& options) const {
  const auto& [file, stored] = contents_->at(name);
  return formats::read_tensor(*file, stored.offset, *stored.dtype, shape(name), options);
}

std::map<std::string, Tensor> load(const std::string& path, const ReadOptions& options) {
  const Checkpoint checkpoint(path);
  std::map<std::string, Tensor> tensors;
  for (const std::string& name : checkpoint.names()) tensors.emplace(name, checkpoint.read(name, options));
  return tensors;
}

void save(const std::string& path, const std::map<std::string, Tensor>& tensors, const SaveOptions& options) {
  if (is_capturing()) fail<ValueError>("save: a jitted function cannot write a file. Save its results instead.");
  formats::SafetensorsHeader header = {.metadata = options.metadata};
  // The widest types go first, so that every tensor is aligned.
  for (const int width : {8, 4, 2, 1}) {
    for (const auto& [name, tensor] : tensors) {
      if (!tensor.defined()) fail<ValueError>("save: the tensor {} holds nothing", formats::quoted(name));
      if (size_of(tensor.dtype()) != width) continue;
      StoredTensor& stored = header.tensors.emplace_back(StoredTensor{.name = name, .dtype = tensor.dtype()});
      for (const Size& extent : tensor.shape()) stored.shape.push_back(extent.value());
      stored.bytes = tensor.size().value() * width;
    }
  }

  AtomicFile file(path);
  file.append(formats::write_safetensors_header(header));
  std::string bytes;
  for (const StoredTensor& stored : header.tensors) {
    bytes.resize(stored.bytes);
    // Reading a copy leaves a lazy tensor lazy, so that only one at a time takes memory.
    Tensor(tensors.at(stored.name)).read(*stored.dtype, bytes.data(), stored.bytes / size_of(*stored.dtype));
    file.append(bytes);
  }
  file.commit();
}

}  // namespace pellucid

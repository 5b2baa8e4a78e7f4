#include "pellucid/models/hub.h"

#include <unistd.h>

#include <algorithm>
#include <mutex>

#include "base/fail.h"
#include "formats/file.h"
#include "models/hub_client.h"
#include "pellucid/base/switches.h"

namespace pellucid::models {
namespace {

/// Whether the text has only the characters of the hub's names, in parts that cannot lead out of a folder.
bool is_hub_path(std::string_view text) {
  const auto allowed = [](unsigned char c) {
    return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) <= 'z') ||
           std::string_view("-._/").find(c) != std::string_view::npos;
  };
  const auto has = [&](std::string_view part) { return text.find(part) != std::string_view::npos; };
  return !text.empty() && text.size() <= 200 && std::all_of(text.begin(), text.end(), allowed) && !has("..") &&
         !has("//") && !text.starts_with('/') && !text.starts_with('.') && !text.ends_with('/');
}

bool is_repository_name(std::string_view name) {
  return is_hub_path(name) && std::count(name.begin(), name.end(), '/') <= 1 && name.find("--") == name.npos;
}

bool is_commit(std::string_view text) {
  return text.size() == 40 && text.find_first_not_of("0123456789abcdef") == text.npos;
}

std::string cache_folder() {
  for (const char* name : {"HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"}) {
    if (const auto folder = path_switch(name)) return *folder;
  }
  if (const auto home = hugging_face_home()) return *home + "/hub";
  fail<FileError>("there is no home folder for the Hugging Face cache. Set HF_HOME, or give a model's folder.");
}

/// Such as <cache>/models--openai-community--gpt2.
std::string storage_of(std::string name) {
  if (const std::size_t slash = name.find('/'); slash != std::string::npos) name.replace(slash, 1, "--");
  return cache_folder() + "/models--" + name;
}

void write_with_folders(const std::string& path, std::string_view contents) {
  formats::make_folders(formats::folder_of(path));
  formats::write_file(path, contents);
}

/// On a file system without symbolic links, the snapshot holds the file itself.
void link_to_blob(const std::string& pointer, const std::string& blob, const std::string& etag) {
  formats::make_folders(formats::folder_of(pointer));
  ::unlink(pointer.c_str());
  if (flag_switch("HF_HUB_DISABLE_SYMLINKS") || ::symlink(("../../blobs/" + etag).c_str(), pointer.c_str()) != 0) {
    if (!formats::is_file(pointer) && ::link(blob.c_str(), pointer.c_str()) != 0) formats::rename_file(blob, pointer);
  }
}

}  // namespace

Repository::Repository(std::string name_or_folder, std::string revision)
    : name_(std::move(name_or_folder)), revision_(std::move(revision)) {
  if (formats::is_folder(name_)) return;
  if (formats::is_file(name_))
    fail<FileError>("{} is a file. Give the folder that holds the model's config.json.", name_);
  if (!is_repository_name(name_)) fail<FileError>("there is no folder {}", formats::quoted(name_));
  if (!is_hub_path(revision_)) fail<ValueError>("{} is not a branch, a tag or a commit", formats::quoted(revision_));

  storage_ = storage_of(name_);
  const std::string reference = storage_ + "/refs/" + revision_;
  if (is_commit(revision_)) {
    commit_ = revision_;
  } else if (formats::is_file(reference)) {
    const std::string commit = formats::read_file(reference, 1 << 10).substr(0, 40);
    if (is_commit(commit)) commit_ = commit;
  }
}

std::string Repository::folder() const { return is_folder() ? name_ : storage_ + "/snapshots/" + commit_; }

std::optional<std::string> Repository::local(const std::string& file) const {
  if (!formats::is_plain_name(file)) fail<ValueError>("{} is not the name of a file", formats::quoted(file));
  std::string path = folder() + "/" + file;
  if ((!is_folder() && commit_.empty()) || !formats::is_file(path)) return std::nullopt;
  return path;
}

std::optional<std::string> Repository::find(const std::string& file) {
  if (std::optional<std::string> path = local(file); path || is_folder()) return path;
  if (!commit_.empty() && formats::is_file(storage_ + "/.no_exist/" + commit_ + "/" + file)) return std::nullopt;
  for (const char* name : {"HF_HUB_OFFLINE", "TRANSFORMERS_OFFLINE"}) {
    if (flag_switch(name))
      fail<FileError>("{} of {} is not in the cache, and {} forbids a download", file, name_, name);
  }
  return download(file);
}

std::string Repository::fetch(const std::string& file) {
  if (std::optional<std::string> path = find(file)) return *path;
  if (is_folder() || !commit_.empty()) fail<FileError>("{} has no {}", name_, file);
  fail<FileError>("{} is neither a folder nor a model on the hub that has a {}", name_, file);
}

void Repository::pin(const std::string& commit) {
  if (!is_commit(commit) || (!commit_.empty() && commit != commit_)) {
    fail<FileError>("the hub answered for {} with the unexpected commit {}", name_, formats::quoted(commit));
  }
  if (!commit_.empty()) return;
  write_with_folders(storage_ + "/refs/" + revision_, commit);
  commit_ = commit;
}

std::optional<std::string> Repository::download(const std::string& file) {
  const HubClient client(name_, commit_.empty() ? revision_ : commit_, file);
  const RemoteFile remote = client.describe();
  if (remote.commit.empty()) return std::nullopt;
  pin(remote.commit);
  if (!remote.exists) {
    write_with_folders(storage_ + "/.no_exist/" + commit_ + "/" + file, "");
    return std::nullopt;
  }

  const std::string locks = formats::folder_of(storage_) + "/.locks" + storage_.substr(storage_.rfind('/'));
  formats::make_folders(locks);
  formats::File lock_file = formats::File::to_append(locks + "/" + remote.etag + ".lock");
  const std::lock_guard lock(lock_file);
  if (std::optional<std::string> path = local(file)) return path;

  const std::string blob = storage_ + "/blobs/" + remote.etag;
  if (!formats::is_file(blob)) {
    formats::make_folders(formats::folder_of(blob));
    formats::File partial = formats::File::to_append(blob + ".incomplete");
    client.download(remote, partial);
    partial.sync();
    formats::rename_file(partial.path(), blob);
  }
  link_to_blob(folder() + "/" + file, blob, remote.etag);
  return folder() + "/" + file;
}

}  // namespace pellucid::models

#include "runtime/schedules.h"

#include <link.h>

#include <cstring>

#include "base/digest.h"
#include "base/fail.h"
#include "base/lasting.h"
#include "compile/packing.h"
#include "pellucid/base/decisions.h"
#include "pellucid/device/disk_cache.h"

namespace pellucid {
namespace {

/// The description of a GNU build id among a segment's notes, or nothing.
std::string_view build_id_in(std::string_view notes) {
  const auto padded = [](std::size_t size) { return (size + 3) / 4 * 4; };
  for (ElfW(Nhdr) note{}; notes.size() >= sizeof note;) {
    std::memcpy(&note, notes.data(), sizeof note);
    const std::size_t start = sizeof note + padded(note.n_namesz);
    if (start + padded(note.n_descsz) > notes.size()) break;
    if (note.n_type == NT_GNU_BUILD_ID && notes.substr(sizeof note).starts_with("GNU"))
      return notes.substr(start, note.n_descsz);
    notes.remove_prefix(start + padded(note.n_descsz));
  }
  return {};
}

/// Names the code that is running: by the linker's id of the object that holds it, or else by that object's bytes.
std::string find_build_identity() {
  const auto examine = [](dl_phdr_info* object, std::size_t /*size*/, void* found) {
    const auto here = reinterpret_cast<std::uintptr_t>(&find_build_identity);
    std::vector<std::string_view> constant;
    std::string_view id;
    bool holds_this = false;
    for (const ElfW(Phdr) & segment : std::span(object->dlpi_phdr, object->dlpi_phnum)) {
      const std::uintptr_t start = object->dlpi_addr + segment.p_vaddr;
      const std::string_view bytes(reinterpret_cast<const char*>(start), segment.p_filesz);
      if (segment.p_type == PT_NOTE && id.empty()) id = build_id_in(bytes);
      if (segment.p_type != PT_LOAD || (segment.p_flags & (PF_R | PF_W)) != PF_R) continue;
      holds_this = holds_this || here - start < bytes.size();
      constant.push_back(bytes);
    }
    if (!holds_this) return 0;
    std::string& identity = *static_cast<std::string*>(found) = id;
    for (std::size_t i = 0; id.empty() && i < constant.size(); ++i) identity += digest({constant[i]});
    return 1;
  };
  std::string identity;
  dl_iterate_phdr(examine, &identity);
  return identity;
}

std::optional<Compiled> unless_damaged(const ir::Node& outputs, std::string_view bytes) {
  try {
    return unpack(outputs, bytes);
  } catch (const FileError&) {
    return std::nullopt;
  }
}

}  // namespace

Compiled compile_or_load(const ir::Node& outputs, const Target& target, const CompileOptions& options) {
  const std::string& identity = lasting([] { return find_build_identity(); });
  const DiskCache disk = DiskCache::standard();
  if (identity.empty() || !disk.problem().empty()) return compile(outputs, target, options);
  const std::string key = digest({"schedule 1", identity, std::to_string(outputs.hash()), pack(target, options)});
  if (const std::optional<std::string> bytes = disk.read(key)) {
    if (std::optional<Compiled> stored = unless_damaged(outputs, *bytes)) {
      publish({.site = "cache",
               .op = target.name,
               .chose = "a stored schedule",
               .instead_of = "planning the graph again",
               .because = "this build has compiled the same graph before"});
      return *std::move(stored);
    }
  }
  Compiled compiled = compile(outputs, target, options);
  const std::string bytes = pack(outputs, compiled);
  if (const std::optional<std::string> problem = disk.write(key, bytes)) {
    publish({.site = "cache",
             .op = target.name,
             .chose = "to plan the graph afresh in each process",
             .instead_of = "storing its schedule",
             .because = *problem,
             .slow_path = true});
  } else {
    disk.trim_now_and_then(bytes.size());
  }
  return compiled;
}

}  // namespace pellucid

#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <atomic>

#include "base/fail.h"
#include "base/lasting.h"
#include "base/posix.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/files.h"
#include "pellucid/base/switches.h"
#include "pellucid/base/threads.h"
#include "pellucid/device/backend.h"
#include "runtime/plan_table.h"
#include "runtime/wording.h"

namespace pellucid {
namespace {

// A file is the first line, a line of five fields between tabs for each plan, and the last line.
constexpr std::string_view kKind = "pellucid plans ";
constexpr std::string_view kFirstLine = "pellucid plans 1";
constexpr std::string_view kLastLine = "end";
constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";
constexpr std::string_view kContents = "the plans";
constexpr std::int64_t kLargestFile = 16'000'000;

using Key = std::array<std::string, 3>;  // The device, the policy and the kernel.

struct Entry {
  std::string name;  ///< Of the kernel, for whoever reads the file.
  std::string plan;
};
using Entries = std::map<Key, Entry>;

std::atomic<std::uint64_t> version{0};

std::vector<std::string_view> split(std::string_view text, char separator) {
  std::vector<std::string_view> parts;
  for (std::size_t end = 0; end != std::string_view::npos; text.remove_prefix(std::min(end + 1, text.size()))) {
    end = text.find(separator);
    parts.push_back(text.substr(0, end));
  }
  return parts;
}

Entries read_plans(const std::string& path) {
  posix::refuse_nul(path);
  if (struct stat status{}; stat(path.c_str(), &status) == 0) {
    if (!S_ISREG(status.st_mode)) fail<FileError>("cannot read the plans in {}: it is not a regular file", path);
    if (status.st_size > kLargestFile)
      fail<FileError>("{} has {} bytes, and the limit for a file of plans is {}", path, status.st_size, kLargestFile);
  }
  std::optional<std::string> text = posix::read_file(path);
  if (!text) fail<FileError>("cannot read the plans in {}: {}", path, posix::last_error());
  if (text->starts_with(kByteOrderMark)) text->erase(0, kByteOrderMark.size());
  std::erase(*text, '\r');
  std::vector<std::string_view> lines = split(*text, '\n');
  while (lines.size() > 1 && lines.back().empty()) lines.pop_back();
  if (!lines[0].starts_with(kKind))
    fail<FileError>("{} is not a file of plans, which begins with \"{}\"", path, kFirstLine);
  if (lines[0] != kFirstLine) {
    fail<FileError>("{} holds plans of version {}, and this Pellucid reads version {}. Tune again.", path,
                    wording::printable(std::string(lines[0].substr(kKind.size(), 20))),
                    kFirstLine.substr(kKind.size()));
  }
  if (lines.back() != kLastLine) fail<FileError>("{} is cut short: its last line is not \"{}\"", path, kLastLine);
  Entries entries;
  for (std::size_t i = 1; i + 1 < lines.size(); ++i) {
    const std::vector<std::string_view> parts = split(lines[i], '\t');
    if (parts.size() != 5 || std::ranges::count(parts, std::string_view()) != 0)
      fail<FileError>("{}:{}: a plan is a device, a policy, a key, a name and a text, between tabs", path, i + 1);
    const std::vector<std::string> fields(parts.begin(), parts.end());
    entries[{fields[0], fields[1], fields[2]}] = {fields[3], fields[4]};
  }
  return entries;
}

struct Table {
  ForkSafeMutex mutex;
  Entries entries;
};

Table& table() {
  return lasting([] {
    const std::optional<std::string> path = text_switch("PELLUCID_PLANS");
    Entries entries = path ? read_plans(*path) : Entries();
    return Table{ForkSafeMutex(), std::move(entries)};
  });
}

std::string text_of(const Device& device) {
  const Target target = device.target();
  return wording::printable(
      fmt::format("{}; {} on {} processors", device.backend().traits().description, target.name, target.processors));
}

std::string text_of(const Numerics& numerics) {
  const auto [tf32, fp16, bf16, flush_denormals, deterministic] = numerics;
  const auto width = [](Accumulate accumulate) { return accumulate == Accumulate::Wide ? "wide" : "narrow"; };
  return fmt::format("tf32={:d} fp16={} bf16={} flush_denormals={:d} deterministic={:d}", tf32, width(fp16),
                     width(bf16), flush_denormals, deterministic);
}

}  // namespace

void pin_plans(const std::string& path) {
  Entries entries = read_plans(path);
  Table& all = table();
  const std::lock_guard lock(all.mutex);
  entries.merge(all.entries);
  all.entries = std::move(entries);
  ++version;
}

void save_plans(const std::string& path) {
  std::string text = fmt::format("{}\n", kFirstLine);
  {
    Table& all = table();
    const std::lock_guard lock(all.mutex);
    for (const auto& [key, entry] : all.entries)
      text += fmt::format("{}\t{}\t{}\t{}\t{}\n", key[0], key[1], key[2], entry.name, entry.plan);
  }
  write_text(path, fmt::format("{}{}\n", text, kLastLine), kContents);
}

void check_plans_path(const std::string& path) { check_can_write(path, kContents); }

void clear_plans() {
  Table& all = table();
  const std::lock_guard lock(all.mutex);
  all.entries.clear();
  ++version;
}

std::map<std::string, std::string> plans_for(const Device& device, const Numerics& numerics) {
  Table& all = table();
  if (const std::lock_guard lock(all.mutex); all.entries.empty()) return {};
  const Key first{text_of(device), text_of(numerics), ""};
  std::map<std::string, std::string> plans;
  {
    const std::lock_guard lock(all.mutex);
    for (auto at = all.entries.lower_bound(first);
         at != all.entries.end() && at->first[0] == first[0] && at->first[1] == first[1]; ++at)
      plans.emplace(at->first[2], at->second.plan);
  }
  if (plans.empty()) {
    publish({.site = "plans",
             .op = device.name(),
             .chose = "the default plans",
             .instead_of = "the pinned ones",
             .because = fmt::format("none is for {} with {}", first[0], first[1]),
             .slow_path = true});
  }
  return plans;
}

std::map<std::string, std::string> plans_for_target(const std::string& target, const Numerics& numerics) {
  const std::string middle = fmt::format("; {} on ", target);
  const std::string policy = text_of(numerics);
  std::map<std::string, std::string> plans;
  Table& all = table();
  const std::lock_guard lock(all.mutex);
  for (const auto& [key, entry] : all.entries) {
    if (key[1] == policy && key[0].find(middle) != std::string::npos) plans.emplace(key[2], entry.plan);
  }
  return plans;
}

void remember_plan(const Device& device, const Numerics& numerics, const CompiledKernel& kernel,
                   const std::string& plan) {
  const Key key{text_of(device), text_of(numerics), kernel.key};
  Entry entry{kernel.program.name.substr(0, kernel.program.name.rfind('_')), plan};
  Table& all = table();
  const std::lock_guard lock(all.mutex);
  all.entries[key] = std::move(entry);
  ++version;
}

std::uint64_t plans_version() { return version.load(std::memory_order_acquire); }

}  // namespace pellucid

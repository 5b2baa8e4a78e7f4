#include <fmt/core.h>

#include <memory>

#include "command.h"
#include "output.h"
#include "pellucid/base/error.h"
#include "pellucid/device/disk_cache.h"

namespace pellucid::cli {
namespace {

struct Arguments {
  std::string action;
  bool json = false;
};

int manage(const Arguments& arguments) {
  const DiskCache cache = DiskCache::standard();
  if (arguments.action == "trim") cache.trim();
  if (arguments.action == "clear") cache.clear();
  const DiskCache::Usage usage = cache.usage();
  if (arguments.action == "clear" && usage.entries != 0) {
    throw FileError(fmt::format("cannot remove {} entries from {}", usage.entries, cache.folder()));
  }

  if (arguments.json) {
    print(JsonObject()
              .text("folder", cache.folder())
              .text("problem", cache.problem())
              .integer("entries", static_cast<std::int64_t>(usage.entries))
              .integer("bytes", static_cast<std::int64_t>(usage.bytes))
              .integer("limit_bytes", static_cast<std::int64_t>(usage.limit_bytes))
              .str() +
          "\n");
    return 0;
  }
  if (!cache.folder().empty()) {
    print(fmt::format("{}: {} entries, {:.1f} of {} MiB\n", cache.folder(), usage.entries,
                      static_cast<double>(usage.bytes) / (1 << 20), usage.limit_bytes >> 20));
  }
  if (!cache.problem().empty()) print(fmt::format("The cache is off: {}.\n", cache.problem()));
  return 0;
}

}  // namespace

Command cache_command() {
  const auto arguments = std::make_shared<Arguments>();
  const auto take_action = [arguments](const std::string& text) {
    if (text != "info" && text != "trim" && text != "clear")
      throw UsageError(fmt::format("is info, trim or clear, not \"{}\"", text));
    arguments->action = text;
  };
  return {"cache",
          "Show, trim or clear the cache of compiled kernels",
          {{"ACTION", "TEXT", "info, trim (to its limit) or clear", take_action, Option::Use::Required},
           {"--json", "", "Print one JSON object", [arguments](const std::string&) { arguments->json = true; }}},
          [arguments] { return manage(*arguments); }};
}

}  // namespace pellucid::cli

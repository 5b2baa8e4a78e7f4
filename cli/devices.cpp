#include <fmt/core.h>

#include <memory>

#include "command.h"
#include "output.h"
#include "pellucid/base/error.h"
#include "pellucid/device/backend.h"

namespace pellucid::cli {
namespace {

/// Builds the text and the JSON side by side.
struct Listing {
  std::string text;
  JsonObject json;

  void add(std::string_view name, std::string_view value) {
    text += fmt::format("  {:<12}{}\n", name, value);
    json.text(name, value);
  }
};

std::vector<Verdict> verdicts_of(Device& device, const Target& target) {
  std::vector<Verdict> verdicts;
  for (const std::string& feature : feature_names()) verdicts.push_back(device.feature_verdict(feature));
  for (const MatrixRow& row : target.matrix) {
    verdicts.push_back(device.matrix_verdict(
        {row.m, row.max_n, row.k, row.operand, row.b_operand(), row.accumulator, row.accumulator, false, row.scope}));
  }
  return verdicts;
}

Listing listing_of(Device& device) {
  Listing listing{.text = fmt::format("{}: {}\n", device.name(), device.backend().traits().description)};
  listing.json.text("name", device.name()).text("description", device.backend().traits().description);
  Target target;
  try {
    const Renderer& renderer = device.renderer();
    target = renderer.target();
    listing.add("renderer",
                renderer.identity().empty() ? renderer.name() : renderer.name() + ": " + renderer.identity());
    listing.text +=
        fmt::format("  {:<12}processors {}, threads in a block {}, local memory {} KiB, vectors {} bytes\n", "limits",
                    target.processors, target.max_threads, target.local_bytes / 1024, target.vector_bytes);
    listing.json.text("target", target.name)
        .integer("processors", target.processors)
        .integer("max_threads", target.max_threads)
        .integer("local_bytes", target.local_bytes)
        .integer("vector_bytes", target.vector_bytes);
  } catch (const Error& error) {
    listing.add("problem", error.what());
  }

  std::vector<JsonObject> verdicts;
  for (const Verdict& verdict : verdicts_of(device, target)) {
    listing.text += fmt::format("  {:<12}{}", name_of(verdict.status), verdict.capability);
    listing.text += verdict.permits() ? "\n" : fmt::format(" ({}): {}\n", name_of(verdict.kind), verdict.reason);
    verdicts.emplace_back()
        .text("capability", verdict.capability)
        .text("status", name_of(verdict.status))
        .text("kind", name_of(verdict.kind))
        .text("reason", verdict.reason)
        .text("evidence", name_of(verdict.evidence))
        .text("remedy", verdict.remedy);
  }
  listing.json.objects("verdicts", verdicts);
  return listing;
}

int list_devices(bool json) {
  const std::string chosen = default_device().name();
  std::string text;
  std::vector<JsonObject> present;
  for (const std::string& name : devices()) {
    const Listing listing = listing_of(device(name));
    text += listing.text + "\n";
    present.push_back(listing.json);
  }
  std::vector<JsonObject> missing;
  for (const MissingDevice& each : missing_devices()) {
    text += fmt::format("{} does not open: {}\n", each.name, each.reason);
    missing.emplace_back().text("name", each.name).text("reason", each.reason);
  }
  print(json ? JsonObject().text("default", chosen).objects("devices", present).objects("missing", missing).str() + "\n"
             : fmt::format("{}The default is {}.\n", text, chosen));
  return 0;
}

}  // namespace

Command devices_command() {
  const auto json = std::make_shared<bool>(false);
  return {"devices",
          "List the devices with their limits and verdicts, and why the rest do not open",
          {{"--json", "", "Print one JSON object", [json](const std::string&) { *json = true; }}},
          [json] { return list_devices(*json); }};
}

}  // namespace pellucid::cli

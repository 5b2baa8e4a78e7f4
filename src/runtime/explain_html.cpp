#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/join.h"
#include "pellucid/base/decisions.h"
#include "runtime/wording.h"

namespace pellucid {
namespace {

constexpr std::string_view kHead = R"(<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<style>
:root { color-scheme: light dark; --accent: #2f7ed8; --warn: #d9541e; --line: #8884; }
body { font: 14px/1.45 system-ui, sans-serif; max-width: 1280px; margin: 2em auto; padding: 0 1.5em; }
h1 { font-size: 22px; margin-bottom: 0; overflow-wrap: anywhere; } h2 { font-size: 17px; margin: 1.8em 0 .4em; }
h3 { font: bold 14px monospace; margin: 1.4em 0 .2em; } p { margin: .3em 0; }
a { color: var(--accent); text-decoration: none; } .slow { color: var(--warn); } .note { opacity: .7; }
table { border-collapse: collapse; width: 100%; font-size: 13px; }
th, td { text-align: left; vertical-align: top; padding: 3px 8px; border-bottom: 1px solid var(--line); }
.figure { text-align: right; white-space: nowrap; font-variant-numeric: tabular-nums; }
.pair { display: flex; flex-wrap: wrap; gap: 0 2em; } .pair > div { flex: 1 1 480px; }
.tall { max-height: 560px; overflow: auto; } ul { margin: 0; padding-left: 1.2em; }
pre { background: #8881; padding: .8em; max-height: 40em; overflow: auto; font-size: 12px; } summary { cursor: pointer; }
svg { width: 100%; font-size: 11px; } svg text { fill: CanvasText; } .grid { stroke: var(--line); }
.mark { fill: var(--accent); fill-opacity: .6; } .roof { fill: none; stroke: CanvasText; }
.edge { fill: none; stroke: var(--accent); stroke-opacity: .5; }
</style>
)";

// The plots' frame, in the units of their view box.
constexpr double kLeft = 70;
constexpr double kRight = 580;
constexpr double kTop = 12;
constexpr double kBottom = 270;

std::string escaped(std::string_view text) {
  std::string result;
  for (const char c : text) {
    if (std::string_view("<>&\"'").find(c) == std::string_view::npos) {
      result += c;
    } else {
      result += fmt::format("&#{};", int{c});
    }
  }
  return result;
}

std::string label(double x, double y, std::string_view anchor, std::string_view text) {
  return fmt::format(R"(<text x="{:.1f}" y="{:.1f}" text-anchor="{}">{}</text>)", x, y, anchor, escaped(text));
}

std::string grid_line(double x1, double y1, double x2, double y2) {
  return fmt::format(R"(<line class="grid" x1="{:.1f}" y1="{:.1f}" x2="{:.1f}" y2="{:.1f}"/>)", x1, y1, x2, y2);
}

/// A shape that leads to a kernel's section, with a tooltip.
std::string linked(std::size_t kernel, const std::string& shape, const std::string& tip) {
  return fmt::format(R"(<a href="#k{}"><title>{}</title>{}</a>)", kernel, escaped(tip), shape) + "\n";
}

std::string plot(std::string_view id, const std::string& body, std::string_view across) {
  return fmt::format(R"(<svg id="{}" viewBox="0 0 600 310">{}{}</svg>)", id, body,
                     label((kLeft + kRight) / 2, 304, "middle", across));
}

/// A logarithmic axis over whole decades.
struct Decades {
  int low = INT32_MAX;
  int high = INT32_MIN;

  void cover(double value) {
    low = std::min(low, static_cast<int>(std::floor(std::log10(value))));
    high = std::max(high, static_cast<int>(std::floor(std::log10(value))) + 1);
  }
  [[nodiscard]] double at(double value, double from, double to) const {
    return from + (to - from) * (std::log10(value) - low) / (high - low);
  }
};

std::string roofline(const Explanation& explanation) {
  const auto plotted = [](const KernelReport& k) { return k.operations > 0 && k.bytes > 0 && k.seconds > 0; };
  Decades across;
  Decades up;
  std::vector<std::pair<double, double>> roofs;
  for (const KernelReport& k : explanation.kernels) {
    if (!plotted(k)) continue;
    across.cover(k.operations / k.bytes);
    up.cover(k.operations / k.seconds);
    const std::pair roof(k.peak_bytes, k.peak_operations);
    if (roof.first <= 0 || roof.second <= 0 || std::ranges::count(roofs, roof) != 0) continue;
    roofs.push_back(roof);
    across.cover(roof.second / roof.first);
    up.cover(roof.second);
  }
  if (across.low > across.high) return R"(<p class="note">No kernel does arithmetic.</p>)";
  const double least = std::pow(10.0, across.low);
  for (const auto& [bandwidth, peak] : roofs) up.cover(least * bandwidth);
  const auto x = [&](double intensity) { return across.at(intensity, kLeft, kRight); };
  const auto y = [&](double rate) { return up.at(rate, kBottom, kTop); };

  std::string body = label(0, kTop + 4, "start", "GFLOP/s");
  for (int decade = across.low; decade <= across.high; ++decade) {
    const double value = std::pow(10.0, decade);
    body += grid_line(x(value), kTop, x(value), kBottom) +
            label(x(value), kBottom + 16, "middle", fmt::format("{:g}", value));
  }
  for (int decade = up.low; decade <= up.high; ++decade) {
    const double value = std::pow(10.0, decade);
    body += grid_line(kLeft, y(value), kRight, y(value));
    if (decade < up.high) body += label(kLeft - 6, y(value) + 4, "end", fmt::format("{:g}", value / 1e9));
  }
  for (const auto& [bandwidth, peak] : roofs) {
    body += fmt::format(R"(<path class="roof" d="M{:.1f} {:.1f}L{:.1f} {:.1f}H{:.1f}"/>)", kLeft, y(least * bandwidth),
                        x(peak / bandwidth), y(peak), kRight);
  }
  const double total = explanation.seconds();
  for (const std::size_t i : wording::slowest_first(explanation)) {
    const KernelReport& k = explanation.kernels[i];
    if (!plotted(k)) continue;
    body +=
        linked(i,
               fmt::format(R"(<circle class="mark" cx="{:.1f}" cy="{:.1f}" r="{:.1f}"/>)", x(k.operations / k.bytes),
                           y(k.operations / k.seconds), 3 + 11 * std::sqrt(k.seconds / total)),
               k.name + ", " + wording::time(k.seconds));
  }
  return plot("roofline", body, "operations a byte; a larger dot took more time");
}

std::string memory_timeline(const Explanation& explanation) {
  const auto& launches = explanation.launches;
  const auto most = static_cast<double>(
      std::max<std::int64_t>(std::ranges::max(launches, {}, &LaunchReport::live_bytes).live_bytes, 1));
  std::string body;
  for (const double part : {0.0, 0.5, 1.0}) {
    const double y = kBottom - part * (kBottom - kTop);
    body += grid_line(kLeft, y, kRight, y) + label(kLeft - 6, y + 4, "end", wording::bytes(part * most));
  }
  const double width = (kRight - kLeft) / static_cast<double>(launches.size());
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const auto bytes = static_cast<double>(launches[i].live_bytes);
    const double height = (kBottom - kTop) * bytes / most;
    const double x = kLeft + width * static_cast<double>(i);
    body += linked(launches[i].kernel,
                   fmt::format(R"(<rect class="mark" x="{:.2f}" y="{:.1f}" width="{:.2f}" height="{:.1f}"/>)", x,
                               kBottom - height, 0.9 * width, height),
                   explanation.kernels[launches[i].kernel].name + ", " + wording::bytes(bytes));
    if (i % (launches.size() / 10 + 1) == 0) body += label(x + 0.45 * width, kBottom + 16, "middle", std::to_string(i));
  }
  return plot("memory", body, "temporaries and results in use, by launch");
}

/// One row for each launch, with an arc from each launch that it reads from.
std::string kernel_graph(const Explanation& explanation) {
  constexpr double kPitch = 18;
  constexpr double kSpine = 130;
  constexpr double kLongestBar = 140;
  const auto& launches = explanation.launches;
  const double slowest = std::max(std::ranges::max(launches, {}, &LaunchReport::seconds).seconds, 1e-12);
  const auto y = [](std::size_t launch) { return kPitch * (static_cast<double>(launch) + 0.5); };
  std::string body;
  for (std::size_t i = 0; i < launches.size(); ++i) {
    for (const std::size_t source : launches[i].reads_from) {
      const double reach = kSpine - std::min(160.0, 20 * std::sqrt(static_cast<double>(i - source)));
      body += fmt::format(R"(<path class="edge" d="M{0} {1}C{2:.1f} {1} {2:.1f} {3} {0} {3}"/>)", kSpine, y(source),
                          reach, y(i));
    }
    const KernelReport& kernel = explanation.kernels[launches[i].kernel];
    const std::string row =
        fmt::format(
            R"(<circle class="mark" cx="{}" cy="{}" r="4"/><rect class="mark" x="{}" y="{}" width="{:.1f}" height="10"/>)",
            kSpine, y(i), kSpine + 100, y(i) - 5, kLongestBar * launches[i].seconds / slowest) +
        label(kSpine + 10, y(i) + 4, "start", std::to_string(i)) +
        label(kSpine + 94, y(i) + 4, "end", wording::time(launches[i].seconds)) +
        label(kSpine + 110 + kLongestBar, y(i) + 4, "start", kernel.name + ": " + joined(kernel.ops, " "));
    body += linked(launches[i].kernel, row, kernel.shapes);
  }
  return fmt::format(R"(<div class="tall"><svg id="graph" height="{}">{}</svg></div>)", y(launches.size()), body);
}

std::string kernel_table(const Explanation& explanation) {
  const auto row = [](const wording::Row& cells, std::string_view tag, std::optional<std::size_t> kernel) {
    std::string html = "<tr>";
    for (std::size_t i = 0; i < cells.size(); ++i) {
      std::string cell = escaped(cells[i]);
      if (kernel && i == wording::kNumberColumns) cell = fmt::format(R"(<a href="#k{}">{}</a>)", *kernel, cell);
      html += fmt::format("<{0}{1}>{2}</{0}>", tag, i < wording::kNumberColumns ? R"( class="figure")" : "", cell);
    }
    return html + "</tr>\n";
  };
  std::string html = "<table>" + row(wording::kernel_heading(), "th", std::nullopt);
  const double total = explanation.seconds();
  for (const std::size_t i : wording::slowest_first(explanation))
    html += row(wording::kernel_row(explanation.kernels[i], total), "td", i);
  return html + "</table>";
}

std::string contradicted(const std::vector<std::string>& lines) {
  std::string html;
  for (const std::string& line : lines) html += R"(<p class="slow">Contradiction: )" + escaped(line) + "</p>";
  return html;
}

std::string kernel_section(const KernelReport& kernel, std::size_t number) {
  std::vector<std::string> figures = {fmt::format("blocks {}", kernel.blocks),
                                      fmt::format("threads {}", kernel.threads)};
  for (const auto& [name, value] : {std::pair("registers", kernel.stats.registers),
                                    {"spilled bytes", kernel.stats.spill_bytes},
                                    {"stack bytes", kernel.stats.stack_bytes},
                                    {"shared bytes", kernel.stats.shared_bytes}}) {
    if (value) figures.push_back(fmt::format("{} {}", name, *value));
  }
  std::string html =
      fmt::format(R"(<h3 id="k{}">{}</h3><p>{}: {}</p><p class="note">{}; {}</p>)", number, escaped(kernel.name),
                  escaped(joined(kernel.ops, " ")), escaped(kernel.shapes), escaped(kernel.plan), joined(figures));
  html += contradicted(kernel.contradictions);
  for (const StageText& stage : kernel.stages) {
    html += fmt::format("<details><summary>{}</summary><pre>{}</pre></details>\n", escaped(stage.stage),
                        escaped(stage.text));
  }
  return html;
}

}  // namespace

std::string to_html(const Explanation& explanation) {
  const std::string title = escaped(explanation.title.empty() ? "Explanation" : explanation.title);
  std::string html =
      fmt::format("{0}<title>{1}</title><h1>{1}</h1><p>{2}</p>\n", kHead, title, wording::summary(explanation));
  html += contradicted(explanation.contradictions);
  if (!explanation.launches.empty()) {
    html += fmt::format(
        R"(<h2>Kernels</h2>{}<div class="pair"><div><h2>Roofline</h2>{}</div><div><h2>Memory</h2>{}</div></div>)",
        kernel_table(explanation), roofline(explanation), memory_timeline(explanation));
    html += "<h2>Kernel graph</h2>" + kernel_graph(explanation);
  }

  html += R"(<h2>Decisions</h2><ul class="tall">)";
  for (const Decision& decision : wording::merged_decisions(explanation)) {
    html += fmt::format("<li{}>{}</li>\n", decision.slow_path ? R"( class="slow")" : "", escaped(describe(decision)));
  }
  html += "</ul><h2>Versions and switches</h2><table>";
  const auto fact = [&](const std::string& name, const std::string& value) {
    html += fmt::format("<tr><th>{}</th><td>{}</td></tr>\n", escaped(name), escaped(value));
  };
  for (const Fact& each : explanation.versions) fact(each.name, each.value);
  for (const Switch& each : explanation.switches) fact(each.name, wording::switch_value(each));
  html += "</table><h2>Each kernel at every stage</h2>";
  for (std::size_t i = 0; i < explanation.kernels.size(); ++i) html += kernel_section(explanation.kernels[i], i);
  return html + "</html>\n";
}

}  // namespace pellucid

#include "pellucid/runtime/explain.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/join.h"
#include "pellucid/base/decisions.h"
#include "pellucid/base/threads.h"

namespace pellucid {
namespace {

std::int64_t value_of(const ir::Node& size, const ProfiledCall& call) {
  return ir::evaluate(size, call.bindings).integer();
}

/// Such as "float32[8, 64], [64] -> [8]", where a type is left out while it stays the same.
std::string shapes_of(const Launch& launch, const ProfiledCall& call) {
  std::string text;
  DType last = DType::Void;
  for (const bool written : {false, true}) {
    std::vector<std::string> side;
    for (std::size_t slot = 0; slot < launch.tensors.size(); ++slot) {
      const ir::Node& tensor = launch.tensors[slot];
      if (!tensor || (std::ranges::count(launch.written, static_cast<int>(slot)) != 0) != written) continue;
      std::vector<std::string> extents;
      for (const ir::Node& extent : tensor.shape()) extents.push_back(std::to_string(value_of(extent, call)));
      const bool same = std::exchange(last, tensor.dtype()) == tensor.dtype();
      side.push_back(fmt::format("{}[{}]", same ? "" : name_of(last), joined(extents, ",")));
    }
    text += (written ? (text.empty() ? "-> " : " -> ") : "") + joined(side, " ");
  }
  return text;
}

/// The type that the kernel's fastest arithmetic works on.
DType operand_type(const ir::Program& program) {
  DType type = DType::Float32;
  for (const ir::Node& node : program.instructions) {
    if (node.is(ir::Op::MmaIssue) && is_float(node[2][0].dtype())) return node[2][0].dtype();
    if (node.is(ir::Op::Fma) && node.dtype() == DType::Float64) type = DType::Float64;
  }
  return type;
}

std::vector<ProfiledLaunch*> launches_in(Profile& profile) {
  std::vector<ProfiledLaunch*> all;
  for (ProfiledCall& call : profile.calls) {
    for (ProfiledLaunch& launch : call.launches) all.push_back(&launch);
  }
  return all;
}

/// The last run, where each time is the median over the runs that launched the same kernel at that place.
Profile median_of(std::vector<Profile> runs) {
  const std::vector<ProfiledLaunch*> last = launches_in(runs.back());
  std::vector<std::vector<double>> times(last.size());
  for (Profile& run : runs) {
    const std::vector<ProfiledLaunch*> launches = launches_in(run);
    for (std::size_t i = 0; i < std::min(last.size(), launches.size()); ++i) {
      if (launches[i]->kernel == last[i]->kernel) times[i].push_back(launches[i]->seconds);
    }
  }
  for (std::size_t i = 0; i < last.size(); ++i) {
    std::ranges::sort(times[i]);
    last[i]->seconds = times[i][times[i].size() / 2];
  }
  return std::move(runs.back());
}

/// For each launch of the call, the bytes of the temporaries and results that are in use while it runs.
std::vector<std::int64_t> live_bytes(const Compiled& plan, const ProfiledCall& call) {
  std::map<int, std::pair<std::size_t, std::size_t>> lifetimes;
  for (std::size_t i = 0; i < call.launches.size(); ++i) {
    for (const int buffer : plan.launches[call.launches[i].launch].buffers) {
      lifetimes.try_emplace(buffer, i, i).first->second.second = i;
    }
  }
  std::vector<std::int64_t> live(call.launches.size());
  for (const auto& [index, lifetime] : lifetimes) {
    const PlannedBuffer& buffer = plan.buffers[index];
    const bool result = buffer.kind == PlannedBuffer::Kind::Result;
    if (!result && buffer.kind != PlannedBuffer::Kind::Temporary) continue;
    const std::int64_t bytes = value_of(buffer.elements, call) * size_of(buffer.dtype);
    for (std::size_t i = lifetime.first; i < (result ? live.size() : lifetime.second + 1); ++i) live[i] += bytes;
  }
  return live;
}

class Builder {
 public:
  explicit Builder(const ExplainOptions& options) : measure_peaks_(options.measure_peaks) {
    result_.title = options.title;
    result_.versions.push_back({"Pellucid", PELLUCID_VERSION});
  }

  void add(const ProfiledCall& call) {
    Device& device = call.executable->device();
    if (devices_.insert(device.name()).second) add_versions(device);
    const Compiled* plan = call.executable->compiled();
    if (plan == nullptr) return;
    for (const Decision& decision : plan->decisions) add(decision);
    for (const std::string& line : contradictions(*plan, call)) result_.contradictions.push_back(line);

    const std::vector<std::int64_t> live = live_bytes(*plan, call);
    std::map<int, std::size_t> writers;
    for (std::size_t i = 0; i < call.launches.size(); ++i) {
      const ProfiledLaunch& timed = call.launches[i];
      const Launch& launch = plan->launches[timed.launch];
      std::set<std::size_t> sources;
      for (const int buffer : launch.buffers) {
        if (writers.contains(buffer) && plan->buffers[buffer].kind != PlannedBuffer::Kind::ErrorWord)
          sources.insert(writers[buffer]);
      }
      for (const int slot : launch.written) writers[launch.buffers[slot]] = result_.launches.size();

      const std::size_t row = row_of(plan->kernels[launch.kernel], timed, shapes_of(launch, call), device);
      KernelReport& report = result_.kernels[row];
      ++report.launches;
      report.seconds += timed.seconds;
      report.operations += timed.operations;
      report.bytes += timed.bytes;
      result_.launches.push_back({row, timed.seconds, {sources.begin(), sources.end()}, live[i]});
    }
  }

  void add(const Decision& decision) {
    if (described_.insert(describe(decision)).second)
      (decision.slow_path ? result_.decisions : ordinary_).push_back(decision);
  }

  Explanation finish() {
    result_.decisions.insert(result_.decisions.end(), ordinary_.begin(), ordinary_.end());
    result_.switches = configuration();
    return std::move(result_);
  }

 private:
  void add_versions(Device& device) {
    const Renderer& renderer = device.renderer();
    const std::string prefix = devices_.size() == 1 ? "" : device.name() + " ";
    const std::string identity = renderer.identity();
    result_.versions.push_back({prefix + "device", device.name() + ": " + device.backend().traits().description});
    result_.versions.push_back({prefix + "processors", std::to_string(renderer.target().processors)});
    result_.versions.push_back({prefix + "renderer", renderer.name() + (identity.empty() ? "" : ": " + identity)});
  }

  std::size_t row_of(const CompiledKernel& kernel, const ProfiledLaunch& timed, const std::string& shapes,
                     Device& device) {
    const auto [place, fresh] = rows_.try_emplace(device.name() + timed.kernel + shapes, result_.kernels.size());
    if (!fresh) return place->second;
    for (const Decision& decision : kernel.decisions) add(decision);
    result_.kernels.push_back({
        .name = timed.kernel,
        .ops = timed.ops,
        .shapes = shapes,
        .plan = kernel.plan,
        .blocks = timed.blocks,
        .threads = timed.threads,
        .peak_operations = measure_peaks_ ? measured_arithmetic_peak(device, operand_type(kernel.program)) : 0,
        .peak_bytes = measure_peaks_ ? measured_bandwidth(device) : 0,
        .stats = timed.stats,
        .contradictions = contradictions(kernel, timed),
        .stages = stages_of(kernel),
    });
    return place->second;
  }

  bool measure_peaks_;
  Explanation result_;
  std::vector<Decision> ordinary_;  ///< They follow the slow paths.
  std::map<std::string, std::size_t> rows_;
  std::set<std::string> described_;
  std::set<std::string> devices_;
};

double share(double amount, double seconds, double peak) {
  return seconds > 0 && peak > 0 ? amount / seconds / peak : 0;
}

}  // namespace

double KernelReport::arithmetic_share() const { return share(operations, seconds, peak_operations); }
double KernelReport::bandwidth_share() const { return share(bytes, seconds, peak_bytes); }

double Explanation::seconds() const {
  double total = 0;
  for (const LaunchReport& launch : launches) total += launch.seconds;
  return total;
}

Explanation explain(const std::function<void()>& work, const ExplainOptions& options) {
  if (options.repeats < 1) fail<ValueError>("explain: repeats must be at least 1, not {}", options.repeats);
  work();
  std::vector<Profile> runs;
  std::vector<Decision> of_each_call;
  for (int i = 0; i < options.repeats; ++i) {
    {
      const DecisionCollector collector;
      const Profiling profiling;
      work();
      of_each_call = collector.collected;
    }
    runs.push_back(last_profile());
  }

  Builder builder(options);
  for (const Decision& decision : of_each_call) builder.add(decision);
  const Profile profile = median_of(std::move(runs));
  for (const ProfiledCall& call : profile.calls) builder.add(call);
  return builder.finish();
}

}  // namespace pellucid

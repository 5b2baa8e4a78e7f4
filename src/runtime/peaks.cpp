#include <algorithm>
#include <cmath>

#include "base/fail.h"
#include "base/lasting.h"
#include "base/lru_cache.h"
#include "pellucid/ir/build.h"
#include "pellucid/runtime/explain.h"
#include "runtime/probes.h"

namespace pellucid {
namespace {

// A larger size is tried only if it should take less than this, so a slow device is measured on a small one.
constexpr double kLongestSeconds = 0.25;
constexpr int kRepeats = 5;
constexpr std::int64_t kRow = 4096;

ir::Nodes extents(std::initializer_list<std::int64_t> sizes) {
  ir::Nodes nodes;
  for (const std::int64_t size : sizes) nodes.push_back(ir::index(size));
  return nodes;
}

ir::Node moved(ir::Op op, const ir::Node& x, std::initializer_list<std::int64_t> sizes) {
  return {op, x.dtype(), {x, ir::tuple(extents(sizes))}};
}

ir::Node sum_of_last_axis(const ir::Node& x) {
  ir::Nodes shape = x.shape();
  shape.back() = ir::index(1);
  return {ir::Op::Reduce, x.dtype(), {x, ir::tuple(shape)}, ir::ReduceInfo{ir::Op::Add, {x.rank() - 1}}};
}

/// Not zeros, on which a processor draws less power and runs faster.
BufferPtr varied(Device& device, std::int64_t size, DType dtype) {
  const std::int64_t period = std::min<std::int64_t>(size, 1 << 16);
  std::vector<std::byte> pattern(period * size_of(dtype));
  for (std::int64_t i = 0; i < period; ++i) {
    const double value = round_to(dtype, std::sin(static_cast<double>(i * i)));
    ir::write_scalar(dtype, ir::Scalar::of(value), &pattern[i * size_of(dtype)]);
  }
  BufferPtr buffer = device.create_buffer(size, dtype, {.no_reuse = true});
  fill_with(buffer, pattern);
  return buffer;
}

double best_seconds(const ir::Node& output, const std::vector<BufferPtr>& inputs) {
  Device& device = inputs.front()->device();
  const ExecutablePtr executable = make_executable(ir::tuple({output}), device);
  double best = HUGE_VAL;
  for (int i = 0; i < kRepeats; ++i) {
    best = std::min(best, device.backend().time([&] { std::ignore = executable->run(inputs); }, std::nullopt));
  }
  return std::max(best, 1e-9);
}

/// The rate at the largest size that is quick enough and fits. `rate` gives work a second, and `work` how much there
/// is.
double at_largest(std::initializer_list<std::int64_t> sizes, double (*work)(double size),
                  const std::function<double(std::int64_t)>& rate) {
  double last = 0;
  for (const std::int64_t size : sizes) {
    if (last > 0 && work(static_cast<double>(size)) / last > kLongestSeconds) break;
    try {
      last = rate(size);
    } catch (const MemoryError&) {
      break;
    }
  }
  return last;
}

double remembered(Device& device, std::string_view what, const std::function<double()>& measure) {
  auto& known = lasting([] { return LruCache<std::string, double>(64); });
  const std::string key = fmt::format("{} {} {}", device.name(), thread_count(), what);
  if (const auto found = known.find(key)) return *found;
  const double value = measure();
  known.insert(key, value);
  return value;
}

}  // namespace

double measured_bandwidth(Device& device) {
  const auto bytes = [](double rows) { return rows * kRow * sizeof(float); };
  const auto rate = [&](std::int64_t rows) {
    const ir::Node x = ir::param(0, DType::Float32, extents({rows, kRow}));
    const BufferPtr input = varied(device, rows * kRow, DType::Float32);
    // Reading alone is faster than copying where a write first fetches its cache line.
    return bytes(static_cast<double>(rows)) *
           std::max(2 / best_seconds(x + 1.0, {input}), 1 / best_seconds(sum_of_last_axis(x), {input}));
  };
  return remembered(device, "bandwidth", [&] { return at_largest({16, 16384}, bytes, rate); });
}

double measured_arithmetic_peak(Device& device, DType operands) {
  if (!is_float(operands)) fail<TypeError>("an arithmetic peak is measured in a float type, not {}", name_of(operands));
  const auto operations = [](double n) { return 2 * n * n * n; };
  const auto rate = [&](std::int64_t n) {
    const auto spread = [&](int slot, std::initializer_list<std::int64_t> shape) {
      const ir::Node matrix = ir::cast(ir::param(slot, operands, extents({n, n})), widened(operands));
      return moved(ir::Op::Expand, moved(ir::Op::Reshape, matrix, shape), {n, n, n});
    };
    const ir::Node product = sum_of_last_axis(spread(0, {n, 1, n}) * spread(1, {1, n, n}));
    return operations(static_cast<double>(n)) /
           best_seconds(ir::cast(product, operands),
                        {varied(device, n * n, operands), varied(device, n * n, operands)});
  };
  return remembered(device, name_of(operands), [&] { return at_largest({64, 256, 1024, 4096}, operations, rate); });
}

}  // namespace pellucid

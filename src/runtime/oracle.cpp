#include "runtime/oracle.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

#include "base/fail.h"
#include "base/float_environment.h"
#include "base/join.h"
#include "interp/sample.h"
#include "ir/custom.h"
#include "ops/attention.h"
#include "ops/rebuild.h"
#include "pellucid/base/threads.h"
#include "pellucid/interp/interp.h"
#include "pellucid/ir/build.h"
#include "pellucid/target/tables.h"
#include "runtime/executables.h"
#include "runtime/probes.h"
#include "tile/streaming.h"

namespace pellucid {
namespace {

using namespace ir;
using Status = KernelCheck::Status;

constexpr std::size_t kMostTileSizes = 4;
/// In multiply-adds: minutes of work, and more memory than a host may have.
constexpr double kHopelessCost = 4e9;

/// What a write starts from, also where the given graph knows the write by a Call around it. Null for any other tensor.
Node written_over(Node tensor) {
  while (tensor.is(Op::Call)) tensor = Node(tensor[0]);
  return old_value_of(tensor);
}

bool is_write(const Node& tensor) { return bool{written_over(tensor)}; }

bool writes(const Launch& launch, std::size_t slot) { return std::ranges::count(launch.written, slot) != 0; }

/// `tensor` over fresh Params, which stand for the Params and the `known` tensors that it is computed from.
Node cut_at(const Node& tensor, const NodeSet& known, Nodes& operands) {
  const auto is_operand = [&](const Node& node) {
    return node.is(Op::Param) || (node.size() > 0 && known.contains(node));
  };
  operands.clear();
  return transform(
      tensor,
      [&](const Node& node, Nodes sources) {
        if (is_operand(node)) {
          operands.push_back(node);
          return param(static_cast<int>(operands.size()) - 1, node.dtype(), node.shape());
        }
        // A definition can reach past the operands that a streaming kernel reads, through folded views or a
        // precomputed part. Where the definition itself runs, its own tensors are what the kernels read.
        if (ops::streamed_kind(node) && !tile::refuse_streaming(tile::attention_shape(node)))
          return ops::rebuilt_attention(node, {sources.begin() + 1, sources.end()});
        return node.with_sources(std::move(sources));
      },
      [&](const Node& node) { return !is_operand(node) && !node.is(Op::Tuple); });
}

/// `tensor` over what its launch reads. In place of what the compiler made up, such as partial sums or an aligned copy,
/// it takes what the launch that made that read.
Node cut_at_reads(const Node& tensor, NodeSet known, const NodeMap<std::size_t>& makers,
                  const std::vector<NodeSet>& reads, Nodes& operands) {
  while (true) {
    Node cut = cut_at(tensor, known, operands);
    if (std::ranges::all_of(operands, [&](const Node& operand) { return known.contains(operand); })) return cut;
    const std::size_t before = known.size();
    for (const Node& read : NodeSet(known)) {
      if (!makers.contains(read) || std::ranges::count(operands, read) != 0) continue;
      known.insert(reads[makers.at(read)].begin(), reads[makers.at(read)].end());
    }
    if (known.size() == before) return cut;
  }
}

/// Seeded values from -2 to 2, none of them zero, so that every term of a sum shows in it.
BufferPtr small_integers(Device& device, DType dtype, std::int64_t count, std::uint64_t state) {
  // A prime, so that no two rows or tiles of a large buffer are alike.
  constexpr std::int64_t kPeriod = 1048573;
  const int size = size_of(dtype);
  std::array<std::int64_t, 4> choices{};
  for (int i = 0; i < 4; ++i) write_scalar(dtype, Scalar::of(i < 2 ? i - 2.0 : i - 1.0), &choices.at(i));
  std::vector<std::byte> bytes(std::min(count, kPeriod) * size);
  for (std::size_t at = 0; at < bytes.size(); at += size) {
    state = state * 6364136223846793005U + 1442695040888963407U;
    std::memcpy(&bytes[at], &choices.at(state >> 62), size);
  }
  BufferPtr buffer = device.create_buffer(count, dtype);
  fill_with(buffer, bytes);
  return buffer;
}

bool sums_floats(const CompiledKernel& kernel) {
  return std::ranges::any_of(find_all(kernel.kernel, Op::Reduce), [](const Node& sum) {
    return sum.as<ReduceInfo>().op == Op::Add && is_float(sum.dtype());
  });
}

/// What the kernels have really taken of the numerics policy.
Numerics liberties_of(const Compiled& compiled, const Target& target) {
  Numerics taken;
  for (const CompiledKernel& kernel : compiled.kernels) {
    if (!kernel.tile) continue;
    for (const Node& product : find_all(kernel.tile, Op::Mma)) {
      const MatrixRow* row = find_row(target, product.as<MmaInfo>().instruction, product[1].dtype(), product[2].dtype(),
                                      product[0].dtype());
      taken.tf32 = taken.tf32 || (row != nullptr && row->tf32);
      if (product[0].dtype() == DType::Float16) taken.fp16_accumulate = Accumulate::Narrow;
      if (product[0].dtype() == DType::BFloat16) taken.bf16_accumulate = Accumulate::Narrow;
    }
  }
  return taken;
}

/// The largest extents of the kernel's tiles.
Ints tile_sizes(const CompiledKernel& kernel) {
  std::set<std::int64_t, std::greater<>> sizes;
  for (const Node& tile : find_all(kernel.tile, Op::Tile))
    sizes.insert({tile.as<TileInfo>().rows, tile.as<TileInfo>().columns});
  sizes.erase(1);
  return {sizes.begin(), std::next(sizes.begin(), static_cast<int>(std::min(sizes.size(), kMostTileSizes)))};
}

double as_real(DType dtype, Scalar value) { return compute(Op::Cast, DType::Float64, dtype, {&value, 1}).real(); }

double error_of(DType dtype, Scalar actual, Scalar expected) {
  if (actual == expected) return 0;
  const DType wide = is_float(dtype) ? DType::Float64 : dtype;
  const double a = as_real(wide, actual);
  const double b = as_real(wide, expected);
  if (!is_float(dtype)) return std::max(std::fabs(a - b), 1.0);
  if (a == b || (std::isnan(a) && std::isnan(b))) return 0;
  return std::isnan(a - b) ? HUGE_VAL : std::fabs(a - b);
}

/// The root mean square of the finite elements.
double typical_size(const interp::Array& array) {
  double squares = 0;
  for (std::int64_t i = 0; i < array.size(); ++i) {
    const double value = as_real(array.dtype, array.at(i));
    if (std::isfinite(value)) squares += value * value;
  }
  return std::sqrt(squares / static_cast<double>(std::max<std::int64_t>(array.size(), 1)));
}

std::string coordinates_of(std::int64_t position, const Ints& extents) {
  std::vector<std::string> coordinates(extents.size());
  for (std::size_t axis = extents.size(); axis-- > 0; position /= extents[axis])
    coordinates[axis] = std::to_string(position % extents[axis]);
  return joined(coordinates);
}

/// How much of its bound an error uses up.
double share_of(double error, double bound) { return error == 0 || std::isinf(bound) ? 0 : error / bound; }

}  // namespace

std::vector<Nodes> values_before(const Compiled& compiled) {
  std::vector<Nodes> all;
  Nodes held(compiled.buffers.size());
  for (const Launch& launch : compiled.launches) {
    Nodes& before = all.emplace_back(launch.tensors);
    for (const int slot : launch.written) {
      const Node& tensor = launch.tensors[slot];
      if (!tensor) continue;
      const Node last = std::exchange(held[launch.buffers[slot]], tensor);
      before[slot] = is_write(tensor) ? written_over(tensor) : last != tensor ? last : Node();
    }
  }
  return all;
}

Oracle::Oracle(const WatchedCall& call, const VerifyOptions& options, std::optional<std::size_t> only)
    : call_(call),
      options_(options),
      liberties_(liberties_of(call.compiled, call.device.target())),
      reads_(values_before(call.compiled)) {
  const std::vector<Launch>& launches = call.compiled.launches;
  NodeMap<std::size_t> last_write;
  std::set<std::int64_t> written_inputs;
  for (std::size_t i = 0; i < launches.size(); ++i) {
    for (const int slot : launches[i].written) {
      if (launches[i].tensors[slot]) last_write[launches[i].tensors[slot]] = i;
      const PlannedBuffer& planned = call.compiled.buffers[launches[i].buffers[slot]];
      if (planned.kind == PlannedBuffer::Kind::Input) written_inputs.insert(planned.index);
    }
  }

  NodeMap<std::size_t> makers;
  std::vector<NodeSet> own(launches.size());
  for (std::size_t i = 0; i < launches.size(); ++i) {
    const Launch& launch = launches[i];
    for (const Node& read : reads_[i]) {
      if (read && (read.is(Op::Param) || makers.contains(read))) own[i].insert(read);
    }
    std::vector<Claim>& claims = claims_.emplace_back();
    for (const int slot : launch.written) {
      Node tensor = launch.tensors[slot];
      if (!tensor) continue;
      Claim& claim = claims.emplace_back(Claim{.slot = slot, .final = last_write.at(tensor) == i});
      if (only.value_or(i) != i) continue;
      // A write that is not in place starts as a copy of the old value.
      if (!claim.final && is_write(tensor)) tensor = written_over(tensor);
      claim.tensor = cut_at_reads(tensor, own[i], makers, own, claim.operands);
      for (const Node& operand : claim.operands) last_use_[operand] = i;
    }
    for (const Claim& claim : claims) {
      if (claim.final) makers.emplace(launch.tensors[claim.slot], i);
    }
  }
  for (const auto& [operand, launch] : last_use_) {
    if (operand.is(Op::Param) && written_inputs.contains(operand.number()))
      overwritten_[operand.number()] = copy_of(*call.inputs[operand.number()]);
  }
}

double Oracle::most_cost() const { return std::max(kHopelessCost, options_.budget); }

interp::Sample Oracle::sample_for(const Claim& claim, const CompiledKernel& kernel) const {
  return interp::sample_of(claim.tensor, call_.bindings, tile_sizes(kernel), options_.budget);
}

double Oracle::cost_of(std::size_t launch) const {
  const CompiledKernel& kernel = call_.compiled.kernels[call_.compiled.launches[launch].kernel];
  double cost = 0;
  for (const Claim& claim : claims_[launch]) cost += sample_for(claim, kernel).cost;
  return cost;
}

std::int64_t Oracle::elements_of(const Node& tensor) const {
  return evaluate(element_count(tensor), call_.bindings).integer();
}

BufferPtr Oracle::real_value(const Node& tensor) const {
  if (!tensor.is(Op::Param)) return kept_.at(tensor);
  const auto copy = overwritten_.find(tensor.number());
  return copy != overwritten_.end() ? copy->second : call_.inputs[tensor.number()];
}

void Oracle::compare(const Claim& claim, const Values& values, const BufferPtr& actual, const CompiledKernel& kernel,
                     KernelCheck& result) const {
  const StandardFloats floats;
  const interp::Sample sample = sample_for(claim, kernel);
  result.elements += elements_of(claim.tensor);
  if (sample.cost > most_cost()) {
    result.detail = fmt::format("even a sample of buffer {} takes {:.2g} multiply-adds", claim.slot, sample.cost);
    return;
  }
  std::vector<HostPart> operands;
  std::vector<interp::Memory> memory;
  operands.reserve(sample.inputs.size());
  for (const auto& [slot, part] : sample.inputs)
    memory.push_back({operands.emplace_back(values.at(claim.operands[slot]), part).bytes()});
  const AdmittedGraph graph = admit(tuple({sample.tensor}), device("INTERP"));
  const interp::Array expected =
      interp::run_tensor(graph.outputs(), memory, call_.bindings, {interp::Mode::Bounded, thread_count(), liberties_})
          .front();

  HostPart got(actual, sample.part);
  const DType dtype = claim.tensor.dtype();
  const double typical = typical_size(expected);
  const bool flushes = (dtype == DType::Float32 || dtype == DType::BFloat16) &&
                       (call_.numerics.flush_denormals || !call_.device.feature_verdict("subnormals").permits());
  std::optional<std::int64_t> worst;
  for (std::int64_t i = 0; i < expected.size(); ++i) {
    const Scalar value = read_scalar(dtype, &got.bytes()[i * size_of(dtype)]);
    const double wanted = as_real(expected.dtype, expected.at(i));
    const bool flushed = flushes && std::fabs(wanted) < FLT_MIN && value.real() == 0;
    const double error = flushed ? 0 : error_of(dtype, value, expected.at(i));
    const double bound = expected.radii[i];
    if (bound != 0) result.mode = "bounded";
    if (bound != 0 && !(2 * bound < std::max(typical, std::fabs(wanted)))) ++result.unchecked;
    if (share_of(error, bound) <= share_of(result.error, result.bound)) continue;
    result.error = error;
    result.bound = bound;
    if (error > bound) worst = i;
  }
  result.compared += expected.size();
  if (!worst) return;
  result.status = Status::Wrong;
  result.detail = fmt::format("element [{}] of buffer {} is {:.9g}, and the oracle gives {:.9g} within {:.2g}",
                              coordinates_of(sample.part.positions()[*worst], sample.part.extents), claim.slot,
                              as_real(dtype, read_scalar(dtype, &got.bytes()[*worst * size_of(dtype)])),
                              as_real(expected.dtype, expected.at(*worst)), result.bound);
}

bool Oracle::run_aside(std::size_t launch, const DeviceProgram& program, Values& values) const {
  const std::vector<Launch>& launches = call_.compiled.launches;
  NodeSet missing;
  std::vector<std::size_t> needed;
  for (std::size_t i = launch + 1; i-- > 0;) {
    const Launch& each = launches[i];
    bool makes_one = i == launch;
    for (const int slot : each.written)
      makes_one = (each.tensors[slot] && missing.erase(each.tensors[slot]) != 0) || makes_one;
    if (!makes_one) continue;
    needed.push_back(i);
    for (const Node& read : reads_[i]) {
      if (read && !values.contains(read)) missing.insert(read);
    }
  }
  if (!missing.empty()) return false;

  for (auto i = needed.rbegin(); i != needed.rend(); ++i) {
    const Launch& each = launches[*i];
    const DeviceProgram& runs = *i == launch ? program : call_.programs[each.kernel];
    const Nodes& slots = runs.kernel().program.buffers;
    std::vector<BufferPtr> buffers;
    for (std::size_t slot = 0; slot < slots.size(); ++slot) {
      if (slot >= static_cast<std::size_t>(runs.kernel().slots)) {
        buffers.push_back(call_.device.create_buffer(elements_of(slots[slot]), slots[slot].dtype()));
        continue;
      }
      const Node& tensor = each.tensors[slot];
      if (!writes(each, slot)) {
        buffers.push_back(values.at(tensor));
      } else {
        const Node& old = reads_[*i][slot];
        buffers.push_back(copy_of(old ? *values.at(old) : *call_.buffers[each.buffers[slot]]));
        if (tensor) values[tensor] = buffers.back();
      }
    }
    runs(buffers, call_.bindings);
  }
  return true;
}

// A radius that covers every order of a long sum can hide a whole term of it.
void Oracle::check_on_integers(std::size_t launch, const DeviceProgram& program, KernelCheck& result) const {
  const Launch& each = call_.compiled.launches[launch];
  Nodes operands;
  for (const Claim& claim : claims_[launch])
    operands.insert(operands.end(), claim.operands.begin(), claim.operands.end());
  Values values;
  for (const Node& operand : operands) {
    // The launch may have through this operand what a claim takes from another, and then the two must agree.
    const auto stands_behind = [&](const Node& other) {
      return other != operand && std::ranges::count(reads_[launch], other) == 0 &&
             std::ranges::count(toposort(operand), other) != 0;
    };
    if (values.contains(operand) || std::ranges::any_of(operands, stands_behind)) continue;
    values.emplace(operand, is_float(operand.dtype())
                                ? small_integers(call_.device, operand.dtype(), elements_of(operand), values.size() + 1)
                                : copy_of(*real_value(operand)));
  }
  const auto has_value = [&](const Node& operand) { return values.contains(operand); };
  if (!run_aside(launch, program, values) || !std::ranges::all_of(operands, has_value)) return;
  KernelCheck trial;
  try {
    for (const Claim& claim : claims_[launch]) {
      compare(claim, values, values.at(each.tensors[claim.slot]), program.kernel(), trial);
    }
  } catch (const IndexError&) {
    // The kernel makes indices of its floats, and these values are none.
    return;
  }
  result.mode += " + integers";
  if (2 * trial.unchecked <= trial.compared) result.status = Status::Right;
  if (trial.status != Status::Wrong) return;
  result.status = Status::Wrong;
  result.error = trial.error;
  result.bound = trial.bound;
  result.detail = "on small integers, " + trial.detail;
}

void Oracle::check_results(std::size_t launch, const DeviceProgram& program, std::span<const BufferPtr> buffers,
                           bool on_integers, KernelCheck& result) const {
  const CompiledKernel& kernel = program.kernel();
  result.mode = "exact";
  for (const Claim& claim : claims_[launch]) {
    Values values;
    for (const Node& operand : claim.operands) values[operand] = real_value(operand);
    compare(claim, values, buffers[claim.slot], kernel, result);
  }
  if (result.status == Status::Wrong) return;
  const bool too_costly = !result.detail.empty();
  if (too_costly || 2 * result.unchecked > result.compared) result.status = Status::Unchecked;
  if (!too_costly && on_integers && sums_floats(kernel)) check_on_integers(launch, program, result);
}

void Oracle::check(std::size_t launch, KernelCheck& result) {
  const Launch& each = call_.compiled.launches[launch];
  std::vector<BufferPtr> buffers;
  for (const int buffer : each.buffers) buffers.push_back(call_.buffers[buffer]);
  check_results(launch, call_.programs[each.kernel], buffers, tried_on_integers_.insert(each.kernel).second, result);
  keep(launch);
}

KernelCheck Oracle::judge(std::size_t launch, const DeviceProgram& program, std::span<const BufferPtr> buffers) const {
  KernelCheck result;
  check_results(launch, program, buffers, true, result);
  return result;
}

void Oracle::keep(std::size_t launch) {
  const Launch& each = call_.compiled.launches[launch];
  const auto is_needed_later = [&](const Node& tensor) {
    return last_use_.contains(tensor) && last_use_.at(tensor) > launch;
  };
  for (const Claim& claim : claims_[launch]) {
    const Node& tensor = each.tensors[claim.slot];
    if (claim.final && is_needed_later(tensor)) kept_[tensor] = copy_of(*call_.buffers[each.buffers[claim.slot]]);
    for (const Node& operand : claim.operands) {
      if (!is_needed_later(operand)) kept_.erase(operand);
    }
  }
}

}  // namespace pellucid

#include <algorithm>

#include "base/fail.h"
#include "interp/custom.h"
#include "interp/handlers.h"
#include "interp/machine.h"
#include "interp/tensor.h"
#include "ir/custom.h"
#include "pellucid/ir/text.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Op;

Handler shared_handler(Op op) {
  switch (op) {
    case Op::Const:
    case Op::Symbol:
    case Op::Param:
    case Op::Index: return do_nothing;
    case Op::Range: return begin_loop;
    case Op::Load: return load_value;
    case Op::Store: return store_value;
    default: return ir::is_arithmetic(op) ? arithmetic : nullptr;
  }
}

/// What the kernel and tile stages share.
Handler expression_handler(Op op) {
  switch (op) {
    case Op::Tuple:
    case Op::Group: return do_nothing;
    case Op::CheckIndex: return check_index;
    default: return shared_handler(op);
  }
}

Handler kernel_handler(Op op) {
  if (op >= Op::Reduce && op <= Op::Attend) return begin_reduction;
  return op == Op::Kernel ? do_nothing : expression_handler(op);
}

Handler tile_handler(Op op) {
  switch (op) {
    case Op::Grid:
    case Op::Block:
    case Op::For:
    case Op::Tile:
    case Op::Element:
    case Op::View:
    case Op::Ring:
    case Op::Produce:
    case Op::Consume:
    case Op::Release:
    case Op::Turn:
    case Op::Prefetch:
    case Op::Barrier:
    case Op::MmaWait: return do_nothing;
    case Op::Launch: return launch_index;
    case Op::If: return branch;
    case Op::Map: return separate_statements;
    case Op::Fold: return fold_tile;
    case Op::CopyIn: return copy_in;
    case Op::CopyOut: return copy_out;
    case Op::Mma: return multiply_tiles;
    case Op::Unpack: return unpack_tile;
    default: return expression_handler(op);
  }
}

Handler program_handler(Op op) {
  switch (op) {
    case Op::Local:
    case Op::Fragment:
    case Op::View:
    case Op::EndIf:
    case Op::Prefetch:
    case Op::SetRegisters: return do_nothing;
    case Op::Launch: return launch_index;
    case Op::If: return branch;
    case Op::Else: return jump;
    case Op::End: return repeat_loop;
    case Op::Register: return declare_register;
    case Op::Vector: return make_vector;
    case Op::Extract: return extract_lane;
    case Op::Shuffle: return shuffle_lanes;
    case Op::Exchange: return exchange_lanes;
    case Op::FromLane: return from_lane;
    case Op::Atomic: return atomic;
    case Op::Barrier: return barrier;
    case Op::TeamSync:
    case Op::TeamArrive: return team_barrier;
    case Op::ProxyFence: return proxy_fence;
    case Op::SignalInit: return signal_init;
    case Op::SignalArrive: return signal_arrive;
    case Op::SignalExpect: return signal_expect;
    case Op::SignalWait: return signal_wait;
    case Op::BulkLoad: return bulk_load;
    case Op::BulkStore: return bulk_store;
    case Op::BulkWait: return bulk_wait;
    case Op::FragmentFill:
    case Op::FragmentLoad:
    case Op::FragmentStore:
    case Op::FragmentMma:
    case Op::LoadMatrices: return fragment_instruction;
    case Op::AsyncCopy: return async_copy;
    case Op::AsyncCommit: return async_commit;
    case Op::AsyncWait: return async_wait;
    case Op::MmaFence: return mma_fence;
    case Op::MmaIssue: return mma_issue;
    case Op::MmaCommit: return mma_commit;
    case Op::MmaWait: return mma_wait;
    default: return shared_handler(op);
  }
}

struct Geometry {
  std::int64_t blocks = 1;
  int threads = 1;
  int cluster = 1;
  std::int64_t local_bytes = 0;
};

void refuse_open_orders(const Code& code, const Target& target, Mode mode) {
  for (const Step& step : code.steps) {
    const auto* info = std::get_if<ir::MmaInfo>(&step.node.argument());
    if (info == nullptr) continue;
    const Node& node = step.node;
    if (evaluates_matrix(mode, node[1].dtype(), node[2].dtype(), node[0].dtype(), has_fixed_order(target, *info)))
      continue;
    fail<DeviceError>(
        "the strict interpreter refuses the matrix instruction '{}', since its order of addition is left to the "
        "hardware. Use the bounded interpreter.",
        info->instruction);
  }
}

std::vector<Region> regions_of(const Code& code, std::span<const Memory> buffers) {
  std::vector<Region> regions(buffers.size());
  for (const Declared& array : code.arrays) {
    if (array.op != Op::Param) continue;
    if (array.start < 0 || array.start >= std::ssize(buffers)) fail<ValueError>("buffer {} was not given", array.start);
    const Memory& memory = buffers[array.start];
    if (std::ssize(memory.bytes) / array.element_bytes < array.size ||
        (!memory.radii.empty() && std::ssize(memory.radii) < array.size)) {
      fail<ValueError>("buffer {} has {} bytes, too few for {} {} elements", array.start, memory.bytes.size(),
                       array.size, name_of(array.node.dtype()));
    }
    const bool may_race = array.stored && code.stage != Stage::Kernel;
    regions[array.start] = Region(memory, array.element_bytes, may_race || !memory.initialized);
  }
  return regions;
}

/// The size of the smallest element in Local memory.
int local_granule(const Code& code, std::int64_t local_bytes) {
  int granule = 8;
  for (const Declared& array : code.arrays) {
    if (array.op != Op::Local) continue;
    granule = std::min(granule, array.element_bytes);
    if (array.start < 0 || array.start % array.element_bytes != 0 ||
        array.start + array.size * array.element_bytes > local_bytes) {
      fail<ValueError>("{} does not lie aligned within the block's {} bytes", summary(array.node), local_bytes);
    }
  }
  return granule;
}

void start_cluster(Machine& machine, const Geometry& geometry) {
  const Code& code = machine.code;
  const auto groups_of = [&](int size) { return (geometry.threads + size - 1) / size; };
  machine.agents = geometry.threads * geometry.cluster;
  machine.blocks = std::vector<Block>(geometry.cluster);
  machine.remembered.assign(code.reductions.size(), {});
  for (int rank = 0; rank < geometry.cluster; ++rank) {
    Block& block = machine.blocks[rank];
    block.number = std::int64_t{machine.cluster} * geometry.cluster + rank;
    block.local = Region(geometry.local_bytes, local_granule(code, geometry.local_bytes), machine.tracks_radii);
    for (const Declared& array : code.arrays) {
      if (array.op != Op::Tile) continue;
      block.tiles.emplace_back(array.size * array.element_bytes, array.element_bytes, machine.tracks_radii);
    }
    block.subgroups.resize(groups_of(machine.target.subgroup));
    block.matrix_groups.resize(groups_of(kMatrixGroup));
    block.first_matrix_agent = machine.agents;
    machine.agents += groups_of(kMatrixGroup);
  }
  machine.threads.resize(static_cast<std::size_t>(geometry.threads) * geometry.cluster);
  for (int agent = 0; agent < std::ssize(machine.threads); ++agent) {
    // Every other slot and register is written before it is read, so those of the last cluster can stay.
    Thread& thread = machine.threads[agent];
    if (thread.slots.empty()) thread.slots = code.slots;
    thread.registers.resize(code.register_lanes);
    thread = {.block = &machine.blocks[agent / geometry.threads],
              .number = agent % geometry.threads,
              .slots = std::move(thread.slots),
              .registers = std::move(thread.registers),
              .agent = agent};
  }
}

/// Runs each thread until it waits, round after round, until none can go on.
void run_threads(Machine& machine) {
  const Step* steps = machine.code.steps.data();
  const int end = machine.code.end;
  for (bool moved = true; std::exchange(moved, false);) {
    for (Thread& thread : machine.threads) {
      moved = moved || thread.state == Thread::State::Running;
      while (thread.state == Thread::State::Running) {
        if (thread.next == end && thread.calls.empty()) {
          thread.state = Thread::State::Done;
        } else {
          const Step& step = steps[thread.next++];
          step.run(machine, thread, step);
        }
      }
    }
  }
}

void check_no_deadlock(const Machine& machine) {
  std::vector<const Thread*> stuck;
  std::string others;
  for (const Thread& thread : machine.threads) {
    const auto same_step = [&](const Thread* other) { return other->next == thread.next; };
    if (thread.state != Thread::State::Waiting || std::ranges::any_of(stuck, same_step)) continue;
    if (!stuck.empty())
      others += "\n  as does " + machine.describe({machine.cluster, thread.agent, 0, thread.next - 1});
    stuck.push_back(&thread);
  }
  if (stuck.empty()) return;
  const auto done = std::ranges::count(machine.threads, Thread::State::Done, &Thread::state);
  machine.fault(
      Fault::Kind::Deadlock, *stuck[0], machine.code.steps[stuck[0]->next - 1],
      fmt::format("it waits for ever, and {} of {} threads have ended{}", done, machine.threads.size(), others));
}

void check_blocks_outlive_their_accesses(const Machine& machine) {
  for (const Block& block : machine.blocks) {
    const std::span<const Thread> threads =
        std::span(machine.threads)
            .subspan((&block - machine.blocks.data()) * machine.block_threads, machine.block_threads);
    for (const auto& entry : block.must_outlive) {
      const Stamp& stamp = entry.second;
      if (std::ranges::any_of(threads, [&](const Thread& thread) { return thread.clock[stamp.agent] >= stamp.time; }))
        continue;
      machine.fault(Fault::Kind::Race, threads[0], machine.code.steps[stamp.step],
                    fmt::format("the block may end before its memory is accessed by {}", machine.describe(stamp)));
    }
  }
}

void run(const Code& code, const Target& target, const Geometry& geometry, std::span<const Memory> buffers, Mode mode) {
  refuse_open_orders(code, target, mode);
  if (geometry.threads < 1 || geometry.cluster < 1 || geometry.blocks % geometry.cluster != 0 ||
      geometry.blocks > INT32_MAX) {
    fail<ValueError>("cannot launch {} blocks of {} threads in clusters of {}", geometry.blocks, geometry.threads,
                     geometry.cluster);
  }
  const bool radii = std::ranges::any_of(buffers, [](const Memory& memory) { return !memory.radii.empty(); });
  Machine machine{code, target, mode == Mode::Bounded && radii, geometry.threads, regions_of(code, buffers)};
  for (; machine.cluster < geometry.blocks / geometry.cluster; ++machine.cluster) {
    start_cluster(machine, geometry);
    run_threads(machine);
    check_no_deadlock(machine);
    check_blocks_outlive_their_accesses(machine);
  }
}

void expect_root(const Node& root, Op op) {
  if (!root.is(op)) fail<ValueError>("expected a {} to run, not a {}", name_of(op), name_of(root.op()));
}

}  // namespace

Handler handler_of(Stage stage, Op op) {
  if (stage == Stage::Kernel) return kernel_handler(op);
  return stage == Stage::Tile ? tile_handler(op) : program_handler(op);
}

bool evaluates(Stage stage, Op op) {
  return stage == Stage::Tensor ? evaluates_tensor_op(op) : handler_of(stage, op) != nullptr;
}

bool evaluates_matrix(Mode mode, DType a, DType b, DType accumulator, bool fixed_order) {
  const auto is_element = [](DType dtype) { return dtype < DType::Index; };
  if (!is_element(a) || !is_element(b) || !is_element(accumulator)) return false;
  return !is_float(accumulator) || fixed_order || mode == Mode::Bounded;
}

void run_kernel(const Node& kernel, std::span<const Memory> buffers, const ir::Bindings& bindings,
                const Options& options) {
  expect_root(kernel, Op::Kernel);
  run(translate(Stage::Kernel, kernel, bindings), {}, {}, buffers, options.mode);
}

void run_tile(const Node& grid, const Target& target, std::span<const Memory> buffers, const ir::Bindings& bindings,
              const Options& options) {
  expect_root(grid, Op::Grid);
  const Geometry geometry{.blocks = ir::evaluate(grid[1], bindings).integer()};
  run(translate(Stage::Tile, grid, bindings), target, geometry, buffers, options.mode);
}

void run_threads(const Node& grid, int subgroup, std::span<const Memory> buffers, const ir::Bindings& bindings,
                 const Options& options) {
  const Geometry geometry{.blocks = ir::evaluate(grid[1], bindings).integer(),
                          .threads = grid.as<ir::GridInfo>().threads,
                          .local_bytes = ir::local_bytes_of(grid)};
  run(translate(Stage::Program, grid, bindings), {.subgroup = subgroup}, geometry, buffers, options.mode);
}

void run_program(const ir::Program& program, const Target& target, std::span<const Memory> buffers,
                 const ir::Bindings& bindings, const Options& options) {
  if (program.threads > target.max_threads || program.cluster > target.max_cluster ||
      program.local_bytes > target.local_bytes || program.local_bytes < 0) {
    fail<ValueError>("{} needs {} threads, clusters of {} and {} bytes of Local memory, but {} has {}, {} and {}",
                     program.name, program.threads, program.cluster, program.local_bytes, target.name,
                     target.max_threads, target.max_cluster, target.local_bytes);
  }
  if (!program.blocks) fail<ValueError>("{} does not say how many blocks it has", program.name);
  const Geometry geometry{ir::evaluate(program.blocks, bindings).integer(), program.threads, program.cluster,
                          program.local_bytes};
  run(translate(program, bindings), target, geometry, buffers, options.mode);
}

}  // namespace pellucid::interp

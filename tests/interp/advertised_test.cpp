// The interpreter runs all that it advertises, and advertises all that it runs.

#include <gtest/gtest.h>

#include <set>

#include "interp/support.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;

constexpr std::string_view kTensor = R"(
%n = symbol index {symbol name="n" max=2}
%two = bind index (%n, 2)
%i = iota index ([%two])
%x = param int32 ([2]) {0}
%a = reshape int32 (%x, [2])
%b = expand int32 (%a, [2])
%c = permute int32 (%b) {[0]}
%d = slice int32 (%c, [0], [2]) {[1]}
%e = concat int32 ([2], %d) {0}
%f = gather int32 (%e, %i) {0}
%g = update int32 (%f, %x, [0]) {[1]}
%h = scatter int32 (%g, %i, %x) {reduce}
%j = call int32 (%h) {"f"}
%later = after int32 (%j, %x)
%custom = custom ([], %later) {"%nothing = block\0agrid (%nothing, 1, 1) {grid}"}
%left = output int32 (%custom) {0}
%k = scan int32 (%left) {reduce}
%l = sort int64 (%k)
reduce int64 (%l, [1]) {reduce axes=[0]})";

constexpr std::string_view kLoopNest = R"(
%n = symbol index {symbol name="n" max=2}
%x = param int32 ([2]) {0}
%r = range index (%n) {0}
%word = index int32 (%x, 0)
%checked = check_index index (%r, 2, true, %word)
%at = index int32 (%x, %checked)
%value = load int32 (%at)
)";

constexpr std::string_view kKernel = R"(
%sum = reduce int32 (%value, %r) {reduce}
%scan = scan int32 (%sum, %r) {reduce}
%rank = sort int64 (%scan, %r)
%score = cast float32 (%rank)
%mixed = attend float32 (%score, %score, %r)
%result = cast int32 (%mixed)
%store = store (%at, %result)
%group = group (%store)
kernel (%group, %r) {"k"})";

constexpr std::string_view kTile = R"(
%ring = ring {ring}
%in = tile int32 (%ring) {tile id=0 space=shared}
%out = tile int32 {tile id=1}
%view = view (%x, 0, [1, 1], [1, 1]) {view}
%block = launch index (1) {axis block}
%copy = copy_in (%in, %view, [%block, 0]) {1}
%produce = produce (%ring, %copy)
%consume = consume (%ring)
%mma = mma (%out, %in, %in, false) {mma}
%turn = turn (%mma)
%wait = mma_wait (%out) {0}
%release = release (%ring)
%element = element int32 (%out, 0, 0)
%store = store (%element, %value)
%group = group (%store)
%one = range index (1) {1}
%other = range index (1) {2}
%map = map (%group, %one, %other) {layout}
%loop = for (%r, %map)
%fold = fold (%out, %out) {reduce axes=[0]}
%unpack = unpack (%out, %out)
%barrier = barrier {scope block}
%back = copy_out (%out, %view, [0, 0])
%if = if (true, %back)
%prefetch = prefetch (%x, 9)
%all = block (%prefetch, %produce, %consume, %turn, %wait, %release, %loop, %fold, %unpack, %barrier, %if)
grid (%all, 1) {grid})";

constexpr std::string_view kProgram = R"(threads 128
local_bytes 8200
blocks (1)
instructions
const int32 {0}
const int32 {1}
const bool {0}
symbol index {symbol name="n" max=2}
%x = param bfloat16 ([4]) {0}
%view = view (%x, 0, [1, 4], [8, 1]) {view box_rows=64 box_columns=64 swizzle=128}
%box = local bfloat16 {storage size=4096}
%signals = local uint64 {storage id=1 size=1 offset=8192}
%sums = register float32 {storage id=2 size=4}
%in = index bfloat16 (%box, 0:int32)
%signal = index uint64 (%signals, 0:int32)
%sum = index float32 (%sums, 0:int32)
%thread = launch int32 (128) {axis thread}
%first = eq bool (%thread, 0:int32)
if (%first)
  signal_init (%signal) {2}
  proxy_fence
  signal_expect (%signal) {8192}
  bulk_load (%in, %view, %signal, 0:int32, 0:int32) {1}
  signal_arrive (%signal)
else
end_if
barrier {scope block}
set_registers {64}
signal_wait (%signal, 0:int32)
mma_fence (%sums)
mma_issue (%sum, %in, %in, false) {mma instruction="wgmma" m=64 n=8 k=16}
mma_commit
mma_wait (%sums) {0}
%r = range int32 (1:int32) {0}
  %value = load float32 (%sum)
  %pair = vector float32x2 (%value, %value)
  %swapped = shuffle float32x2 (%pair, %pair) {[1, 0]}
  %lane = extract float32 (%swapped) {0}
  %other = exchange float32 (%lane) {1}
  %chosen = from_lane float32 (%other, 1:int32)
  store (%sum, %chosen)
end (%r)
team_sync (1:int32) {128}
team_arrive (1:int32) {128}
if (%first)
  bulk_store (%in, %view, 0:int32, 0:int32)
  bulk_wait {0}
end_if
const int32 {8}
const int32 {32}
const float32 {0.0}
%a = fragment bfloat16 {fragment id=0 use=a rows=8 columns=8}
%b = fragment bfloat16 {fragment id=1 use=b rows=8 columns=8}
%c = fragment float32 {fragment id=2 rows=8 columns=8}
%pairs = register bfloat16x2 {storage id=3 size=1}
%first_pair = index bfloat16x2 (%pairs, 0:int32)
%floats = local float32 {storage id=4 size=64}
%room = index float32 (%floats, 0:int32)
%source = index bfloat16 (%x, 0:int32)
%first_subgroup = lt bool (%thread, 32:int32)
if (%first_subgroup)
  load_matrices (%first_pair, %in) {[1, 0]}
  fragment_load (%a, %in, 8:int32) {0}
  fragment_load (%b, %in, 8:int32) {1}
  fragment_fill (%c, 0.0:float32)
  fragment_mma (%c, %a, %b) {mma m=8 n=8 k=8}
  barrier {scope subgroup}
  fragment_store (%room, %c, 8:int32) {0}
end_if
barrier {scope block}
if (%first)
  async_copy (%in, %source, false) {4}
  async_commit
  async_wait {0}
  prefetch (%x, 32:int32)
  atomic (%room, 0.0:float32, %sum) {reduce}
end_if)";

/// Runs `root`, or at the last stage `program`.
void run(Stage stage, const Node& root, const ir::Program& program = {}) {
  Data data(DType::Int32, {0, 1});
  const ir::Bindings bindings{{"n", {2}}};
  const Target target = target_named("sm_90a");
  if (stage == Stage::Tensor) run_tensor(root, Buffers{data}, bindings);
  if (stage == Stage::Kernel) run_kernel(root, Buffers{data}, bindings);
  if (stage == Stage::Tile) run_tile(root, target, Buffers{data}, bindings);
  if (stage == Stage::Program) run_program(program, target, Buffers{data}, bindings, {Mode::Bounded});
}

/// Runs one node whose sources are constants.
void run_alone(Stage stage, const Node& node) {
  Nodes instructions = node.sources();
  instructions.push_back(node);
  const Node root = stage == Stage::Tensor
                        ? node
                        : ir::statement(stage == Stage::Kernel ? Op::Kernel : Op::Grid,
                                        stage == Stage::Kernel ? Nodes{node} : Nodes{node, ir::index(1)});
  run(stage, root, {.instructions = instructions, .blocks = ir::index(1)});
}

Node arithmetic_example(Op op) {
  const bool on_integers = op == Op::FloorDiv || (op >= Op::And && op <= Op::Shr);
  const Node one = ir::constant(on_integers ? DType::Int32 : DType::Float32, 1);
  if (op == Op::Where) return where(ir::boolean(true), one, one);
  if (op >= Op::Cast) return {op, op == Op::Narrow ? DType::Float16 : DType::Int32, {one}};
  return apply(op, Nodes(op <= Op::Erf ? 1 : (op == Op::Fma ? 3 : 2), one));
}

TEST(Advertising, EachStageRunsExactlyTheOpsThatItAdvertises) {
  for (const Stage stage : {Stage::Tensor, Stage::Kernel, Stage::Tile, Stage::Program}) {
    Nodes nodes;
    if (stage == Stage::Program) {
      const ir::Program program = ir::parse_program(kProgram);
      run(stage, {}, program);
      nodes = program.instructions;
    } else {
      const Node root = ir::parse_node(stage == Stage::Tensor
                                           ? std::string(kTensor)
                                           : std::string(kLoopNest).append(stage == Stage::Kernel ? kKernel : kTile));
      run(stage, root);
      nodes = toposort(root);
    }
    std::set<Op> ran;
    for (const Node& node : nodes) ran.insert(node.op());
    for (int number = 0; number < ir::kOpCount; ++number) {
      const auto op = static_cast<Op>(number);
      SCOPED_TRACE(std::string(name_of(op)) + " at stage " + std::to_string(static_cast<int>(stage)));
      if (is_arithmetic(op)) {
        run_alone(stage, arithmetic_example(op));
        ran.insert(op);
      }
      EXPECT_EQ(evaluates(stage, op), ran.contains(op));
      if (!ran.contains(op)) {
        EXPECT_THROW(run_alone(stage, ir::statement(op)), ValueError);
      }
    }
  }
}

TEST(Advertising, EachModeRunsExactlyTheMatrixInstructionsThatItAdvertises) {
  for (const Mode mode : {Mode::Strict, Mode::Bounded}) {
    for (const DType dtype : {DType::Int8, DType::UInt64, DType::Float16, DType::Float32, DType::Float64}) {
      for (const bool fixed_order : {false, true}) {
        const Node in = ir::param(0, dtype, {ir::index(21)});
        const Node view = ir::statement(
            Op::View,
            {in, ir::index(0), ir::tuple({ir::index(3), ir::index(7)}), ir::tuple({ir::index(7), ir::index(1)})},
            ir::ViewInfo{});
        const Node origin = ir::tuple({ir::index(0), ir::index(0)});
        const Node a(Op::Tile, dtype, {}, ir::TileInfo{0, ir::Space::Shared, 3, 7});
        const Node c(Op::Tile, dtype, {}, ir::TileInfo{1, ir::Space::Registers, 3, 3});
        const Node body =
            ir::statement(Op::Block, {ir::statement(Op::CopyIn, {a, view, origin}, std::int64_t{1}),
                                      ir::statement(Op::Mma, {c, a, a, ir::boolean(false)}, ir::MmaInfo{"row"}),
                                      ir::statement(Op::CopyOut, {c, view, origin})});
        Data data(dtype, Reals(21, 2));
        const Target target{.matrix = {{.name = "row", .fixed_order = fixed_order}}};
        const auto multiply = [&] {
          run_tile(ir::statement(Op::Grid, {body, ir::index(1)}), target, Buffers{data}, {}, {mode});
        };
        const bool advertised = evaluates_matrix(mode, dtype, dtype, dtype, fixed_order);
        EXPECT_EQ(advertised, !is_float(dtype) || fixed_order || mode == Mode::Bounded);
        if (advertised) {
          multiply();
        } else {
          EXPECT_THROW(multiply(), DeviceError);
        }
        EXPECT_EQ(data.reals()[0], advertised ? 28 : 2);
      }
    }
  }
}

}  // namespace
}  // namespace pellucid::interp

#include <gtest/gtest.h>

#include <cmath>

#include "interp/support.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/stages.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Op;
using Kind = Fault::Kind;

const Node kIn = ir::param(0, DType::Float32, {ir::index(4)});
const Node kOut = ir::param(1, DType::Float32, {ir::index(4)});
const Node kI = ir::range(0, ir::index(4));

Node element(const Node& buffer, const ir::Operand& offset) { return ir::load(ir::address(buffer, offset)); }

Node kernel_of(ir::Nodes stores) {
  return ir::statement(Op::Kernel, {ir::statement(Op::Group, std::move(stores)), kI}, "test");
}

/// The values of `value` for each point of kI.
Reals each(const Node& value, const Reals& in) {
  const Node kernel = kernel_of({store(address(kOut, kI), cast(value, DType::Float32))});
  type_verify(ir::kernel_spec(), kernel);
  Data input(DType::Float32, in);
  Data output = Data::unwritten(DType::Float32, 4);
  run_kernel(kernel, Buffers{input, output}, {});
  return output.reals();
}

Node reduce(Op op, Op how, const Node& value, const Node& range) {
  return {op, value.dtype(), {value, range}, ir::ReduceInfo{how}};
}

TEST(KernelStage, AReductionMayRebindARangeThatIsInUse) {
  const Node x = element(kIn, kI);
  const Node shifted = x - reduce(Op::Reduce, Op::Max, x, kI);
  EXPECT_EQ(each(shifted + reduce(Op::Reduce, Op::Add, shifted, kI) * x, {1, 4, 2, 3}), (Reals{-9, -24, -14, -19}));
}

TEST(KernelStage, AnExtentMayDependOnAnOuterRangeAndBeZero) {
  const Node j = ir::range(1, kI);
  EXPECT_EQ(each(reduce(Op::Reduce, Op::Mul, element(kIn, j), j), {2, 3, 5, 7}), (Reals{1, 2, 6, 30}));
}

TEST(KernelStage, ScansAndSorts) {
  const Node x = element(kIn, kI);
  EXPECT_EQ(each(reduce(Op::Scan, Op::Add, x, kI), {1, 4, 2, 3}), (Reals{1, 5, 7, 10}));
  EXPECT_EQ(each(Node(Op::Sort, DType::Int64, {cast(x, DType::Int8), kI}), {3, -1, 3, 0}), (Reals{1, 3, 0, 2}));
}

TEST(KernelStage, AttentionSkipsMaskedKeysAndGivesZeroForNone) {
  const Node j = ir::range(1, ir::index(4));
  const Node score = where(lt(j, kI), ir::constant(DType::Float32, 0), ir::constant(DType::Float32, -HUGE_VAL));
  EXPECT_EQ(each(Node(Op::Attend, DType::Float32, {score, element(kIn, j), j}), {2, 4, 9, NAN}), (Reals{0, 2, 3, 5}));
  EXPECT_TRUE(
      std::isnan(each(Node(Op::Attend, DType::Float32, {score, element(kIn, j), j}, double{NAN}), {2, 4, 9, 1})[0]));
}

TEST(KernelStage, AGroupReadsBeforeItStoresAndLaterPointsSeeItsStores) {
  Data a(DType::Float32, {1, 2, 3, 4});
  Data b(DType::Float32, {5, 6, 7, 8});
  const Node total = reduce(Op::Reduce, Op::Add, element(kIn, kI), kI);
  run_kernel(kernel_of({store(address(kIn, kI), element(kOut, kI)), store(address(kOut, kI), total)}), Buffers{a, b},
             {});
  EXPECT_EQ(a.reals(), (Reals{5, 6, 7, 8}));
  EXPECT_EQ(b.reals(), (Reals{10, 14, 18, 22}));
}

TEST(KernelStage, ABadIndexSetsTheErrorWordOnlyWhereItsGateHolds) {
  const Node word = address(ir::param(2, DType::Int32, {ir::index(1)}), 0);
  for (const int checked : {3, 4}) {
    const Node at(Op::CheckIndex, DType::Index,
                  {cast(element(kIn, kI), DType::Int32), ir::index(4), lt(kI, checked), word});
    Data in(DType::Float32, {1, -1, -4, 4});
    Data out = Data::unwritten(DType::Float32, 4);
    Data error(DType::Int32, {0});
    run_kernel(kernel_of({store(address(kOut, kI), cast(at, DType::Float32))}), Buffers{in, out, error}, {});
    EXPECT_EQ(out.reals(), (Reals{1, 3, 0, 0}));
    EXPECT_EQ(error.reals()[0], checked - 3);
  }
}

TEST(KernelStage, ReportsAStrayOrEarlyReadUnlessItsGateIsClosed) {
  EXPECT_EQ(each(load(address(kIn, kI + 1), lt(kI, 3)), {1, 2, 3, 4}), (Reals{2, 3, 4, 0}));
  const Fault stray = fault_of([] { each(element(kIn, kI + 1), {1, 2, 3, 4}); }).value();
  EXPECT_EQ(stray.kind(), Kind::OutOfBounds);
  EXPECT_EQ(stray.place().node, element(kIn, kI + 1));
  EXPECT_EQ(fault_of([] { each(element(kOut, kI), {1, 2, 3, 4}); }).value().kind(), Kind::Unwritten);
}

/// The row sums of a [3, 5] times b [5, 2], where each block takes two rows.
std::string product_text(const std::string& operand, const std::string& total, const std::string& instruction) {
  return "%a = param " + operand + " ([15]) {0}\n%b = param " + operand + " ([10]) {1}\n%c = param " + total +
         R"( ([3]) {2}
    %block = launch index (2) {axis block}
    %row = mul index (%block, 2)
    %step = range index (2) {0}
    %k = mul index (%step, 3)
    %ring = ring {ring depth=2}
    %ta = tile )" +
         operand + R"( (%ring) {tile id=0 space=shared rows=2 columns=3}
    %tb = tile )" +
         operand + R"( (%ring) {tile id=1 space=shared rows=3 columns=2}
    %tc = tile )" +
         total + R"( {tile id=2 rows=2 columns=2}
    %sums = tile )" +
         total + R"( {tile id=3 rows=2 columns=1}
    %va = view (%a, 0, [3, 5], [5, 1]) {view}
    %vb = view (%b, 0, [5, 2], [2, 1]) {view}
    %vc = view (%c, 0, [3, 1], [1, 1]) {view}
    %ca = copy_in (%ta, %va, [%row, %k]) {1}
    %cb = copy_in (%tb, %vb, [%k, 0]) {1}
    %copies = block (%ca, %cb)
    %produce = produce (%ring, %copies)
    %consume = consume (%ring)
    %later = lt bool (0, %step)
    %mma = mma (%tc, %ta, %tb, %later) {mma instruction=")" +
         instruction + R"(" m=2 n=2 k=3 b_transposed=true}
    %turn = turn (%mma)
    %wait = mma_wait (%tc) {0}
    %release = release (%ring)
    %body = block (%produce, %consume, %turn, %wait, %release)
    %loop = for (%step, %body)
    %fold = fold (%sums, %tc) {reduce axes=[1]}
    %out = copy_out (%sums, %vc, [%row, 0])
    %all = block (%loop, %fold, %out)
    grid (%all, 2) {grid name="product"})";
}

Data run_product(DType operand, DType total, const std::string& instruction, Mode mode, Data c, double scale = 1) {
  const Node grid =
      ir::parse_node(product_text(std::string(name_of(operand)), std::string(name_of(total)), instruction));
  type_verify(ir::tile_spec(), grid);
  Data a(operand, {1, 2, 3, 4, 5, 0, 1, 0, 1, 0, -1, -1, -1, -1, 100});
  Data b(operand, {scale, 0, 0, scale, scale, scale, 2 * scale, 0, 3 * scale, scale});
  try {
    run_tile(grid, target_named("sm_90a"), Buffers{a, b, c}, {}, {mode});
  } catch (const DeviceError&) {
    EXPECT_EQ(c.bytes, Data::unwritten(total, 3).bytes);
    throw;
  }
  return c;
}

TEST(TileStage, MultipliesTilesThatReachPastTheirViews) {
  const Reals expected{37, 3, 394};
  const Data floats = Data::unwritten(DType::Float32, 3);
  EXPECT_EQ(run_product(DType::Float32, DType::Float32, "fma", Mode::Strict, floats).reals(), expected);
  EXPECT_EQ(run_product(DType::BFloat16, DType::Float32, "wgmma", Mode::Bounded, floats).reals(), expected);
  EXPECT_EQ(run_product(DType::Int8, DType::Int32, "any", Mode::Strict, Data::unwritten(DType::Int32, 3)).reals(),
            expected);
}

TEST(TileStage, StrictModeRefusesAnOpenOrderBeforeItWrites) {
  EXPECT_THROW(run_product(DType::BFloat16, DType::Float32, "wgmma", Mode::Strict, Data::unwritten(DType::Float32, 3)),
               DeviceError);
}

TEST(TileStage, BoundedModeGivesAnOpenOrderARadius) {
  Data c = Data::unwritten(DType::Float32, 3);
  c.radii.resize(3);
  EXPECT_EQ(run_product(DType::BFloat16, DType::Float32, "wgmma", Mode::Bounded, c).radii, (Reals{0, 0, 0}));
  for (const double radius : run_product(DType::BFloat16, DType::Float32, "wgmma", Mode::Bounded, c, 0.3).radii) {
    EXPECT_GT(radius, 0);
    EXPECT_LT(radius, 1e-3);
  }
}

std::optional<Fault> fault_of_map(const Node& to, const Node& from, int blocks) {
  const Node group = ir::statement(Op::Group, {store(address(kIn, to), element(kIn, from) + 1.0)});
  const Node map = ir::statement(Op::Map, {group, kI, ir::range(1, ir::index(1))}, row_major(4, 1));
  Data data(DType::Float32, {1, 2, 3, 4});
  return fault_of([&] {
    run_tile(ir::statement(Op::Grid, {ir::statement(Op::Block, {map, map}), ir::index(blocks)}, ir::GridInfo{}),
             target_named("generic"), Buffers{data}, {});
  });
}

TEST(TileStage, NoCoordinateOrBlockReadsWhatAnotherWrites) {
  EXPECT_FALSE(fault_of_map(kI, kI, 1));
  EXPECT_EQ(fault_of_map(kI, 3 - kI, 1).value().kind(), Kind::Race);
  EXPECT_EQ(fault_of_map(kI, kI, 2).value().place().block, 1);
}

}  // namespace
}  // namespace pellucid::interp

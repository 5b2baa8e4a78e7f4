#include <gtest/gtest.h>

#include <functional>

#include "interp/support.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/stages.h"

namespace pellucid::interp {
namespace {

using ir::Node;
using ir::Nodes;
using ir::Op;
using Kind = Fault::Kind;

/// The one mistake that a program is written with.
enum class Slip : std::uint8_t {
  None,
  NoBarrier,
  BarrierInBranch,
  ShiftedIndex,
  ShiftedVector,
  ReadsPadding,
  BlocksOverlap,
  ExchangeInBranch,
  FlippedFullPhase,
  FlippedEmptyPhase,
  NoFullWait,
  NoEmptyWait,
  TooFewBytes,
  TooManyBytes,
  EarlyRelease,
  LocalRelease,
  NoInitBarrier,
  NoInitFence,
  NoMmaFence,
  NoLoadFence,
  NoLastMmaWait,
  NoStoreFence,
  NoTeamSync,
  NoStagingWait,
  NoLastStoreWait,
  NoLastClusterBarrier,
  ShiftedOperand,
};

Node int32(std::int64_t value) { return ir::constant(DType::Int32, value); }

/// Lists a program, with the sources of each statement anew.
class Writer {
 public:
  ir::Program program;

  Writer(Slip slip, Nodes buffers, int blocks, int threads) : slip_(slip) {
    program = {.name = "test", .buffers = std::move(buffers), .blocks = ir::index(blocks), .threads = threads};
  }

  [[nodiscard]] Node block() const { return {Op::Launch, DType::Int32, {program.blocks}, ir::LaunchAxis::Block}; }
  [[nodiscard]] Node thread() const {
    return {Op::Launch, DType::Int32, {int32(program.threads)}, ir::LaunchAxis::Thread};
  }
  [[nodiscard]] int when(Slip slip) const { return slip == slip_ ? 1 : 0; }

  Node local(DType dtype, std::int64_t size) {
    const std::int64_t offset = (program.local_bytes + 1023) / 1024 * 1024;
    program.local_bytes = offset + size * size_of(dtype);
    return {Op::Local, dtype, {}, ir::StorageInfo{next_id_++, size, offset}};
  }

  Node registers(DType dtype, std::int64_t size) {
    return program.instructions.emplace_back(Op::Register, dtype, Nodes{}, ir::StorageInfo{next_id_++, size});
  }

  void add(const Node& root) {
    const auto enter = [&](const Node& x) {
      return !x.is(Op::Param) && !x.is(Op::View) && !x.is(Op::Launch) && (x == root || !x.is(Op::Range));
    };
    for (const Node& node : toposort(root, enter)) {
      if (node == root || !(node.is(Op::Range) || node.is(Op::Register))) program.instructions.push_back(node);
    }
  }
  void add(Op op, Nodes sources = {}, ir::Argument argument = {}) {
    add(statement(op, std::move(sources), std::move(argument)));
  }
  void add_unless(Slip slip, Op op, Nodes sources = {}, ir::Argument argument = {}) {
    if (slip != slip_) add(op, std::move(sources), std::move(argument));
  }

  void loop(int extent, const std::function<void(const Node&)>& body) {
    const Node range = ir::range(next_id_++, int32(extent));
    add(range);
    body(range);
    add(Op::End, {range});
  }

  void only_if(const Node& condition, const std::function<void()>& body) {
    add(Op::If, {condition});
    body();
    add(Op::EndIf);
  }

 private:
  Slip slip_;
  int next_id_ = 0;
};

/// Sums each row of a [2, 128] matrix with 64 threads: pairs, then subgroups, then the block.
ir::Program row_sums(Slip slip) {
  const Node in = ir::param(0, DType::Float32, {ir::index(256)});
  const Node out = ir::param(1, DType::Float32, {ir::index(2)});
  Writer w(slip, {in, out}, 2, 64);
  const Node partial = w.local(DType::Float32, 3);
  const Node total = address(w.registers(DType::Float32, 1), int32(0));
  const Node first = w.block() * 128 + w.thread() * 2 + 2 * w.when(Slip::ShiftedIndex) + w.when(Slip::ShiftedVector);
  const Node pair(Op::Load, {DType::Float32, 2}, {address(in, first)});
  const auto lane = [&](std::int64_t i) { return Node(Op::Extract, DType::Float32, {pair}, i); };
  w.add(store(total, lane(0) + lane(1)));
  w.only_if(lt(w.thread(), 64 - w.when(Slip::ExchangeInBranch)), [&] {
    for (std::int64_t mask = 1; mask < 32; mask *= 2) {
      w.add(store(total, load(total) + Node(Op::Exchange, DType::Float32, {load(total)}, mask)));
    }
  });
  w.add(store(address(partial, w.thread() / 32), load(total)));
  w.only_if(lt(w.thread(), 64 - 32 * w.when(Slip::BarrierInBranch)),
            [&] { w.add_unless(Slip::NoBarrier, Op::Barrier, {}, ir::Scope::Block); });
  const Node sum = load(address(partial, int32(0))) + load(address(partial, int32(1 + w.when(Slip::ReadsPadding))));
  w.add(store(address(out, w.block() * (1 - w.when(Slip::BlocksOverlap))), sum, eq(w.thread(), 40)));
  return w.program;
}

Reals run_row_sums(Slip slip) {
  Reals values(256);
  for (int i = 0; i < 256; ++i) values[i] = i;
  Data in(DType::Float32, values);
  Data out = Data::unwritten(DType::Float32, 2);
  const ir::Program program = row_sums(slip);
  verify_program(program);
  run_program(program, target_named("sm_80"), Buffers{in, out}, {});
  return out.reals();
}

TEST(ProgramStage, RunsThreadsThatExchangeAndShareMemory) { EXPECT_EQ(run_row_sums(Slip::None), (Reals{8128, 24512})); }

TEST(ProgramStage, ReportsAFaultWithItsBlockThreadAndNode) {
  const Fault fault = fault_of([] { run_row_sums(Slip::ShiftedIndex); }).value();
  EXPECT_EQ(fault.kind(), Kind::OutOfBounds);
  EXPECT_EQ(fault.place().block, 1);
  EXPECT_EQ(fault.place().thread, 63);
  EXPECT_TRUE(fault.place().node.is(Op::Load));
  EXPECT_TRUE(std::string(fault.what()).starts_with("out of bounds in block 1, thread 63: element 256 of buffer 0"));
}

TEST(ProgramStage, CatchesEachSlipOfABlock) {
  for (const auto& [slip, kind] : std::vector<std::pair<Slip, Kind>>{{Slip::NoBarrier, Kind::Unwritten},
                                                                     {Slip::BarrierInBranch, Kind::Race},
                                                                     {Slip::ShiftedVector, Kind::Misaligned},
                                                                     {Slip::ReadsPadding, Kind::Unwritten},
                                                                     {Slip::BlocksOverlap, Kind::Race},
                                                                     {Slip::ExchangeInBranch, Kind::Deadlock}}) {
    const std::optional<Fault> fault = fault_of([slip = slip] { run_row_sums(slip); });
    ASSERT_TRUE(fault) << static_cast<int>(slip);
    EXPECT_EQ(fault->kind(), kind) << fault->what();
  }
}

TEST(ProgramStage, ABarrierThatSomeThreadsSkipIsADeadlock) {
  Writer w(Slip::None, {}, 1, 64);
  w.only_if(lt(w.thread(), 32), [&] { w.add(Op::Barrier, {}, ir::Scope::Block); });
  EXPECT_EQ(fault_of([&] { run_program(w.program, target_named("sm_80"), {}, {}); }).value().kind(), Kind::Deadlock);
}

TEST(ProgramStage, VectorsOfAProcessorNeedNoAlignmentAndAreGatedByLane) {
  Data data(DType::Int32, {1, 2, 3});
  run_program(ir::parse_program(R"(blocks (1)
    instructions
    %p = param int32 ([3]) {0}
    const int32 {1}
    const int32 {3}
    %at = index int32 (%p, 1:int32)
    %lanes = vector int32x4 (1:int32, 1:int32, 3:int32, 3:int32)
    %limit = shuffle int32x4 (%lanes, %lanes) {[2, 7, 2, 2]}
    %gate = lt boolx4 (%lanes, %limit)
    %x = load int32x4 (%at, %limit, %gate)
    %y = shuffle int32x4 (%x, %lanes) {[1, 0, 4, 4]}
    store (%at, %y, %gate))"),
              target_named("x86-avx2"), Buffers{data}, {});
  EXPECT_EQ(data.reals(), (Reals{1, 3, 2}));
}

/// c [m, n] = a [m, k] b [k, n] in bfloat16. Each block has a producer and two consumers, and computes 128 by 128.
/// The two blocks of a cluster each copy half of b for both.
class HopperMatmul {
 public:
  HopperMatmul(Slip slip, int m, int n, int k)
      : w_(slip, {buffer(0, m * k), buffer(1, k * n), buffer(2, m * n)}, 2 * ((n + 127) / 128), 384),
        steps_((k + 63) / 64) {
    w_.program.cluster = 2;
    w_.program.views = {view(0, m, k), view(1, k, n), view(2, m, n)};
    w_.only_if(eq(w_.thread(), 0), [&] {
      w_.loop(kStages, [&](const Node& stage) {
        w_.add(Op::SignalInit, {full(stage)}, std::int64_t{1});
        w_.add(Op::SignalInit, {empty(stage)}, std::int64_t{4 - 2 * w_.when(Slip::LocalRelease)});
      });
      w_.add_unless(Slip::NoInitFence, Op::ProxyFence);
    });
    w_.add(Op::Barrier, {}, slip == Slip::NoInitBarrier ? ir::Scope::Block : ir::Scope::Cluster);
    w_.add(Op::If, {lt(w_.thread(), 128)});
    w_.add(Op::SetRegisters, {}, std::int64_t{40});
    w_.only_if(eq(w_.thread(), 0), [&] { produce(); });
    w_.add(Op::Else);
    write_out(consume());
    w_.add(Op::EndIf);
    w_.add_unless(Slip::NoLastClusterBarrier, Op::Barrier, {}, ir::Scope::Cluster);
  }

  [[nodiscard]] const ir::Program& program() const { return w_.program; }

 private:
  static constexpr int kStages = 2;
  static constexpr int kBox = 64 * 64;

  static Node buffer(int slot, int size) { return ir::param(slot, DType::BFloat16, {ir::index(size)}); }
  [[nodiscard]] Node view(int slot, int rows, int columns) const {
    return statement(Op::View,
                     {w_.program.buffers[slot], ir::index(0), ir::tuple({ir::index(rows), ir::index(columns)}),
                      ir::tuple({ir::index(columns), ir::index(1)})},
                     ir::ViewInfo{64, 64, 128});
  }
  [[nodiscard]] Node full(const Node& step) const { return address(signals_, step % kStages); }
  [[nodiscard]] Node empty(const Node& step) const { return address(signals_, step % kStages + kStages); }
  [[nodiscard]] Node box(const Node& step, const ir::Operand& number, int offset = 0) const {
    return address(stages_, (step % kStages * 4 + number) * kBox + offset);
  }

  void produce() {
    w_.loop(steps_, [&](const Node& step) {
      w_.add_unless(Slip::NoEmptyWait, Op::SignalWait,
                    {empty(step), (step / kStages + 1 + w_.when(Slip::FlippedEmptyPhase)) % 2});
      const std::int64_t boxes = 4 - w_.when(Slip::TooFewBytes) + w_.when(Slip::TooManyBytes);
      w_.add(Op::SignalExpect, {full(step)}, boxes * kBox * 2);
      for (int half = 0; half < 2; ++half) {
        w_.add(Op::BulkLoad, {box(step, half), w_.program.views[0], full(step), rank_ * 128 + half * 64, step * 64},
               std::int64_t{1});
      }
      w_.add(Op::BulkLoad, {box(step, rank_ + 2), w_.program.views[1], full(step), step * 64, column_ + rank_ * 64},
             std::int64_t{2});
    });
  }

  void release(const Node& step, const Node& condition) {
    const Node arrives = w_.when(Slip::LocalRelease) != 0 ? eq(member_, rank_) : lt(member_, 2);
    w_.only_if(arrives & condition, [&] { w_.add(Op::SignalArrive, {empty(step), member_}); });
  }

  Node consume() {
    const Node total = w_.registers(DType::Float32, 64);
    const Node peeked = w_.registers(DType::BFloat16, 1);
    const ir::MmaInfo info{.instruction = "wgmma", .m = 64, .n = 128, .k = 16, .b_transposed = true, .b_panel = kBox};
    w_.loop(steps_, [&](const Node& step) {
      w_.add_unless(Slip::NoFullWait, Op::SignalWait,
                    {full(step), (step / kStages + w_.when(Slip::FlippedFullPhase)) % 2});
      w_.add_unless(Slip::NoMmaFence, Op::MmaFence, {total});
      for (int k = 0; k < 64; k += 16) {
        w_.add(Op::MmaIssue,
               {address(total, int32(0)), box(step, half_, k + 64 * w_.when(Slip::ShiftedOperand)),
                box(step, 2, k * 64), lt(0, step + k)},
               info);
      }
      w_.add(Op::MmaCommit);
      // The thread that releases the stage to its own block also reads it.
      w_.only_if(eq(member_, rank_), [&] {
        w_.add(store(address(peeked, int32(0)), load(box(step, half_))));
        w_.add_unless(Slip::NoLoadFence, Op::ProxyFence);
      });
      w_.add(Op::MmaWait, {total}, std::int64_t{1});
      release(step - 1 + w_.when(Slip::EarlyRelease), le(1 - w_.when(Slip::EarlyRelease), step));
    });
    w_.add_unless(Slip::NoLastMmaWait, Op::MmaWait, {total}, std::int64_t{0});
    return total;
  }

  void write_out(const Node& total) {
    const Node team = half_ + 1;
    const Node leads = eq(member_, 0);
    w_.loop(2, [&](const Node& part) {
      w_.only_if(leads, [&] { w_.add_unless(Slip::NoStagingWait, Op::BulkWait, {}, std::int64_t{0}); });
      w_.add(Op::TeamSync, {team}, std::int64_t{128});
      w_.loop(32, [&](const Node& slot) {
        const Node row = member_ / 32 * 16 + member_ % 32 / 4 + slot / 2 % 2 * 8;
        const Node at = half_ * kBox + row * 64 + ((slot / 4) ^ (row % 8)) * 8 + member_ % 4 * 2 + slot % 2;
        w_.add(store(address(staging_, at), cast(load(address(total, part * 32 + slot)), DType::BFloat16)));
      });
      w_.add_unless(Slip::NoStoreFence, Op::ProxyFence);
      w_.add_unless(Slip::NoTeamSync, Op::TeamSync, {team}, std::int64_t{128});
      w_.only_if(leads, [&] {
        w_.add(Op::BulkStore,
               {address(staging_, half_ * kBox), w_.program.views[2], rank_ * 128 + half_ * 64, column_ + part * 64});
      });
    });
    w_.only_if(leads, [&] { w_.add_unless(Slip::NoLastStoreWait, Op::BulkWait, {}, std::int64_t{0}); });
  }

  Writer w_;
  int steps_;
  Node stages_ = w_.local(DType::BFloat16, kStages * 4 * kBox);
  Node staging_ = w_.local(DType::BFloat16, 2 * kBox);
  Node signals_ = w_.local(DType::UInt64, 2 * kStages);
  Node rank_ = w_.block() % 2;
  Node column_ = w_.block() / 2 * 128;
  Node half_ = w_.thread() / 128 - 1;
  Node member_ = w_.thread() % 128;
};

TEST(HopperProgram, MultipliesThroughARingWithMulticast) {
  constexpr int kM = 200;
  constexpr int kN = 136;
  constexpr int kK = 264;
  const Reals x = small_integers(kM * kK, 1, 1);
  const Reals y = small_integers(kK * kN, 1, 2);
  Reals expected(kM * kN);
  for (int i = 0; i < kM * kN; ++i) {
    const double* row = x.data() + i / kN * kK;
    const double* column = y.data() + i % kN;
    double sum = 0;
    for (int k = 0; k < kK; ++k) sum += row[k] * column[k * kN];
    expected[i] = sum;
  }
  Data a(DType::BFloat16, x);
  Data b(DType::BFloat16, y);
  Data c = Data::unwritten(DType::BFloat16, kM * kN);
  const ir::Program program = ir::parse_program(to_text(HopperMatmul(Slip::None, kM, kN, kK).program()));
  verify_program(program);
  EXPECT_THROW(run_program(program, target_named("sm_90a"), Buffers{a, b, c}, {}), DeviceError);
  run_program(program, target_named("sm_90a"), Buffers{a, b, c}, {}, {Mode::Bounded});
  EXPECT_EQ(c.reals(), expected);
}

TEST(HopperProgram, CatchesEachSlipOfThePipeline) {
  struct Case {
    Slip slip;
    Kind kind;
    Op at;
  };
  const std::vector<Case> cases{
      {Slip::FlippedFullPhase, Kind::Race, Op::MmaIssue},
      {Slip::FlippedEmptyPhase, Kind::Deadlock, Op::SignalWait},
      {Slip::NoFullWait, Kind::Race, Op::MmaIssue},
      {Slip::NoEmptyWait, Kind::Illegal, Op::SignalExpect},
      {Slip::TooFewBytes, Kind::Unwritten, Op::MmaIssue},
      {Slip::TooManyBytes, Kind::Deadlock, Op::SignalWait},
      {Slip::EarlyRelease, Kind::Race, Op::BulkLoad},
      {Slip::LocalRelease, Kind::Race, Op::BulkLoad},
      {Slip::NoInitBarrier, Kind::Race, Op::BulkLoad},
      {Slip::NoInitFence, Kind::Race, Op::BulkLoad},
      {Slip::NoMmaFence, Kind::Race, Op::MmaIssue},
      {Slip::NoLoadFence, Kind::Race, Op::BulkLoad},
      {Slip::NoLastMmaWait, Kind::Race, Op::Load},
      {Slip::NoStoreFence, Kind::Race, Op::BulkStore},
      {Slip::NoTeamSync, Kind::Unwritten, Op::BulkStore},
      {Slip::NoStagingWait, Kind::Race, Op::Store},
      {Slip::NoLastStoreWait, Kind::Race, Op::BulkStore},
      {Slip::NoLastClusterBarrier, Kind::Race, Op::SignalArrive},
      {Slip::ShiftedOperand, Kind::Misaligned, Op::MmaIssue},
  };
  Data a(DType::BFloat16, small_integers(256 * 136, 2, 1));
  Data b(DType::BFloat16, small_integers(136 * 128, 2, 2));
  for (const Case& expected : cases) {
    Data c = Data::unwritten(DType::BFloat16, 256 * 128);
    const std::optional<Fault> fault = fault_of([&] {
      run_program(HopperMatmul(expected.slip, 256, 128, 136).program(), target_named("sm_90a"), Buffers{a, b, c}, {},
                  {Mode::Bounded});
    });
    ASSERT_TRUE(fault) << static_cast<int>(expected.slip);
    EXPECT_EQ(fault->kind(), expected.kind) << static_cast<int>(expected.slip) << ": " << fault->what();
    EXPECT_EQ(fault->place().node.op(), expected.at) << static_cast<int>(expected.slip) << ": " << fault->what();
  }
}

}  // namespace
}  // namespace pellucid::interp

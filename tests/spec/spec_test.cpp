#include <gtest/gtest.h>

#include <set>

#include "pellucid/ir/build.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/stages.h"

namespace pellucid::ir {
namespace {

constexpr std::string_view kNames = R"(
%n = symbol index {symbol name="n" min=1 max=8}
%f = const float32 {1.5}
%i = const int32 {2}
%x = param float32 ([2, 3]) {0}
%y = param float32 ([3, 2]) {1}
%k = param int32 ([2]) {2}
%p = param float32 ([6]) {3}
%r = range index (6) {0}
%s = range index (2) {1}
%r32 = range int32 (%i) {2}
%at = index float32 (%p, %i)
%at_r = index float32 (%p, %r)
%word = index int32 (%k, %i)
%wide = cast float32x2 (%at)
%v = vector float32x2 (%f, %f)
%mask = vector boolx2 (true, false)
%store = store (%at, %f)
%store_r = store (%at_r, %f)
%group = group (%store)
%group_r = group (%store_r)
%cpu = device {"CPU"}
%other = device {"CPU:1"}
%ring = ring {ring depth=2}
%held = tile float32 {tile id=0 rows=2 columns=3}
%column = tile float32 {tile id=1 rows=2 columns=1}
%square = tile float32 {tile id=2 rows=2 columns=2}
%staged = tile float32 (%ring) {tile id=3 space=shared rows=2 columns=3}
%view = view (%p, 0, [2, 3], [3, 1]) {view box_rows=2 box_columns=4}
%local = local float32 {storage size=8}
%in_local = index float32 (%local, %i)
%signals = local uint64 {storage id=1 size=4 offset=32}
%signal = index uint64 (%signals, %i)
%register = register float32 {storage size=8}
%in_register = index float32 (%register, %i)
%opaque = tile float32 {tile id=4 space=fragments rows=2 columns=3}
%left = fragment float32 {fragment id=0 use=a rows=8 columns=4}
%right = fragment float32 {fragment id=1 use=b rows=4 columns=8}
%sums = fragment float32 {fragment id=2 use=accumulator rows=8 columns=8}
%custom = custom ([], %x) {"grid"}
)";

Node node_of(std::string_view line) { return parse_node(std::string(kNames) + std::string(line)); }

/// A legal node, and one much like it that is not.
struct Pair {
  std::string_view good;
  std::string_view bad;
};

const std::vector<Pair> kShared{
    {"const int8 {-3}", "const int8 {300}"},
    {"const float32 {0.5}", "const float32 {0.1}"},
    {"symbol index {symbol name=\"m\" max=4}", "symbol index {symbol name=\"m\" min=5 max=4}"},
    {"tuple (%f, %i)", "tuple (%f, %store)"},
    {"param int8 ([%n]) {0}", "param index ([%n]) {0}"},
    {"exp float32 (%f) {accuracy half}", "exp int32 (%i)"},
    {"floor_div int32 (%i, %i)", "floor_div float32 (%f, %f)"},
    {"sub int32 (%i, %i)", "sub bool (true, false)"},
    {"add float32 (%f, %f)", "add float32 (%f, %i)"},
    {"add float32 (%x, %f)", "add float32 (%x, %y)"},
    {"mul float32 (%f, %f)", "mul float32 (%at, %f)"},
    {"xor bool (true, false)", "xor float32 (%f, %f)"},
    {"lt bool (%i, %i)", "lt int32 (%i, %i)"},
    {"where float32x2 (true, %v, %v)", "where float32 (%i, %f, %f)"},
    {"cast int32x2 (%v)", "cast int32 (%v)"},
    {"cast float32x4 (%at)", "cast float32x4 (%wide)"},
    {"narrow bfloat16 (%f)", "narrow bfloat16 (%i)"},
    {"bitcast int32 (%f)", "bitcast int32 (%at)"},
    {"local float32 {storage size=1 offset=4}", "local float32 {storage size=1 offset=2}"},
    {"index float32 (%p, 1)", "index float32 (%p, 1, true)"},
    {"index float32 (%p, 1)", "index float32 (%p, %f)"},
    {"load float32x2 (%wide, %v, %mask)", "load float32 (%at, %f, %i)"},
    {"store (%at, %v, %mask)", "store (%at, %i)"},
    {"range int32 (%i) {0}", "range index (%i) {0}"},
    {"end (%r)", "end (%i)"},
    {"launch int32 (%i) {axis block}", "launch int32 (%n) {axis block}"},
    {"group (%store)", "group (%f)"},
    {"block (%group)", "block (%f)"},
    {"barrier {scope block}", "barrier"},
    {"prefetch (%p, %i)", "prefetch (%at, %i)"},
    {"mma_issue (%in_register, %in_local, %in_local, true) {mma m=64 n=8 k=16}",
     "mma_issue (%in_local, %in_local, %in_local, true) {mma m=64 n=8 k=16}"},
};

const std::vector<Pair> kTensor{
    {"neg float32 (%x)", "neg float32x2 (%v)"},
    {"buffer int8 ([2]) {buffer id=1 device=\"cpu\"}", "buffer int8 ([2]) {buffer id=2}"},
    {"bind index (%n, 8)", "bind index (%n, 9)"},
    {"call float32 (%x, %y) {\"f\"}", "call int32 (%x, %y) {\"f\"}"},
    {"custom ([], %x) {\"grid\"}", "custom ([]) {\"grid\"}"},
    {"output float32 (%custom) {0}", "output float32 (%custom) {1}"},
    {"after float32 (%x, %k)", "after int32 (%x, %k)"},
    {"device {\"CUDA\"}", "device {\"\"}"},
    {"copy float32 (%x, %cpu)", "copy float32 (%x)"},
    {"copy float32 (%x, %cpu, %other)", "copy float32 (%x, %cpu, %cpu)"},
    {"shard float32 (%x, %cpu, %other) {1}", "shard float32 (%x, %cpu, %other) {2}"},
    {"all_reduce float32 (%x, %cpu, %other) {reduce op=add}", "all_reduce float32 (%x) {reduce op=add}"},
    {"all_gather float32 (%x, [4, 3], %cpu, %other)", "all_gather float32 (%x, [2, 6], %cpu, %other)"},
    {"reduce_scatter float32 (%x, [1, 3], %cpu, %other) {reduce}", "reduce_scatter float32 (%x, [1, 3], %cpu, %other)"},
    {"broadcast float32 (%x, %cpu, %other) {1}", "broadcast float32 (%x, %cpu, %other) {-1}"},
    {"iota index ([%n])", "iota index ([2, 2])"},
    {"update float32 (%x, %x, [0, 2]) {[1, -1]}", "update float32 (%x, %x, [0, 1]) {[1, 1]}"},
    {"scatter float32 (%x, %k, %x) {reduce op=store}", "scatter float32 (%x, %k, %y) {reduce op=store}"},
    {"reduce float32 (%x, [2, 1]) {reduce axes=[1]}", "reduce float32 (%x, [2, 3]) {reduce axes=[2]}"},
    {"scan float32 (%x) {reduce op=max}", "scan float32 (%x) {reduce op=sub}"},
    {"sort int64 (%k)", "sort int64 (%x)"},
    {"reshape float32 (%x, [6])", "reshape float32 (%x, [5])"},
    {"expand float32 (%x, [2, 3])", "expand float32 (%x, [4, 3])"},
    {"permute float32 (%x) {[1, 0]}", "permute float32 (%x) {[1, 1]}"},
    {"slice float32 (%p, [5], [3]) {[-2]}", "slice float32 (%p, [5], [4]) {[-2]}"},
    {"concat float32 ([4, 3], %x, %x) {0}", "concat float32 ([5, 3], %x, %x) {0}"},
    {"gather float32 (%p, %k) {0}", "gather float32 (%p, %k) {1}"},
};

const std::vector<Pair> kKernel{
    {"reshape float32 (%x, [6])", "if (true, %store)"},
    {"kernel (%group_r, %r) {\"k\"}", "kernel (%group_r, %s) {\"k\"}"},
    {"reduce float32 (%f, %r, %s) {reduce}", "reduce float16 (1.0:float16, %r) {reduce}"},
    {"scan float32 (%f, %r) {reduce}", "scan float32 (%f, %r, %s) {reduce}"},
    {"sort int64 (%i, %r)", "sort int32 (%i, %r)"},
    {"attend float32 (%f, %f, %r)", "attend float32 (%f, %i, %r)"},
    {"range index (2) {63}", "range index (2) {64}"},
    {"check_index index (%i, 6, true, %word)", "check_index index (%i, 6, true, %at)"},
    {"param float32 ([6]) {0}", "param float32 ([2, 3]) {0}"},
    {"neg float32 (%f)", "neg float32 (%p)"},
    {"cast float32 (1.0:float16)", "neg float16 (1.0:float16)"},
};

const std::vector<Pair> kTile{
    {"grid (%store, %n) {grid threads=32}", "grid (%store_r, %n) {grid threads=32}"},
    {"for (%r, %store)", "for (%r, %f)"},
    {"if (true, %store, %group)", "if (%i, %store)"},
    {"turn (%store)", "turn"},
    {"ring {ring depth=1}", "ring {ring depth=0}"},
    {"produce (%ring, %store)", "produce (%store, %ring)"},
    {"release (%ring)", "consume (%held)"},
    {"element float32 (%held, 0, %s)", "element float32 (%held, 0)"},
    {"map (%group, %r, %s) {layout slots=[(0, 6, 1)]}", "map (%group, %r, %s) {layout slots=[(2, 6, 1)]}"},
    {"fold (%column, %held) {reduce axes=[1]}", "fold (%column, %held) {reduce axes=[0]}"},
    {"view (%p, 0, [2, 3], [3, 1]) {view}", "view (%p, 0, [3, 2], [1, 3]) {view}"},
    {"copy_in (%staged, %view, [0, 0]) {1}", "copy_in (%held, %view, [0, 0]) {1}"},
    {"copy_in (%staged, %view, [0, 0]) {[1, 0, 3]}", "copy_in (%staged, %view, [0, 0]) {[1, 1, 3]}"},
    {"copy_out (%held, %view, [0, 0])", "copy_out (%held, %view, [0])"},
    {"mma_wait (%held) {0}", "mma_wait (%register) {0}"},
    {"unpack (%held, %opaque)", "unpack (%opaque, %held)"},
    {"tile int8 {tile rows=1}", "tile int8 {tile rows=0}"},
    {"mma (%square, %held, %staged, true) {mma}", "mma (%square, %held, %staged, true) {mma b_transposed=true}"},
};

const std::vector<Pair> kProgram{
    {"cast int32 (%n)", "add index (%n, 1)"},
    {"index float32 (%p, %i)", "index float32 (%p, %n)"},
    {"param float32 ([6]) {0}", "permute float32 (%p) {[0]}"},
    {"param float32 ([6]) {0}", "buffer float32 ([6]) {buffer id=3 device=\"cpu\"}"},
    {"load int32 (%word)", "check_index int32 (%i, %i, true, %word)"},
    {"store (%at, %f)", "group (%store)"},
    {"load float32 (%at, %f, true)", "load float32 (%at, %f)"},
    {"launch int64 (%n) {axis block}", "launch int16 (%n) {axis block}"},
    {"if (true)", "if (%i)"},
    {"end_if", "end_if (true)"},
    {"vector float32x2 (%f, %f)", "vector float32x4 (%f, %f)"},
    {"extract float32 (%v) {1}", "extract float32 (%v) {2}"},
    {"shuffle float32x2 (%v, %v) {[3, 0]}", "shuffle float32x2 (%v, %v) {[4, 0]}"},
    {"exchange float32 (%f) {16}", "exchange int32 (%f) {16}"},
    {"from_lane float32 (%f, %i)", "from_lane float32 (%f, %f)"},
    {"atomic (%at, %f, %in_register) {reduce}", "atomic (%at, %f, %in_register) {reduce op=max}"},
    {"signal_init (%signal) {1}", "signal_init (%signal) {0}"},
    {"signal_arrive (%signal, %i)", "signal_arrive (%in_local)"},
    {"signal_wait (%signal, %i)", "signal_wait (%signal, true)"},
    {"team_sync (%i) {128}", "team_sync (%i)"},
    {"bulk_load (%in_local, %view, %signal, %i, %i) {1}", "bulk_load (%in_local, %view, %signal, %i) {1}"},
    {"bulk_store (%in_local, %view, %i, %i)", "bulk_store (%at, %view, %i, %i)"},
    {"bulk_wait {0}", "bulk_wait {-1}"},
    {"fragment int8 {fragment rows=8 columns=8}", "fragment int8 {fragment rows=8}"},
    {"fragment_fill (%sums, %f)", "fragment_fill (%sums, %i)"},
    {"fragment_load (%left, %at, %i) {1}", "fragment_load (%left, %word, %i) {1}"},
    {"fragment_store (%in_local, %sums, %i) {0}", "fragment_store (%in_local, %left, %i) {0}"},
    {"fragment_mma (%sums, %left, %right) {mma m=8 n=8 k=4}", "fragment_mma (%sums, %right, %left) {mma m=8 n=8 k=4}"},
    {"load_matrices (%in_register, %in_local) {[4, 0]}", "load_matrices (%in_register, %in_local) {[4, 1]}"},
    {"async_copy (%in_local, %at, true) {16}", "async_copy (%at, %in_local, true) {16}"},
    {"async_wait {1}", "async_wait"},
    {"mma_fence (%register)", "mma_fence (%local)"},
    {"mma_wait (%register) {1}", "mma_wait (%register)"},
};

const std::vector<std::pair<const Spec*, const std::vector<Pair>*>> kSpecs{{&shared_spec(), &kShared},
                                                                           {&tensor_spec(), &kTensor},
                                                                           {&kernel_spec(), &kKernel},
                                                                           {&tile_spec(), &kTile},
                                                                           {&program_spec(), &kProgram}};

TEST(StageSpecs, EveryRuleRefusesSomething) {
  std::set<std::string> refusing;
  for (const auto& [spec, pairs] : kSpecs) {
    for (const Pair& pair : *pairs) {
      EXPECT_TRUE(accepts(*spec, node_of(pair.good))) << spec->name() << ": " << pair.good;
      EXPECT_TRUE(accepts(full_spec(), node_of(pair.good))) << pair.good;
      const Spec::Judgement judgement = spec->judge(node_of(pair.bad));
      EXPECT_FALSE(judgement.accepted) << spec->name() << ": " << pair.bad;
      if (judgement.rule != nullptr) refusing.insert(judgement.rule->name);
    }
  }
  for (const auto& entry : kSpecs) {
    for (const SpecRule& rule : entry.first->rules()) EXPECT_TRUE(refusing.contains(rule.name)) << rule.name;
  }
}

TEST(StageSpecs, NoneHasACatchAllOrTripsOverAMalformedNode) {
  const Node odd = statement(Op::Tuple, {statement(Op::Index), statement(Op::View), statement(Op::Tile)});
  for (int op = 0; op < kOpCount; ++op) {
    for (const Node& source : {odd, odd[0], odd[1], odd[2]}) {
      for (std::size_t count = 0; count <= 5; ++count) {
        const Node node(static_cast<Op>(op), {DType::Void, 0}, Nodes(count, source), 0.5);
        EXPECT_FALSE(accepts(full_spec(), node)) << summary(node);
      }
    }
  }
}

TEST(StageSpecs, TheFullSpecHasAFormThatNoStageHas) {
  const Node lanes = node_of("vector indexx2 (%r, %s)");
  for (const auto& entry : kSpecs) EXPECT_FALSE(accepts(*entry.first, lanes));
  EXPECT_TRUE(accepts(full_spec(), lanes));
}

TEST(Spec, TheFirstRuleThatMatchesDecides) {
  const Spec strict("strict", {spec_rule("never", Op::Const, [](const Match&) { return false; })});
  const Spec loose("loose", {spec_rule("always", Op::Const, [](const Match&) { return true; })});
  const Spec silent("silent", {{"no opinion", Op::Const, [](const Match&) { return Answer::Pass; }}});
  EXPECT_FALSE(accepts(strict + loose, index(1)));
  EXPECT_TRUE(accepts(loose + strict, index(1)));
  EXPECT_TRUE(accepts(silent + loose, index(1)));
  EXPECT_FALSE(accepts(silent, index(1)));
}

TEST(Spec, AnyAcceptedBindingAcceptsTheNode) {
  const Pattern x = Pattern::variable(0);
  const Spec spec("sums",
                  {spec_rule("adds a constant", x + Pattern(), [=](const Match& m) { return m[x].is(Op::Const); })});
  const Node n = symbol("n", 0, 9);
  EXPECT_TRUE(accepts(spec, n + 1));
  EXPECT_TRUE(accepts(spec, 1 + n));
  EXPECT_FALSE(accepts(spec, n + n));
}

TEST(Spec, AFailureNamesTheFirstBadNodeItsRuleAndThePass) {
  const Node bad = node_of("add float32 (%f, %i)");
  const Node worse(Op::Neg, DType::Bool, {bad});
  try {
    type_verify(tensor_spec(), worse, "fusion");
    FAIL();
  } catch (const VerificationFailed& failure) {
    EXPECT_EQ(failure.node(), bad);
    EXPECT_STREQ(failure.what(),
                 "after fusion, the tensor spec refuses add float32 (const float32, const int32): it breaks the rule "
                 "'arithmetic keeps one type'\n  add:float32(1.5:float32, 2:int32)");
  }
  try {
    verify_list(tensor_spec(), Nodes{worse, bad});
    FAIL();
  } catch (const VerificationFailed& failure) {
    EXPECT_EQ(failure.node(), worse);
  }
}

std::string broken_rule(const std::string& instructions) {
  try {
    verify_program(parse_program("local_bytes 16\ninstructions\nconst bool {1}\nconst int32 {2}\n" + instructions));
  } catch (const VerificationFailed& failure) {
    return failure.rule();
  }
  return "";
}

TEST(VerifyProgram, ChecksWhatNoSingleNodeShows) {
  const std::string loop = "%r = range int32 (2:int32) {0}\n";
  EXPECT_EQ(broken_rule(loop + "if (true)\nneg int32 (%r)\nelse\nend_if\nend (%r)"), "");
  EXPECT_EQ(broken_rule(loop + "end (%r)\nneg int32 (%r)"), "every source is listed earlier and in scope");
  EXPECT_EQ(broken_rule("if (true)\nconst int8 {1}\nelse\nneg int8 (1:int8)"),
            "every source is listed earlier and in scope");
  EXPECT_EQ(broken_rule(loop + "if (true)\nend (%r)"), "loops and branches nest");
  EXPECT_EQ(broken_rule("if (true)\nelse\nelse"), "loops and branches nest");
  EXPECT_EQ(broken_rule(loop), "every loop and branch is closed");
  EXPECT_EQ(broken_rule("param int8 ([1]) {0}"), "the program declares its buffers, scalars and views");
  EXPECT_EQ(broken_rule("local int32 {storage size=4 offset=4}"), "a Local lies within the block's memory");
}

}  // namespace
}  // namespace pellucid::ir

#include "pellucid/ir/text.h"

#include <gtest/gtest.h>

#include <bit>
#include <cmath>

#include "pellucid/base/error.h"
#include "pellucid/ir/build.h"

namespace pellucid::ir {
namespace {

std::string parse_error(std::string_view text) {
  try {
    parse_node(text);
  } catch (const ValueError& error) {
    return error.what();
  }
  return "no error";
}

TEST(Text, PrintsConstantsAndShapesWhereTheyAreUsed) {
  const Node x = param(0, DType::Float32, {symbol("n", 1, 64), index(4)});
  const Node sum(Op::Reduce, DType::Float32, {x * 0.1, tuple({x.shape()[0], index(1)})}, ReduceInfo{Op::Add, {1}});
  EXPECT_EQ(to_text(sum), R"(pellucid graph 1
%0 = symbol index {symbol name="n" min=1 max=64 multiple_of=1}
%1 = param float32 ([%0, 4]) {0}
%2 = mul float32 (%1, 0.1:float32)
%3 = reduce float32 (%2, [%0, 1]) {reduce op=add axes=[1]}
)");
  EXPECT_EQ(parse_node(to_text(sum)), sum);
}

TEST(Text, EveryKindOfArgumentParsesBack) {
  const Layout layout{{{1, 8, 1}, {0, 2, 8}}, {{Digit::kReplicated, 4, 0}}, 128};
  const std::vector<Argument> arguments{std::monostate{},
                                        std::int64_t{INT64_MIN},
                                        2.0,
                                        Ints{3, -1},
                                        std::string("a \"b\"\\\n\xc3\xa9 # }"),
                                        Accuracy::Half,
                                        LaunchAxis::Thread,
                                        Scope::Cluster,
                                        SymbolInfo{"n", -1, 9, 3},
                                        BufferInfo{UINT64_MAX, "cuda:1"},
                                        ReduceInfo{Op::Max, {0, 2}},
                                        GridInfo{"g", 384, 2},
                                        TileInfo{3, Space::Shared, 16, 8, layout},
                                        layout,
                                        ViewInfo{64, 32, 128},
                                        RingInfo{1, 4},
                                        MmaInfo{"wgmma", 64, 128, 16, true, false, 5, 6},
                                        StorageInfo{2, 7, 1024},
                                        FragmentInfo{5, FragmentUse::B, 16, 8}};
  ASSERT_EQ(arguments.size(), std::variant_size_v<Argument>);
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    ASSERT_EQ(arguments[i].index(), i);
    const Node node(Op::Call, {DType::BFloat16, 8}, {}, arguments[i]);
    EXPECT_EQ(parse_node(to_text(node)), node) << to_text(node);
  }
}

TEST(Text, EveryOpParsesBackWhetherItIsLegalOrNot) {
  const Node nested = tuple({tuple({}), tuple({index(1), boolean(true)})});
  for (int op = 0; op < kOpCount; ++op) {
    for (const Type type : {Type(), Type(DType::Index), Type(DType::Index, 4)}) {
      const Node node(static_cast<Op>(op), type, {nested, index(-3)});
      EXPECT_EQ(parse_node(to_text(node)), node) << to_text(node);
    }
  }
}

TEST(Text, ConstantsKeepEveryBit) {
  Nodes constants{constant(DType::UInt64, -1),
                  constant(DType::Int8, -128),
                  index(INT64_MAX),
                  boolean(false),
                  Node(Op::Const, DType::Float32, {}, 0.1),
                  Node(Op::Const, DType::Int8, {}, std::int64_t{300}),
                  Node(Op::Const, DType::Float64, {}, std::bit_cast<double>(0xfff8000000000123))};
  for (const DType dtype : {DType::Float16, DType::BFloat16, DType::Float32, DType::Float64}) {
    for (const double value : {-0.0, 1.0 / 7, 1e-45, 5e-324, 7.038531e-26, 1e22, 65504.0, -HUGE_VAL, std::nan("")}) {
      constants.push_back(constant(dtype, value));
    }
  }
  for (const Node& node : constants) {
    EXPECT_EQ(parse_node(to_text(node)), node) << to_text(node);
    EXPECT_EQ(parse_node(to_text(tuple({node}))), tuple({node})) << to_text(tuple({node}));
  }
}

TEST(Text, AGraphMayBeOfAnyDepth) {
  Node sum = symbol("n", 0, 1);
  for (int i = 0; i < 100000; ++i) sum = sum + 1;
  EXPECT_EQ(parse_node(to_text(sum)), sum);
  EXPECT_EQ(summary(sum, 2), "add:index(add(add(...), 1), 1)");
}

TEST(Text, AProgramKeepsItsOrderAndItsRepeatedListings) {
  const Node n = symbol("n", 0, 99);
  const Node buffer = param(0, DType::Int32, {n * 2});
  const Node two = constant(DType::Int32, 2);
  const Node i = range(0, two);
  const Node at = address(buffer, i);
  const Program program{
      .name = "twice",
      .instructions = {buffer, two, i, at, load(at), store(at, load(at)), load(at), statement(Op::End, {i})},
      .buffers = {buffer},
      .scalars = {n},
      .blocks = n + 1,
      .threads = 32,
      .cluster = 2,
      .local_bytes = 8};
  const std::string text = to_text(program);
  EXPECT_EQ(text.substr(text.find("instructions")), R"(instructions
  %2 = param int32 ([%1]) {0}
  const int32 {2}
  %4 = range int32 (2:int32) {0}
    %5 = index int32 (%2, %4)
    %6 = load int32 (%5)
    store (%5, %6)
    %6 = load int32 (%5)
  end (%4)
)");
  const Program back = parse_program(text);
  EXPECT_EQ(back.instructions, program.instructions);
  EXPECT_EQ(back.blocks, program.blocks);
  EXPECT_EQ(to_text(back), text);
}

TEST(Text, AnErrorSaysWhereAndWhat) {
  EXPECT_EQ(parse_error("%a = iota index ([3])\n%b = ad index (%a)"),
            "IR text, line 2, column 6: expected the name of an op, not 'ad'");
  EXPECT_EQ(parse_error("neg index (%x)"), "IR text, line 1, column 13: %x is not defined on an earlier line");
  EXPECT_EQ(parse_error("neg index (1"), "IR text, line 1, column 13: expected ')', but the line ends");
  EXPECT_EQ(parse_error("neg int8 (300:int8)"), "IR text, line 1, column 15: 300 is not a value of type int8");
  EXPECT_EQ(parse_error("neg float (1)"),
            "IR text, line 1, column 5: expected a type such as 'float32' or 'float32x4', not 'float'");
  EXPECT_EQ(parse_error("ring {ring deep=2}"), "IR text, line 1, column 12: expected '}', not 'deep'");
  EXPECT_EQ(parse_error("pellucid graph 2"),
            "IR text, line 1, column 16: expected version 1 of the text form, not '2'");
  EXPECT_EQ(parse_error("# nothing\n"), "IR text, line 2, column 1: the text holds no node");
}

TEST(Text, TextThatIsCutShortParsesOrIsAValueError) {
  const std::string text = R"(%t = tile float32x2 ([1, 2.5:float16]) {tile id=1 space=shared slots=[(1, 2, 3)]}
call (%t, true) {"a\22"})";
  ASSERT_EQ(parse_error(text), "no error");
  int errors = 0;
  for (std::size_t length = 0; length < text.size(); ++length)
    errors += parse_error(text.substr(0, length)) != "no error";
  EXPECT_GT(errors, 80);
}

}  // namespace
}  // namespace pellucid::ir

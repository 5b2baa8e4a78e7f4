// Compiles each family's kernels for every target, and holds each later stage against the tensor stage.

#include <gtest/gtest.h>

#include <algorithm>

#include "interp/graphs.h"
#include "interp/support.h"
#include "pellucid/compile/compile.h"
#include "pellucid/ir/graph.h"
#include "pellucid/ir/text.h"
#include "pellucid/spec/accesses.h"
#include "pellucid/spec/stages.h"

namespace pellucid::interp {
namespace {

using namespace graphs;

constexpr DType kBf16 = DType::BFloat16;
const Node kRows = ir::symbol("rows", 1, 300);
const Node kAt = ir::symbol("at", 0, 300);
const ir::Bindings kBindings{{"rows", {19}}, {"at", {5}}};

struct Case {
  std::string name;
  Nodes outputs;
  std::vector<std::string> targets = target_names();
  std::vector<int> donated;
  int processors = 0;           ///< Few of them give a small case the plan of a large one.
  std::string plan;             ///< A part of the plan that the case is there for.
  std::vector<MatrixRow> rows;  ///< Put before the target's own.
  std::string chose;            ///< A part of a decision that the case is there for.
};

void PrintTo(const Case& test, std::ostream* out) { *out << test.name; }

std::int64_t count_of(const Node& expression) { return ir::evaluate(expression, kBindings).integer(); }

std::vector<Data> run_launches(const Compiled& compiled, const Target& target, Stage stage,
                               const std::vector<Data>& inputs) {
  using Kind = PlannedBuffer::Kind;
  std::vector<Data> buffers;
  for (const PlannedBuffer& planned : compiled.buffers) {
    if (planned.kind == Kind::Input) {
      buffers.push_back(inputs.at(planned.index));
    } else {
      buffers.push_back(planned.kind == Kind::ErrorWord ? Data(DType::Int32, {0})
                                                        : Data::unwritten(planned.dtype, count_of(planned.elements)));
    }
  }
  for (const Launch& launch : compiled.launches) {
    const CompiledKernel& kernel = compiled.kernels[launch.kernel];
    Buffers memory;
    for (const int buffer : launch.buffers) memory.push_back(buffers[buffer]);
    if (stage == Stage::Kernel) run_kernel(kernel.kernel, memory, kBindings);
    if (stage == Stage::Tile) run_tile(kernel.tile, target, memory, kBindings, {Mode::Bounded});
    if (stage == Stage::Program) run_program(kernel.program, target, memory, kBindings, {Mode::Bounded});
    for (const int slot : launch.written) buffers[launch.buffers[slot]].initialized = true;
  }
  std::vector<Data> results;
  for (const int output : compiled.outputs) results.push_back(buffers[output]);
  return results;
}

testing::AssertionResult within_radii(const Data& actual, const Data& expected) {
  const Reals got = actual.reals();
  const Reals wanted = expected.reals();
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (std::fabs(got.at(i) - wanted[i]) <= expected.radii[i] && expected.radii[i] <= 0.1 + 0.01 * std::fabs(wanted[i]))
      continue;
    return testing::AssertionFailure() << "element " << i << " is " << got[i] << ", not " << wanted[i] << " within "
                                       << expected.radii[i];
  }
  return testing::AssertionSuccess();
}

void check_static_facts(const Compiled& compiled) {
  Nodes assumptions;
  for (const Requirement& requirement : compiled.requirements) assumptions.push_back(requirement.condition);
  for (const CompiledKernel& kernel : compiled.kernels) {
    EXPECT_EQ(ir::parse_node(to_text(kernel.tile)), kernel.tile);
    EXPECT_EQ(ir::parse_program(to_text(kernel.program)).instructions, kernel.program.instructions);
    for (const auto& doubts :
         {doubtful_accesses(kernel.kernel, assumptions), doubtful_accesses(kernel.program, assumptions)}) {
      EXPECT_TRUE(doubts.empty()) << kernel.plan << ": " << doubts.size() << " accesses, the first "
                                  << doubts[0].message;
    }
  }
}

class Stages : public testing::TestWithParam<Case> {};

TEST_P(Stages, AgreeWithTheTensorStage) {
  const Case& test = GetParam();
  const Node outputs = ir::tuple(test.outputs);
  Nodes params = find_all(outputs, Op::Param);
  std::ranges::sort(params, {}, &Node::number);
  std::vector<Data> inputs;
  for (const Node& param : params)
    inputs.emplace_back(param.dtype(), small_integers(count_of(ir::product(param.shape())), 3, inputs.size()));
  const std::vector<Array> expected =
      run_tensor(outputs, Buffers(inputs.begin(), inputs.end()), kBindings, {Mode::Bounded});

  ir::NodeSet kernels;
  for (const std::string& name : test.targets) {
    SCOPED_TRACE(name);
    Target target = target_named(name);
    const auto lacks = [&](const Node& param) { return std::ranges::count(target.missing_types, param.dtype()) != 0; };
    if (std::ranges::any_of(params, lacks)) continue;
    target.matrix.insert(target.matrix.begin(), test.rows.begin(), test.rows.end());
    if (test.processors != 0) target.processors = test.processors;
    const auto check = [](std::string_view pass, const Node& root) { type_verify(ir::full_spec(), root, pass); };
    const Compiled compiled = compile(outputs, target, {.donated = test.donated, .after_pass = check});
    EXPECT_NE(compiled.kernels.back().plan.find(test.plan), std::string::npos) << compiled.kernels.back().plan;
    const auto is_wanted = [&](const Decision& each) { return each.chose.find(test.chose) != std::string::npos; };
    EXPECT_TRUE(test.chose.empty() || std::ranges::any_of(compiled.decisions, is_wanted));
    check_static_facts(compiled);
    const bool new_kernels = kernels.insert(compiled.kernels.front().kernel).second;
    for (const Stage stage : {Stage::Kernel, Stage::Tile, Stage::Program}) {
      if (stage == Stage::Kernel && !new_kernels) continue;
      SCOPED_TRACE("stage " + std::to_string(static_cast<int>(stage)) + ", " + compiled.kernels.back().plan);
      try {
        const std::vector<Data> actual = run_launches(compiled, target, stage, inputs);
        for (std::size_t i = 0; i < actual.size(); ++i) EXPECT_TRUE(within_radii(actual[i], expected[i]));
      } catch (const Error& error) {
        ADD_FAILURE() << error.what();
      }
    }
  }
}

std::vector<Case> map_and_reduce_cases() {
  const Node x = input(0, {kRows, 77});
  const Node half = widen(input(0, {5, 264}, kBf16));
  const Node squares = reduce(Op::Add, half * half, 1);
  const Node table = input(0, {4, 24});
  const Node ids = expand(input(1, {kRows, 1}, DType::Int32), shape({kRows, 24}));
  const Node cache = input(0, {3, 400, 8});
  const Node stack = input(0, {2, 35, 120});
  const Node weights = softmax(stack);
  return {
      {"elementwise", {ir::apply(Op::Tanh, {x * 0.3}) + expand(input(1, {1, 77}), x.shape())}},
      {"bytes", {maximum(input(0, {1003}, DType::Int8), input(1, {1003}, DType::Int8)) * 50}},
      {"transpose", {transposed(input(0, {70, 45}))}},
      {"softmax", {softmax(x)}},
      {"long_softmax", {softmax(input(0, {2, 4100}))}},
      {"held_softmax", {softmax(input(0, {2, 16500}))}, {"sm_90a"}, {}, 1, "stages=2"},
      {"tallies", {weights, reduce(Op::Add, weights, 1), reduce(Op::Max, stack, 1)}, {"sm_90a"}, {}, 1, "tile=35x"},
      {"rms_norm", {narrow(half / expand(ir::apply(Op::Sqrt, {squares + 1e-5}), half.shape()), kBf16)}},
      {"column_sums", {reduce(Op::Add, x, 0)}},
      {"split_sum", {reduce(Op::Add, input(0, {140001}), 0)}, {"x86-avx2", "sm_90a"}},
      {"matrix_vector",
       {matmul(input(0, {1, 100}), input(1, {100, 70})), matmul(input(0, {1, 100}), transposed(input(2, {70, 100})))}},
      {"embedding", {Node(Op::Gather, table.type(), {table, ids}, std::int64_t{0})}},
      {"concat",
       {Node(Op::Concat, x.type(), {ir::tuple(shape({kRows, 80})), x, input(1, {kRows, 3})}, std::int64_t{1})}},
      {"update",
       {Node(Op::Update, cache.type(), {cache, input(1, {3, kRows, 8}), ir::tuple(shape({0, kAt, 0}))}, Ints{1, 1, 1})},
       target_names(),
       {0}},
  };
}

/// An instruction that no machine has, and so no pass knows.
MatrixRow invented_row() {
  return {.name = "invented",
          .scope = MatrixScope::Subgroup,
          .operand = kBf16,
          .m = 8,
          .n = 32,
          .max_n = 32,
          .k = 8,
          .threads = 32,
          .fixed_order = false,
          .opaque = true};
}

std::vector<Case> contraction_cases() {
  const auto product = [](Extent m, Extent k, Extent n, DType dtype) {
    return narrow(matmul(input(0, {m, k}, dtype), input(1, {k, n}, dtype)), dtype);
  };
  const Node linear = matmul(input(0, {kRows, 72}, kBf16), transposed(input(1, {136, 72}, kBf16)));
  const auto rounded = [&](Extent m, Extent k, Extent n) { return widen(product(m, k, n, kBf16)); };
  const Node gated = rounded(264, 200, 72) * widen(input(2, {264, 72}, kBf16));
  const auto joined = [](const Nodes& to, std::int64_t axis, const Node& a, const Node& b) {
    return Node(Op::Concat, a.type(), {ir::tuple(to), a, b}, axis);
  };
  const Node deep = joined(shape({40, 200}), 1, input(0, {40, 128}, kBf16), input(1, {40, 72}, kBf16));
  const Node wide = joined(shape({24, 328}), 1, input(1, {24, 256}, kBf16), input(2, {24, 72}, kBf16));
  const Node fringed = joined(shape({328, 264}), 1, input(1, {328, 256}, kBf16), input(2, {328, 8}, kBf16));
  return {
      {"matmul", {product(37, 29, 70, DType::Float32)}},
      {"matmul_float64", {product(kRows, 17, 33, DType::Float64)}},
      {"matmul_int32", {product(9, 11, 13, DType::Int32)}},
      {"batched_matmul", {matmul(transposed(input(0, {3, 20, 17})), input(1, {3, 20, 18}))}},
      {"linear_with_epilogue", {narrow(maximum(linear + expand(input(2, {1, 136}), linear.shape()), 0.0), kBf16)}},
      {"matmul_unaligned", {product(70, 21, 35, DType::Float16)}, {"x86-avx512", "sm_90a", "sm_80", "metal"}},
      {"matmul_transposed_left",
       {matmul(transposed(input(0, {40, 72}, kBf16)), input(1, {40, 80}, kBf16))},
       {"sm_90a", "sm_80", "metal"}},
      {"matmul_on_subgroups", {product(120, 264, 136, kBf16)}, {"sm_80"}, {}, 1, "mma.sync"},
      {"matmul_on_a_new_row", {product(40, 50, 70, kBf16)}, {"vulkan"}, {}, 0, "invented", {invented_row()}},
      {"matmul_int8", {product(40, 144, 48, DType::Int8)}, {"sm_80"}, {}, 0, "mma.sync"},
      {"matmul_in_clusters", {product(500, 328, 504, kBf16)}, {"sm_90a"}, {}, 2, "cluster=2"},
      {"matmul_in_bands", {product(2200, 8, 264, kBf16)}, {"sm_90a"}, {}, 6, "wgmma"},
      {"matmul_with_a_fed_residual", {rounded(392, 1288, 72) + input(2, {392, 72})}, {"sm_90a"}, {}, 1, "fed=1"},
      {"matmul_with_two_fed_matrices", {narrow(gated + input(3, {264, 72}), kBf16)}, {"sm_90a"}, {}, 1, "fed=1"},
      {"matmul_with_a_fringe",
       {matmul(input(0, {72, 328}, kBf16), fringed)},
       {"sm_90a"},
       {},
       2,
       "fringe=8",
       {},
       "2 parts"},
      {"matmul_joined_along_the_sum",
       {matmul(deep, input(2, {200, 48}, kBf16))},
       {"sm_90a"},
       {},
       0,
       "wgmma",
       {},
       "2 parts"},
      {"matmul_joined_side_by_side",
       {matmul(input(0, {40, 24}, kBf16), wide)},
       {"sm_90a"},
       {},
       1,
       "wgmma",
       {},
       "2 parts"},
      {"matmul_deep", {product(72, 392, 72, kBf16)}, {"sm_90a"}},
  };
}

std::vector<Case> streaming_cases() {
  const auto attend = [](int heads, Extent queries, Extent keys, int depth, DType dtype, bool causal) {
    return attention(input(0, {heads, queries, depth}, dtype), input(1, {heads, keys, depth}, dtype),
                     input(2, {heads, keys, depth}, dtype), causal);
  };
  return {
      {"attention_in_pairs", {attend(1, 270, 270, 64, kBf16, true)}, {"sm_90a"}, {}, 1, "band=2"},
      {"attention", {attend(2, 21, 37, 16, DType::Float32, false)}},
      {"causal_attention", {attend(1, kRows, kRows + kAt, 64, kBf16, true)}},
      {"decoding_attention", {attend(3, 1, kRows + kAt, 64, DType::Float32, false)}},
      {"long_causal_attention", {attend(1, 140, 140, 64, kBf16, true)}, {"sm_90a", "sm_80"}},
      {"attention_on_a_new_row", {attend(1, 20, 70, 24, kBf16, true)}, {"vulkan"}, {}, 0, "invented", {invented_row()}},
      {"wide_attention", {attend(1, 24, 300, 128, DType::Float16, false)}, {"sm_90a"}},
  };
}

std::vector<Case> ordered_cases() {
  const Node x = input(0, {4, 37});
  const auto scatter = [&](Op op) {
    return Node(Op::Scatter, x.type(), {x, input(1, {kRows}, DType::Int64), input(2, {kRows, 37})}, ir::ReduceInfo{op});
  };
  const Node many(Op::Scatter, x.type(), {x, input(1, {2100}, DType::Int64), input(2, {2100, 37})},
                  ir::ReduceInfo{Op::Store});
  return {
      {"scan", {Node(Op::Scan, DType::Float32, {input(0, {3, 700})}, ir::ReduceInfo{Op::Add})}},
      {"sort", {Node(Op::Sort, DType::Int64, {input(0, {2, kRows + 50}, DType::Int32)})}},
      {"scatter", {scatter(Op::Store)}},
      {"scatter_add", {scatter(Op::Add)}},
      {"scatter_in_batches", {many}, {"sm_90a", "vulkan"}, {}, 1, "tile=4x"},
  };
}

const auto kName = [](const testing::TestParamInfo<Case>& info) { return info.param.name; };
INSTANTIATE_TEST_SUITE_P(MapAndReduce, Stages, testing::ValuesIn(map_and_reduce_cases()), kName);
INSTANTIATE_TEST_SUITE_P(Contraction, Stages, testing::ValuesIn(contraction_cases()), kName);
INSTANTIATE_TEST_SUITE_P(Streaming, Stages, testing::ValuesIn(streaming_cases()), kName);
INSTANTIATE_TEST_SUITE_P(Ordered, Stages, testing::ValuesIn(ordered_cases()), kName);

}  // namespace
}  // namespace pellucid::interp

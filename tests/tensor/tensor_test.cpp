#include <gtest/gtest.h>

#include <algorithm>
#include <thread>

#include "pellucid/base/decisions.h"
#include "pellucid/device/counters.h"
#include "pellucid/ir/graph.h"
#include "pellucid/nn/layers.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/graph.h"

namespace pellucid {
namespace {

using Floats = std::vector<float>;

Tensor of(const Floats& values, const std::string& device = "interp") {
  return asarray(values, {values.size()}, {.device = device});
}

Floats values(const Tensor& x) { return x.to_vector<float>(); }

bool is_stored(const Tensor& x) { return x.node().is(ir::Op::Buffer); }

std::size_t graph_size(const Tensor& x) { return ir::toposort(x.node()).size(); }

/// Counts the decisions of one site that are published while it lives.
struct Watch {
  Watch() { record_decisions(); }
  ~Watch() { stop_recording_decisions(); }
  static std::ptrdiff_t count(const std::string& site) {
    return std::ranges::count(decisions(), site, &Decision::site);
  }
};

TEST(Tensor, IndexesAsNumPyDoes) {
  Tensor x = reshape(of({0, 1, 2, 3, 4, 5}), {2, -1});
  EXPECT_EQ(values(x[1]), (Floats{3, 4, 5}));
  EXPECT_EQ(values(x[{ellipsis, -1}]), (Floats{2, 5}));
  EXPECT_EQ(values(x[{0, Slice{.step = -2}}]), (Floats{2, 0}));
  EXPECT_EQ(values(x[x > 3]), (Floats{4, 5}));
  EXPECT_EQ((x[{new_axis, Slice{}, Slice{1, 3}}].shape()), (Shape{1, 2, 2}));
  const Tensor before = x;
  x.set({Slice{}, 1}, -1);
  EXPECT_EQ(values(x), (Floats{0, -1, 2, 3, -1, 5}));
  EXPECT_EQ(values(before), (Floats{0, 1, 2, 3, 4, 5}));
}

TEST(Tensor, ANumberTakesTheTypeOfTheTensor) {
  const Tensor half = astype(of({1, 2}), DType::Float16);
  EXPECT_EQ((2.5 * half - Size(1)).dtype(), DType::Float16);
  EXPECT_EQ(values(2.5 * half - 1), (Floats{1.5, 4}));
  EXPECT_EQ((Tensor(1) / 3).item<double>(), 1.0 / 3);
}

TEST(Tensor, ReadsIntoAnyElementType) {
  const Tensor x = of({0, 2.75, -3});
  EXPECT_EQ(x.to_vector<int>(), (std::vector{0, 2, -3}));
  EXPECT_EQ(x.to_vector<bool>(), (std::vector{false, true, true}));
  EXPECT_EQ(mean(reshape(x, {3, 1}), {.axis = 1}).to_vector<double>(), (std::vector{0.0, 2.75, -3.0}));
  Floats two(2);
  EXPECT_THROW(x.copy_to<float>(two), ValueError);
  EXPECT_THROW(asarray(two, {3}), ValueError);
  EXPECT_THROW(exp(Tensor()), ValueError);
  EXPECT_THROW(zeros({1}, {.dtype = DType::Index}), TypeError);
}

TEST(Tensor, BorrowedMemoryIsKeptAliveAndNeverWritten) {
  auto memory = std::make_shared<Floats>(Floats{1, 2, 3});
  Tensor x = borrow<float>(*memory, {3}, memory, {.device = "cpu"});
  EXPECT_EQ(bind_graph({x + 1}).inputs.at(0)->address(), memory->data());
  EXPECT_GT(memory.use_count(), 1);
  x.set({0}, 9);
  EXPECT_EQ(values(x), (Floats{9, 2, 3}));
  EXPECT_EQ(*memory, (Floats{1, 2, 3}));
  EXPECT_EQ(memory.use_count(), 1);
}

TEST(Evaluation, LazyTensorsSeeWhatWasComputed) {
  const Tensor inner = exp(of({1, 2})) * 2;
  const Tensor twin = inner;  // NOLINT(performance-unnecessary-copy-initialization)
  const Tensor outer = -inner;
  eval(inner);
  EXPECT_EQ(twin.node(), inner.node());
  EXPECT_EQ(outer.node()[0], inner.node());
}

TEST(Evaluation, ALiveIntermediateIsFusedOnceAndThenStored) {
  const Tensor shared = exp(of({1, 2}));
  eval(shared + 1);
  EXPECT_FALSE(is_stored(shared));
  eval(shared * 3);
  EXPECT_TRUE(is_stored(shared));
}

TEST(Evaluation, ALoopKeepsNoHistoryOfWhatItCarries) {
  Tensor state = of({0});
  for (int step = 1; step <= 50; ++step) {
    state += 1;
    EXPECT_EQ((state * 2).item<int>(), 2 * step);
    EXPECT_LT(graph_size(state), 10U);
  }
}

TEST(Evaluation, ALoopOverPositionsAndRatesStopsCompiling) {
  const Tensor data = astype(arange(40, {.device = "interp"}), DType::Float32);
  eval(data);
  const auto step = [&](int i) { return sum(data[Slice{i, i + 4}] * (0.5 + i)).item<double>(); };
  for (int i = 0; i < 4; ++i) step(i);
  const ForbidCompilation forbidden;
  for (int i = 4; i <= 36; ++i) EXPECT_EQ(step(i), (4 * i + 6) * (0.5 + i));
}

TEST(Evaluation, ALoopOfWritesStopsCompiling) {
  Tensor x = zeros({100}, {.device = "interp"});
  for (int i = 0; i < 50; ++i) x.set({i}, i);
  {
    const ForbidCompilation forbidden;
    for (int i = 50; i < 100; ++i) x.set({i}, i);
    EXPECT_LT(graph_size(x), 100U);
  }
  EXPECT_EQ(values(x), values(arange(100, {.device = "interp"})));
}

TEST(Evaluation, AFailedOneLosesNothing) {
  Tensor x = of({1, 2, 3, 4, 5, 6, 7});
  x.set({Slice{2, 7, 4}}, 0);
  {
    const ForbidCompilation forbidden;
    EXPECT_THROW(eval(x), Error);
  }
  EXPECT_EQ(values(x), (Floats{1, 2, 0, 4, 5, 6, 0}));
}

TEST(Evaluation, AGraphKeepsThePolicyThatItWasBuiltUnder) {
  const Tensor x = of({1, 2});
  Tensor fast;
  {
    const auto scope = numerics({.tf32 = true});
    fast = matmul(x, x);
  }
  EXPECT_TRUE(bind_graph({fast}).options.numerics.tf32);
  EXPECT_FALSE(bind_graph({fast + 1}).options.numerics.tf32);
  EXPECT_TRUE(is_stored(fast));
}

TEST(Evaluation, ThreadsReadOneLazyTensor) {
  for (int round = 0; round < 20; ++round) {
    Tensor x = of({1, 2, 3});
    x.set({0}, x[0] + round);
    std::vector<std::jthread> threads;
    for (int i = 0; i < 4; ++i)
      threads.emplace_back([&, i] { EXPECT_EQ(values(i % 2 == 0 ? x : x + 0).at(0), 1 + round); });
  }
}

TEST(Jit, DecodingAllocatesAndCompilesNothingAfterItsFirstSteps) {
  const auto step = jit(
      [](const Tensor& row, Size position, Tensors& cache) {  // NOLINT(performance-unnecessary-value-param)
        cache[0].set({position}, row);
        return sum(cache[0][Slice{0, position + 1}], {.axis = 0});
      },
      {.integers = {{.argument = 1, .dim = {.name = "position", .max = 15}}}});
  Tensors cache{zeros({16, 2}, {.device = "cpu"})};
  const Tensor row = of({1, 2}, "cpu");
  for (int position = 0; position < 2; ++position) step(row, position, cache);
  const Watch watch;
  const Counters before = counters();
  for (int n = 3; n <= 16; ++n) EXPECT_EQ(step(row, n - 1, cache).to_vector<int>(), (std::vector{n, 2 * n}));
  EXPECT_EQ(counters().allocations, before.allocations);
  EXPECT_EQ(counters().graphs_compiled, before.graphs_compiled);
  EXPECT_EQ(Watch::count("donation"), 0);

  const Tensors snapshot = cache;
  step(row * 0, 0, cache);
  EXPECT_EQ(Watch::count("donation"), 1);
  EXPECT_EQ(values(snapshot[0][0]), (Floats{1, 2}));
  EXPECT_THROW(step(row, 16, cache), ValueError);
}

TEST(Jit, NumbersAreRunTimeScalarsAndOtherValuesAreStatic) {
  int captures = 0;
  Tensor rate = 0.5;
  const auto f = jit([&](const Tensor& x, const Tensor& offset, bool negate) {
    ++captures;
    rate *= 2;
    return (negate ? -x : x) * rate + offset;
  });
  EXPECT_EQ(values(f(of({1}), 0.25, false)), Floats{1.25});
  EXPECT_EQ(values(f(of({1}), 0.5, false)), Floats{2.5});
  rate = 10.0;
  EXPECT_EQ(values(f(of({1}), 0.0, false)), Floats{20});
  EXPECT_EQ(captures, 1);
  EXPECT_EQ(values(f(of({1}), 0.0, true)), Floats{-40});
  EXPECT_EQ(captures, 2);
}

TEST(Jit, SwappedAndReplacedVariablesAreFollowed) {
  Tensor front = of({1});
  Tensor back = of({2});
  const auto read_front = jit([&] { return front * 10; });
  EXPECT_EQ(values(read_front()), Floats{10});
  std::swap(front, back);
  EXPECT_EQ(values(read_front()), Floats{20});

  const auto rotate = jit([](Tensors& list) { list = Tensors{list[1], list[0] + 1}; });
  Tensors list{front, back};
  rotate(list);
  rotate(list);
  EXPECT_EQ(values(concat(list)), (Floats{3, 2}));
  EXPECT_THROW(jit([](Tensors& grown) { grown.push_back(grown[0]); })(list), ValueError);
}

TEST(Jit, AFunctionThatSetsAFlagSetsItAtEachCall) {
  Flag done(false);
  const auto finish = jit([&] { done.set(true); });
  for (int call = 0; call < 2; ++call) {
    done.set(false);
    finish();
    EXPECT_TRUE(done.get());
  }
}

TEST(Jit, ItsBoundGraphRunsByItselfAndHasNoFloat64) {
  const auto f = jit([](const Tensor& x, const Tensor& s) { return x * sqrt(s); });
  const BoundGraph graph = f.bind(of({1, 2}), 9.0);
  for (const ir::Node& node : ir::toposort(graph.outputs)) EXPECT_NE(node.dtype(), DType::Float64);
  const auto outputs = make_executable(graph.outputs, *graph.device, graph.options)->run(graph.inputs, graph.bindings);
  EXPECT_EQ(values(from_buffer(outputs.at(0), {2})), (Floats{3, 6}));
}

TEST(Jit, RefusesDimsThatContradictEachOther) {
  const auto identity = [](const Tensor& x) { return x; };
  EXPECT_THROW(jit(identity, {.dynamic = {{0, 0, {"n", 0, 4}}, {0, 1, {"n", 0, 5}}}}), ValueError);
  EXPECT_THROW(jit(identity, {.dynamic = {{0, 0, {"n", 5, 4}}}}), ValueError);
  EXPECT_THROW(jit(identity, {.dynamic = {{0, 0, {"two words"}}}}), ValueError);
  EXPECT_THROW(jit(identity, {.dynamic = {{0, 1, {"n"}}}})(of({1})), IndexError);
}

struct Tied : nn::Module {
  nn::Embedding table{3, 2, {.device = "interp"}};
  nn::Linear head{2, 3, {.bias = false, .device = "interp"}};

  Tied() {
    register_module("table", table);
    register_module("head", head);
    tie("head.weight", "table.weight");
  }
};

TEST(Module, OneNameLoadsTiedWeightsIntoAJittedModel) {
  Tied model;
  const auto forward = jit([&](const Tensor& ids) { return model.head(model.table(ids)); });
  const Tensor ids = asarray<int>({1}, {1}, {.device = "interp"});
  forward(ids);
  model.load_state_dict({{"table.weight", reshape(of({1, 0, 2, 3, 0, -1}), {3, 2})}});
  EXPECT_EQ(values(forward(ids)), (Floats{2, 13, -3}));
  EXPECT_EQ(model.parameters().size(), 1U);
  EXPECT_EQ(model.state_dict().size(), 2U);
  EXPECT_THROW(model.head.register_module("parent", model), ValueError);
}

}  // namespace
}  // namespace pellucid

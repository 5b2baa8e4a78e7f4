#include <gtest/gtest.h>

#include <numeric>

#include "ops/collectives.h"
#include "pellucid/device/group.h"
#include "pellucid/nn/distributed.h"
#include "pellucid/nn/training.h"
#include "pellucid/tensor/array.h"
#include "pellucid/tensor/gradients.h"
#include "pellucid/tensor/graph.h"
#include "runtime/staged.h"
#include "tensor/builder.h"

namespace pellucid {
namespace {

const std::vector<std::string> kPair{"INTERP:0", "INTERP:1"};

std::vector<std::int32_t> values_in(const Buffer& buffer) {
  std::vector<std::int32_t> values(buffer.size());
  buffer.copy_out(values.data(), buffer.bytes());
  return values;
}

TEST(MultiBuffer, HasEqualPiecesOnDistinctDevices) {
  const auto on = [](const char* name, std::int64_t size, DType dtype = DType::Int32) {
    return device(name).create_buffer(size, dtype);
  };
  EXPECT_EQ(MultiBuffer({on("CPU:0", 4), on("CPU:1", 4)}, 2).size(), 8);
  EXPECT_EQ(MultiBuffer({on("CPU:1", 4)}).size(), 4);
  EXPECT_THROW(MultiBuffer(std::vector<BufferPtr>()), ValueError);
  EXPECT_THROW(MultiBuffer({on("CPU", 4), on("CPU:0", 4)}), ValueError);
  EXPECT_THROW(MultiBuffer({on("CPU", 4), on("CPU:1", 5)}), ValueError);
  EXPECT_THROW(MultiBuffer({on("CPU", 4), on("CPU:1", 4, DType::Float32)}), ValueError);
  EXPECT_THROW(MultiBuffer({on("CPU", 4), on("CPU:1", 4)}, 3), ValueError);
  EXPECT_THROW(create_buffer(group_of(kPair), MultiBuffer({on("CPU", 4), on("CPU:1", 4)})), ValueError);
}

TEST(MultiBuffer, DealsOutEverySpanOfItsValue) {
  Device& group = group_of(kPair);
  const BufferPtr buffer = create_buffer(group, MultiBuffer(members_of(group), 12, DType::Int32, 2));
  std::vector<std::int32_t> all(12);
  std::iota(all.begin(), all.end(), 0);
  for (std::size_t first = 0; first < all.size(); first += 4) buffer->copy_in(&all[first], 16, 4 * first);
  EXPECT_EQ(values_in(*pieces_of(*buffer).pieces()[0]), (std::vector{0, 1, 2, 6, 7, 8}));
  EXPECT_EQ(values_in(*pieces_of(*buffer).pieces()[1]), (std::vector{3, 4, 5, 9, 10, 11}));
  for (int first = 0; first < 12; ++first) {
    for (int end = first; end <= 12; ++end) {
      std::vector<std::int32_t> part(end - first);
      buffer->copy_out(part.data(), 4 * part.size(), std::size_t{4} * first);
      EXPECT_EQ(part, std::vector(all.begin() + first, all.begin() + end));
    }
  }
}

TEST(Sharding, AProductOverAShardedAxisIsWholeOnEachDevice) {
  const Tensor x = distributed::shard(asarray({1.0F, 2.0F, 3.0F, 4.0F}, {2, 2}), kPair, 1);
  EXPECT_EQ(distributed::sharding_of(x * 2).axis, 1);
  for (const Tensor& piece : distributed::pieces(matmul(x, x.T())))
    EXPECT_EQ(piece.to_vector<float>(), (std::vector<float>{5, 11, 11, 25}));
}

/// A world of one that notes when each collective starts and ends.
class Recorder final : public collectives::Communicator {
 public:
  std::unique_ptr<collectives::Transfer> start(const collectives::Collective& /*collective*/,
                                               const collectives::Pieces& operands) override {
    events += event('+', operands);
    return std::make_unique<Pending>(*this, operands);
  }

  std::string events;

 private:
  struct Pending final : collectives::Transfer {
    Pending(Recorder& owner, collectives::Pieces sent) : owner(&owner), sent(std::move(sent)) {}
    collectives::Pieces finish() override {
      owner->events += event('-', sent);
      return sent;
    }
    Recorder* owner;
    collectives::Pieces sent;
  };

  static std::string event(char sign, const collectives::Pieces& sent) {
    return sign + std::to_string(sent.front()->size()) + " ";
  }
};

TEST(Stages, AGradientTravelsWhileTheEarlierLayersAreDifferentiated) {
  const auto filled = [](const Shape& shape) {
    return asarray(std::vector(shape[0].value() * shape[1].value(), 0.25F), shape, {.device = "INTERP"});
  };
  const Tensor x = filled({64, 2});
  const auto step = jit([&](const Tensor& first, const Tensor& second, const Tensor& third) {
    const auto loss = [&](const Tensors& w) {
      return Tensors{sum(matmul(tanh(matmul(tanh(matmul(x, w[0])), w[1])), w[2]))};
    };
    const Tensors gradients = differentiate(loss, {first, second, third}).gradients;
    const auto sent = [](const Tensor& gradient) {
      return map_node("test", gradient,
                      [](const ir::Node& node) { return ops::all_reduce(ir::Op::Add, node, ops::world()); });
    };
    const Tensor last = sent(gradients[2]);
    const Tensor middle = sent(gradients[1]);
    return sum(sent(gradients[0])) + sum(middle) + sum(last);
  });
  const BoundGraph graph = step.bind(filled({2, 3}), filled({3, 4}), filled({4, 5}));

  const collectives::Staging staging = cut_into_stages(graph.outputs, {}, collectives::Across::Processes);
  ASSERT_EQ(staging.stages.size(), 4);
  std::vector<std::size_t> reductions;
  for (const collectives::Stage& stage : staging.stages) {
    reductions.push_back(ir::find_all(stage.outputs, ir::Op::Reduce).size());
    for (const ir::Node& kept : stage.outputs.sources()) EXPECT_LE(collectives::bytes_of(kept), 64 * 4 * sizeof(float));
  }
  // Two products forwards and the last weight's gradient. Then two for each earlier layer, and the three sums.
  EXPECT_EQ(reductions, (std::vector<std::size_t>{3, 2, 2, 3}));

  std::vector<collectives::Pieces> inputs;
  for (const BufferPtr& input : graph.inputs) inputs.push_back({input});
  Recorder recorder;
  const Stages stages(graph.outputs, {graph.device}, {}, collectives::Across::Processes);
  EXPECT_EQ(stages.run(inputs, {}, recorder).size(), 1);
  EXPECT_EQ(recorder.events, "+20 +12 +6 -6 -12 -20 ");
}

}  // namespace
}  // namespace pellucid

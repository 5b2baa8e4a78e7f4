#pragma once

#include "tile/streaming.h"

namespace pellucid::tile {

/// The softmax of a block's queries as the keys pass by, in the accumulator layout of a matrix unit.
class RunningSoftmax {
 public:
  /// `scores` is the register tile that gets each step's dot products.
  RunningSoftmax(Builder& builder, const Attention& attention, const Node& scores);

  void start(const Places& batch, const Node& first_query);
  /// Turns the dot products with the keys from `first_key` on into weights, relative to the highest score so far.
  void step(const Node& first_key);
  /// Writes the statistics.
  void finish();

  /// An element of the output, brought to the latest step's peak, or once finished, divided by its row's total.
  [[nodiscard]] Node rescaled(const Node& output, const Node& r, const Node& c) const {
    return read(output, r, c) * read(shrink_, r, 0);
  }

 private:
  /// The positive constant that the score is the dot product times, if it is nothing more than that.
  [[nodiscard]] std::optional<double> plain_scale() const;

  Builder& builder_;
  const Attention& attention_;
  Node scores_;
  Node peak_;
  Node shrink_;
  Node total_;  ///< Each thread keeps its own part of a row's total until the end.
  Places batch_;
  Node first_query_;
};

}  // namespace pellucid::tile

#pragma once

#include "onnx/segment.h"
#include "pellucid/base/decision.h"
#include "pellucid/base/threads.h"

namespace pellucid::onnx {

/// How a node runs that could not be captured together with those before it. Each is tried after the one above.
enum class Split : std::uint8_t {
  Informed,   ///< It starts a segment, which is given the elements of its small integer inputs.
  EachShape,  ///< It is a segment by itself, with a capture for each shape.
  Eager,      ///< Without jit. The graphs in it are replayed as segments of their own.
};
using Splits = std::map<const Node*, Split>;

/// What the calls of one model share.
struct Segments {
  std::string name;
  ForkSafeMutex mutex{ForkSafeMutex::Hold::Long};
  std::shared_ptr<const Splits> splits = std::make_shared<Splits>();
  std::map<std::pair<const Node*, std::size_t>, Segment> by_nodes;
};

/// Runs the graphs of one call as the longest segments that can be captured.
class Replayer {
 public:
  explicit Replayer(Segments& segments);

  /// Runs all nodes of the scope's graph.
  void run(Scope& scope);

  /// Keeps the splits that this call found for later ones. A fault of the caller's also looks like a reason to split,
  /// so only a call that succeeded may do that.
  void commit();

 private:
  /// Says whether the nodes ran. If not, there is a new split among them.
  bool replay(Scope& scope, std::span<const Node> nodes, Segment::Options options);
  void split_at(const Node& node, const std::string& reason);

  Segments& segments_;
  std::shared_ptr<const Splits> splits_;
  std::map<const Node*, Decision> found_;
};

}  // namespace pellucid::onnx

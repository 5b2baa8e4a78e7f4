#include "pellucid/tensor/explain.h"

namespace pellucid {

Explanation explain(const BoundGraph& graph, const ExplainOptions& options) {
  return explain([&] { run_on_copies(graph); }, options);
}

}  // namespace pellucid

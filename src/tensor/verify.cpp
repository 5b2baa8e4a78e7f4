#include "pellucid/tensor/verify.h"

namespace pellucid {

VerifyReport verify(const BoundGraph& graph, const VerifyOptions& options) {
  return verify([&] { run_on_copies(graph); }, options);
}

}  // namespace pellucid

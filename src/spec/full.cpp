#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace {

/// Never refuses, so that one stage's refusal does not hide what another accepts.
SpecRule legal_at(const Spec& stage) {
  return {"legal at the " + stage.name() + " stage", Pattern(),
          [&stage](const Match& m) { return accepts(stage, m.root()) ? Answer::Accept : Answer::Pass; }};
}

/// Lowering makes vectors before it gives indices a width, so a program's node may still have untyped ones.
SpecRule lowered_with_untyped_indices() {
  return {"a lowered node whose indices have no width yet", Pattern(), [](const Match& m) {
            return accepts(rules::untyped_program_spec(), m.root()) ? Answer::Accept : Answer::Pass;
          }};
}

}  // namespace

const Spec& full_spec() {
  static const Spec spec("full", {legal_at(tensor_spec()), legal_at(kernel_spec()), legal_at(tile_spec()),
                                  legal_at(program_spec()), lowered_with_untyped_indices()});
  return spec;
}

}  // namespace pellucid::ir

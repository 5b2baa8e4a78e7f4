#include "base/lasting.h"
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

/// Pipelining gives a ring's tile its stage, and a copy into it its signal, as one more source.
SpecRule pipelined(std::string name, Op op, rules::Test is_added) {
  return {std::move(name), Pattern(op), [is_added](const Match& m) {
            const Nodes& sources = m.root().sources();
            const bool legal = sources.size() > 1 && is_added(sources.back()) &&
                               accepts(tile_spec(), m.root().with_sources({sources.begin(), sources.end() - 1}));
            return legal ? Answer::Accept : Answer::Pass;
          }};
}

}  // namespace

const Spec& full_spec() {
  return lasting([] {
    return Spec("full", {legal_at(tensor_spec()), legal_at(kernel_spec()), legal_at(tile_spec()),
                         legal_at(program_spec()), lowered_with_untyped_indices(),
                         pipelined("a ring's tile at one of its stages", Op::Tile, rules::is_whole),
                         pipelined("a copy in that reports to a signal", Op::CopyIn, rules::is_address)});
  });
}

}  // namespace pellucid::ir

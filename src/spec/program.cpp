#include "base/lasting.h"
#include "ir/windows.h"
#include "pellucid/ir/graph.h"
#include "pellucid/spec/stages.h"
#include "spec/rules.h"

namespace pellucid::ir {
namespace {

using namespace rules;

bool never(const Node&) { return false; }

/// Whether the host describes the node, so that its sources are not listed.
bool is_described(const Node& n) { return n.is(Op::Param) || n.is(Op::View) || n.is(Op::Launch); }

bool has_no_untyped_index(const Node& n) {
  if (n.dtype() == DType::Index) return n.is(Op::Symbol);
  return is_described(n) || n.is(Op::Cast) || takes(n, {}, [](const Node& x) { return x.dtype() != DType::Index; });
}

bool is_signal(const Node& n) { return is_address_in(n, Op::Local) && n.type() == DType::UInt64; }

/// Whether the Local address and the View of a bulk copy agree, and a coordinate for each axis follows `first` sources.
bool copies_box(const Node& n, std::size_t first) {
  const auto* box = argument<ViewInfo>(n[1]);
  return is_void(n) && box != nullptr && box->box_rows >= 1 && box->box_columns >= 1 &&
         (n[1].size() == 4 || (n.is(Op::BulkLoad) && sweeps_of(n[1]))) && n[0].dtype() == n[1][0].dtype() &&
         n.size() == first + n[1][2].size();
}

bool is_atomic(const Node& n) {
  const auto* info = argument<ReduceInfo>(n);
  if (info == nullptr || !is_void(n) || !takes(n, {is_address, is_scalar, is_address}, is_scalar)) return false;
  const Op op = info->op;
  const bool combines = op == Op::Add || (op >= Op::Max && op <= Op::Xor) || op == Op::Store || op == Op::Eq;
  const DType dtype = n[0].dtype();
  return combines && n.size() == (op == Op::Eq ? 4U : 3U) && !is_address_in(n[0], Op::Register) &&
         is_address_in(n[2], Op::Register) &&
         std::ranges::all_of(n.sources(), [&](const Node& x) { return x.type() == dtype; }) &&
         (is_float(dtype) ? dtype == DType::Float32 && op == Op::Add : size_of(dtype) >= 4);
}

Rules refusals() {
  return {
      require("a program has no movement", ops_between(Op::Reshape, Op::Gather), never),
      require("a program reaches global memory through its params", {Op::Buffer}, never),
      require("a program's index checks are spelled out", {Op::CheckIndex}, never),
      require("a program is a list, without groups", {Op::Group, Op::Block, Op::Tuple}, never),
      insist("a load with an alternative has a gate", {Op::Load}, [](const Node& n) { return n.size() != 2; }),
  };
}

Rules thread_rules() {
  return {
      require("a launch index is an int32 or int64 that the host sizes", {Op::Launch},
              [](const Node& n) {
                return argument<LaunchAxis>(n) != nullptr && takes(n, {is_whole}) &&
                       (n.type() == DType::Int32 || n.type() == DType::Int64) &&
                       (n[0].type() == n.type() || n[0].type() == DType::Index);
              }),
      require("an if takes one bool", {Op::If}, [](const Node& n) { return is_void(n) && takes(n, {is_condition}); }),
      require("a marker has no source and no value", {Op::Else, Op::EndIf, Op::ProxyFence, Op::MmaCommit},
              [](const Node& n) { return is_void(n) && n.size() == 0; }),
      require("a vector has a scalar of its type for each lane", {Op::Vector},
              [](const Node& n) {
                return n.size() > 0 && std::ssize(n.sources()) == n.lanes() &&
                       std::ranges::all_of(n.sources(),
                                           [&](const Node& x) { return is_scalar(x) && x.dtype() == n.dtype(); });
              }),
      require("an extract takes a lane that its vector has", {Op::Extract},
              [](const Node& n) {
                return takes(n, {is_value}) && has_number(n, 0) && n.number() < n[0].lanes() &&
                       n.type() == n[0].dtype();
              }),
      require("a shuffle picks a lane of two vectors for each of its own", {Op::Shuffle},
              [](const Node& n) {
                const auto* picks = argument<Ints>(n);
                return picks != nullptr && takes(n, {is_value, is_value}) && n[0].type() == n[1].type() &&
                       n[0].dtype() == n.dtype() && std::ssize(*picks) == n.lanes() &&
                       std::ranges::all_of(*picks,
                                           [&](std::int64_t pick) { return pick >= 0 && pick < 2LL * n[0].lanes(); });
              }),
      require("an exchange keeps its value's type", {Op::Exchange},
              [](const Node& n) { return takes(n, {is_value}) && has_number(n, 0) && n[0].type() == n.type(); }),
      require("a value from another lane keeps its type", {Op::FromLane},
              [](const Node& n) { return takes(n, {is_scalar, is_whole}) && n[0].type() == n.type(); }),
      require("an atomic combines a shared word of 32 or 64 bits, and keeps the old one in a register", {Op::Atomic},
              is_atomic),
  };
}

Rules background_rules() {
  return {
      require("a signal's count is positive", {Op::SignalInit, Op::SignalExpect},
              [](const Node& n) { return is_void(n) && takes(n, {is_signal}) && has_number(n, 1); }),
      require("an arrival takes a signal and at most a rank", {Op::SignalArrive},
              [](const Node& n) { return is_void(n) && n.size() <= 2 && takes(n, {is_signal}, is_whole); }),
      require("a wait takes a signal and an integer parity", {Op::SignalWait},
              [](const Node& n) { return is_void(n) && takes(n, {is_signal, is_whole}); }),
      require("a team has an id and a number of threads", {Op::TeamSync, Op::TeamArrive},
              [](const Node& n) { return is_void(n) && takes(n, {is_whole}) && has_number(n, 1); }),
      view_rule(),
      require("a bulk load copies a box to Local memory and reports to a signal", {Op::BulkLoad},
              [](const Node& n) {
                return takes(n, {is_local_address, is<Op::View>, is_signal}, is_whole) && copies_box(n, 3) &&
                       has_number(n, 1);
              }),
      require("a bulk store copies a box from Local memory", {Op::BulkStore},
              [](const Node& n) { return takes(n, {is_local_address, is<Op::View>}, is_whole) && copies_box(n, 2); }),
      require("a count has no source", {Op::BulkWait, Op::SetRegisters},
              [](const Node& n) { return is_void(n) && n.size() == 0 && has_number(n, 0); }),
      require("a matrix fence names registers", {Op::MmaFence},
              [](const Node& n) { return is_void(n) && takes(n, {}, is<Op::Register>); }),
      require("a matrix wait names registers and counts groups", {Op::MmaWait},
              [](const Node& n) { return is_void(n) && takes(n, {}, is<Op::Register>) && has_number(n, 0); }),
  };
}

/// The open loops and branches of a program, with what each lists.
class Scopes {
 public:
  [[nodiscard]] bool lists(const Node& node) const {
    const auto found = listings_.find(node);
    return found != listings_.end() && found->second > 0;
  }
  /// Null outside every loop and branch.
  [[nodiscard]] const Node& opener() const { return open_.back().opener; }

  void open(const Node& opener) { open_.push_back({opener, listed_.size()}); }

  void close() {
    for (; listed_.size() > open_.back().first; listed_.pop_back()) --*listed_.back();
    open_.pop_back();
  }

  void add(const Node& node) { ++*listed_.emplace_back(&listings_[node]); }

 private:
  struct Scope {
    Node opener;
    std::size_t first = 0;
  };

  std::vector<Scope> open_{1};
  std::vector<int*> listed_;
  NodeMap<int> listings_;
};

bool is_declared(const Program& program, const Node& n) {
  const auto among = [&](const Nodes& nodes) { return std::ranges::find(nodes, n) != nodes.end(); };
  if (n.is(Op::Param)) return n.number() < std::ssize(program.buffers) && program.buffers[n.number()] == n;
  if (n.is(Op::Symbol)) return among(program.scalars);
  return !n.is(Op::View) || among(program.views);
}

bool closes(const Node& n, const Node& opener) {
  if (!opener) return false;
  return n.is(Op::End) ? opener == n[0] : opener.is(Op::If) || (opener.is(Op::Else) && n.is(Op::EndIf));
}

}  // namespace

const Spec& rules::untyped_program_spec() {
  return lasting([] {
    return Spec("program", refusals() + scalar_code_rules() + thread_rules() + background_rules() + fragment_rules()) +
           shared_spec();
  });
}

const Spec& program_spec() {
  return lasting([] {
    return Spec("program",
                {insist("a program has no untyped index, except a symbol that it casts", {}, has_no_untyped_index)}) +
           untyped_program_spec();
  });
}

void verify_program(const Program& program, std::string_view pass) {
  verify_list(program_spec(), program.instructions, pass);
  Scopes scopes;
  for (const Node& n : program.instructions) {
    const auto check = [&](bool holds, const char* rule) {
      if (!holds) throw VerificationFailed(n, program_spec().name(), rule, pass);
    };
    check(is_described(n) || std::ranges::all_of(n.sources(), [&](const Node& x) { return scopes.lists(x); }),
          "every source is listed earlier and in scope");
    check(is_declared(program, n), "the program declares its buffers, scalars and views");
    if (n.is(Op::Local)) {
      const auto& info = n.as<StorageInfo>();
      check(info.size <= (program.local_bytes - info.offset) / size_of(n.dtype()) / n.lanes(),
            "a Local lies within the block's memory");
    }
    if (n.is(Op::End) || n.is(Op::Else) || n.is(Op::EndIf)) {
      check(closes(n, scopes.opener()), "loops and branches nest");
      scopes.close();
    }
    if (n.is(Op::Range) || n.is(Op::If) || n.is(Op::Else)) scopes.open(n);
    if (!is_statement(n)) scopes.add(n);
  }
  if (scopes.opener()) {
    throw VerificationFailed(scopes.opener(), program_spec().name(), "every loop and branch is closed", pass);
  }
}

}  // namespace pellucid::ir

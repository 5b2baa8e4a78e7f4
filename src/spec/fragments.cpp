#include "spec/rules.h"

namespace pellucid::ir::rules {
namespace {

bool is_fragment(const Node& n) { return n.is(Op::Fragment) && argument<FragmentInfo>(n) != nullptr; }

bool is_in_registers(const Node& n) { return is_address_in(n, Op::Register); }
bool is_global(const Node& n) { return is_address_in(n, Op::Param); }
bool is_in_memory(const Node& n) { return (is_local_address(n) || is_global(n)) && n.lanes() == 1; }

/// Integers of one width keep their bits, whichever of the two has a sign.
bool moves_matrix(const Node& n) {
  const DType to = n[0].dtype();
  const DType from = n[1].dtype();
  const bool alike = to == from || (is_integer(to) && is_integer(from) && size_of(to) == size_of(from));
  return is_void(n) && alike && has_number(n, 0) && n.number() <= 1;
}

bool multiplies(const Node& n) {
  const auto* info = argument<MmaInfo>(n);
  if (info == nullptr || !is_void(n) || std::min({info->m, info->n, info->k}) < 1) return false;
  if (takes(n, {is_in_registers, is_in_registers, is_in_registers})) return true;
  const auto is = [&](std::size_t source, FragmentUse use, int rows, int columns) {
    const auto& fragment = n[source].as<FragmentInfo>();
    return fragment.use == use && fragment.rows == rows && fragment.columns == columns;
  };
  return takes(n, {is_fragment, is_fragment, is_fragment}) && is(0, FragmentUse::Accumulator, info->m, info->n) &&
         is(1, FragmentUse::A, info->m, info->k) && is(2, FragmentUse::B, info->k, info->n);
}

bool loads_matrices(const Node& n) {
  const auto* how = argument<Ints>(n);
  if (how == nullptr || how->size() != 2 || !is_void(n) || !takes(n, {is_in_registers, is_local_address})) return false;
  const std::int64_t count = how->front();
  return (count == 1 || count == 2 || count == 4) && n[0].dtype() == n[1].dtype() &&
         size_of(n[0].dtype()) * n[0].lanes() == 4 && (how->back() == 0 || size_of(n[0].dtype()) == 2);
}

}  // namespace

Rules fragment_rules() {
  return {
      require("a fragment has a shape and an element type", {Op::Fragment},
              [](const Node& n) {
                return is_fragment(n) && n.size() == 0 && is_element_type(n.dtype()) && n.lanes() == 1 &&
                       std::min(n.as<FragmentInfo>().rows, n.as<FragmentInfo>().columns) >= 1;
              }),
      require("a fragment is filled with a scalar of its type", {Op::FragmentFill},
              [](const Node& n) {
                return is_void(n) && takes(n, {is_fragment, is_scalar}) && n[0].dtype() == n[1].dtype();
              }),
      require("a fragment is loaded from memory of its type, at a pitch", {Op::FragmentLoad},
              [](const Node& n) { return takes(n, {is_fragment, is_in_memory, is_whole}) && moves_matrix(n); }),
      require("an accumulator is stored to memory of its type, at a pitch", {Op::FragmentStore},
              [](const Node& n) {
                return takes(n, {is_in_memory, is_fragment, is_whole}) && moves_matrix(n) &&
                       n[1].as<FragmentInfo>().use == FragmentUse::Accumulator;
              }),
      require("a subgroup multiplies registers, or fragments of its instruction's shape", {Op::FragmentMma},
              multiplies),
      require("1, 2 or 4 matrices are loaded into words, and only 16-bit ones transposed", {Op::LoadMatrices},
              loads_matrices),
      require("a background copy takes 4, 8 or 16 bytes from a param to Local memory", {Op::AsyncCopy},
              [](const Node& n) {
                return is_void(n) && takes(n, {is_local_address, is_global, is_condition}) &&
                       n[0].dtype() == n[1].dtype() && has_number(n, size_of(n[0].dtype())) &&
                       (n.number() == 4 || n.number() == 8 || n.number() == 16);
              }),
      require("a group of copies is closed, or awaited by a count", {Op::AsyncCommit, Op::AsyncWait},
              [](const Node& n) { return is_void(n) && n.size() == 0 && (n.is(Op::AsyncCommit) || has_number(n, 0)); }),
  };
}

}  // namespace pellucid::ir::rules

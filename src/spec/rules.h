#pragma once

#include <algorithm>
#include <vector>

#include "pellucid/spec/spec.h"

/// What the specs of the stages are written in. Every predicate here takes any node, however malformed.
namespace pellucid::ir::rules {

using Test = bool (*)(const Node&);
using Rules = std::vector<SpecRule>;

/// Decides on every node with one of the ops.
SpecRule require(std::string name, std::vector<Op> ops, Test holds);
/// Refuses the nodes with one of the ops, or with any op if none is given, that fail the test. Passes on the rest.
SpecRule insist(std::string name, std::vector<Op> ops, Test holds);

std::vector<Op> ops_between(Op first, Op last);

/// The rules that more than one stage has, apart from those that all have.
Rules movement_rules();
Rules tile_product_rules();
/// A subgroup's matrices and a thread's background copies.
Rules fragment_rules();
/// What the stages after the tensor stage refuse.
Rules scalar_code_rules();
/// What a kernel and a grid have in common.
Rules loop_nest_rules();
SpecRule no_vectors();
SpecRule view_rule();
/// program_spec(), except that it allows untyped indices.
const Spec& untyped_program_spec();

Rules operator+(Rules first, const Rules& second);

template <class T>
const T* argument(const Node& node) {
  return std::get_if<T>(&node.argument());
}

inline bool has_number(const Node& node, std::int64_t least) {
  return argument<std::int64_t>(node) != nullptr && node.number() >= least;
}

/// Whether the node has exactly one source for each test, which passes it.
bool takes(const Node& node, std::initializer_list<Test> tests);
/// Whether the first sources pass `tests`, and all the others pass `rest`.
bool takes(const Node& node, std::initializer_list<Test> tests, Test rest);

template <Op Wanted>
bool is(const Node& node) {
  return node.is(Wanted);
}

inline bool is_void(const Node& node) { return node.type() == Type(); }
inline bool is_element_type(DType dtype) { return dtype != DType::Index && dtype != DType::Void; }
bool is_statement(const Node& node);
/// An Index, an Element, or one Cast of an Index.
bool is_address(const Node& node);
bool is_address_in(const Node& node, Op storage);
inline bool is_local_address(const Node& node) { return is_address_in(node, Op::Local); }
/// Something that arithmetic can take: no address, storage or statement.
bool is_value(const Node& node);
inline bool is_scalar(const Node& node) { return is_value(node) && node.lanes() == 1 && node.rank() == 0; }
inline bool is_whole(const Node& node) { return is_scalar(node) && is_integer(node.dtype()); }
inline bool is_condition(const Node& node) { return is_scalar(node) && node.dtype() == DType::Bool; }
inline bool is_coordinates(const Node& node) { return node.is(Op::Tuple) && takes(node, {}, is_whole); }
/// A Tuple of index expressions, none of which is certainly negative.
bool is_shape(const Node& node);
bool is_reduction(const Node& node);

/// False if two extents certainly differ. Symbolic ones that are not the same node may be equal at the call.
bool may_be_equal(const Node& a, const Node& b);
/// The same for two shapes, along every axis but `except`.
bool may_be_equal(const Nodes& a, const Nodes& b, std::int64_t except = -1);

}  // namespace pellucid::ir::rules

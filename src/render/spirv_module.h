#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <set>
#include <spirv/unified1/spirv.hpp>
#include <string>
#include <vector>

namespace pellucid::render::spirv {

using Id = std::uint32_t;
using Words = std::vector<std::uint32_t>;

/// SPV_KHR_cooperative_matrix and SPV_KHR_bfloat16 by number, so that older headers give the same modules.
inline constexpr auto kOpTypeCooperativeMatrix = static_cast<spv::Op>(4456);
inline constexpr auto kOpCooperativeMatrixLoad = static_cast<spv::Op>(4457);
inline constexpr auto kOpCooperativeMatrixStore = static_cast<spv::Op>(4458);
inline constexpr auto kOpCooperativeMatrixMulAdd = static_cast<spv::Op>(4459);
inline constexpr auto kCapabilityCooperativeMatrix = static_cast<spv::Capability>(6022);
inline constexpr auto kCapabilityBFloat16Type = static_cast<spv::Capability>(5116);
inline constexpr auto kCapabilityBFloat16Matrix = static_cast<spv::Capability>(5118);

/// A SPIR-V 1.6 module with one compute entry point, in the making. Types and constants are interned.
class Module {
 public:
  Module();

  void require(spv::Capability capability, const std::string& extension = {});
  void execution_mode(spv::ExecutionMode mode, const Words& operands);
  void decorate(Id target, spv::Decoration decoration, const Words& operands = {});

  Id type(spv::Op op, Words operands = {});
  Id bool_type() { return type(spv::OpTypeBool); }
  /// Both require the capability of their width.
  Id integer_type(int bits, bool is_signed = false);
  Id float_type(int bits);
  /// The scalar itself for one lane.
  Id vector_type(Id scalar, int lanes);
  Id pointer_type(spv::StorageClass storage, Id pointee) { return type(spv::OpTypePointer, {storage, pointee}); }
  /// A Block of members that lie `step` bytes apart.
  Id block_type(const Words& members, std::uint32_t step);
  /// A Block that holds one array. Its length is open where `length` is 0.
  Id array_block_type(Id element, std::uint32_t stride, std::uint32_t length);

  Id constant(Id type, const Words& bits);
  Id word(std::int64_t value) { return constant(integer_type(32), {static_cast<std::uint32_t>(value)}); }
  Id truth(bool value);

  /// A variable of the function, or with any other storage class, of the module.
  Id variable(spv::StorageClass storage, Id pointee);

  Id value(spv::Op op, Id type, Words operands);
  /// An instruction of GLSL.std.450.
  Id extended(std::uint32_t instruction, Id type, Words operands);
  void effect(spv::Op op, const Words& operands = {});

  void open_if(Id condition);
  void open_else();
  void close_if();
  /// `compute()` where the condition holds, and `otherwise` where it does not.
  Id conditional(Id condition, Id type, const std::function<Id()>& compute, Id otherwise);
  /// A loop that runs while `condition()` holds.
  void open_loop(const std::function<Id()>& condition, spv::LoopControlMask control = spv::LoopControlMaskNone);
  void close_loop();

  /// The words of the module as bytes, in the host's order.
  std::string finish(const std::string& entry_name);

 private:
  struct Construct {
    Id header = 0;
    Id pending = 0;  ///< The else or continue block, until it is begun.
    Id merge = 0;
  };

  Id declare(spv::Op op, Words operands, bool typed);
  void begin_block(Id label);

  Id next_ = 1;
  Id glsl_;
  Id entry_;
  Id block_;
  Id first_block_;
  std::set<spv::Capability> capabilities_;
  std::set<std::string> extensions_;
  std::map<Words, Id> declared_;
  std::vector<Construct> open_;
  Words interface_;
  Words modes_;
  Words decorations_;
  Words declarations_;
  Words variables_;
  Words code_;
};

}  // namespace pellucid::render::spirv

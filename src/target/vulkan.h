#pragma once

#include <string_view>

#include "pellucid/target/target.h"

namespace pellucid {

/// What a SPIR-V target may list in Target::features. Kernels are right without any of them, except as noted.
namespace spirv_feature {

/// Memory may be accessed in that width. Otherwise such a store is two atomics on the word around it.
inline constexpr std::string_view kInt8 = "int8";
inline constexpr std::string_view kInt16 = "int16";
/// The hardware widens float16 as IEEE 754 says.
inline constexpr std::string_view kFloat16 = "float16";
/// Local memory may be accessed in any width. Otherwise it is an array of words.
inline constexpr std::string_view kLocalViews = "local_views";
/// Quotients and square roots are correctly rounded as they are.
inline constexpr std::string_view kExactDivision = "exact_division";
/// Unrolling a short loop is worth the time that the driver takes to compile it.
inline constexpr std::string_view kUnrolling = "unrolling";

/// Each of these is followed by a float's width, as in "subnormals32". Without one, the driver does as it pleases.
inline constexpr std::string_view kSpecialValues = "special_values";
inline constexpr std::string_view kSubnormals = "subnormals";
inline constexpr std::string_view kNearestEven = "nearest_even";

}  // namespace spirv_feature

inline constexpr std::string_view kCooperativeMatrix = "cooperative_matrix";

/// The limits that every Vulkan 1.3 device has, and no optional feature.
Target minimum_vulkan_target();

/// A typical desktop GPU.
Target typical_vulkan_target();

/// Adds a row of KHR_cooperative_matrix in its place among the others, whatever the order of the calls.
void add_cooperative_matrix(Target& target, int m, int n, int k, DType a, DType b, DType accumulator);

}  // namespace pellucid

#pragma once

#include <string>
#include <vector>

#include "pellucid/runtime/explain.h"

/// What the reports of explain(), verify() and tune() say in the same words.
namespace pellucid::wording {

using Row = std::vector<std::string>;

std::string time(double seconds);
std::string bytes(double count);
std::string summary(const Explanation& explanation);
std::string switch_value(const Switch& entry);

/// The numbers of the kernels, slowest first.
std::vector<std::size_t> slowest_first(const Explanation& explanation);

/// The table of kernels. Its first kNumberColumns hold figures, and the next the kernel's name.
inline constexpr std::size_t kNumberColumns = 4;
Row kernel_heading();
Row kernel_row(const KernelReport& kernel, double total_seconds);

/// The decisions, where one that several kernels share is listed once.
std::vector<Decision> merged_decisions(const Explanation& explanation);

/// Aligns the first `right` columns to the right, and the rest to the left.
std::string table(const std::vector<Row>& rows, std::size_t right);

/// With its control characters as spaces, since a name from a model must not steer a terminal or break a line.
std::string printable(std::string text);

}  // namespace pellucid::wording

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/error.h"

namespace pellucid {

/// One launch, held against the oracle's value for the tensor-stage ops that it stands for.
struct KernelCheck {
  enum class Status : std::uint8_t {
    Right,
    Wrong,
    Unchecked,  ///< Nothing is wrong, but most of the error radii are too wide to mean anything.
  };

  std::string kernel;
  std::vector<std::string> ops;
  /// The user's ops that were fused into it, each with its module path. Known for what `jit` or `verify` captured.
  std::vector<std::string> origins;
  Status status = Status::Right;
  /// "exact" if equal values were demanded, else "bounded". " + integers" follows if the kernel also ran on small
  /// integers, whose sums are exact in any order.
  std::string mode;

  std::int64_t elements = 0;  ///< That the launch computed.
  std::int64_t compared = 0;
  std::int64_t unchecked = 0;  ///< Of those compared, the ones whose radius is too wide.
  double error = 0;  ///< With `bound`, of the element that comes closest to its bound or lies farthest past it.
  double bound = 0;
  std::string detail;  ///< Of a wrong kernel: that element, its value and the oracle's.

  bool makes_nan = false;  ///< It wrote a NaN, and read no buffer that holds one.
};

std::string_view name_of(KernelCheck::Status status);

struct VerifyReport {
  std::vector<KernelCheck> kernels;  ///< In the order of their launches.

  /// Null if there is none.
  [[nodiscard]] const KernelCheck* first_wrong() const;
  [[nodiscard]] const KernelCheck* first_nan() const;
  /// No kernel is wrong. A NaN that the oracle gives too is a right result.
  [[nodiscard]] bool ok() const { return first_wrong() == nullptr; }
};

struct VerifyOptions {
  /// About how many multiply-adds the oracle may spend on one output. A larger output is sampled.
  double budget = 4e6;
};

/// Calls `work` once, and checks each kernel that this thread launches meanwhile, on its real inputs.
VerifyReport verify(const std::function<void()>& work, const VerifyOptions& options = {});

/// A table with a row for each distinct kernel, and the first that is wrong or makes a NaN.
std::string to_text(const VerifyReport& report);

class NanError : public ValueError {
 public:
  using ValueError::ValueError;
};

/// While one exists, a kernel of its thread that makes a NaN throws NanError, before any later kernel is launched.
class CheckNans {
 public:
  CheckNans();
  ~CheckNans();
  CheckNans(const CheckNans&) = delete;
  CheckNans& operator=(const CheckNans&) = delete;
};

}  // namespace pellucid

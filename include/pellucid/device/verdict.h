#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/dtype.h"
#include "pellucid/target/matrix.h"

namespace pellucid {

/// Whether a device has a capability, and how that is known.
struct Verdict {
  enum class Status : std::uint8_t {
    Available,
    Unavailable,
    Unknown,  ///< A probe could not be made.
  };
  enum class Kind : std::uint8_t {
    Structural,
    DeviceOptional,
    HostToolchain,
    ToolchainSemantics,
    Policy,
    FlagLegality
  };
  enum class Evidence : std::uint8_t { Measured, Quoted, ByConstruction };

  Status status = Status::Unknown;
  std::string capability;
  Kind kind = Kind::Structural;
  std::string reason;
  Evidence evidence = Evidence::ByConstruction;
  std::string remedy;

  [[nodiscard]] bool permits() const { return status == Status::Available; }
};

/// In snake case, such as "device_optional".
std::string_view name_of(Verdict::Status status);
std::string_view name_of(Verdict::Kind kind);
std::string_view name_of(Verdict::Evidence evidence);

/// The one wording of a refusal: "CUDA cannot run kernel k: it needs float64 (...). Remedy."
std::string refusal_message(const Verdict& verdict, std::string_view device, std::string_view kernel);

/// The names that feature_verdict() takes.
std::vector<std::string> feature_names();

/// One matrix instruction: result[m, n] = a[m, k] b[k, n] + c[m, n].
struct MatrixConfig {
  int m = 0;
  int n = 0;
  int k = 0;
  DType a = DType::Float32;
  DType b = DType::Float32;
  DType c = DType::Float32;
  DType result = DType::Float32;
  bool saturate = false;
  MatrixScope scope = MatrixScope::Group;

  bool operator==(const MatrixConfig&) const = default;
};

std::string describe(const MatrixConfig& config);

}  // namespace pellucid

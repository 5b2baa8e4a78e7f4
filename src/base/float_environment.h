#pragma once

#include <cfenv>

namespace pellucid {

/// While one exists, its thread rounds to nearest, keeps subnormals and traps nothing, whatever the host chose.
/// Threads that it starts inherit that.
class StandardFloats {
 public:
#ifdef __x86_64__
  StandardFloats() : saved_(__builtin_ia32_stmxcsr()) {
    if (unusual()) __builtin_ia32_ldmxcsr(kStandard);
  }
  ~StandardFloats() {
    if (unusual()) __builtin_ia32_ldmxcsr(saved_);
  }
#else
  StandardFloats() {
    std::fegetenv(&saved_);
    std::fesetenv(FE_DFL_ENV);
  }
  ~StandardFloats() { std::fesetenv(&saved_); }
#endif
  StandardFloats(const StandardFloats&) = delete;
  StandardFloats& operator=(const StandardFloats&) = delete;

 private:
#ifdef __x86_64__
  static constexpr unsigned kStandard = 0x1f80;
  static constexpr unsigned kStatusFlags = 0x3f;
  [[nodiscard]] bool unusual() const { return (saved_ & ~kStatusFlags) != kStandard; }

  unsigned saved_;
#else
  std::fenv_t saved_{};
#endif
};

}  // namespace pellucid

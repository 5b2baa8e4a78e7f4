#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

#include "pellucid/base/decision.h"

namespace pellucid {

/// Hands a decision to the window, if one is open, and to standard error, if PELLUCID_LOG is on. Any thread may call
/// it.
void publish(const Decision& decision) noexcept;

/// Starts a fresh window, which drops its oldest entry when it is full.
void record_decisions(std::size_t capacity = 256);

/// The window, oldest first.
std::vector<Decision> decisions();

/// How many were published since recording began, the dropped ones too.
std::uint64_t decisions_published();

/// Frees the window.
void stop_recording_decisions();

/// Collects what its own thread publishes while it exists, whether or not a window is open.
class DecisionCollector {
 public:
  DecisionCollector();
  ~DecisionCollector();
  DecisionCollector(const DecisionCollector&) = delete;
  DecisionCollector& operator=(const DecisionCollector&) = delete;

  std::vector<Decision> collected;

 private:
  DecisionCollector* outer_;
};

/// Every fact of a decision on one line, as the log shows it.
std::string describe(const Decision& decision);

}  // namespace pellucid

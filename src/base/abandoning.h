#pragma once

#include <atomic>

namespace pellucid {

/// While it exists, this thread works for another one, which sets the flag when it is interrupted.
class WorkingFor {
 public:
  explicit WorkingFor(const std::atomic<bool>& flag);
  ~WorkingFor();
  WorkingFor(const WorkingFor&) = delete;
  WorkingFor& operator=(const WorkingFor&) = delete;

 private:
  const std::atomic<bool>* outer_;
};

/// Whether this thread's flag can ever be set, and whether it is.
bool may_be_abandoned();
bool is_abandoned();

}  // namespace pellucid

#pragma once

#include <Python.h>

/// Python's lock. An interpreter that is exiting ends a daemon thread when it asks for the lock, by unwinding its
/// stack, and with C++ frames on that stack the process would abort. These stop the thread where it is instead.
namespace pellucid::python {

bool holds_gil();

/// For a scope that holds the lock and runs Python code.
class StaysAtExit {
 public:
  StaysAtExit() = default;
  ~StaysAtExit();
  StaysAtExit(const StaysAtExit&) = delete;
  StaysAtExit& operator=(const StaysAtExit&) = delete;
};

auto call_python(const auto& function, const auto&... arguments) {
  const StaysAtExit stays;
  return function(arguments...);
}

class ReleaseGil {
 public:
  ReleaseGil() : state_(PyEval_SaveThread()) {}
  ~ReleaseGil();
  ReleaseGil(const ReleaseGil&) = delete;
  ReleaseGil& operator=(const ReleaseGil&) = delete;

 private:
  PyThreadState* state_;
};

class AcquireGil {
 public:
  AcquireGil();
  ~AcquireGil();
  AcquireGil(const AcquireGil&) = delete;
  AcquireGil& operator=(const AcquireGil&) = delete;

 private:
  PyGILState_STATE state_;
};

}  // namespace pellucid::python

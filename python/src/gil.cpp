#include "gil.h"

#include <unistd.h>

#include <tuple>

namespace pellucid::python {
namespace {

// Not inlined, since unwinding runs no destructor in a function that may not throw.
[[gnu::noinline]] void restore(PyThreadState* state) {
  const StaysAtExit stays;
  PyEval_RestoreThread(state);
}

[[gnu::noinline]] PyGILState_STATE ensure() {
  const StaysAtExit stays;
  // Past the start of the exit, the thread's state may be gone, and asking for another would crash.
  if (Py_IsInitialized() == 0 && PyGILState_GetThisThreadState() == nullptr) return PyGILState_UNLOCKED;
  return PyGILState_Ensure();
}

}  // namespace

// PyGILState_Check() says yes to every thread once there has been a subinterpreter.
bool holds_gil() {
  const PyThreadState* running = _PyThreadState_UncheckedGet();
  return running != nullptr && running == PyGILState_GetThisThreadState();
}

StaysAtExit::~StaysAtExit() {
  while (Py_IsInitialized() == 0 && !holds_gil()) pause();
}

ReleaseGil::~ReleaseGil() { restore(state_); }

AcquireGil::AcquireGil() : state_(ensure()) {}

AcquireGil::~AcquireGil() {
  std::ignore = StaysAtExit();
  PyGILState_Release(state_);
}

}  // namespace pellucid::python

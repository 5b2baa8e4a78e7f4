#pragma once

#include <functional>

/// Lets a program abandon long work, as Python does on Ctrl-C.
namespace pellucid {

/// `check` is called often, on the thread that asked for the work: while it compiles or downloads, and between the
/// launches of a call until that first writes one of its inputs. What it throws reaches the caller, and no tensor has
/// changed. It must be quick and must not use Pellucid. Null turns it off.
void set_interrupt_check(void (*check)());

/// Calls that check. On a thread of run_in_parallel(), it throws once the caller's check has.
void check_interrupt();

/// For a host with a lock of its own, as Python has. A thread that must wait until another has finished with a tensor
/// does so through `around`, which lets go of that lock, calls `wait`, and takes the lock back. Null turns it off.
void set_wait_wrapper(void (*around)(const std::function<void()>& wait));

/// Calls `wait`, through that wrapper if there is one.
void wait_as_guest(const std::function<void()>& wait);

}  // namespace pellucid

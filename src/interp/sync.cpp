#include <algorithm>

#include "base/fail.h"
#include "interp/handlers.h"
#include "interp/machine.h"

namespace pellucid::interp {
namespace {

using Kind = Fault::Kind;

/// How many threads share this one's subgroup. The block's last may be short.
int subgroup_size(const Machine& machine, const Thread& thread) {
  const int width = machine.target.subgroup;
  return std::min(width, machine.block_threads - thread.number / width * width);
}

Meeting& subgroup_of(const Machine& machine, const Thread& thread) {
  return thread.block->subgroups[thread.number / machine.target.subgroup];
}

/// A barrier that orders memory.
void pass_barrier(Machine& machine, Meeting& meeting, Thread& thread, const Step& step, int expected,
                  bool at_one_step) {
  thread.publish(meeting.clock);
  if (machine.gather(meeting, thread, step, expected, at_one_step)) Machine::dismiss(meeting);
}

Meeting& team_of(const Machine& machine, const Thread& thread, const Step& step) {
  const std::int64_t id = thread.integer(step.sources[0]);
  const std::int64_t count = step.node.number();
  if (id < 1 || id >= std::ssize(thread.block->teams) || count % machine.target.subgroup != 0) {
    machine.fault(
        Kind::Illegal, thread, step,
        fmt::format("barrier {} for {} threads: ids run from 1 to 15, and teams are whole subgroups", id, count));
  }
  return thread.block->teams.at(id);
}

std::int64_t signal_byte(const Machine& machine, const Thread& thread, const Step& step, const Source& address) {
  const Declared& array = machine.array(address);
  const std::int64_t at = thread.integer(address);
  if (at < 0 || at >= array.size) {
    machine.fault(Kind::OutOfBounds, thread, step, fmt::format("signal {} of {}", at, array.size));
  }
  return array.start + 8 * at;
}

void arrive(Machine& machine, Thread& thread, const Step& step, Signal& signal) {
  if (signal.missing_arrivals-- == 0) {
    machine.fault(Kind::Illegal, thread, step, fmt::format("a phase of {} arrivals gets one more", signal.arrivals));
  }
  thread.publish(signal.arrived);
  Machine::settle(signal);
}

}  // namespace

bool Machine::gather(Meeting& meeting, Thread& thread, const Step& step, int expected, bool at_one_step) const {
  if (meeting.waiting.empty() && meeting.passed.empty()) {
    meeting.expected = expected;
    meeting.first = access(thread, step).stamp;
  }
  if (expected != meeting.expected || (at_one_step && position(step) != meeting.first.step)) {
    fault(Kind::Illegal, thread, step,
          fmt::format("it must meet the same threads at the same instruction as {}", describe(meeting.first)));
  }
  if (std::ranges::find(meeting.passed, &thread) != meeting.passed.end()) {
    fault(Kind::Illegal, thread, step, "the thread reaches this barrier again before the others have come");
  }
  if (step.node.is(ir::Op::TeamArrive)) {
    meeting.passed.push_back(&thread);
  } else {
    meeting.waiting.push_back(&thread);
    thread.state = Thread::State::Waiting;
  }
  return std::ssize(meeting.waiting) + std::ssize(meeting.passed) == expected;
}

void Machine::dismiss(Meeting& meeting) {
  for (Thread* thread : meeting.waiting) {
    thread->clock.join(meeting.clock);
    thread->state = Thread::State::Running;
  }
  meeting = {};
}

Signal& Machine::signal(const Thread& thread, const Step& step, const Source& address, Block& block) {
  const std::int64_t byte = signal_byte(*this, thread, step, address);
  const Stamp& init = block.local.last_write(byte);
  if (init.time == 0 || !code.steps[init.step].node.is(ir::Op::SignalInit)) {
    fault(Kind::Unwritten, thread, step, "the signal has not been initialised, or has been overwritten");
  }
  if (!access(thread, step).follows(init)) {
    fault(Kind::Race, thread, step, fmt::format("nothing orders this use of a signal after {}", describe(init)));
  }
  return block.signals.at(byte);
}

void Machine::settle(Signal& signal) {
  if (signal.missing_arrivals != 0 || signal.missing_bytes != 0) return;
  signal.missing_arrivals = signal.arrivals;
  signal.completed = signal.arrived;
  signal.completed.advance(signal.agent, ++signal.phase);
  for (Thread* thread : std::exchange(signal.waiting, {})) {
    thread->clock.join(signal.completed);
    thread->state = Thread::State::Running;
  }
}

void exchange_lanes(Machine& machine, Thread& thread, const Step& step) {
  Meeting& meeting = subgroup_of(machine, thread);
  const int size = subgroup_size(machine, thread);
  if (!machine.gather(meeting, thread, step, size, true)) return;
  Thread* first = &thread - thread.number % machine.target.subgroup;
  for (int i = 0; i < size; ++i) {
    const std::int64_t other = i ^ step.node.number();
    if (other < 0 || other >= size) {
      machine.fault(Kind::Illegal, first[i], step, fmt::format("its subgroup has no lane {}", other));
    }
    for (int lane = 0; lane < step.lanes; ++lane) {
      first[i].slots[step.result + lane] = first[other].lane(step.sources[0], lane);
    }
  }
  Machine::dismiss(meeting);
}

void from_lane(Machine& machine, Thread& thread, const Step& step) {
  Meeting& meeting = subgroup_of(machine, thread);
  const int size = subgroup_size(machine, thread);
  if (!machine.gather(meeting, thread, step, size, true)) return;
  Thread* first = &thread - thread.number % machine.target.subgroup;
  for (int i = 0; i < size; ++i) {
    const Value lane = first[i].lane(step.sources[1], 0);
    if (lane.integer() < 0 || lane.integer() >= size)
      machine.fault(Kind::Illegal, first[i], step, fmt::format("its subgroup has no lane {}", lane.integer()));
    Value& result = first[i].slots[step.result] = first[lane.integer()].lane(step.sources[0], 0);
    if (lane.radius != 0) result.radius = kUnknown;
  }
  Machine::dismiss(meeting);
}

void barrier(Machine& machine, Thread& thread, const Step& step) {
  const ir::Scope scope = step.node.as<ir::Scope>();
  if (scope == ir::Scope::Subgroup) {
    pass_barrier(machine, subgroup_of(machine, thread), thread, step, subgroup_size(machine, thread), true);
  } else if (scope == ir::Scope::Block) {
    pass_barrier(machine, thread.block->teams[0], thread, step, machine.block_threads, true);
  } else {
    pass_barrier(machine, machine.cluster_meeting, thread, step, static_cast<int>(machine.threads.size()), false);
  }
}

void team_barrier(Machine& machine, Thread& thread, const Step& step) {
  pass_barrier(machine, team_of(machine, thread, step), thread, step, static_cast<int>(step.node.number()), false);
}

void proxy_fence(Machine& machine, Thread& thread, const Step&) {
  if (thread.fence_agent == kNoAgent) thread.fence_agent = machine.agents++;
  thread.clock.advance(thread.fence_agent, thread.time++);
}

void signal_init(Machine& machine, Thread& thread, const Step& step) {
  const Source& address = step.sources[0];
  const std::int64_t byte = signal_byte(machine, thread, step, address);
  // A value that no other thread writes, so that two threads that initialise one signal race.
  const Value mark{ir::Scalar::of(std::int64_t{~thread.agent})};
  machine.write(thread, machine.access(thread, step), machine.array(address), *thread.block, thread.integer(address),
                mark);
  thread.block->signals[byte] = {machine.agents++, step.node.number(), step.node.number()};
}

void signal_arrive(Machine& machine, Thread& thread, const Step& step) {
  Block* block = thread.block;
  if (step.sources.size() == 2) {
    const std::int64_t rank = thread.integer(step.sources[1]);
    if (rank < 0 || rank >= std::ssize(machine.blocks)) {
      machine.fault(Kind::OutOfBounds, thread, step, fmt::format("the cluster has no block {}", rank));
    }
    block = &machine.blocks[rank];
  }
  if (block != thread.block) block->must_outlive[thread.agent] = machine.access(thread, step).stamp;
  arrive(machine, thread, step, machine.signal(thread, step, step.sources[0], *block));
}

void signal_expect(Machine& machine, Thread& thread, const Step& step) {
  Signal& signal = machine.signal(thread, step, step.sources[0], *thread.block);
  signal.missing_bytes += step.node.number();
  arrive(machine, thread, step, signal);
}

void signal_wait(Machine& machine, Thread& thread, const Step& step) {
  Signal& signal = machine.signal(thread, step, step.sources[0], *thread.block);
  const std::int64_t parity = thread.integer(step.sources[1]);
  if (parity != 0 && parity != 1) machine.fault(Kind::Illegal, thread, step, fmt::format("{} is no parity", parity));
  if (signal.phase % 2 != parity) return thread.clock.join(signal.completed);
  thread.state = Thread::State::Waiting;
  signal.waiting.push_back(&thread);
}

}  // namespace pellucid::interp

#pragma once

#include "collectives/communicator.h"

namespace pellucid::collectives {

/// All the processes of a job. They ask for the same collectives in the same order, and one that does not gets all of
/// them an error.
class World : public Communicator {
 public:
  [[nodiscard]] virtual int rank() const = 0;
  [[nodiscard]] virtual int size() const = 0;
  [[nodiscard]] virtual int local_rank() const = 0;
  /// Whether no launcher started the process and no transport was asked for, so that a collective may be left out.
  [[nodiscard]] virtual bool is_alone() const = 0;
  virtual void barrier() = 0;
};

/// The first call joins the job, and returns when all processes have made it.
World& world();

}  // namespace pellucid::collectives

#pragma once

#include <optional>
#include <span>
#include <string>

#include "collectives/communicator.h"

namespace pellucid::collectives {

/// An MPI library that was opened at run time, with the binary interface of Open MPI or of MPICH. One thread calls it
/// at a time. Its functions throw DeviceError.
class Mpi {
 public:
  /// The library that the program has initialised itself, else the one that fits the launcher which started the
  /// process. Nothing if there is neither.
  static std::optional<Mpi> open();

  [[nodiscard]] bool is_initialised() const { return flag("MPI_Initialized"); }
  [[nodiscard]] bool is_finalised() const { return flag("MPI_Finalized"); }
  /// Whether the initialised library may be called from any thread.
  [[nodiscard]] bool allows_threads() const;

  /// Initialises the library if nobody has, and makes a communicator of our own. All processes call it.
  void join();
  void finalise() const;

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] int local_rank() const { return local_rank_; }

  /// `count` is the number of the operand's elements. Both addresses are the host's.
  void run(const Collective& collective, DType dtype, std::int64_t count, const void* operand, void* result) const;
  /// An all-gather that sleeps while it waits for the others, where MPI's own would spin.
  void meet(std::span<const std::int64_t> own, std::span<std::int64_t> all) const;

  /// A handle is the address of an object in Open MPI, and a number in MPICH.
  union Handle {
    void* address;
    int number;
  };

 private:
  explicit Mpi(void* library);

  template <class... Arguments>
  void call(const char* name, Arguments... arguments) const;
  [[nodiscard]] void* symbol(const char* name) const;
  [[nodiscard]] bool flag(const char* name) const;
  [[nodiscard]] Handle predefined(const char* open_mpi, int mpich) const;
  [[nodiscard]] Handle type_of(DType dtype) const;
  [[nodiscard]] Handle op_of(ir::Op op) const;

  void* library_;
  bool open_mpi_;
  Handle communicator_{};
  int rank_ = 0;
  int size_ = 1;
  int local_rank_ = 0;
};

}  // namespace pellucid::collectives

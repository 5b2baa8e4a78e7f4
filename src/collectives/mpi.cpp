#include "collectives/mpi.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <climits>
#include <cstring>
#include <thread>

#include "base/fail.h"
#include "base/join.h"
#include "base/libraries.h"
#include "base/posix.h"
#include "pellucid/base/switches.h"

namespace pellucid::collectives {
namespace {

using ir::Op;
using Names = std::vector<std::string>;

constexpr int kThreadSerialized = 2;
constexpr std::size_t kLongestText = 8192;
// Open MPI's plug-ins look for the library's symbols in the process.
constexpr int kFlags = RTLD_NOW | RTLD_GLOBAL;

struct Launcher {
  std::optional<std::int64_t> processes;
  Names libraries;
};

Names all_libraries() { return {"libmpi.so.40", "libmpi.so.12", "libmpich.so.12"}; }

std::optional<Launcher> find_launcher() {
  const Names all = all_libraries();
  const auto count = [](const char* name) { return integer_switch(name, 1, INT_MAX); };
  if (const auto processes = count("OMPI_COMM_WORLD_SIZE")) return Launcher{processes, {all.front()}};
  if (const auto processes = count("PMI_SIZE")) return Launcher{processes, {all.rbegin(), all.rend()}};
  // Slurm starts every step in this way, so one task alone is no sign that MPI is wanted.
  if (const auto processes = count("SLURM_STEP_NUM_TASKS"))
    return processes > 1 ? std::optional(Launcher{processes, all}) : std::nullopt;
  return text_switch("PMIX_RANK") ? std::optional(Launcher{std::nullopt, all}) : std::nullopt;
}

void* library_for(const Launcher& launcher) {
  if (const auto named = text_switch("PELLUCID_MPI")) {
    if (void* library = dlopen(named->c_str(), kFlags)) return library;
    fail<DeviceError>("PELLUCID_MPI={}: {}", *named, dlerror());
  }
  for (const std::string& name : launcher.libraries) {
    // A library must come from the launcher's own installation, which the loader may not search first.
    if (const auto program = posix::find_program("mpiexec")) {
      const std::string beside = fmt::format("{}/../lib/{}", program->substr(0, program->rfind('/')), name);
      if (void* library = dlopen(beside.c_str(), kFlags)) return library;
    }
    if (void* library = open_library(name, environment_folders(), kFlags)) return library;
  }
  fail<DeviceError>(
      "this process is part of an MPI job, but no MPI library was found ({}). Set PELLUCID_MPI to its path.",
      joined(launcher.libraries));
}

template <class Native, class T>
auto native(T argument) {
  if constexpr (!std::is_same_v<T, Mpi::Handle>) {
    return argument;
  } else if constexpr (std::is_same_v<Native, int>) {
    return argument.number;
  } else {
    return argument.address;
  }
}

template <class... Arguments>
int call_function(void* function, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

int checked_count(std::int64_t count) {
  if (count > INT_MAX) fail<ValueError>("MPI gathers and scatters pieces of fewer than 2^31 elements, not {}", count);
  return static_cast<int>(count);
}

/// Whatever is only moved goes as unsigned integers, since MPI has no 16-bit floats.
DType bits_of(DType dtype) {
  const int bytes = size_of(dtype);
  return bytes == 1 ? DType::UInt8 : bytes == 2 ? DType::UInt16 : bytes == 4 ? DType::UInt32 : DType::UInt64;
}

}  // namespace

Mpi::Mpi(void* library) : library_(library), open_mpi_(dlsym(library, "ompi_mpi_comm_world") != nullptr) {}

std::optional<Mpi> Mpi::open() {
  for (const std::string& name : all_libraries()) {
    void* loaded = dlopen(name.c_str(), RTLD_NOW | RTLD_NOLOAD);
    if (loaded != nullptr && Mpi(loaded).is_initialised()) return Mpi(loaded);
  }
  const std::optional<Launcher> launcher = find_launcher();
  return launcher ? std::optional(Mpi(library_for(*launcher))) : std::nullopt;
}

void* Mpi::symbol(const char* name) const {
  if (void* found = dlsym(library_, name)) return found;
  fail<DeviceError>("the MPI library lacks {}. Set PELLUCID_MPI to the path of Open MPI's or MPICH's.", name);
}

template <class... Arguments>
void Mpi::call(const char* name, Arguments... arguments) const {
  const int status = open_mpi_ ? call_function(symbol(name), native<void*>(arguments)...)
                               : call_function(symbol(name), native<int>(arguments)...);
  if (status == 0) return;
  std::array<char, kLongestText> words{};
  int length = 0;
  call_function(symbol("MPI_Error_string"), status, words.data(), &length);
  fail<DeviceError>("{} failed on rank {}: {}", name, rank_, words.data());
}

bool Mpi::flag(const char* name) const {
  int value = 0;
  call(name, &value);
  return value != 0;
}

bool Mpi::allows_threads() const {
  int level = 0;
  call("MPI_Query_thread", &level);
  return level >= kThreadSerialized;
}

Mpi::Handle Mpi::predefined(const char* open_mpi, int mpich) const {
  return open_mpi_ ? Handle{.address = symbol(open_mpi)} : Handle{.number = mpich};
}

Mpi::Handle Mpi::type_of(DType dtype) const {
  switch (dtype) {
    case DType::Int32: return predefined("ompi_mpi_int32_t", 0x4c000439);
    case DType::Int64: return predefined("ompi_mpi_int64_t", 0x4c00083a);
    case DType::UInt8: return predefined("ompi_mpi_uint8_t", 0x4c00013b);
    case DType::UInt16: return predefined("ompi_mpi_uint16_t", 0x4c00023c);
    case DType::UInt32: return predefined("ompi_mpi_uint32_t", 0x4c00043d);
    case DType::UInt64: return predefined("ompi_mpi_uint64_t", 0x4c00083e);
    case DType::Float32: return predefined("ompi_mpi_float", 0x4c00040a);
    case DType::Float64: return predefined("ompi_mpi_double", 0x4c00080b);
    default: fail<TypeError>("MPI does not combine {}", name_of(dtype));
  }
}

Mpi::Handle Mpi::op_of(Op op) const {
  if (op == Op::Max) return predefined("ompi_mpi_op_max", 0x58000001);
  if (op == Op::Min) return predefined("ompi_mpi_op_min", 0x58000002);
  return op == Op::Add ? predefined("ompi_mpi_op_sum", 0x58000003) : predefined("ompi_mpi_op_prod", 0x58000004);
}

void Mpi::join() {
  std::array<char, kLongestText> text{};
  int length = 0;
  call("MPI_Get_library_version", text.data(), &length);
  const std::string_view version = text.data();
  const auto mentions = [&](const char* name) { return version.find(name) != std::string_view::npos; };
  if (!open_mpi_ && std::ranges::none_of(std::array{"MPICH", "MVAPICH", "Intel"}, mentions)) {
    fail<DeviceError>("the MPI library has the interface of neither Open MPI nor MPICH: {}",
                      version.substr(0, version.find('\n')));
  }
  if (is_finalised()) fail<DeviceError>("MPI has been finalised, and cannot start again");
  const bool ours = !is_initialised();
  int level = 0;
  if (ours) call("MPI_Init_thread", nullptr, nullptr, kThreadSerialized, &level);

  call("MPI_Comm_dup", predefined("ompi_mpi_comm_world", 0x44000000), &communicator_);
  call("MPI_Comm_set_errhandler", communicator_, predefined("ompi_mpi_errors_return", 0x54000001));
  call("MPI_Comm_rank", communicator_, &rank_);
  call("MPI_Comm_size", communicator_, &size_);
  // A library that does not understand the launcher makes each process a job of its own, and says nothing.
  if (const auto launcher = ours ? find_launcher() : std::nullopt;
      launcher && launcher->processes.value_or(size_) != size_) {
    fail<DeviceError>(
        "the launcher started {} processes, but the MPI library sees {}. Set PELLUCID_MPI to the launcher's own "
        "library.",
        *launcher->processes, size_);
  }
  Handle machine{};
  const int shared_memory = open_mpi_ ? 0 : 1;
  call("MPI_Comm_split_type", communicator_, shared_memory, rank_, predefined("ompi_mpi_info_null", 0x1c000000),
       &machine);
  call("MPI_Comm_rank", machine, &local_rank_);
  call("MPI_Comm_free", &machine);
}

void Mpi::finalise() const { call("MPI_Finalize"); }

void Mpi::run(const Collective& collective, DType dtype, std::int64_t count, const void* operand, void* result) const {
  const Handle type = type_of(collective.combines() ? dtype : bits_of(dtype));
  if (collective.kind == Op::AllGather)
    return call("MPI_Allgather", operand, checked_count(count), type, result, checked_count(count), type,
                communicator_);
  if (collective.kind == Op::ReduceScatter) {
    return call("MPI_Reduce_scatter_block", operand, result, checked_count(count / size_), type,
                op_of(collective.combine), communicator_);
  }
  constexpr std::int64_t kMostElements = 1 << 28;
  for (std::int64_t done = 0; done < count; done += kMostElements) {
    const auto part = static_cast<int>(std::min(count - done, kMostElements));
    const void* from = static_cast<const std::byte*>(operand) + done * size_of(dtype);
    void* to = static_cast<std::byte*>(result) + done * size_of(dtype);
    if (collective.kind == Op::AllReduce) {
      call("MPI_Allreduce", from, to, part, type, op_of(collective.combine), communicator_);
      continue;
    }
    if (collective.root == rank_) std::memcpy(to, from, static_cast<std::size_t>(part) * size_of(dtype));
    call("MPI_Bcast", to, part, type, collective.root, communicator_);
  }
}

void Mpi::meet(std::span<const std::int64_t> own, std::span<std::int64_t> all) const {
  using namespace std::chrono_literals;
  const Handle type = type_of(DType::Int64);
  const auto count = static_cast<int>(own.size());
  Handle request{};
  call("MPI_Iallgather", own.data(), count, type, all.data(), count, type, communicator_, &request);
  std::array<std::int64_t, 8> status{};  // Larger than either library's.
  const auto patient = std::chrono::steady_clock::now() + 200us;
  for (int done = 0;;) {
    call("MPI_Test", &request, &done, status.data());
    if (done != 0) return;
    std::chrono::steady_clock::now() < patient ? std::this_thread::yield() : std::this_thread::sleep_for(50us);
  }
}

}  // namespace pellucid::collectives

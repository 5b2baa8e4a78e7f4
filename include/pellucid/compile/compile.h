#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "pellucid/base/decision.h"
#include "pellucid/ir/program.h"
#include "pellucid/target/numerics.h"
#include "pellucid/target/target.h"

namespace pellucid {

/// One distinct kernel at each of its stages.
///
/// `source` defines the entry point `program.name`, which no kernel with another source has, and includes no header
/// but its compiler's own. Several sources of one language, except SPIR-V modules, may be joined into one file. A C
/// entry point runs a span of blocks:
///
///     void name(void* const* buffers, const int64_t* scalars, int64_t first_block, int64_t end_block, char* local);
///
/// A CUDA entry point takes its buffers, its scalars and its views, in that order, on a one-dimensional grid with
/// `local_bytes` of dynamic shared memory. Its buffers start at multiples of 16 bytes.
struct CompiledKernel {
  ir::Node kernel;
  ir::Node tile;
  ir::Program program;
  std::string source;

  std::string plan;     ///< The plan as text.
  ir::Node operations;  ///< Estimates, as index expressions over symbols.
  ir::Node bytes;
  std::vector<Decision> decisions;

  std::string key;  ///< Names what the kernel computes, whatever its plan and its target.
  int slots = 0;    ///< How many of the program's buffers are not workspaces of its plan.
};

/// Memory that launches read and write.
struct PlannedBuffer {
  enum class Kind : std::uint8_t {
    Input,      ///< The Param whose slot is `index`.
    Result,     ///< Allocated for each call and handed to the caller.
    Temporary,  ///< Lies in `regions` scratch regions from `index` on, which follow each other in memory.
    ErrorWord,  ///< One int32 that is 0 before the call, and is not 0 after it if an index was out of range.
  };

  Kind kind = Kind::Temporary;
  int index = 0;
  DType dtype = DType::Float32;
  ir::Node elements;
  int regions = 0;
};

struct Launch {
  int kernel = 0;
  std::vector<int> buffers;  ///< For each slot of the kernel, an entry of `Compiled::buffers`.
  std::vector<int> written;  ///< The slots that the kernel stores to.
  /// For each slot, the tensor-stage node whose value it holds: after the launch if it is written, otherwise
  /// before. Null for a workspace and the error word.
  ir::Nodes tensors;
  ir::Nodes fused;               ///< The tensor-stage nodes that it computes, other than views and constants.
  std::vector<std::string> ops;  ///< The names of the ops that were fused, each once.
};

/// A condition on symbols that a call must meet before anything is launched.
struct Requirement {
  ir::Node condition;
  std::string message;
};

struct Compiled {
  std::vector<CompiledKernel> kernels;
  std::vector<Launch> launches;  ///< In order.
  std::vector<PlannedBuffer> buffers;
  /// For each output, a Result, or an Input that it equals or that was donated to it. Equal outputs share an entry.
  std::vector<int> outputs;
  ir::Nodes scratch_bytes;  ///< The size of each scratch region, as an index expression over symbols.
  ir::Nodes symbols;        ///< Every symbol of the graph. A call must keep each within its SymbolInfo.
  std::vector<Requirement> requirements;
  std::vector<Decision> decisions;  ///< Those that belong to no single kernel.
};

struct CompileOptions {
  Numerics numerics;
  std::vector<int> donated;  ///< The slots of inputs that may be overwritten, since the caller gives them up.
  /// Called with the result of every pass over a graph, such as to check it or to show it.
  std::function<void(std::string_view pass, const ir::Node& root)> after_pass;
  std::map<std::string, std::string> plans;  ///< By CompiledKernel::key, plans to use in place of the defaults.
  int threads = 1;                           ///< That may compile kernels. The result does not depend on it.
};

/// Compiles a Tuple of tensors, over Params and Symbols, for a target. A pure function: it opens no device and
/// no file, and the same arguments give the same sources, byte for byte, in every process.
Compiled compile(const ir::Node& outputs, const Target& target, const CompileOptions& options = {});

/// The plans that a kernel's family offers for it, in the order of its cost model, with the default first.
/// `target` is the one that it was compiled for, with the numerics policy.
std::vector<std::string> plans_of(const CompiledKernel& kernel, const Target& target);

/// The same kernel under one of those plans.
CompiledKernel with_plan(const CompiledKernel& kernel, const Target& target, const std::string& plan);

}  // namespace pellucid

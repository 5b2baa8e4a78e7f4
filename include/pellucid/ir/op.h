#pragma once

#include <cstdint>
#include <optional>
#include <string_view>

namespace pellucid::ir {

/// Every operation of every stage. A comment gives the sources in parentheses and the argument in braces.
/// A "shape" source is a Tuple of index expressions.
enum class Op : std::uint8_t {
  // ---- Leaves and containers
  Const,   ///< {int64 or double}. A uint64 holds its bits, a bool 0 or 1, a float its value already rounded.
  Symbol,  ///< {SymbolInfo}. A scalar whose value is given at the call.
  Bind,    ///< (Symbol, Const). A symbol with its value. Only evaluate() and the interpreter give it a meaning.
  Tuple,   ///< (items...)
  Buffer,  ///< (shape) {BufferInfo}. Dense row-major storage. The runtime turns it into a Param before compiling.
  Param,   ///< (shape) {slot}. An input of a graph, or with a shape of one extent, a buffer argument of a kernel.

  // ---- Arithmetic, on scalars, vectors and whole tensors. Sources have one type, and one shape or none.
  // The functions from Exp to Erf, and Div, may carry {Accuracy}.
  Neg,
  Floor,
  Sqrt,
  Exp,
  Exp2,
  Log,
  Sin,
  Cos,
  Tanh,
  Erf,
  Add,  ///< Integers wrap. An index never does.
  Sub,
  Mul,
  Div,       ///< Floats only.
  FloorDiv,  ///< Integers only. Rounds down, and gives 0 for a divisor of 0.
  Mod,       ///< Takes the divisor's sign, as NumPy's remainder does. An integer divisor of 0 gives 0.
  Pow,       ///< Floats only.
  Max,       ///< NaN if either source is. Of two zeros, either one.
  Min,
  And,  ///< Bools and integers, as are Or and Xor.
  Or,
  Xor,
  Shl,  ///< A count that is negative or not below the width gives 0, or the sign for a signed Shr.
  Shr,
  Lt,  ///< Gives a bool, as do Le and Eq. False if either source is NaN.
  Le,
  Eq,
  Fma,     ///< (a, b, c): a * b + c, rounded once where the hardware can. No other multiply and add are fused.
  Where,   ///< (condition, if true, if false)
  Cast,    ///< To a float, rounds to nearest even. Float to integer truncates and saturates, and NaN gives 0.
  Narrow,  ///< A Cast from float32 to 16 bits that may be left out while the value stays inside a kernel.
  Bitcast,

  // ---- Tensor stage
  Iota,     ///< (shape of one extent): 0, 1, 2, ... of type index. Cast it before it is stored.
  Reshape,  ///< (x, shape)
  Expand,   ///< (x, shape). The ranks agree, and axes of extent 1 repeat.
  After,    ///< (x, others...). x as a node of its own, so that what is computed from it is computed again, and later
            ///< than the others.
  Permute,  ///< (x) {Ints}: axis i of the result is axis order[i] of x.
  Slice,    ///< (x, starts, shape) {Ints steps}: element i of an axis is element start + i * step of x.
  Concat,   ///< (shape, parts...) {axis}
  Gather,   ///< (x, indices) {axis}: NumPy's take_along_axis without broadcasting. Negative indices count from the end.
  Update,   ///< (x, value, starts) {Ints steps}: x with that Slice of it replaced by value.
  Scatter,  ///< (x, indices[n], values[n, ...]) {ReduceInfo}: row indices[i] of x is replaced by values[i] (op Store)
            ///< or combined with it (Add, Mul, Max, Min), in the order of i.
  Call,     ///< (definition, arguments...) {name}. Has the value of its definition. The name may select a schedule.
  Custom,   ///< (scalars Tuple, tensors...) {text of a Grid}. Runs a user's kernel on copies of the tensors, which are
            ///< its Params by slot. Its Symbol "scalar i" stands for item i of the Tuple, so one text serves all
            ///< values. The node has no value.
  Output,   ///< (Custom) {slot}: the tensor of that slot as the kernel left it.

  // ---- Tensor stage: placement. compile() takes the part of a graph that lies on one device, so it refuses these.
  Device,  ///< {name}
  Copy,    ///< (x, Devices...): x, whole, on each of the devices.
  Shard,   ///< (x, Devices...) {axis}: x, with one piece along the axis on each of the devices.
  // The collectives. Each member of a group has an x of its own. The one Device "world" stands for all processes.
  AllReduce,      ///< (x, Devices...) {ReduceInfo}: the members' x combined, on all of them.
  AllGather,      ///< (x, shape, Devices...): the members' x joined along the first axis, on all of them.
  ReduceScatter,  ///< (x, shape, Devices...) {ReduceInfo}: member i gets piece i, along the first axis, of AllReduce.
  Broadcast,      ///< (x, Devices...) {member}: that member's x, on all of them.

  // ---- Reductions. Their op is Add, Mul, Max or Min, and their type is never a 16-bit float.
  Reduce,  ///< Tensor: (x, shape) {ReduceInfo}, where reduced axes keep extent 1.
           ///< Kernel: (value, ranges...) {ReduceInfo}, which binds the ranges, also if they are in use around it.
  Scan,  ///< Inclusive. Tensor: (x) {ReduceInfo}, along the last axis. Kernel: (value, range), up to the range's value.
  Sort,  ///< The int64 position of each rank in a stable ascending sort of integer keys.
         ///< Tensor: (keys), along the last axis. Kernel: (key, range), for the rank that is the range's value.
  /// Kernel: (score, value, range): the sum of softmax(score) * value. If every score is -inf it is 0, or NaN if that
  /// is its argument.
  Attend,

  // ---- Kernel stage and later
  Range,       ///< (extent) {id}. A loop variable. In a program it opens its loop.
  Index,       ///< (Param, Local or Register, offset in elements). An address.
  Load,        ///< (address) or (address, alternative, gate). A vector reads neighbouring elements.
  Store,       ///< (address, value) or (address, value, gate). The gate of a vector is one bool, or one for each lane.
  CheckIndex,  ///< (integer, extent, gate, address of the error word). The integer as an index, counted from the end if
               ///< negative. If it is outside the extent, gives 0, and where the gate holds stores 1 to the error word.
  Group,       ///< (Stores...). Every value, address and gate is computed before the first store.
  Kernel,      ///< (Group, ranges...) {name}. Runs the group for each point of the ranges, as if in row-major order.

  // ---- Structure of the tile stage
  Grid,    ///< (body, blocks) {GridInfo}. The root: runs the body once for each block.
  Launch,  ///< (size) {LaunchAxis}. The number of this block or, once lowered, of this thread within it.
  Block,   ///< (statements...), in order. An expression is evaluated anew by each statement that holds it.
  For,     ///< (Range, body)
  If,      ///< (condition, then[, else]). In a program: (condition), closed by EndIf.

  // ---- Tile stage. Tiles have two axes. A block runs its statements one after another, as if it were one thread.
  Tile,     ///< ([Ring]) {TileInfo}. Storage of one block. A tile of a ring has a copy for each step in flight.
  Element,  ///< (Tile, row, column). An address.
  Map,      ///< (Group, row Range, column Range) {Layout}. Runs the group at each coordinate, in the thread that the
            ///< layout gives it to. No coordinate reads what another writes.
  Fold,     ///< (result Tile, source Tile) {ReduceInfo}. Reduces one axis of a register tile to extent 1.
  View,    ///< (Param, offset, extents, strides) {ViewInfo}. A strided array for the copy engine. The last stride is 1.
  CopyIn,  ///< (Tile, View, origin Tuple) {blocks of the cluster that copy the same tile}. Fills a shared tile from
           ///< the view's last two axes, with zeros outside its extents. With {[those blocks, first, count]} it fills
           ///< only those columns, which start a panel. Other copies of the same step must fill the rest.
  CopyOut,  ///< (Tile, View, origin Tuple). Writes a register tile to the view, except outside its extents.
  Mma,      ///< (accumulator Tile, a Tile, b Tile, accumulate) {MmaInfo}: accumulator = a b, plus itself if
            ///< `accumulate`. It may run in the background until an MmaWait.
  Unpack,   ///< (register Tile, accumulator Tile). Copies the second to the first, in its layout or gathered() from it.
  Ring,     ///< {RingInfo}. A queue from the statements that fill tiles to those that use them.
  Produce,  ///< (Ring, body). The body fills the ring's tiles for one step. Pipelining runs it ahead of the rest.
  Consume,  ///< (Ring). From here on, the ring's tiles are those of its next step.
  Release,  ///< (Ring). The oldest step that was consumed is no longer read.
  Turn,     ///< (body). Runs the body. The block's matrix groups take turns at it, so that they fall out of step.

  // ---- Program stage
  End,  ///< (Range). Closes a loop.
  Else,
  EndIf,
  Local,     ///< {StorageInfo}. Memory that a block's threads share.
  Register,  ///< {StorageInfo}. An array private to a thread. Its elements may be vectors.
  Vector,    ///< (lanes...)
  Extract,   ///< (vector) {lane}
  Shuffle,   ///< (a, b) {Ints}: lane i is lane picks[i] of a followed by b.
  Exchange,  ///< (value) {mask}: the value of the subgroup's thread whose lane number is this one's XOR the mask.
  FromLane,  ///< (value, lane): the value of that thread of the subgroup. Both need every thread of the subgroup.
  Atomic,  ///< (address, value, Register address[, expected]) {ReduceInfo}. A statement: combines an element of a Param
           ///< or Local with the value, indivisibly and ordering nothing else, and leaves the element's old value in
           ///< the Register. The op is Add, Min, Max, And, Or, Xor, Store, or Eq, which stores if the element equals
           ///< `expected`. Elements are integers of 32 or 64 bits, or for Add float32 too.
  Barrier,  ///< {Scope}. Also in the tile stage, where it orders a block's accesses to shared and global memory.
  /// (Param, offset). Also in the tile stage. A hint that the element will be read soon. The offset may lie anywhere.
  Prefetch,

  // ---- Program stage: a subgroup's matrices. Every thread of a whole subgroup runs these together, and with the same
  // sources except in LoadMatrices. Element (r, c) of a matrix in a Param or Local lies at its address + r * pitch + c,
  // or if it is transposed at its address + c * pitch + r. The address and the pitch are multiples of 16 bytes, or of
  // the bytes of a stored row if those are fewer. Only a Barrier orders these accesses with those of single threads.
  Fragment,       ///< {FragmentInfo}. A variable that holds one matrix, spread over a subgroup in an unknown way.
  FragmentFill,   ///< (Fragment, scalar)
  FragmentLoad,   ///< (Fragment, address, pitch) {1 if transposed, else 0}
  FragmentStore,  ///< (address, accumulator Fragment, pitch) {1 if transposed, else 0}
  FragmentMma,    ///< (accumulator, a, b) {MmaInfo}: accumulator += a b, done before the next instruction. Integers
                  ///< wrap. The sources are three Fragments, or three Register addresses: see fragment_layout().
  LoadMatrices,  ///< (Register address, Local address) {Ints count, transposed}. Loads 1, 2 or 4 matrices of eight rows
                 ///< of 16 bytes. Thread 8 i + r gives the address of row r of matrix i. Thread t gets 4 bytes of each:
                 ///< word t % 4 of row t / 4, after the matrix has been transposed as 16-bit elements if it is to be.

  // ---- Program stage: a thread's own copies in the background
  AsyncCopy,    ///< (Local address, Param address, gate) {4, 8 or 16 bytes}. Copies zeros where the gate is false.
  AsyncCommit,  ///< Closes a group of AsyncCopies.
  AsyncWait,    ///< {groups}. Waits until at most that many of this thread's groups still run.

  // ---- Program stage: asynchronous hardware. A signal is an element of a uint64 Local that counts arrivals and
  // bytes in phases, as PTX's mbarrier does.
  SignalInit,    ///< (signal) {arrivals that complete a phase}
  SignalArrive,  ///< (signal[, rank of the cluster's block that holds it])
  SignalExpect,  ///< (signal) {bytes}. Arrives, and makes the phase wait for that many more copied bytes.
  SignalWait,    ///< (signal, parity). Returns once the current phase's parity differs from `parity`.
  TeamSync,    ///< (id) {threads}. Waits until that many threads have synced or arrived at barrier `id`, from 1 to 15.
  TeamArrive,  ///< (id) {threads}
  BulkLoad,    ///< (Local address, View, signal, coordinates...) {blocks}. Copies one box, densely and swizzled. With
               ///< more than one block, to the same address and signal in each block of the cluster.
  BulkStore,   ///< (Local address, View, coordinates...). Copies one box out, as a group of its own.
  BulkWait,    ///< {groups}. Waits until at most that many of this thread's BulkStores still read their source.
  ProxyFence,  ///< Orders this thread's loads and stores of Local memory before copies and matrix instructions.
  MmaFence,    ///< (Registers...). Orders this thread's accesses to them before the matrix instructions that follow.
  MmaIssue,    ///< (accumulator address, a address, b address, accumulate) {MmaInfo}. One matrix instruction.
  MmaCommit,   ///< Closes a group of MmaIssues.
  MmaWait,     ///< (Registers or Tiles...) {groups}. Waits until at most that many groups, or Mmas, still run.
  SetRegisters,  ///< {count}. Changes how many registers each thread of this matrix group owns.
};

inline constexpr int kOpCount = static_cast<int>(Op::SetRegisters) + 1;

constexpr bool is_arithmetic(Op op) { return op >= Op::Neg && op <= Op::Bitcast; }
constexpr bool is_comparison(Op op) { return op == Op::Lt || op == Op::Le || op == Op::Eq; }
constexpr bool is_movement(Op op) { return op >= Op::Reshape && op <= Op::Gather; }
constexpr bool is_commutative(Op op) {
  return op == Op::Add || op == Op::Mul || op == Op::Max || op == Op::Min || op == Op::And || op == Op::Or ||
         op == Op::Xor || op == Op::Eq;
}

/// The op's name in the text form, such as "floor_div".
std::string_view name_of(Op op);
std::optional<Op> op_named(std::string_view name);

}  // namespace pellucid::ir

#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "pellucid/tensor/tensor.h"

/// Kernels that a user writes. A kernel's body is called on the host, and what it asks of its Builder is recorded as
/// the program of one thread. docs/kernels.md is the guide.
namespace pellucid::custom {

class Trace;

/// A scalar of one thread. Operands must have one type, except that a number takes the other's type, and an index
/// with an integer gives an index, which never wraps. 16-bit floats are held as float32.
class Value {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Value(T number) : Value(Tensor(number)) {}
  Value(const Size& size);
  /// A number, such as a float argument of a jitted function. Throws TypeError for any other tensor.
  Value(const Tensor& number);

  [[nodiscard]] DType dtype() const { return node_.dtype(); }
  [[nodiscard]] Value astype(DType dtype) const;
  [[nodiscard]] Value bitcast(DType dtype) const;

  /// Any arithmetic op of the IR.
  static Value apply(ir::Op op, const std::vector<Value>& operands);

  friend Value operator-(const Value& x) { return apply(ir::Op::Neg, {x}); }
  friend Value operator+(const Value& a, const Value& b) { return apply(ir::Op::Add, {a, b}); }
  friend Value operator-(const Value& a, const Value& b) { return apply(ir::Op::Sub, {a, b}); }
  friend Value operator*(const Value& a, const Value& b) { return apply(ir::Op::Mul, {a, b}); }
  /// Integers round down, and a remainder takes the divisor's sign.
  friend Value operator/(const Value& a, const Value& b) {
    return apply(is_float(a.dtype()) || is_float(b.dtype()) ? ir::Op::Div : ir::Op::FloorDiv, {a, b});
  }
  friend Value operator%(const Value& a, const Value& b) { return apply(ir::Op::Mod, {a, b}); }
  friend Value operator&(const Value& a, const Value& b) { return apply(ir::Op::And, {a, b}); }
  friend Value operator|(const Value& a, const Value& b) { return apply(ir::Op::Or, {a, b}); }
  friend Value operator^(const Value& a, const Value& b) { return apply(ir::Op::Xor, {a, b}); }
  friend Value operator<<(const Value& a, const Value& b) { return apply(ir::Op::Shl, {a, b}); }
  friend Value operator>>(const Value& a, const Value& b) { return apply(ir::Op::Shr, {a, b}); }
  friend Value operator<(const Value& a, const Value& b) { return apply(ir::Op::Lt, {a, b}); }
  friend Value operator<=(const Value& a, const Value& b) { return apply(ir::Op::Le, {a, b}); }
  friend Value operator>(const Value& a, const Value& b) { return b < a; }
  friend Value operator>=(const Value& a, const Value& b) { return b <= a; }
  friend Value operator==(const Value& a, const Value& b) { return apply(ir::Op::Eq, {a, b}); }
  friend Value operator!=(const Value& a, const Value& b) { return ~apply(ir::Op::Eq, {a, b}); }
  /// Negates a bool, and inverts an integer's bits.
  Value operator~() const;

 private:
  friend class Trace;
  Value(ir::Node node, std::uint64_t scope) : node_(std::move(node)), scope_(scope) {}

  ir::Node node_;
  std::uint64_t scope_ = 0;  ///< The innermost loop or branch that it needs. 0 for none.
  bool number_ = false;
};

using Values = std::vector<Value>;

inline Value exp(const Value& x) { return Value::apply(ir::Op::Exp, {x}); }
inline Value log(const Value& x) { return Value::apply(ir::Op::Log, {x}); }
inline Value sqrt(const Value& x) { return Value::apply(ir::Op::Sqrt, {x}); }
inline Value sin(const Value& x) { return Value::apply(ir::Op::Sin, {x}); }
inline Value cos(const Value& x) { return Value::apply(ir::Op::Cos, {x}); }
inline Value tanh(const Value& x) { return Value::apply(ir::Op::Tanh, {x}); }
inline Value erf(const Value& x) { return Value::apply(ir::Op::Erf, {x}); }
inline Value floor(const Value& x) { return Value::apply(ir::Op::Floor, {x}); }
inline Value pow(const Value& a, const Value& b) { return Value::apply(ir::Op::Pow, {a, b}); }
inline Value minimum(const Value& a, const Value& b) { return Value::apply(ir::Op::Min, {a, b}); }
inline Value maximum(const Value& a, const Value& b) { return Value::apply(ir::Op::Max, {a, b}); }
inline Value fma(const Value& a, const Value& b, const Value& c) { return Value::apply(ir::Op::Fma, {a, b, c}); }
inline Value where(const Value& test, const Value& a, const Value& b) {
  return Value::apply(ir::Op::Where, {test, a, b});
}
Value abs(const Value& x);

/// How values are combined, by an atomic or across a subgroup.
enum class Combine : std::uint8_t { Add, Min, Max, And, Or, Xor };

/// Row-major memory: a tensor, a block's shared memory, or a thread's registers. An index outside its axis touches
/// nothing, and makes the call raise IndexError.
class Array {
 public:
  [[nodiscard]] const Shape& shape() const { return shape_; }
  [[nodiscard]] Size shape(int axis) const;
  [[nodiscard]] DType dtype() const { return storage_.dtype(); }

  [[nodiscard]] Value load(const Values& at = {}) const;
  /// Gives `outside` for an index outside its axis, which is then no error.
  [[nodiscard]] Value load(const Values& at, const Value& outside) const;
  template <class... Indices>
  Value operator()(const Indices&... at) const {
    return load(Values{Value(at)...});
  }
  void store(const Values& at, const Value& value) const;

  /// Each changes one element indivisibly and gives its old value. Elements are integers of 32 or 64 bits, or for
  /// Add float32 too.
  Value atomic(Combine how, const Values& at, const Value& value) const;
  Value exchange(const Values& at, const Value& value) const;
  Value compare_exchange(const Values& at, const Value& expected, const Value& value) const;

 private:
  friend class Trace;
  Array(ir::Node storage, Shape shape, std::uint64_t scope, bool writable)
      : storage_(std::move(storage)), shape_(std::move(shape)), scope_(scope), writable_(writable) {}

  ir::Node storage_;
  Shape shape_;
  std::uint64_t scope_;
  bool writable_;
};

/// A scalar of one thread that can be assigned to.
class Variable {
 public:
  explicit Variable(Array place) : place_(std::move(place)) {}
  [[nodiscard]] Value get() const { return place_.load(); }
  void set(const Value& value) const { place_.store({}, value); }

 private:
  Array place_;
};

/// The product of an [m, k] and a [k, n] matrix, which a subgroup computes together.
struct MatrixProduct {
  int m = 16;
  int n = 16;
  int k = 16;
  DType operand = DType::Float16;
  DType accumulator = DType::Float32;

  bool operator==(const MatrixProduct&) const = default;
};

/// A matrix that a subgroup holds. All its threads must make each call together, with the same indices. `at` is the
/// matrix's first element in an array's last two axes. In bytes, the last index and the last extent must be multiples
/// of 16, or of a stored row of the matrix if that is shorter.
class Matrix {
 public:
  /// With `transposed`, the array holds the transpose.
  void load(const Array& from, const Values& at, bool transposed = false) const;
  void fill(const Value& value) const;
  /// These two are for an accumulator.
  void add_product(const Matrix& a, const Matrix& b) const;
  void store(const Array& to, const Values& at, bool transposed = false) const;

 private:
  friend class Builder;
  struct State;
  explicit Matrix(std::shared_ptr<const State> state) : state_(std::move(state)) {}

  std::shared_ptr<const State> state_;
};

/// Records the kernel that this thread is tracing.
class Builder {
 public:
  [[nodiscard]] Array input(int number) const;
  [[nodiscard]] Array output(int number = 0) const;

  /// Indices along an axis of the launch, whose last axis changes fastest.
  [[nodiscard]] Value block(int axis = 0) const;
  [[nodiscard]] Value thread(int axis = 0) const;
  [[nodiscard]] Shape blocks() const;
  [[nodiscard]] std::vector<int> threads() const;

  /// Memory that the block's threads share. It starts undefined.
  [[nodiscard]] Array shared(const Shape& shape, DType dtype) const;
  /// Memory of each thread. It starts as zeros.
  [[nodiscard]] Array registers(const Shape& shape, DType dtype) const;
  /// Without a type, a number or an index makes an int32 or a float32.
  [[nodiscard]] Variable variable(const Value& initial, std::optional<DType> dtype = {}) const;

  void loop(const Value& count, const std::function<void(const Value&)>& body) const { loop(0, count, 1, body); }
  void loop(const Value& start, const Value& stop, const Value& step,
            const std::function<void(const Value&)>& body) const;
  void when(const Value& condition, const std::function<void()>& then,
            const std::function<void()>& otherwise = {}) const;
  /// The same in parts. `begin_otherwise` follows the `end` of a `begin_when`.
  [[nodiscard]] Value begin_loop(const Value& start, const Value& stop, const Value& step) const;
  void begin_when(const Value& condition) const;
  void begin_otherwise() const;
  void end() const;

  /// Waits for the block's threads, all of which must reach it, and orders their accesses to memory.
  void barrier() const;

  /// A subgroup is that many consecutive threads, which the device decides: 32 on NVIDIA, 1 on a processor. All of
  /// them must make each of the calls below together.
  [[nodiscard]] int subgroup_size() const;
  [[nodiscard]] Value subgroup() const;
  [[nodiscard]] Value lane() const;
  void subgroup_barrier() const;
  /// The value of that lane, counted modulo the subgroup's size.
  [[nodiscard]] Value shuffle(const Value& value, const Value& lane) const;
  /// Over all lanes, and over those up to this one.
  [[nodiscard]] Value subgroup_reduce(Combine how, const Value& value) const;
  [[nodiscard]] Value subgroup_scan(Combine how, const Value& value) const;

  /// The three matrices of a product, which start as zeros. They use the device's matrix unit if it has an instruction
  /// for those types whose shape divides the product's. Otherwise they use plain arithmetic, and a decision says so.
  [[nodiscard]] Matrix matrix_a(const MatrixProduct& product) const { return matrix(product, ir::FragmentUse::A); }
  [[nodiscard]] Matrix matrix_b(const MatrixProduct& product) const { return matrix(product, ir::FragmentUse::B); }
  [[nodiscard]] Matrix accumulator(const MatrixProduct& product) const {
    return matrix(product, ir::FragmentUse::Accumulator);
  }

 private:
  static Matrix matrix(const MatrixProduct& product, ir::FragmentUse use);
};

struct Launch {
  Tensors out;  ///< What each output starts as, such as zeros. These tensors do not change.
  Shape blocks = {1};
  std::vector<int> threads = {1};
};

/// Gives one tensor for each of `launch.out`. It is lazy, like any op, unless it has several outputs.
using Kernel = std::function<Tensors(const Tensors& inputs, const Launch& launch)>;

}  // namespace pellucid::custom

namespace pellucid {

/// Each call of the result traces `body` for the shapes, types and device of its tensors.
custom::Kernel kernel(std::string name, std::function<void(const custom::Builder&)> body);

}  // namespace pellucid

// A custom kernel's cooperative matrices: fragments of the device's matrix unit, or arrays of registers without one.

#include <algorithm>

#include "base/fail.h"
#include "pellucid/base/decisions.h"
#include "pellucid/ir/build.h"
#include "pellucid/symbolic/simplify.h"
#include "tensor/builder.h"
#include "tensor/kernel_trace.h"

namespace pellucid::custom {
namespace {

using Use = ir::FragmentUse;

constexpr int kLongestSide = 64;
constexpr int kAlignment = 16;

/// The rows and columns of one of a product's matrices.
std::pair<int, int> extents_of(Use use, int m, int n, int k) { return {use == Use::B ? k : m, use == Use::A ? k : n}; }

std::optional<MatrixRow> row_for(const MatrixProduct& product, const Target& target) {
  for (const MatrixRow& row : target.matrix) {
    // Sums of integers wrap to the same bits with a sign and without one.
    const bool sums = is_integer(row.accumulator) ? size_of(row.accumulator) == size_of(product.accumulator)
                                                  : row.accumulator == product.accumulator;
    const bool types = row.operand == product.operand && row.b_operand() == product.operand && sums &&
                       (!row.tf32 || current_numerics().tf32);
    if (row.scope != MatrixScope::Subgroup || row.since > target.architecture || !types) continue;
    if (product.m % row.m == 0 && product.n % row.n == 0 && product.k % row.k == 0) return row;
  }
  return std::nullopt;
}

}  // namespace

struct Matrix::State {
  MatrixProduct product;
  Use use = Use::Accumulator;
  DType dtype = DType::Float32;
  int rows = 0;
  int columns = 0;
  std::uint64_t scope = 0;

  std::optional<MatrixRow> row;
  std::vector<Nodes> fragments;   ///< By row and column, if there is a unit.
  std::optional<Array> elements;  ///< Otherwise each thread holds the whole matrix.

  /// Moves the matrix from or to an array, behind a check of its bounds and its alignment.
  void transfer(Op op, const Array& array, const Values& at, bool transposed) const {
    Trace& trace = Trace::current();
    trace.check_open(scope);
    const std::string_view what = op == Op::FragmentLoad ? "a matrix's load" : "a matrix's store";
    if (array.dtype() != dtype)
      fail<TypeError>("{}: {} takes {}, not {}", trace.name(), what, name_of(dtype), name_of(array.dtype()));
    const Ints box = transposed ? Ints{columns, rows} : Ints{rows, columns};
    const auto [corner, inside] = trace.locate(what, array, at, op == Op::FragmentStore, box);
    if (corner[0].is(Op::Register)) fail<ValueError>("{}: {} takes a tensor or shared memory", trace.name(), what);
    const Node pitch = array.shape(-1).node();
    const std::int64_t unit = std::min<std::int64_t>(kAlignment / size_of(dtype), box[1]);
    const Node aligned = ir::simplify(ir::eq(pitch % unit, 0) & ir::eq(trace.as_index(what, at.back()) % unit, 0));
    if (ir::is_constant(aligned, 0)) {
      fail<ValueError>("{}: {} needs a last index and a last extent that are multiples of {}, and the array is {}",
                       trace.name(), what, unit, to_string(array.shape()));
    }
    const auto element = [&, &corner = corner](const ir::Operand& r, const ir::Operand& c) {
      return ir::address(corner[0], ir::simplify(corner[1] + (transposed ? c * pitch + r : r * pitch + c)));
    };
    const Node valid = ir::simplify(inside & aligned);
    if (!row) return transfer_elements(op, valid, element);
    Nodes moves;
    for (std::size_t i = 0; i < fragments.size(); ++i) {
      for (std::size_t j = 0; j < fragments[i].size(); ++j) {
        const Node& fragment = fragments[i][j];
        const auto& info = fragment.as<ir::FragmentInfo>();
        Nodes sources{fragment, element(i * info.rows, j * info.columns), pitch};
        if (op == Op::FragmentStore) std::swap(sources[0], sources[1]);
        moves.push_back(ir::statement(op, sources, std::int64_t{transposed ? 1 : 0}));
      }
    }
    trace.emit_checked(valid, ir::statement(Op::Block, moves));
  }

  template <class Element>
  void transfer_elements(Op op, const Node& valid, const Element& element) const {
    Trace& trace = Trace::current();
    const Builder k;
    trace.emit_checked(valid, ir::statement(Op::Block));
    k.when(trace.scoped(valid) & (op == Op::FragmentLoad ? Value(true) : k.lane() == 0), [&] {
      over_elements([&](const Value& r, const Value& c) {
        const Node held = trace.locate("a matrix", *elements, {r, c}, true).address;
        const Node stored = element(trace.node(r), trace.node(c));
        trace.emit(op == Op::FragmentLoad ? ir::store(held, ir::load(stored)) : ir::store(stored, ir::load(held)));
      });
    });
  }

  void over_elements(const std::function<void(const Value&, const Value&)>& body) const {
    const Builder k;
    k.loop(rows, [&](const Value& r) { k.loop(columns, [&](const Value& c) { body(r, c); }); });
  }
};

Matrix Builder::matrix(const MatrixProduct& product, Use use) {
  Trace& trace = Trace::current();
  const auto [m, n, k, operand, accumulator] = product;
  for (const int side : {m, n, k}) {
    if (side < 1 || side > kLongestSide || !std::has_single_bit<unsigned>(side))
      fail<ValueError>("{}: the sides of a product are powers of two up to {}, not {}", trace.name(), kLongestSide,
                       side);
  }
  for (const DType dtype : {operand, accumulator}) check_dtype(trace.name(), dtype);
  if (operand == DType::Bool || size_of(accumulator) < size_of(operand) || is_float(operand) != is_float(accumulator) ||
      accumulator == DType::Bool || size_of(accumulator) > 4) {
    fail<TypeError>("{}: products of {} cannot be summed in {}", trace.name(), name_of(operand), name_of(accumulator));
  }
  const auto [rows, columns] = extents_of(use, m, n, k);
  Matrix::State state{product,
                      use,
                      use == Use::Accumulator ? accumulator : operand,
                      rows,
                      columns,
                      trace.scope(),
                      row_for(product, trace.target())};
  trace.subgroup();
  if (use == Use::Accumulator) {
    publish(
        {.site = "matrix",
         .op = fmt::format("{}: {}x{}x{} of {} in {}", trace.name(), m, n, k, name_of(operand), name_of(accumulator)),
         .chose = state.row ? state.row->name : "plain arithmetic",
         .instead_of = state.row ? "" : "a matrix unit",
         .because = fmt::format("{} has {} instruction for these types whose shape divides the product's",
                                trace.target().name, state.row ? "this" : "no"),
         .slow_path = !state.row});
  }
  if (!state.row) {
    state.elements = Builder().registers({rows, columns}, state.dtype);
    return Matrix(std::make_shared<Matrix::State>(std::move(state)));
  }
  const auto [height, width] = extents_of(use, state.row->m, state.row->n, state.row->k);
  const DType held = use == Use::Accumulator ? state.row->accumulator : operand;
  state.fragments.resize(rows / height);
  for (Nodes& line : state.fragments) {
    for (int j = 0; j < columns / width; ++j)
      line.emplace_back(Op::Fragment, held, Nodes{}, ir::FragmentInfo{trace.new_id(), use, height, width});
  }
  Matrix made(std::make_shared<Matrix::State>(std::move(state)));
  made.fill(0);
  return made;
}

void Matrix::load(const Array& from, const Values& at, bool transposed) const {
  state_->transfer(Op::FragmentLoad, from, at, transposed);
}

void Matrix::store(const Array& to, const Values& at, bool transposed) const {
  if (state_->use != Use::Accumulator)
    fail<ValueError>("{}: only an accumulator can be stored", Trace::current().name());
  state_->transfer(Op::FragmentStore, to, at, transposed);
}

void Matrix::fill(const Value& value) const {
  Trace& trace = Trace::current();
  trace.check_open(state_->scope);
  const Node scalar = trace.as("a matrix's fill", value, state_->dtype);
  if (!state_->row)
    state_->over_elements([&](const Value& r, const Value& c) { state_->elements->store({r, c}, value); });
  for (const Nodes& line : state_->fragments) {
    for (const Node& fragment : line)
      trace.emit(ir::statement(Op::FragmentFill, {fragment, ir::cast(scalar, fragment.dtype())}));
  }
}

void Matrix::add_product(const Matrix& a, const Matrix& b) const {
  Trace& trace = Trace::current();
  const State& sums = *state_;
  const State& left = *a.state_;
  const State& right = *b.state_;
  if (sums.use != Use::Accumulator || left.use != Use::A || right.use != Use::B || left.product != sums.product ||
      right.product != sums.product || left.row != sums.row || right.row != sums.row) {
    fail<ValueError>("{}: add_product takes the accumulator, the a and the b of one product", trace.name());
  }
  for (const State* each : {&sums, &left, &right}) trace.check_open(each->scope);
  if (!sums.row) {
    const Builder k;
    const DType wide = widened(sums.dtype);
    k.loop(sums.product.k, [&](const Value& i) {
      sums.over_elements([&](const Value& r, const Value& c) {
        const Value term = (*left.elements)(r, i).astype(wide) * (*right.elements)(i, c).astype(wide);
        sums.elements->store({r, c}, (*sums.elements)(r, c) + term);
      });
    });
    return;
  }
  const ir::MmaInfo info{sums.row->name, sums.row->m, sums.row->n, sums.row->k};
  for (std::size_t step = 0; step < right.fragments.size(); ++step) {
    for (std::size_t i = 0; i < sums.fragments.size(); ++i) {
      for (std::size_t j = 0; j < sums.fragments[i].size(); ++j)
        trace.emit(ir::statement(Op::FragmentMma,
                                 {sums.fragments[i][j], left.fragments[i][step], right.fragments[step][j]}, info));
    }
  }
}

}  // namespace pellucid::custom

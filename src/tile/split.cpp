#include "tile/split.h"

#include <algorithm>

#include "pellucid/symbolic/linear.h"
#include "pellucid/symbolic/simplify.h"
#include "symbolic/coordinates.h"
#include "tile/view.h"

namespace pellucid::tile {
namespace {

using namespace ir;

constexpr std::int64_t kMostShares = 64;
constexpr std::int64_t kLeastShare = 256;
constexpr std::int64_t kShareUnit = 64;

/// Clock cycles of one processor: each step takes as long as its products or its loads from L2, whichever is longer.
double cycles(const Plan& plan, const ProductSize& size, const Target& target) {
  constexpr double kProductsPerCycle = 2048;
  // Rows that do not start on a line of the cache take two requests each, and more bytes if they start inside a sector.
  const auto elements_per_cycle = [&](std::int64_t pitch) {
    return pitch % plan.depth == 0 ? 25.0 : (pitch % (plan.depth / 4) == 0 ? 19.0 : 14.5);
  };
  // A lone group leaves the unit idle between its products.
  const double stall = plan.row_threads == 1 ? 1.25 : 1;
  const double area = plan.rows * summed_columns(plan);
  // It also waits for its neighbour in a cluster longer than their shared loads save.
  const double loaded = plan.rows + static_cast<double>(plan.columns) / (plan.row_threads == 1 ? 1 : plan.cluster);
  const double loading =
      plan.rows / elements_per_cycle(size.k) + (loaded - plan.rows) / elements_per_cycle(size.n - plan.fringe);
  // Narrow tiles read `a` from shared memory more often for each product.
  const double step =
      plan.depth * std::max(stall * area / kProductsPerCycle * (1 + 16.0 / plan.columns), loading) + loaded / 16;
  const double tile = step * static_cast<double>(divide_up(size.k, plan.depth)) + area / 32 + 300;
  const auto rounds = static_cast<double>(divide_up(size.tiles(plan), target.processors));
  // An epilogue that no products hide may well have a matrix to load.
  const double exposed = can_overlap(plan) ? 0 : (rounds - 1) * area / 4;
  return tile * rounds + exposed + (plan.cluster > 1 ? 3000 : 0);
}

/// A fourth stage gains more than room for the copies out does.
Plan with_stages(Plan plan, const Target& target) {
  for (plan.stages = 8; plan.stages > 1; --plan.stages) {
    const int wanted = plan.stages > 4 ? copy_out_bytes(plan.rows, target.copy_engine) : 0;
    if (room_beside_stages(plan, target) >= wanted) break;
  }
  return plan;
}

}  // namespace

std::int64_t room_beside_stages(const Plan& plan, const Target& target) {
  constexpr int kSignalBytes = 1024;  // Also to align what follows them.
  const std::int64_t lines = plan.rows + round_up(summed_columns(plan), plan.depth);
  return target.local_bytes - kSignalBytes - plan.stages * lines * target.copy_engine.swizzle;
}

ProductSize typical_size(const Contraction& product) {
  return {typical(ir::product(extents_of(product.batch))), typical(product.m[0]), typical(product.n[0]),
          typical(product.k[0])};
}

Plans plans_for_groups(const ProductSize& size, const MatrixRow& row, const Target& target) {
  const int panel = target.copy_engine.swizzle / size_of(row.operand);
  // Where `b` stays in the cache anyway, a low band is through with its rows of `a` before results push them out.
  const int band = size.n * size.k * size_of(row.operand) <= target.l2_bytes / 2 ? 4 : 16;
  Plans plans;
  const auto offer = [&](int groups, int columns, int fringe) {
    for (int cluster = 1; cluster <= target.max_cluster; cluster *= 2) {
      const Plan plan{.form = Form::Resident,
                      .instruction = row.name,
                      .rows = groups * row.m,
                      .columns = columns,
                      .depth = panel,
                      .row_threads = groups,
                      .column_threads = row.threads,
                      .cluster = cluster,
                      .band = std::max(band / cluster, 1),
                      .fringe = fringe};
      plans.push_back(with_stages(plan, target));
    }
  };
  for (const int groups : {2, 1, 3}) {
    // The assembler wants an instruction's sums to fit in the registers that each thread starts with.
    for (int columns = groups > 2 ? row.max_n - panel : row.max_n; columns >= panel; columns -= panel) {
      offer(groups, columns, 0);
      const auto rest = static_cast<int>(size.n % columns);
      if (size.joined && rest > 0 && rest <= kFringeColumns && columns < std::min<std::int64_t>(size.n, row.max_n))
        offer(groups, columns, rest);
    }
  }
  return ranked(plans, [&](const Plan& plan) { return cycles(plan, size, target); });
}

double cycles_of_pass(double bytes, const Target& target) {
  constexpr double kLaunchCycles = 5000;
  constexpr double kBytesPerCycle = 15.15;  // For each processor.
  return kLaunchCycles + bytes / (kBytesPerCycle * target.processors);
}

Share cheapest_share(const ProductSize& size, const MatrixRow& row, const Target& target) {
  const auto cost = [&](const ProductSize& part) {
    return cycles(plans_for_groups(part, row, target).front(), part, target);
  };
  Share best{size.k, cost(size)};
  double least = 0.95 * best.cycles;
  for (std::int64_t parts = 2; parts <= std::min(kMostShares, size.k / kLeastShare); ++parts) {
    const std::int64_t share = divide_up(size.k, parts * kShareUnit) * kShareUnit;
    const std::int64_t stack = size.stack * divide_up(size.k, share);
    // The partial sums on their way in again, and out as far as products do not hide that.
    const double overhead = cycles_of_pass(6.0 * static_cast<double>(stack * size.m * size.n), target);
    if (overhead > least) break;
    const double total = overhead + cost({stack, size.m, size.n, share, size.joined});
    if (total < least) best = {share, least = total};
  }
  return best;
}

std::int64_t share_of_sum(const ProductSize& size, const MatrixRow& row, const Target& target) {
  if (target.max_threads == 1) return size.k;
  if (row.scope == MatrixScope::Group) return cheapest_share(size, row, target).length;
  constexpr std::int64_t kTile = 128;
  constexpr std::int64_t kStep = 32;
  const std::int64_t tiles =
      std::max<std::int64_t>(size.stack * divide_up(size.m, kTile) * divide_up(size.n, kTile), 1);
  // A matrix unit is through a short share sooner than the second kernel starts.
  const std::int64_t least = row.scope == MatrixScope::Subgroup ? 4 * kLeastShare : kLeastShare;
  std::int64_t parts = std::min({2 * std::int64_t{target.processors} / tiles, kMostShares, size.k / least});
  while (parts > 1 && size.k % (parts * kStep) != 0) --parts;
  return size.k / std::max<std::int64_t>(parts, 1);
}

Shares shares_of(const Contraction& product) {
  const Shares whole{product, index(0), product.k[0]};
  const auto is_padded = [&](const Node& x) { return x.is(Op::Where) && x[0] == product.a[0] && is_constant(x[2], 0); };
  if (!is_padded(product.a) || !is_padded(product.b) || !product.a[0].is(Op::Lt)) return whole;
  const Node& inside = product.a[0];
  // A step of the copy engine must not reach into the next share.
  if (inside[0].dtype() != DType::Index || known_divisor(product.k[0]) % kShareUnit != 0) return whole;
  for (const Node& share : product.batch) {
    const Node first = simplify(share * product.k[0]);
    const Node extent = simplify(inside[1] - inside[0] + product.k + first);
    if (!extent.is(Op::Const)) continue;
    Shares found{product, first, simplify(minimum(extent - first, product.k[0]))};
    found.product.k = range(static_cast<int>(product.k.number()), extent);
    for (Node* operand : {&found.product.a, &found.product.b}) {
      *operand = simplify(substitute(*operand, {{product.k, found.product.k - first}}));
      if (depends_on(*operand, share)) return whole;
    }
    return found;
  }
  return whole;
}

}  // namespace pellucid::tile

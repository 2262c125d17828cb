// One lane for each set of a run. The run is spread into a table by position, and every set then looks up its own
// positions there, which gives all six sums of a pair in one pass. A thread owns whole runs, so their count changes no
// bit.
#include "common/overlaps.h"

#include <cmath>

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr float kAbsent = -1;
constexpr int kRun = kVectorDoubles;

struct Sums {
    DoubleVector count{}, x{}, xx{}, y{}, yy{}, xy{};
};

Sums sums_over_shared(const OverlapsArgs& args, const float* table, int64_t set) {
    const DoubleVector zeros{}, ones = zeros + 1;
    Sums sums;
    for (int64_t i = set * args.size; i < (set + 1) * args.size; ++i) {
        const DoubleVector found = load_widened(table + int64_t{args.positions[i]} * kRun);
        const DoubleVector held = found >= 0 ? ones : zeros, y = found * held;
        const double x = args.values[i];
        sums.count += held;
        sums.x += held * x;
        sums.xx += held * (x * x);
        sums.y += y;
        sums.yy += y * y;
        sums.xy += y * x;
    }
    return sums;
}

DoubleVector similarities(const OverlapsArgs& args, const Sums& sums) {
    const DoubleVector zeros{}, ones = zeros + 1;
    const auto scatter = [&](DoubleVector sum, DoubleVector squares) {
        const DoubleVector value = sums.count * squares - sum * sum;
        return value > args.rounding * sums.count * squares ? value : zeros;
    };
    DoubleVector spread = scatter(sums.x, sums.xx) * scatter(sums.y, sums.yy);
    for (int lane = 0; lane < kRun; ++lane) spread[lane] = std::sqrt(spread[lane]);
    DoubleVector correlation = spread > 0 ? (sums.count * sums.xy - sums.x * sums.y) / spread : zeros;
    correlation = correlation > 1 ? ones : correlation < -1 ? -ones : correlation;
    return sums.count / (2.0 * args.size - sums.count) + (1 + correlation) / 2;
}

}  // namespace

void overlaps(const Context& context, const OverlapsArgs& args) {
    const int64_t sets = args.out.size;
    const Scratch<float> tables(args.universe * kRun, context.threads);
#pragma omp parallel num_threads(context.threads)
    {
        float* table = tables.mine();
        std::fill_n(table, args.universe * kRun, kAbsent);
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < sets; first += kRun) {
            const int64_t last = std::min(first + kRun, sets);
            const auto write = [&](bool present) {
                for (int64_t i = first * args.size; i < last * args.size; ++i) {
                    table[int64_t{args.positions[i]} * kRun + i / args.size - first] =
                        present ? args.values[i] : kAbsent;
                }
            };
            write(true);
            DoubleVector totals{};
            for (int64_t other = 0; other < sets; ++other) {
                DoubleVector similarity = similarities(args, sums_over_shared(args, table, other));
                if (first <= other && other < last) similarity[other - first] = 0;
                totals += args.shares[other] * similarity;
            }
            for (int64_t set = first; set < last; ++set) args.out[set] = totals[set - first];
            write(false);
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET

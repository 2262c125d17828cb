// Conjugate gradients, preconditioned by the degrees: at most about 25 passes over the edges where power iteration
// needs 85. A small graph is solved by one thread while it is in cache; all threads share a large one.
#include "common/pagerank.h"

#include <algorithm>
#include <cmath>

#include "cpu/scratch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int32_t kNodesPerTile = 1024;
constexpr int32_t kSmallGraph = 8 * kNodesPerTile;
// Far more than the largest damping that Python admits can need.
constexpr int kMaxIterations = 10000;

struct Totals {
    double sum = 0;
    double largest = 0;
};

struct Vectors {
    // The direction alone is read at random, so it is the narrow one. Steps use the very values that were multiplied,
    // which keeps the residual true.
    Scratch<float> direction;
    Scratch<double> y, residual, product;
    Scratch<Totals> of_tile;

    Vectors(int32_t nodes, int threads)
        : direction(nodes, threads),
          y(nodes, threads),
          residual(nodes, threads),
          product(nodes, threads),
          of_tile(ceil_div(nodes, kNodesPerTile), threads) {}
};

// Tiles are of fixed size and are combined in order, so the thread count changes no bit.
template <class Body>
Totals over_tiles(int32_t nodes, int threads, Totals* of_tile, const Body& body) {
    const int32_t tiles = ceil_div(nodes, kNodesPerTile);
    const auto run = [&](int32_t tile) {
        of_tile[tile] = body(tile * kNodesPerTile, std::min((tile + 1) * kNodesPerTile, nodes));
    };
    if (nodes <= kSmallGraph) {
        for (int32_t tile = 0; tile < tiles; ++tile) run(tile);
    } else {
#pragma omp parallel for schedule(dynamic, 4) num_threads(threads)
        for (int32_t tile = 0; tile < tiles; ++tile) run(tile);
    }
    Totals all;
    for (int32_t tile = 0; tile < tiles; ++tile) {
        all = {all.sum + of_tile[tile].sum, std::max(all.largest, of_tile[tile].largest)};
    }
    return all;
}

void solve(const PagerankArgs& args, int64_t graph, const Vectors& vectors, int owner, int threads) {
    const int32_t first = args.batch.ptr[graph], nodes = args.batch.ptr[graph + 1] - first;
    const int32_t *offsets = args.batch.offsets.data + first, *neighbors = args.batch.neighbors.data;
    const double damping = args.damping;
    float *direction = vectors.direction.of_thread(owner), *out = args.out.data + first;
    double *y = vectors.y.of_thread(owner), *residual = vectors.residual.of_thread(owner);
    double* product = vectors.product.of_thread(owner);
    const auto sweep = [&](const auto& body) {
        return over_tiles(nodes, threads, vectors.of_tile.of_thread(owner), body);
    };
    const auto degree = [=](int32_t v) { return offsets[v + 1] - offsets[v]; };

    int32_t isolated = 0;
    for (int32_t v = 0; v < nodes; ++v) isolated += degree(v) == 0;
    const PagerankStart start(damping, nodes, isolated, offsets[nodes] - offsets[0]);
    sweep([=](int32_t begin, int32_t end) {
#pragma omp simd
        for (int32_t v = begin; v < end; ++v) {
            y[v] = start.guess;
            residual[v] = degree(v) ? 1 - (1 - damping) * degree(v) * start.guess : 0;
            product[v] = direction[v] = 0;
        }
        return Totals{};
    });

    double step = 0, previous_energy = 1;
    for (int iteration = 0; iteration < kMaxIterations; ++iteration) {
        const Totals left = sweep([=](int32_t begin, int32_t end) {
            double energy = 0, largest = 0;
#pragma omp simd reduction(+ : energy) reduction(max : largest)
            for (int32_t v = begin; v < end; ++v) {
                y[v] += step * direction[v];
                const double r = residual[v] -= step * product[v];
                product[v] = r / (degree(v) ? degree(v) : 1);
                energy += r * product[v];
                largest = std::fabs(r) > largest ? std::fabs(r) : largest;
            }
            return Totals{energy, largest};
        });
        if (left.largest <= kPagerankTolerance) break;
        const double carry = left.sum / previous_energy;
        sweep([=](int32_t begin, int32_t end) {
            for (int32_t v = begin; v < end; ++v) direction[v] = static_cast<float>(product[v] + carry * direction[v]);
            return Totals{};
        });
        const Totals curvature = sweep([=](int32_t begin, int32_t end) {
            double sum = 0;
            for (int32_t v = begin; v < end; ++v) {
                double pulled = 0;
                for (int32_t edge = offsets[v]; edge < offsets[v + 1]; ++edge) {
                    pulled += direction[neighbors[edge] - first];
                }
                product[v] = degree(v) * double{direction[v]} - damping * pulled;
                sum += product[v] * direction[v];
            }
            return Totals{sum};
        });
        step = left.sum / curvature.sum;
        previous_energy = left.sum;
    }
    sweep([=](int32_t begin, int32_t end) {
        for (int32_t v = begin; v < end; ++v) out[v] = pagerank_of(start.scale, degree(v), y[v]);
        return Totals{};
    });
}

}  // namespace

void pagerank(const Context& context, const PagerankArgs& args) {
    const int64_t graphs = args.batch.graphs();
    const auto size = [&](int64_t graph) { return args.batch.ptr[graph + 1] - args.batch.ptr[graph]; };
    int32_t largest = 0;
    for (int64_t graph = 0; graph < graphs; ++graph) largest = std::max(largest, size(graph));

    const Vectors each(std::min(largest, kSmallGraph), context.threads);
    const int64_t graphs_per_task = 1 + graphs / (64 * context.threads);
#pragma omp parallel for schedule(dynamic, graphs_per_task) num_threads(context.threads)
    for (int64_t graph = 0; graph < graphs; ++graph) {
        if (size(graph) > 0 && size(graph) <= kSmallGraph) solve(args, graph, each, omp_get_thread_num(), 1);
    }
    if (largest <= kSmallGraph) return;
    const Vectors shared(largest, 1);
    for (int64_t graph = 0; graph < graphs; ++graph) {
        if (size(graph) > kSmallGraph) solve(args, graph, shared, 0, context.threads);
    }
}

}  // namespace fedtd::FEDTD_TARGET

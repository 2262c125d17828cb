// A team's scratch memory. Each client carves its own from the start of it, so a small client stays in cache.
// The same code, run without memory, says how much the largest client needs.
#pragma once

#include "common/network/args.h"

namespace fedtd {

class Arena {
public:
    FEDTD_INLINE explicit Arena(float* memory) : memory_(memory) {}

    FEDTD_INLINE float* floats(int64_t count) {
        float* start = memory_ ? memory_ + used_ : nullptr;
        used_ += ceil_div(count, kLanes) * kLanes;
        return start;
    }
    // A place that one client used for floats may hold the next one's integers; a team's barrier lies between.
    FEDTD_INLINE int* ints(int64_t count) { return reinterpret_cast<int*>(floats(count)); }
    FEDTD_INLINE int64_t used() const { return used_; }

private:
    float* memory_;
    int64_t used_ = 0;
};

// One row per node. `tangent` is the derivative of `value` along a direction in feature space (see dual.h).
struct Matrix {
    float* value = nullptr;
    float* tangent = nullptr;
    int width = 0;
};

// One Lanes per node, in which lane l belongs to head l mod heads.
struct Attention {
    Matrix source, target, peak, inverse_total, agreement, d_source, d_target;
};

// The values of a client's features, where they differ from the batch's.
struct FeatureBuffers {
    float *by_row = nullptr, *by_column = nullptr, *dense = nullptr;
};

// One pass through the network and back: on the client's own graph, or on a perturbed copy.
struct View {
    Matrix projected, mixed, hidden, scores, logits;
    Matrix d_projected, d_mixed, d_hidden, d_scores, d_logits;
    Matrix normalised, inverse_deviation;
    Attention attention[2];
    float* node_scale;
    int* visits;
    FeatureBuffers features;
};

// What a kernel will do, as far as memory depends on it.
struct Demands {
    bool trains = false, keeps_best = false, calibrates = false;
    bool perturbs = false;
    int64_t added_pairs = 0;
};

FEDTD_INLINE int64_t added_pairs(const Perturbation& how, const Extent& size) {
    return static_cast<int64_t>(how.edge_add * (size.neighbors / 2 > size.nodes ? size.neighbors / 2 : size.nodes));
}

// Sums over rows are cut into chunks that workers take in any order, and that are then added up in a fixed one.
FEDTD_INLINE int chunk_count(int rows, int64_t sum_size) {
    constexpr int kFewestRows = 128, kMostChunks = 32, kMostFloats = 1 << 20;
    const int64_t affordable = kMostFloats / sum_size < kMostChunks ? kMostFloats / sum_size : kMostChunks;
    const int64_t chunks = rows / kFewestRows < affordable ? rows / kFewestRows : affordable;
    return chunks > 1 ? static_cast<int>(chunks) : 1;
}

struct Workspace {
    float* second_transposed;
    View own, perturbed;
    int* counter;
    int *row_begin, *row_end, *neighbors;  // of the perturbed graph

    // Each is the client's rows of W1, then the tail. The tail's gradient is kept per chunk of nodes.
    float *parameters, *mean, *variance, *gradient, *best;
    float *slope, *grams[3], *partial_grams;

    FEDTD_INLINE Workspace(Arena& arena, const Shape& shape, const Extent& size, const Demands& demands) {
        const bool second_order = demands.trains && demands.perturbs;
        const int64_t first = int64_t{size.rows} * shape.first_width(), all = first + shape.tail_size();
        const int64_t gram = int64_t{shape.first_width()} * shape.first_width();
        counter = arena.ints(1);
        second_transposed = arena.floats(shape.second_width() * shape.hidden_width());
        carve(arena, own, shape, size, demands, demands.trains && shape.attends());
        if (demands.perturbs) carve(arena, perturbed, shape, size, demands, true);
        row_begin = arena.ints(demands.perturbs ? size.nodes : 0);
        row_end = arena.ints(demands.perturbs ? size.nodes : 0);
        neighbors = arena.ints(demands.perturbs ? size.neighbors + 2 * demands.added_pairs : 0);

        parameters = arena.floats(demands.trains ? all : 0);
        mean = arena.floats(demands.trains ? all : 0);
        variance = arena.floats(demands.trains ? all : 0);
        const int64_t tails = int64_t{chunk_count(size.nodes, shape.tail_size())} * shape.tail_size();
        gradient = arena.floats(demands.trains ? first + tails : 0);
        best = arena.floats(demands.keeps_best ? all : 0);
        slope = arena.floats(second_order ? int64_t{size.nodes} * shape.first_width() : 0);
        for (float*& matrix : grams) matrix = arena.floats(second_order ? gram : 0);
        const int longest = size.nodes > size.rows ? size.nodes : size.rows;
        partial_grams = arena.floats(second_order ? chunk_count(longest, gram) * gram : 0);
    }

private:
    FEDTD_INLINE static void carve(Arena& arena, View& view, const Shape& shape, const Extent& size,
                                   const Demands& demands, bool thins_features) {
        const auto matrix = [&](int width, bool needed = true) {
            const int64_t floats = needed ? int64_t{size.nodes} * width : 0;
            float* value = arena.floats(floats);
            return Matrix{value, arena.floats(demands.trains && demands.perturbs ? floats : 0), width};
        };
        // After a plain ReLU the hidden units alone tell the slope, so activation can work in place.
        const bool in_place = !shape.attends() && !shape.layer_norm, back = demands.trains;
        view.projected = matrix(shape.first_width());
        view.mixed = matrix(shape.hidden_width());
        view.hidden = in_place ? view.mixed : matrix(shape.hidden_width());
        view.scores = matrix(shape.second_width());
        view.logits = matrix(shape.class_width());
        view.d_logits = matrix(shape.class_width(), back);
        view.d_scores = matrix(shape.second_width(), back);
        view.d_hidden = matrix(shape.hidden_width(), back);
        view.d_mixed = in_place ? view.d_hidden : matrix(shape.hidden_width(), back);
        view.d_projected = shape.attends() || demands.calibrates ? matrix(shape.first_width(), back) : view.projected;
        view.normalised = matrix(shape.hidden_width(), shape.layer_norm);
        view.inverse_deviation = matrix(kLanes, shape.layer_norm);
        for (Attention& layer : view.attention) {
            if (!shape.attends()) break;
            layer = {matrix(kLanes),       matrix(kLanes),       matrix(kLanes),      matrix(kLanes),
                     matrix(kLanes, back), matrix(kLanes, back), matrix(kLanes, back)};
        }
        view.node_scale = arena.floats(size.nodes);
        view.visits = arena.ints(size.nodes);
        if (!thins_features) return;
        view.features = {arena.floats(size.nonzeros), arena.floats(back ? size.nonzeros : 0),
                         arena.floats(int64_t{size.dense_nodes} * shape.features)};
    }
};

FEDTD_INLINE Demands demands_of(const TrainArgs& args, const Extent& size) {
    const bool calibrates = !args.shuffles.empty();
    const int64_t added = calibrates ? size.neighbors : added_pairs(args.perturbation, size);
    return {true, args.keep_best, calibrates, calibrates || args.perturbation.copies > 0, added};
}

FEDTD_INLINE Demands demands_of(const PredictArgs& args, const Extent& size) {
    return {false, false, false, args.perturbation.copies > 0, added_pairs(args.perturbation, size)};
}

// For the counters through which a team's blocks talk on a GPU: a cache line.
constexpr int kSignalWords = 32;

// The floats that one team needs for any of the jobs: a multiple of kLanes.
template <class Args>
FEDTD_INLINE int64_t workspace_words(const Args& args) {
    Arena arena(nullptr);
    const Workspace measured(arena, args.shape, args.jobs.largest, demands_of(args, args.jobs.largest));
    return kSignalWords + arena.used();
}

}  // namespace fedtd

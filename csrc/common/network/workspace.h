// A team's scratch memory. Each client carves its own from the start of it, so a small client stays in cache.
// The same code, run without memory, says how much the largest client needs.
#pragma once

#include "common/network/args.h"

namespace fedtd {

// A team's memory, and a smaller store that is quicker to reach: a GPU block's shared memory.
struct Stores {
    float *memory, *near;
    int near_size;
};

// What comes first and fits goes to the near store.
class Arena {
public:
    FEDTD_INLINE explicit Arena(const Stores& stores) : stores_(stores) {}

    FEDTD_INLINE float* floats(int64_t count) {
        count = (count + kLanes - 1) & -int64_t{kLanes};
        if (stores_.near && count <= stores_.near_size)
            return stores_.near + (stores_.near_size -= static_cast<int>(count));
        float* start = stores_.memory ? stores_.memory + used_ : nullptr;
        used_ += count;
        return start;
    }
    // A place that one client used for floats may hold the next one's integers; a team's barrier lies between.
    FEDTD_INLINE int* ints(int64_t count) { return reinterpret_cast<int*>(floats(count)); }
    FEDTD_INLINE int64_t used() const { return used_; }

private:
    Stores stores_;
    int64_t used_ = 0;
};

// One row per node or sample. `tangent` is the derivative of `value` along a direction in feature space (see dual.h).
struct Matrix {
    float *value, *tangent;
    int width;
};

// The columns of Stage::attention. Each is one Lanes, in which lane l belongs to head l mod heads.
enum AttentionColumn {
    kDSource = 0,
    kDTarget = kLanes,
    kSlopesWidth = 2 * kLanes,  // with Messages, there are only those two
    kSource = 2 * kLanes,
    kTarget = 3 * kLanes,
    kPeak = 4 * kLanes,
    kInverseTotal = 5 * kLanes,
    kAgreement = 6 * kLanes,
    kAttentionWidth = 7 * kLanes
};

// Flags are drawn for so many at once, at most, and are read as far past their end.
constexpr int kFlagPadding = 64;

FEDTD_INLINE int64_t flag_words(int64_t count) { return (count + 2 * kFlagPadding) / 32; }

// A graph's messages, for cpu/messages.h. The node at place i of the visits receives those in the slots from ptr[i] on,
// its own first. `replies` has the slot of the message that goes the other way, and `pairs` numbers its draws.
struct Messages {
    int *ptr, *senders, *pairs, *replies;  // `ptr` is null if there are none
    int *own, *next;                       // per node, while they are listed

    FEDTD_INLINE void carve(Arena& arena, int nodes, int64_t entries) {
        ptr = arena.ints(nodes + 1), own = arena.ints(nodes), next = arena.ints(nodes);
        senders = arena.ints(nodes + entries), replies = arena.ints(nodes + entries);
        pairs = arena.ints(nodes + entries + 2 * kFlagPadding);
    }
};

// A layer's values for them: a float per head for each message, or for each node.
struct MessageValues {
    float *weights, *d_scores, *flags;
    float *sources, *targets, *inverse_totals;

    FEDTD_INLINE void carve(Arena& arena, int nodes, int64_t entries, int64_t heads, bool trains) {
        const int64_t count = (nodes + entries) * heads;
        weights = arena.floats(count), d_scores = arena.floats(trains ? count : 0),
        flags = arena.floats(flag_words(count));
        sources = arena.floats(nodes * heads), targets = arena.floats(nodes * heads),
        inverse_totals = arena.floats(nodes * heads);
    }
};

// The entries of a sparse matrix that dropout has kept, a flag each, and its factor on them. Null flags keep all.
struct KeptEntries {
    const void* flags;
    float scale;
};

// One layer's values and slopes. Those that are never needed at the same time share their memory.
struct Stage {
    Matrix projected, mixed, output, d_projected, d_mixed, d_output;
    Matrix normalised, inverse_deviation;
    Matrix attention;
    MessageValues messages;
    float* kept_units;  // dropout's flags
};

// The values of a client's features, where they differ from the batch's.
struct FeatureBuffers {
    float *by_row, *by_column, *dense;

    FEDTD_INLINE void carve(Arena& arena, const Shape& shape, const Extent& size, bool trains) {
        by_row = arena.floats(size.nonzeros);
        by_column = arena.floats(trains ? size.nonzeros : 0);
        dense = arena.floats(int64_t{size.dense_nodes} * shape.features());
    }
};

// For thinned.h: the entries that thinning has dropped from each row of X, or from each column.
struct DroppedRuns {
    int *places, *begins, *ends;
};

struct Dropped {
    DroppedRuns by_row, by_column;

    FEDTD_INLINE void carve(Arena& arena, const Extent& size) {
        by_row = {arena.ints(size.nonzeros), arena.ints(size.nodes), arena.ints(size.nodes)};
        by_column = {arena.ints(size.nonzeros), arena.ints(size.rows), arena.ints(size.rows)};
    }
};

// What a kernel will do, as far as memory depends on it. Each term of the loss adds its own demands.
struct Demands {
    bool on_cpu, attends;
    bool trains = false;
    bool second_order = false;
    bool keeps_projection = false;  // X * W1 must outlast a backward pass
    bool perturbs = false;
    int64_t added_pairs = 0;
    int batch_size = 0;  // 0: no minibatches
    int largest_member = 0;

    FEDTD_INLINE explicit Demands(const NetworkArgs& args)
        : on_cpu(args.on_cpu), attends(args.shape.first().attends()) {}

    FEDTD_INLINE bool lists_messages() const { return on_cpu && attends && !second_order; }
    // In the lists of neighbours of any graph that a pass runs on.
    FEDTD_INLINE int64_t most_entries(const Extent& size) const { return size.neighbors + 2 * added_pairs; }
};

// What mixing needs to know of each node, and the edges of a graph that the kernel makes.
struct EdgeBuffers {
    float* scale;
    int *visits, *begin, *end, *neighbors;
    Messages messages;

    FEDTD_INLINE void carve_for_given(Arena& arena, int nodes, int64_t entries, const Demands& demands) {
        scale = arena.floats(nodes);
        visits = arena.ints(nodes);
        messages.ptr = nullptr;
        if (demands.lists_messages()) messages.carve(arena, nodes, entries);
    }
    FEDTD_INLINE void carve(Arena& arena, int nodes, int64_t entries, const Demands& demands) {
        carve_for_given(arena, nodes, entries, demands);
        begin = arena.ints(nodes);
        end = arena.ints(nodes);
        neighbors = arena.ints(entries);
    }
};

// One pass through the network and back: on the client's own graph, or on a perturbed copy.
struct View {
    Stage stages[kMaxLayers];
    Matrix pooled, d_pooled;
    FeatureBuffers features;                                        // after dropout, or a minibatch's
    EdgeBuffers edges;                                              // a minibatch's
    float* probabilities;                                           // of the classes, for energy_score.h
    float *energies, *energy_tangents, *factors, *factor_tangents;  // for the same, a float per sample
    int* node_numbers;  // 0, 1, 2 and so on: all of a minibatch's nodes are dense

    FEDTD_INLINE void carve(Arena& arena, const Shape& shape, const Extent& size, const Demands& demands) {
        const auto matrix = [&](int rows, int width, bool needed) {
            const int64_t floats = needed ? int64_t{rows} * width : 0;
            float* value = arena.floats(floats);
            return Matrix{value, arena.floats(demands.second_order ? floats : 0), width};
        };
        const bool back = demands.trains;
        for (int l = 0; l < shape.depth; ++l) {
            const Layer& layer = shape.layers[l];
            const int rows = l + 1 < shape.depth ? size.nodes : size.samples, width = layer.width();
            const bool in_place = layer.is_plain_relu() || layer.activation == Activation::none;
            const bool mixes = layer.mixing != Mixing::none;
            const bool keeps = layer.attends() || (l == 0 && demands.keeps_projection);
            Stage& stage = stages[l];
            stage.projected = matrix(rows, layer.projected_width(), true);
            stage.mixed = mixes ? matrix(rows, width, true) : stage.projected;
            stage.output = in_place ? stage.mixed : matrix(rows, width, true);
            stage.d_output = matrix(rows, width, back);
            stage.d_mixed = in_place ? stage.d_output : matrix(rows, width, back);
            stage.d_projected = keeps   ? matrix(rows, layer.projected_width(), back)
                                : mixes ? stage.projected
                                        : stage.d_mixed;
            if (layer.layer_norm)
                stage.normalised = matrix(rows, width, true), stage.inverse_deviation = matrix(rows, 1, true);
            stage.kept_units = arena.floats(
                demands.on_cpu && layer.activation != Activation::none ? flag_words(int64_t{rows} * width) : 0);
            if (!layer.attends()) continue;
            if (demands.lists_messages()) {
                stage.attention = matrix(rows, kSlopesWidth, back);
                stage.messages.carve(arena, rows, demands.most_entries(size), layer.heads, back);
            } else {
                stage.attention = matrix(rows, kAttentionWidth, true);
            }
        }
        if (shape.pools()) {
            pooled = matrix(size.samples, shape.last().input_width(), true);
            d_pooled = matrix(size.samples, shape.last().input_width(), back);
        }
        if (!back) return;
        const int scored = demands.second_order ? size.samples : 0;
        probabilities = arena.floats(int64_t{scored} * shape.last().width());
        energies = arena.floats(scored), energy_tangents = arena.floats(scored);
        factors = arena.floats(scored), factor_tangents = arena.floats(scored);

        const int64_t most = int64_t{demands.batch_size} * demands.largest_member;
        const int batch_nodes = most < size.nodes ? static_cast<int>(most) : size.nodes;
        Extent copied = shape.drops_inputs() ? size : Extent{};
        if (copied.dense_nodes < batch_nodes) copied.dense_nodes = batch_nodes;
        features.carve(arena, shape, copied, true);
        if (demands.batch_size) edges.carve(arena, batch_nodes, demands.most_entries(size), demands);
        node_numbers = arena.ints(batch_nodes);
    }
};

// What every kernel needs.
struct Workspace {
    int* counter;
    float* transposed;  // the tail's matrices, each at its own offset
    View own, perturbed;
    EdgeBuffers own_edges, perturbed_edges;
    FeatureBuffers perturbed_features;

    FEDTD_INLINE void carve(Arena& arena, const Shape& shape, const Extent& size, const Demands& demands) {
        counter = arena.ints(2);  // the second is for cpu/stepped.h
        transposed = arena.floats(shape.tail_size);
        own.carve(arena, shape, size, demands);
        own_edges.carve_for_given(arena, size.nodes, size.neighbors, demands);
        if (!demands.perturbs) return;
        perturbed.carve(arena, shape, size, demands);
        perturbed_edges.carve(arena, size.nodes, demands.most_entries(size), demands);
        perturbed_features.carve(arena, shape, size, demands.trains);
    }
};

// Sums over rows are cut into chunks that workers take in any order, and that are then added up in a fixed one.
FEDTD_INLINE int chunk_count(int rows, int sum_size) {
    constexpr int kFewestRows = 128, kMostChunks = 32, kMostFloats = 1 << 20;
    if (rows < 2 * kFewestRows) return 1;
    const int affordable = kMostFloats / sum_size < kMostChunks ? kMostFloats / sum_size : kMostChunks;
    const int chunks = rows / kFewestRows < affordable ? rows / kFewestRows : affordable;
    return chunks > 1 ? chunks : 1;
}

// For products of the form A^T B, of the first layer's width on both sides.
struct GramBuffers {
    float *results[3], *partial;

    FEDTD_INLINE void carve(Arena& arena, const Shape& shape, const Extent& size) {
        const int floats = shape.first_width() * shape.first_width();
        for (float*& result : results) result = arena.floats(floats);
        partial = arena.floats(int64_t{chunk_count(size.nodes > size.rows ? size.nodes : size.rows, floats)} * floats);
    }
};

// For the counters through which a team's blocks talk on a GPU: a cache line.
constexpr int kSignalWords = 32;

// The floats that a team needs for a client of this size: a multiple of kLanes.
template <class Args>
int64_t workspace_words(const Args& args, const Extent& size) {
    Arena arena({});
    typename Args::Memory measured;
    measured.carve(arena, args, size);
    return kSignalWords + arena.used();
}

// For any of the jobs.
template <class Args>
int64_t workspace_words(const Args& args) {
    return workspace_words(args, args.jobs.largest);
}

}  // namespace fedtd

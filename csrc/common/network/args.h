// What the fused kernels share: they train all clients, or predict for all of them, in one call.
//
// The mathematics in this folder is written once, over two types that each back end defines before including it:
// `Lanes`, 16 floats worked on together, and `Team`, the workers that share one client (see cpu/lanes.h, cpu/team.h).
// Every sum runs in an order that the client's sizes fix, so the team's size changes no bit.
//
// What a team knows of its client is the same for all its workers, so on a GPU it lies in shared memory. It therefore
// has no constructors, changes only inside Team::update, and reaches a phase by reference.
#pragma once

#include "common/network/shape.h"
#include "common/random.h"

namespace fedtd {

// The sizes of a client, or bounds on the sizes of all.
struct Extent {
    int nodes, neighbors, nonzeros, dense_nodes, samples;
    int rows;  // of W1 that it holds while training
};

// All clients' graphs and features, as ops.Graphs and ops.Features hold them. A sample is what has a label: a node, or
// for a network that pools, a member graph.
struct Batch {
    Span<const int> ptr, offsets, neighbors;
    Span<const int> feature_offsets, columns;
    Span<const float> values;
    Span<const int> dense_ptr, dense_nodes;  // client k's dense rows are dense_ptr[k] to dense_ptr[k + 1]
    Span<const float> dense;
    Span<const int> sample_ptr;  // per client
    Span<const int> member_ptr;  // per member graph, its first node; empty if the samples are nodes
    int largest_member;          // in nodes
    bool is_binary;              // every sparse feature is 1, and they may be dense enough for binary.h

    FEDTD_INLINE Extent extent_of(int64_t client, int rows) const {
        const int first = ptr[client], end = ptr[client + 1];
        return {end - first,
                offsets[end] - offsets[first],
                feature_offsets[end] - feature_offsets[first],
                dense_ptr[client + 1] - dense_ptr[client],
                sample_ptr[client + 1] - sample_ptr[client],
                rows};
    }
};

// Each client's sparse features by column, so that X^T G is a gather, with no atomics.
struct ColumnIndex {
    Span<const int> touched_ptr, touched;  // per client, the features that occur on it, ascending
    Span<const int> local_columns;         // Batch::columns, as places in the client's `touched`
    Span<const int> offsets;               // per touched feature, its run in the three arrays below
    Span<const int> nodes, positions;      // an entry's node and place in the CSR, both from the client's first
    Span<const float> values;
};

// For the clients whose dense rows are L * R^T (see low_rank.h), L and then R. `ptr` is empty if there are none.
struct DenseFactors {
    Span<const int64_t> ptr;
    Span<const float> values;
    int most_rank;
};

// Job j runs client clients[j] from model j, or from the only model.
struct Jobs {
    Span<const int64_t> clients;
    Span<const int64_t> numbers;     // its number in the federation, which keys its random draws
    Span<const int64_t> sample_ptr;  // where its samples go in the outputs
    Span<const int64_t> order;       // the jobs, dearest first
    Span<const float> costs;         // per job, in any unit
    double total_cost;
    Span<const float> first_weights, tails;  // of each model
    Extent largest;
    Span<float> workspace;  // for one team or more: see workspace_words()
};

// Either may be empty. Rows are not padded.
struct Outputs {
    Span<float> logits, hidden;
};

struct NetworkArgs {
    Shape shape;
    Batch batch;
    Jobs jobs;
    Key round_key;
    Outputs outputs;
    bool on_cpu;  // whose shortcuts need other memory
};

struct Perturbation {
    int copies;  // 0: none
    float edge_drop, feature_drop;
    double edge_add;

    FEDTD_INLINE int64_t added_pairs(const Extent& size) const {
        return static_cast<int64_t>(edge_add * (size.neighbors / 2 > size.nodes ? size.neighbors / 2 : size.nodes));
    }
};

}  // namespace fedtd

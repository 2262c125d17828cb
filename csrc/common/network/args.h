// The fused kernels for two-layer graph networks: train all clients, or predict for all of them, in one call.
//
// The mathematics in this folder is written once, over two types that each back end defines before including it:
// `Lanes`, 16 floats worked on together, and `Team`, the workers that share one client (see cpu/lanes.h, cpu/team.h).
// Every sum runs in an order that the client's sizes fix, so the team's size changes no bit.
#pragma once

#include "common/kernel.h"
#include "common/random.h"

namespace fedtd {

constexpr int kLanes = 16;

FEDTD_INLINE constexpr int padded(int width) { return ceil_div(width, kLanes) * kLanes; }

enum class Mixing { gcn, sage, gat };

// A model is W1 (features x first_width), then the tail below. Widths are padded with zeros to whole Lanes.
// GraphSAGE has two parts in each width: what a node sends to its neighbours, then what it keeps.
struct Shape {
    Mixing mixing;
    int features, hidden, classes, heads;
    bool layer_norm;
    float dropout;

    FEDTD_INLINE bool attends() const { return mixing == Mixing::gat; }
    FEDTD_INLINE int parts() const { return mixing == Mixing::sage ? 2 : 1; }
    FEDTD_INLINE int hidden_width() const { return padded(hidden); }
    FEDTD_INLINE int class_width() const { return padded(classes); }
    FEDTD_INLINE int first_width() const { return parts() * hidden_width(); }
    FEDTD_INLINE int second_width() const { return parts() * class_width(); }
    // The rows of W2 (second_width x hidden_width) that are not trailing padding.
    FEDTD_INLINE int second_rows() const { return second_width() - class_width() + classes; }

    // Offsets in the tail. A layer's vectors are its bias and, for GAT, its source and target attention.
    FEDTD_INLINE int vectors_per_layer() const { return attends() ? 3 : 1; }
    FEDTD_INLINE int first_vectors() const { return 0; }
    FEDTD_INLINE int norm_vectors() const { return vectors_per_layer() * hidden_width(); }
    FEDTD_INLINE int second_weights() const { return norm_vectors() + (layer_norm ? 2 * hidden_width() : 0); }
    FEDTD_INLINE int second_vectors() const { return second_weights() + second_width() * hidden_width(); }
    FEDTD_INLINE int tail_size() const { return second_vectors() + vectors_per_layer() * class_width(); }
    FEDTD_INLINE int64_t first_size() const { return int64_t{features} * first_width(); }
    FEDTD_INLINE int64_t size() const { return first_size() + tail_size(); }
};

// All clients' graphs and features, as ops.Graphs and ops.Features hold them.
struct Batch {
    Span<const int> ptr, offsets, neighbors;
    Span<const int> feature_offsets, columns;
    Span<const float> values;
    Span<const int> dense_ptr, dense_nodes;  // client k's dense rows are dense_ptr[k] to dense_ptr[k + 1]
    Span<const float> dense;
};

// Each client's sparse features by column, so that X^T G is a gather, with no atomics.
struct ColumnIndex {
    Span<const int> touched_ptr, touched;  // per client, the features that occur on it, ascending
    Span<const int> local_columns;         // Batch::columns, as places in the client's `touched`
    Span<const int> offsets;               // per touched feature, its run in the three arrays below
    Span<const int> nodes, positions;      // an entry's node and place in the CSR, both from the client's first
    Span<const float> values;
};

// The sizes of a client, or bounds on the sizes of all.
struct Extent {
    int nodes, neighbors, nonzeros, dense_nodes;
    int rows;  // of W1 that it holds while training
};

// Job j runs client clients[j] from model j, or from the only model.
struct Jobs {
    Span<const int64_t> clients;
    Span<const int64_t> numbers;   // its number in the federation, which keys its random draws
    Span<const int64_t> node_ptr;  // where its nodes go in per-node outputs
    Span<const int64_t> order;     // the jobs, dearest first
    Span<const float> costs;       // per job, in any unit
    Span<const float> models;
    Extent largest;
    Span<float> workspace;  // for one team or more: see workspace_words()
};

struct Perturbation {
    int copies;  // 0: none
    float edge_drop, feature_drop;
    double edge_add;
};

struct Optimizer {
    int steps;
    bool decoupled;  // AdamW
    float learning_rate, weight_decay;
};

// Either may be empty. Rows are not padded.
struct Outputs {
    Span<float> logits, hidden;
};

struct TrainArgs {
    Shape shape;
    Batch batch;
    ColumnIndex index;
    Jobs jobs;
    Span<const int> labels;
    Span<const uint8_t> roles;
    Optimizer optimizer;
    bool keep_best;
    Span<const float> logit_offsets;  // jobs x class_width(), added for cross-entropy and validation; or empty
    Key round_key, run_key;

    Perturbation perturbation;  // with copies, L_ESC joins the loss
    float shift_weight, softening;
    Span<const float> slope_weights;  // per job, a further factor on |dS/dX|^2; empty: 1
    bool bracketed;                   // the score is (E - M) / E, and not FedTGE's p - q / p
    Span<const int> shuffles;         // steps x features: with any, FedTGE's calibration follows

    // Job j holds row_ptr[j + 1] - row_ptr[j] rows of W1: all of them, or else those that it touches.
    Span<const int64_t> row_ptr;
    Span<const float> shared;  // what idle_update() gave, or empty; it is subtracted from the rows below
    Span<int> row_ids;
    Span<float> row_updates, tail_updates;
    Outputs outputs;
};

struct PredictArgs {
    Shape shape;
    Batch batch;
    Jobs jobs;
    Perturbation perturbation;
    Key round_key;
    Outputs outputs;
    Span<float> energies;  // nodes x (1 + copies), or empty: on the graph itself, then on each perturbed copy
};

// What the optimiser does to weights whose gradient is always zero. It is the same on every client.
struct IdleArgs {
    Optimizer optimizer;
    Span<const float> weights;
    Span<float> update;
};

FEDTD_DECLARE_KERNEL(train, TrainArgs);
FEDTD_DECLARE_KERNEL(predict, PredictArgs);
FEDTD_DECLARE_KERNEL(idle_update, IdleArgs);

}  // namespace fedtd

// Steps of Adam on a trigger generator and a two-layer GCN together, as attacks/generators/training.py takes them:
//
//     h = [relu(x * U + a), 1]        a row for each victim
//     Z = [X * W1; h * (V * W1)]      the real nodes' rows, and then those of the triggers
//     loss = cross-entropy of A * relu(A * Z + b1) * W2^T + b2, with A normalised
//
// Nearly all weights are the decoder's, V. A step reads it once: each block of its rows gets both gradients, its step
// and its share of the next V * W1 while it is in the cache. That costs 3 x units multiplications a weight.
// It runs on one thread of the CPU.
#pragma once

#include "common/sparse_products.h"

namespace fedtd {

struct SparseMatrix {
    SparsePattern pattern;
    Span<const float> values;
};

// Three arrays of one size, end to end: the weights, and Adam's means and variances.
struct Trained {
    Span<float> state;

    FEDTD_INLINE int64_t size() const { return state.size / 3; }
    FEDTD_INLINE float* weights() const { return state.data; }
};

struct GeneratorStepsArgs {
    int64_t first_step, steps;  // counted from 1
    float learning_rate, weight_decay, edge_threshold;
    int64_t trigger_size;
    // X and its transpose, and the same for the victims' x, whose columns are the rows of `encoder`.
    SparseMatrix features, features_transposed, inputs, inputs_transposed;
    // Symmetric, with a loop at each node. An entry's weight is links[link_of_entry], or 1 where that number is -1.
    SparsePattern adjacency;
    Span<const int32_t> link_of_entry;
    // Victims x pairs of trigger nodes. With a `wiring`, each step overwrites them by h * wiring > edge_threshold.
    Span<float> links;
    Span<const int32_t> labels;  // of every node; -1 is not scored
    // `decoder` holds a part of V, and the rest is zero. Its rows are ascending features, and each of its columns has
    // the number (unit of h) * trigger_size + (node of the trigger).
    Span<const int64_t> decoder_rows, decoder_columns;
    Trained encoder, encoder_bias, decoder, wiring, weight1, bias1, weight2, bias2;
};

FEDTD_DECLARE_KERNEL(generator_steps, GeneratorStepsArgs);

}  // namespace fedtd

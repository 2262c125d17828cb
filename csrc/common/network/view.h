// What one pass through the network works on.
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

// What a loss outside the kernel needs of a pass (see cpu/stepped.h). Rows of hidden units need no padding.
struct Outside {
    const Key* dropout_keys;  // by layer, in place of the pass's own streams
    int64_t client_number;
    int hidden_layer;
    float* hidden;               // that layer's output before dropout
    const float* hidden_slopes;  // null, or the loss's slope along it
};

struct Pass {
    const Shape* shape;
    const View* view;
    const float *tail, *transposed;
    Graph graph;
    Key key;
    float dropout_rate;
    const Outside* outside;  // usually null

    FEDTD_DEVICE const Outside* exposure(int l) const {
        return kTakesOutsideLosses && outside && outside->hidden_layer == l ? outside : nullptr;
    }
    FEDTD_DEVICE Key key_of_units(int l) const {
        if (kTakesOutsideLosses && outside && outside->dropout_keys)
            return derive(outside->dropout_keys[l], outside->client_number);
        return derive(key, output_dropout(l));
    }
    FEDTD_DEVICE const Layer& layer(int l) const { return shape->layers[l]; }
    FEDTD_DEVICE const Stage& stage(int l) const { return view->stages[l]; }
    FEDTD_DEVICE const Stage& last_stage() const { return stage(shape->depth - 1); }
    FEDTD_DEVICE Dropout dropout(int site) const { return {derive(key, site), dropout_rate}; }

    FEDTD_DEVICE bool is_pooled(int l) const { return shape->pools() && l == shape->depth - 1; }
    FEDTD_DEVICE int rows(int l) const { return is_pooled(l) ? graph.members.count : graph.edges.nodes; }
    // Of any layer but the first.
    FEDTD_DEVICE const Matrix& input(int l) const { return is_pooled(l) ? view->pooled : stage(l - 1).output; }
    FEDTD_DEVICE const Matrix& d_input(int l) const { return is_pooled(l) ? view->d_pooled : stage(l - 1).d_output; }
};

}  // namespace fedtd::FEDTD_TARGET

// What one pass through the network works on.
#pragma once

#include "common/network/graph.h"

namespace fedtd::FEDTD_TARGET {

struct Pass {
    const Shape* shape;
    const View* view;
    const float *tail, *transposed;
    Graph graph;
    Key key;
    float dropout_rate;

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

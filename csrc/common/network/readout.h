// From the nodes' rows to one for each member graph: their sum, their mean, or the largest in each column.
//
// Given the values, all three are a weighted sum. Nodes that tie for a maximum share it evenly, as in torch.
#pragma once

#include "common/network/view.h"

namespace fedtd::FEDTD_TARGET {

// One member's nodes, in one Lanes of columns.
struct Pool {
    Matrix nodes;
    int begin, end, column;
    bool is_max;
    Lanes peak, share;

    FEDTD_DEVICE Pool(Readout readout, const Matrix& nodes, const Members& members, int member, int column)
        : nodes(nodes),
          begin(members.begin(member)),
          end(members.begin(member + 1)),
          column(column),
          is_max(readout == Readout::max),
          peak(0.0f),
          share(readout == Readout::mean ? 1.0f / (end - begin) : 1) {
        if (!is_max) return;
        peak = Plain::get(nodes, begin, column);
        for (int node = begin + 1; node < end; ++node) peak = larger(peak, Plain::get(nodes, node, column));
        Lanes ties = 0.0f;
        for (int node = begin; node < end; ++node) ties = ties + weight(node);
        share = reciprocal(ties);
    }

    FEDTD_DEVICE Lanes weight(int node) const {
        return is_max ? where_positive(peak - Plain::get(nodes, node, column), 0.0f, share) : share;
    }
};

// body(member, pool) for every member and Lanes of columns.
template <class Body>
FEDTD_DEVICE void for_pools(const Team& team, const Pass& pass, Body body) {
    const Matrix nodes = pass.stage(pass.shape->depth - 2).output;
    const Members members = pass.graph.members;
    const Readout readout = pass.shape->readout;
    team.rows(members.count, [=](int member) FEDTD_LAMBDA {
        for (int column = 0; column < nodes.width; column += kLanes)
            body(member, Pool(readout, nodes, members, member, column));
    });
}

template <class Run>
FEDTD_PHASE void pool(const Team& team, const Pass& pass) {
    float* pooled = Run::plane(pass.view->pooled);
    for_pools(team, pass, [=](int member, const Pool& pool) FEDTD_LAMBDA {
        Lanes total = 0.0f;
        for (int node = pool.begin; node < pool.end; ++node)
            total = total + pool.weight(node) * load(Run::plane(pool.nodes) + at(pool.nodes, node, pool.column));
        store(pooled + at(pool.nodes, member, pool.column), total);
    });
}

template <class Run>
FEDTD_PHASE void pool_back(const Team& team, const Pass& pass) {
    const float* d_pooled = Run::plane(pass.view->d_pooled);
    float* d_nodes = Run::plane(pass.stage(pass.shape->depth - 2).d_output);
    for_pools(team, pass, [=](int member, const Pool& pool) FEDTD_LAMBDA {
        const Lanes slope = load(d_pooled + at(pool.nodes, member, pool.column));
        for (int node = pool.begin; node < pool.end; ++node)
            store(d_nodes + at(pool.nodes, node, pool.column), pool.weight(node) * slope);
    });
}

}  // namespace fedtd::FEDTD_TARGET

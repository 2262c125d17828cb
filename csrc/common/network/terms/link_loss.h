// Mean binary cross-entropy on a client's links, and on non-links that each step draws anew. The network's outputs are
// embeddings, and a pair's logit is their inner product. training/graphs/link_loss.py is the reference.
#pragma once

#include "common/network/learner.h"

namespace fedtd::FEDTD_TARGET {

FEDTD_DEVICE int non_link_count(const Learner& learner) {
    const Span<const int64_t>& ptr = learner.terms().links.draw_ptr;
    return static_cast<int>(ptr[learner.number + 1] - ptr[learner.number]);
}

// As ops.pairs.NonEdges draws them.
FEDTD_PHASE void draw_non_links(const Team& team, const Learner& learner) {
    const Links& term = learner.terms().links;
    const Key key = derive(term.step_keys[learner.step], learner.args->jobs.numbers[learner.job]);
    const int64_t client = learner.number, first_node = learner.whole.edges.first_node, nodes = learner.size.nodes;
    int* ends = learner.work.terms.links.ends;
    team.each(non_link_count(learner), [&](int64_t draw) FEDTD_LAMBDA {
        const int64_t place = term.draw_ptr[client] + draw;
        const double luck = uniform(key, static_cast<uint32_t>(draw));
        const int64_t rank = term.lowest[place] + static_cast<int64_t>(luck * term.lengths[place]);
        const int64_t pair =
            rank + first_at_least(term.absent_before, term.barred_ptr[client], term.barred_ptr[client + 1], rank + 1);
        const int64_t row = first_at_least(term.row_starts, first_node, first_node + nodes, pair + 1) - 1;
        ends[2 * draw] = static_cast<int>(row - first_node);
        ends[2 * draw + 1] = static_cast<int>(row - first_node + 1 + pair - term.row_starts[row]);
    });
}

// Each node gets a list of the other ends of its non-links. It is sorted, so the order of the atomics changes no bit.
FEDTD_PHASE void list_non_links(const Team& team, const Learner& learner) {
    const Links::Memory to = learner.work.terms.links;
    const int nodes = learner.size.nodes;
    const int64_t ends = 2 * int64_t{non_link_count(learner)};
    int* total = learner.work.counter;
    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA {
        to.end[node] = 0;
        if (node == 0) *total = 0;
    });
    team.each(ends, [&](int64_t p) FEDTD_LAMBDA { team.add(to.end + to.ends[p], 1); });
    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA { to.end[node] = to.begin[node] = team.add(total, to.end[node]); });
    team.each(ends, [&](int64_t p) FEDTD_LAMBDA { to.others[team.add(to.end + to.ends[p], 1)] = to.ends[p ^ 1]; });
    team.each(nodes, [&](int64_t node) FEDTD_LAMBDA { sort_by_insertion(to.others, to.begin[node], to.end[node]); });
}

// `slopes` becomes, or with Adds gains, the loss's slope. Each pair is met from both ends, so that is a gather.
template <bool Adds>
FEDTD_PHASE void link_slopes(const Team& team, const Learner& learner, float* slopes) {
    const Links& term = learner.terms().links;
    const Links::Memory& drawn = learner.work.terms.links;
    const float* embeddings = learner.own.last_stage().output.value;
    const int width = learner.shape().last().width(), first = learner.whole.edges.first_node;
    const int* offsets = term.offsets.data + first;
    const float share = 1.0f / ((offsets[learner.size.nodes] - offsets[0]) / 2 + non_link_count(learner));
    team.rows(learner.size.nodes, [&](int node) FEDTD_LAMBDA {
        const float* own = embeddings + int64_t{node} * width;
        float* out = slopes + int64_t{node} * width;
        // The pair's loss is softplus(sign * logit).
        const auto add_pair = [&](int other_node, float sign) FEDTD_LAMBDA {
            const float* other = embeddings + int64_t{other_node} * width;
            Lanes products = 0.0f;
            FEDTD_NO_UNROLL for (int c = 0; c < width; c += kLanes) products =
                products + load(own + c) * load(other + c);
            const Lanes slope = sign * share / (1.0f + exponential(0.0f - larger(-87.0f, sign * fold(products))));
            FEDTD_NO_UNROLL for (int c = 0; c < width; c += kLanes) add_to(out + c, slope * load(other + c));
        };
        for (int c = 0; !Adds && c < width; c += kLanes) store(out + c, 0.0f);
        for (int p = offsets[node]; p < offsets[node + 1]; ++p) add_pair(term.neighbors[p] - first, -1);
        for (int p = drawn.begin[node]; p < drawn.end[node]; ++p) add_pair(drawn.others[p], 1);
    });
}

}  // namespace fedtd::FEDTD_TARGET

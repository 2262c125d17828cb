// One job's client, model and memory.
#pragma once

#include "common/network/pass.h"
#include "common/network/perturb.h"

namespace fedtd::FEDTD_TARGET {

template <class Args>
struct Client {
    const Args* args;
    int64_t job, number;  // `number` is its place in the batch
    int first_sample;
    Extent size;
    const float *first_weights, *tail;  // of the model that it is given
    Key key;
    Graph whole, copy;  // one perturbed copy is kept at a time, so memory does not grow with their number
    Pass own, perturbed;
    typename Args::Memory work;

    FEDTD_DEVICE const Shape& shape() const { return args->shape; }

    // `rows` is how many rows of W1 it trains. The passes still need their `tail`.
    FEDTD_DEVICE void open(const Args& given, int64_t place, int rows, const Stores& memory) {
        args = &given, job = place, number = given.jobs.clients[job];
        const Batch& batch = given.batch;
        size = batch.extent_of(number, rows);
        const int first = batch.ptr[number], nodes = size.nodes, features = shape().features();
        const int entry = batch.feature_offsets[first], dense = batch.dense_ptr[number];
        const int* offsets = batch.offsets.data + first;
        first_sample = batch.sample_ptr[number];
        const int64_t model = given.jobs.tails.size > shape().tail_size ? job : 0;
        first_weights = &given.jobs.first_weights[model * shape().first_size()];
        tail = &given.jobs.tails[model * shape().tail_size];
        key = derive(given.round_key, given.jobs.numbers[job]);
        Arena arena(memory);
        work.carve(arena, given, size);

        whole.x = {first,
                   nodes,
                   features,
                   entry,
                   size.nonzeros,
                   size.dense_nodes,
                   batch.feature_offsets.data + first,
                   batch.columns.data + entry,
                   batch.values.data + entry,
                   batch.dense_nodes.data + dense,
                   batch.dense.data + int64_t{dense} * features,
                   0,
                   nullptr,
                   nullptr,
                   nullptr,
                   nullptr,
                   {},
                   {},
                   {},
                   nullptr,
                   0,
                   {},
                   {}};
        whole.edges = {nodes,
                       first,
                       offsets[0],
                       offsets,
                       offsets + 1,
                       batch.neighbors.data,
                       work.own_edges.scale,
                       work.own_edges.visits,
                       &work.own_edges.messages};
        whole.members = {shape().pools() ? batch.member_ptr.data + first_sample : nullptr, size.samples, first};
        own.shape = perturbed.shape = &given.shape;
        own.transposed = perturbed.transposed = work.transposed;
        own.view = &work.own, perturbed.view = &work.perturbed;
        own.outside = perturbed.outside = nullptr;
    }

    // `copy` becomes the whole graph with these changes.
    FEDTD_ROUTINE void perturb(const Team& team, Key stream, float edge_drop, int64_t added, float feature_drop) {
        team.update([&]() FEDTD_LAMBDA {
            copy.become(whole);
            copy.edges = adjacency_in(work.perturbed_edges, size.nodes);
        });
        rewire(team, whole, stream, edge_drop, added, work.perturbed_edges, work.counter);
        prepare_to_mix(team, copy.edges, shape().first().mixing, work.perturbed_edges);
        thin(team, copy.x, work.perturbed_features, derive(stream, kThinnedFeatures), feature_drop, 1);
    }
    FEDTD_DEVICE void perturb(const Team& team, const Perturbation& how, int copy_number) {
        perturb(team, derive(derive(key, kCopies), copy_number), how.edge_drop, how.added_pairs(size),
                how.feature_drop);
    }

    // Forward from the features of the pass's graph, with `weights` as W1.
    FEDTD_DEVICE void run(const Team& team, const Pass& pass, const float* weights) const {
        project(team, pass.graph.x, weights, shape().first_width(), pass.stage(0).projected.value);
        forward<Plain>(team, pass);
    }

    // Leaves the logits of all of `graph`, without dropout, in the own pass.
    FEDTD_ROUTINE void evaluate(const Team& team, const Graph& graph, const float* weights) {
        team.update([&]() FEDTD_LAMBDA { own.graph.become(graph), own.key = 0, own.dropout_rate = 0; });
        run(team, own, weights);
    }
};

}  // namespace fedtd::FEDTD_TARGET

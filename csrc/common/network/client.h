// One job's client, model and memory.
#pragma once

#include "common/network/inputs.h"
#include "common/network/perturb.h"

namespace fedtd::FEDTD_TARGET {

struct Client {
    Inputs x;
    Adjacency graph;
    Extent size;
    const float* model;
    Key key;
    Arena arena;
    Workspace work;

    // `rows` is how many rows of W1 it trains.
    template <class Args>
    FEDTD_DEVICE Client(const Team& team, const Args& args, int64_t job, int rows, float* memory)
        : x(inputs_of(args.batch, args.shape.features, args.jobs.clients[job])),
          graph(adjacency_of(args.batch, args.jobs.clients[job])),
          size{x.nodes, graph.begin[x.nodes] - graph.begin[0], x.nonzeros, x.dense_count, rows},
          model(args.jobs.models.data + (args.jobs.models.size > args.shape.size() ? job * args.shape.size() : 0)),
          key(derive(args.round_key, args.jobs.numbers[job])),
          arena(memory),
          work(arena, args.shape, size, demands_of(args, size)) {
        graph = ready_to_mix(team, graph, args.shape.mixing, work.own);
    }

    // Each of the three overwrites the last copy.
    FEDTD_DEVICE Adjacency rewire(const Team& team, Mixing mixing, Key stream, float drop, int64_t added) const {
        return ready_to_mix(team, rewired(team, graph, stream, drop, added, work), mixing, work.perturbed);
    }
    FEDTD_DEVICE Adjacency perturbed_graph(const Team& team, Mixing mixing, const Perturbation& how, int copy) const {
        return rewire(team, mixing, copy_key(key, copy), how.edge_drop, added_pairs(how, size));
    }
    FEDTD_DEVICE Inputs perturbed_inputs(const Team& team, const Perturbation& how, int copy) const {
        const Key stream = derive(copy_key(key, copy), kThinnedFeatures);
        return thinned(team, x, work.perturbed.features, stream, how.feature_drop, 1);
    }
};

}  // namespace fedtd::FEDTD_TARGET

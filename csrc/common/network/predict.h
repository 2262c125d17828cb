// One client's logits and hidden units without dropout, and its energies E = -log sum exp(logits), on its own graph and
// on perturbed copies. W1 is read where it lies.
#pragma once

#include "common/network/client.h"
#include "common/network/losses.h"
#include "common/network/pass.h"

namespace fedtd::FEDTD_TARGET {

FEDTD_PHASE void predict_client(const Team& team, const PredictArgs& args, int64_t job, float* memory) {
    const Shape& shape = args.shape;
    const Client client(team, args, job, 0, memory);
    const float* tail = client.model + shape.first_size();
    const int64_t first_row = args.jobs.node_ptr[job];
    const int views = 1 + args.perturbation.copies;
    transpose_second(team, shape, tail, client.work.second_transposed);
    for (int number = 0; number < views; ++number) {
        const View& view = number ? client.work.perturbed : client.work.own;
        const Inputs x = number ? client.perturbed_inputs(team, args.perturbation, number - 1) : client.x;
        const Adjacency graph =
            number ? client.perturbed_graph(team, shape.mixing, args.perturbation, number - 1) : client.graph;
        const Pass pass{shape, view, graph, tail, client.work.second_transposed};
        project(team, x, client.model, shape.first_width(), view.projected.value);
        forward<Plain>(team, pass);
        if (number == 0) write_outputs(team, pass, args.outputs, first_row);
        team.rows(args.energies.empty() ? 0 : x.nodes, [&](int node) FEDTD_LAMBDA {
            const Lanes energy = Softmax<Plain>(view.logits, node, shape.classes).energy();
            store_uniform(&args.energies[(first_row + node) * views + number], energy);
        });
    }
}

}  // namespace fedtd::FEDTD_TARGET

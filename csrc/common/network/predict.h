// One client's logits and hidden units without dropout, and its energies E = -log sum exp(logits), on its own graph and
// on perturbed copies. W1 is read where it lies.
#pragma once

#include "common/network/client.h"
#include "common/network/kernels.h"
#include "common/network/softmax.h"

namespace fedtd::FEDTD_TARGET {

// Into every `step`-th float.
FEDTD_PHASE void write_energies(const Team& team, const Pass& pass, float* to, int step) {
    for_softmaxes(
        team, pass.last_stage().output, pass.graph.samples(), pass.shape->classes(), nullptr,
        [](int) FEDTD_LAMBDA { return true; },
        [=](int row, const Softmax& softmax)
            FEDTD_LAMBDA { store_uniform(to + int64_t{row} * step, softmax.energy()); });
}

FEDTD_ROUTINE void predict_client(const Team& team, const PredictArgs& args, int64_t job, const Stores& memory) {
    FEDTD_TEAM_STATE Client<PredictArgs> client;
    team.update([&]() FEDTD_LAMBDA {
        client.open(args, job, 0, memory);
        client.own.tail = client.tail;
    });
    prepare_to_mix(team, client.whole.edges, args.shape.first().mixing, client.work.own_edges);
    transpose_weights(team, args.shape, client.own.tail, client.work.transposed);
    const int views = 1 + args.perturbation.copies;
    for (int view = 0; view < views; ++view) {
        if (view) client.perturb(team, args.perturbation, view - 1);
        client.evaluate(team, view ? client.copy : client.whole, client.first_weights);
        const int64_t first_row = args.jobs.sample_ptr[client.job];
        if (view == 0) write_outputs(team, client.own, args.outputs, first_row);
        if (!args.energies.empty()) write_energies(team, client.own, &args.energies[first_row * views + view], views);
    }
}

}  // namespace fedtd::FEDTD_TARGET

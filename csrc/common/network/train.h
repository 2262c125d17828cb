// All of one client's local steps, while its data are in cache. A step costs about
// (non-zero features + edges + rows of W1 held) x width, and L_ESC three times that plus (nodes + rows) x width^2.
#pragma once

#include "common/network/energy_shift.h"

namespace fedtd::FEDTD_TARGET {

FEDTD_PHASE void add_cross_entropy_gradient(Learner& learner, int step) {
    const Pass pass = learner.training_pass(learner.work.own, learner.client.graph, step, 0);
    const Inputs x = learner.run(pass, learner.client.x, learner.work.parameters);
    start_cross_entropy(learner.team, pass.view, learner.nodes(), learner.shape.classes, learner.known);
    learner.add_tail<Plain>(pass);
    project_back(learner.team, x, pass.view.d_projected.value, learner.width, learner.work.gradient);
}

FEDTD_PHASE int validation_hits(Learner& learner) {
    const Matrix logits = learner.evaluate().view.logits;
    const Supervision known = learner.known;
    const int classes = learner.shape.classes;
    return learner.count([=](int64_t node) FEDTD_LAMBDA {
        if (!(known.roles[node] & kValidationRole)) return false;
        const float* row = logits.value + node * logits.width;
        int best = 0;
        float highest = 0;
        for (int c = 0; c < classes; ++c) {
            const float logit = known.offsets ? row[c] + known.offsets[c] : row[c];
            if (c == 0 || logit > highest) best = c, highest = logit;
        }
        return best == known.labels[node];
    });
}

FEDTD_PHASE void train_client(const Team& team, const TrainArgs& args, int64_t job, float* memory) {
    Learner learner(team, args, job, memory);
    const Workspace& work = learner.work;
    const uint8_t* roles = learner.known.roles;
    const bool chooses =
        args.keep_best && learner.count([=](int64_t node) FEDTD_LAMBDA { return roles[node] & kValidationRole; });
    learner.download();

    Adam adam(args.optimizer);
    PerturbedCopy copy{};
    int best_hits = -1;
    for (int step = 0; step < args.optimizer.steps; ++step) {
        if (args.perturbation.copies > 0) {
            add_energy_shift_gradient(learner, step, copy);
        } else {
            add_cross_entropy_gradient(learner, step);
        }
        learner.step_all(adam);
        if (const int hits = chooses ? validation_hits(learner) : -1; hits > best_hits) {
            best_hits = hits;
            copy_floats(team, work.parameters, work.best, learner.parameter_count());
        }
    }
    if (chooses) {
        copy_floats(team, work.best, work.parameters, learner.parameter_count());
        learner.weights_changed();
    }
    if (!args.shuffles.empty()) {
        calibrate_norm(learner, args.optimizer.steps + 1);
        add_cross_entropy_gradient(learner, args.optimizer.steps);
        Adam fresh(args.optimizer);
        learner.step_all(fresh);
    }
    learner.upload();
    if (!args.outputs.logits.empty()) write_outputs(team, learner.evaluate(), args.outputs, args.jobs.node_ptr[job]);
}

}  // namespace fedtd::FEDTD_TARGET

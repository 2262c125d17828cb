// FedTGE's phase after training: steps on the LayerNorms alone and then an ordinary one, each from a fresh optimiser.
//
// Shuffling the columns of X is shuffling the rows of W1 into V, so the gradient with respect to X is
// G * W1^T + G' * V^T, and V^T V = W1^T W1.
#pragma once

#include "common/network/terms/energy_score.h"
#include "common/network/terms/task_loss.h"

namespace fedtd::FEDTD_TARGET {

// Makes V, and the products W1^T V and V^T W1.
FEDTD_ROUTINE void shuffle_weights(const Team& team, const Learner& learner, int step) {
    const auto& memory = learner.work.terms.norm_calibration;
    const int features = learner.size.rows, width = learner.width;
    const int* destination = &learner.terms().norm_calibration.shuffles[int64_t{step} * features];
    const float* weights = learner.work.parameters;
    float* shuffled = memory.shuffled;
    team.rows(features, [=](int row) FEDTD_LAMBDA {
        for (int column = 0; column < width; column += kLanes)
            store(shuffled + int64_t{row} * width + column, load(weights + int64_t{destination[row]} * width + column));
    });
    gram(team, weights, shuffled, features, width, 2 * per_sample(learner), memory.grams.partial,
         memory.grams.results[1]);
    transpose(team, memory.grams.results[1], width, width, memory.grams.results[2], width);
}

// Sets the tangent of X * W1 in both passes.
FEDTD_ROUTINE void move_along_shuffled_slopes(const Team& team, const Learner& learner) {
    float* const* grams = learner.work.terms.norm_calibration.grams.results;
    const Stage &own = learner.own.stage(0), &other = learner.perturbed.stage(0);
    times_square(team, learner, own.d_projected.value, learner.size.nodes, grams[0], own.projected.tangent);
    times_square(team, learner, other.d_projected.value, learner.size.nodes, grams[2], own.projected.tangent, true);
    times_square(team, learner, own.d_projected.value, learner.size.nodes, grams[1], other.projected.tangent);
    times_square(team, learner, other.d_projected.value, learner.size.nodes, grams[0], other.projected.tangent, true);
}

FEDTD_ROUTINE void step_norms(const Team& team, const Learner& learner) {
    backward<Tangent>(team, learner.own, true);
    backward<Tangent>(team, learner.perturbed, true);
    for (int l = 0; l < learner.shape().depth; ++l) {
        const Layer& layer = learner.shape().layers[l];
        if (!layer.layer_norm) continue;
        add_norm_gradient<Tangent>(team, learner.own, l, learner.tail_gradient);
        add_norm_gradient<Tangent>(team, learner.perturbed, l, learner.tail_gradient);
        learner.step_range(team, learner.first_size + layer.norm_weight, 2 * layer.width(),
                           learner.tail_gradient.from(layer.norm_weight));
    }
}

// On the whole client.
FEDTD_ROUTINE void calibrate_norms(const Team& team, Learner& learner) {
    const auto term = [&]() FEDTD_LAMBDA -> const NormCalibration& { return learner.terms().norm_calibration; };
    const GramBuffers& grams = learner.work.terms.norm_calibration.grams;
    const Extent& size = learner.size;
    team.update([&]() FEDTD_LAMBDA {
        Schedule faster = learner.schedule();
        faster.learning_rate *= term().stride;
        learner.descent = Descent::of(faster, 1, true);
        learner.own.graph.become(learner.whole), learner.is_projected = false, learner.turn = 0;
    });
    learner.perturb(team, derive(term().key, learner.args->jobs.numbers[learner.job]), 1,
                    size.nodes ? size.neighbors / size.nodes * size.nodes : 0, 0);
    gram(team, learner.work.parameters, learner.work.parameters, size.rows, learner.width, 2 * per_sample(learner),
         grams.partial, grams.results[0]);
    while (int64_t{learner.turn} * size.rows < term().shuffles.size) {
        shuffle_weights(team, learner, learner.turn);
        learner.begin_pass(team, learner.own, learner.whole, learner.step + 1 + learner.turn, 0);
        learner.begin_pass(team, learner.perturbed, learner.copy, learner.step + 1 + learner.turn, 1);
        learner.run_own(team);
        team.update([&]() FEDTD_LAMBDA { learner.is_projected = !learner.shape().drops_inputs(); });
        learner.run(team, learner.perturbed, learner.work.terms.norm_calibration.shuffled);
        find_slopes(team, learner, term().softening, term().bracketed);
        move_along_shuffled_slopes(team, learner);
        follow_tangents(team, learner, 1, term().softening, term().bracketed);
        step_norms(team, learner);
        team.update([&]() FEDTD_LAMBDA { ++learner.turn; });
    }
    team.update([&]() FEDTD_LAMBDA { learner.descent = Descent::of(learner.schedule(), 1, true); });
    task_step(team, learner);
}

}  // namespace fedtd::FEDTD_TARGET

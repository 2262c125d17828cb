// The two losses that hold the gradient of an energy score with respect to the features: FedTD's and FedTGE's.
//
// That gradient, G * W1^T with G the slope of X * W1, is nodes x features and is never formed. Its squared length is
// the trace of (G^T G)(W1^T W1), and moving X along it moves X * W1 by G (W1^T W1): small square matrices suffice.
#pragma once

#include "common/network/learner.h"

namespace fedtd::FEDTD_TARGET {

template <class Run>
FEDTD_DEVICE void start_both(const Learner& learner, Shift shift, Supervision known) {
    const Workspace& work = learner.work;
    start_shift<Run>(learner.team, work.own, work.perturbed, learner.nodes(), learner.shape.classes, shift, known);
}

// After both forward passes: leaves the slope of the summed score in each view's d_projected.
FEDTD_DEVICE void find_slopes(const Learner& learner, const Pass& own, const Pass& perturbed, Shift shift) {
    start_both<Plain>(learner, shift, learner.known);
    backward<Plain>(learner.team, own);
    backward<Plain>(learner.team, perturbed);
}

// Given the tangents of both views' X * W1, leaves the whole loss's slope in the tangents of their d_logits.
FEDTD_DEVICE void follow_tangents(const Learner& learner, const Pass& own, const Pass& perturbed, Shift shift,
                                  Supervision known) {
    forward<Tangent>(learner.team, own);
    forward<Tangent>(learner.team, perturbed);
    start_both<Tangent>(learner, shift, known);
}

FEDTD_DEVICE Shift shift_of(const Learner& learner) {
    const TrainArgs& args = learner.args;
    return {args.shift_weight / (learner.nodes() > 0 ? learner.nodes() : 1), args.softening, args.bracketed};
}

// One perturbed copy is kept at a time, so memory does not grow with their number.
struct PerturbedCopy {
    Adjacency graph;
    Inputs x;
};

// FedTD: the gradient of cross-entropy + L_ESC.
FEDTD_PHASE void add_energy_shift_gradient(Learner& learner, int step, PerturbedCopy& copy) {
    const Team& team = learner.team;
    const Client& client = learner.client;
    const Workspace& work = learner.work;
    const Perturbation& how = learner.args.perturbation;
    const Shift shift = shift_of(learner);
    const int nodes = learner.nodes(), width = learner.width;
    float *weight_gram = work.grams[0], *slope_gram = work.grams[1], *slope = work.slope;
    const Span<const float> slope_weights = learner.args.slope_weights;
    const float slope_factor = 2 * shift.weight * (slope_weights.empty() ? 1 : slope_weights[learner.job]);
    const int64_t slope_size = int64_t{nodes} * width;
    // Unless inputs are dropped too, both views' features have their entries in common.
    const bool is_paired = !learner.shape.attends();

    gram(team, work.parameters, work.parameters, learner.rows, width, slope_factor, work.partial_grams, weight_gram);
    const Pass own = learner.training_pass(work.own, client.graph, step, 0);
    Inputs x = client.x;
    Supervision known = learner.known;
    for (int number = 0; number < how.copies; ++number) {
        const bool is_stale = step == 0 || how.copies > 1;
        if (is_stale) copy.graph = client.perturbed_graph(team, learner.shape.mixing, how, number);
        if (is_stale || !is_paired) copy.x = client.perturbed_inputs(team, how, number);
        const Pass perturbed = learner.training_pass(work.perturbed, copy.graph, step, 1 + number);
        if (is_paired) {
            project_pair(team, x, copy.x, work.parameters, width, work.own.projected.value,
                         work.perturbed.projected.value);
            if (number == 0) forward<Plain>(team, own);
            forward<Plain>(team, perturbed);
        } else {
            if (number == 0) x = learner.run(own, x, work.parameters);
            copy.x = learner.run(perturbed, copy.x, work.parameters);
        }

        // The perturbation is a constant offset, so both views move with X and their slopes add.
        const Matrix &own_slope = work.own.d_projected, &other_slope = work.perturbed.d_projected;
        find_slopes(learner, own, perturbed, shift);
        add_floats(team, own_slope.value, other_slope.value, slope, slope_size);
        gram(team, slope, slope, nodes, width, slope_factor, work.partial_grams, slope_gram);
        multiply(team, {work.parameters, learner.rows, width, 1}, slope_gram, width, width, work.gradient, true);
        multiply(team, {slope, nodes, width, 1}, weight_gram, width, width, work.own.projected.tangent);
        copy_floats(team, work.own.projected.tangent, work.perturbed.projected.tangent, slope_size);

        follow_tangents(learner, own, perturbed, shift, known);
        learner.add_tail<Tangent>(own);
        learner.add_tail<Tangent>(perturbed);
        if (is_paired) {
            add_floats(team, own_slope.tangent, other_slope.tangent, slope, slope_size);
            project_pair_back(team, x, copy.x, own_slope.tangent, other_slope.tangent, slope, width, work.gradient);
        } else {
            project_back(team, x, own_slope.tangent, width, work.gradient);
            project_back(team, copy.x, other_slope.tangent, width, work.gradient);
        }
        known.weight = 0;
    }
}

// FedTGE: steps on the LayerNorm alone, each from a fresh optimiser. Shuffling the columns of X is shuffling the rows
// of W1 into V, so the gradient with respect to X is G * W1^T + G' * V^T, and V^T V = W1^T W1.
FEDTD_PHASE void calibrate_norm(Learner& learner, int first_step) {
    const Team& team = learner.team;
    const Client& client = learner.client;
    const Workspace& work = learner.work;
    const Shape& shape = learner.shape;
    const Shift shift = shift_of(learner);
    const int nodes = learner.nodes(), width = learner.width;
    const float* weights = work.parameters;
    // Fresh optimisers read no moments, so that memory is free for V.
    float *shuffled = work.mean, *same = work.grams[0], *cross = work.grams[1], *cross_transposed = work.grams[2];
    const Factor own_slope{work.own.d_projected.value, nodes, width, 1};
    const Factor other_slope{work.perturbed.d_projected.value, nodes, width, 1};

    const Key graph_key = derive(learner.args.run_key, learner.args.jobs.numbers[learner.job]);
    const int64_t added = nodes ? int64_t{client.size.neighbors} / nodes * nodes : 0;
    const Adjacency graph = client.rewire(team, shape.mixing, graph_key, 1, added);
    gram(team, weights, weights, shape.features, width, 2 * shift.weight, work.partial_grams, same);
    for (int step = 0; step < learner.args.shuffles.size / shape.features; ++step) {
        const int* destination = &learner.args.shuffles[int64_t{step} * shape.features];
        team.rows(shape.features, [=](int row) FEDTD_LAMBDA {
            for (int column = 0; column < width; column += kLanes)
                store(shuffled + int64_t{row} * width + column,
                      load(weights + int64_t{destination[row]} * width + column));
        });
        gram(team, weights, shuffled, shape.features, width, 2 * shift.weight, work.partial_grams, cross);
        transpose(team, cross, width, width, cross_transposed);

        const Pass own = learner.training_pass(work.own, client.graph, first_step + step, 0);
        const Pass perturbed = learner.training_pass(work.perturbed, graph, first_step + step, 1);
        learner.run(own, client.x, weights);
        learner.run(perturbed, client.x, shuffled);
        find_slopes(learner, own, perturbed, shift);
        multiply(team, own_slope, same, width, width, work.own.projected.tangent);
        multiply(team, other_slope, cross_transposed, width, width, work.own.projected.tangent, true);
        multiply(team, own_slope, cross, width, width, work.perturbed.projected.tangent);
        multiply(team, other_slope, same, width, width, work.perturbed.projected.tangent, true);

        follow_tangents(learner, own, perturbed, shift, Supervision{});
        back_to_hidden<Tangent>(team, own);
        back_to_hidden<Tangent>(team, perturbed);
        add_norm_gradient<Tangent>(team, own, learner.tail_gradient);
        add_norm_gradient<Tangent>(team, perturbed, learner.tail_gradient);
        Adam adam(learner.args.optimizer);
        adam.advance();
        learner.step_range(adam, learner.first_size + shape.norm_vectors(), 2 * shape.hidden_width(),
                           learner.tail_gradient.from(shape.norm_vectors()));
    }
}

}  // namespace fedtd::FEDTD_TARGET

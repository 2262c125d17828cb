// FedTD's L_ESC. A node's |dS/dx|^2 enters as log(1 + |dS/dx|^2).
#pragma once

#include "common/network/terms/energy_score.h"
#include "common/network/terms/task_loss.h"
#include "common/network/thinned.h"

namespace fedtd::FEDTD_TARGET {

// The factor on the gradient of |dS/dX|^2.
FEDTD_DEVICE float slope_factor(const Learner& learner) {
    const EnergyShift& term = learner.terms().energy_shift;
    return 2 * term.weight * per_sample(learner) *
           (term.slope_weights.empty() ? 1 : term.slope_weights[learner.number]);
}

// Whether both passes read the same sparse entries.
FEDTD_DEVICE bool is_paired(const Learner& learner) {
    return !learner.shape().drops_inputs() && !learner.minibatch.ptr;
}

// Whether it holds rows of W1 along whose features the slope is not taken. A dense node has every feature.
FEDTD_DEVICE bool holds_other_rows(const Learner& learner) {
    return !learner.terms().energy_shift.all_features && !learner.size.dense_nodes &&
           learner.size.rows > learner.touched_count;
}

// The rows of W1 that count, end to end. With other rows held, they are a copy that pick_rows() makes.
FEDTD_DEVICE Factor counted_rows(const Learner& learner) {
    if (holds_other_rows(learner))
        return {learner.work.terms.energy_shift.own_rows, learner.touched_count, learner.width, 1};
    return {learner.work.parameters, learner.size.rows, learner.width, 1};
}

FEDTD_PHASE void pick_rows(const Team& team, const Learner& learner) {
    const float* from = learner.work.parameters;
    float* to = learner.work.terms.energy_shift.own_rows;
    const int* features = learner.touched;
    for_rows(team, learner.touched_count, learner.width, [=](int row, Columns columns) FEDTD_LAMBDA {
        columns.each([=](int column) FEDTD_LAMBDA {
            store_strip(to + int64_t{row} * columns.width + column,
                        load_strip(from + int64_t{features[row]} * columns.width + column));
        });
    });
}

// The gradient of the rows that count gains `rows`, which has one for each, times `depth` rows of `right`.
FEDTD_PHASE void add_rows_times(const Team& team, const Learner& learner, Factor rows, const float* right, int depth) {
    const int* features = holds_other_rows(learner) ? learner.touched : nullptr;
    const int width = learner.width;
    float* gradient = learner.work.first_gradient;
    team.rows(ceil_div(rows.rows, kTileRows), [=](int band) FEDTD_LAMBDA {
        multiply_band(
            rows, band, width, 0, depth, [=](int k) FEDTD_LAMBDA { return right + k * width; },
            [=](int row, int column, Lanes sum)
                FEDTD_LAMBDA { add_to(gradient + int64_t{features ? features[row] : row} * width + column, sum); });
    });
}

// Then dS/dX itself is smaller than the square matrices that stand in for it.
FEDTD_DEVICE bool has_few_nodes(const Learner& learner) {
    return kFormsSlopes && learner.own.graph.edges.nodes <= kLanes;
}

// The logarithm weighs a node by 1 / (1 + |dS/dx|^2), and that square is its row of G times its tangent, but for a
// factor. This weighs the tangents, and leaves the weighed rows of G in the perturbed pass's tangent, which is not yet
// in use.
FEDTD_PHASE void damp_slopes(const Team& team, const Learner& learner) {
    const float* slope = learner.work.terms.energy_shift.slope;
    float *tangent = learner.own.stage(0).projected.tangent, *damped = learner.perturbed.stage(0).projected.tangent;
    const float factor = 2 * learner.terms().energy_shift.weight * per_sample(learner);
    const float per_factor = factor > 1e-30f ? 1 / factor : 0;
    const int width = learner.width;
    team.rows(learner.own.graph.edges.nodes, [=](int node) FEDTD_LAMBDA {
        const int64_t first = int64_t{node} * width;
        Lanes products = 0.0f;
        for (int64_t p = first; p < first + width; p += kLanes)
            products = products + load(slope + p) * load(tangent + p);
        const Lanes share = reciprocal(fold(products) * per_factor + 1.0f);
        for (int64_t p = first; p < first + width; p += kLanes) {
            store(tangent + p, share * load(tangent + p));
            store(damped + p, share * load(slope + p));
        }
    });
}

// The two products of move_along_slopes(), by way of dS/dX. Its transpose has a Lanes for each row of W1.
FEDTD_PHASE void move_few_nodes(const Team& team, const Learner& learner) {
    const auto& memory = learner.work.terms.energy_shift;
    const Factor rows = counted_rows(learner);
    const int nodes = learner.own.graph.edges.nodes, width = learner.width;
    const float factor = slope_factor(learner);
    float *turned = memory.grams.results[1], *slopes = memory.feature_slopes;
    float* tangent = learner.own.stage(0).projected.tangent;
    fill_zeros(team, turned, width * kLanes);
    transpose(team, memory.slope, kLanes, width, turned, nodes);
    team.rows(ceil_div(rows.rows, kTileRows), [=](int band) FEDTD_LAMBDA {
        multiply_band(
            rows, band, kLanes, 0, width, [=](int k) FEDTD_LAMBDA { return turned + k * kLanes; },
            [=](int row, int, Lanes sum) FEDTD_LAMBDA { store(slopes + int64_t{row} * kLanes, factor * sum); });
    });
    constexpr int kRows = kTileRows > 4 ? 4 : kTileRows;
    team.rows(ceil_div(nodes, kRows), [=](int band) FEDTD_LAMBDA {
        multiply_band<kRows>(
            Factor{slopes, nodes, 1, kLanes}, band, width, 0, rows.rows,
            [=](int row) FEDTD_LAMBDA { return rows.data + int64_t{row} * width; },
            [=](int node, int column, Lanes sum) FEDTD_LAMBDA { store(tangent + node * width + column, sum); });
    });
    damp_slopes(team, learner);
    add_rows_times(team, learner, {slopes, rows.rows, kLanes, 1}, learner.perturbed.stage(0).projected.tangent, nodes);
}

// Forward on one perturbed copy, and with the first on the client's own graph too.
FEDTD_ROUTINE void run_both(const Team& team, Learner& learner) {
    const int& copy = learner.turn;
    const Perturbation& how = learner.terms().energy_shift.perturbation;
    const Pass &own = learner.own, &perturbed = learner.perturbed;
    if (learner.step == 0 || how.copies > 1) {
        learner.perturb(team, how, copy);
        prepare_pair(team, learner.whole.x, learner.copy.x, learner.work.dropped);
    }
    learner.begin_pass(team, learner.perturbed, learner.copy, learner.step, 1 + copy);
    if (is_paired(learner)) {
        project_pair(team, own.graph.x, perturbed.graph.x, learner.work.dropped, learner.work.parameters, learner.width,
                     own.stage(0).projected.value, perturbed.stage(0).projected.value);
    } else {
        if (copy == 0) project(team, own.graph.x, learner.work.parameters, learner.width, own.stage(0).projected.value);
        project(team, perturbed.graph.x, learner.work.parameters, learner.width, perturbed.stage(0).projected.value);
    }
    if (copy == 0) forward<Plain>(team, own);
    forward<Plain>(team, perturbed);
}

// Adds the part of W1's gradient that G^T G gives, and sets the tangent of X * W1 in both passes. The perturbation is a
// constant offset, so both move with X and their slopes add.
FEDTD_ROUTINE void move_along_slopes(const Team& team, const Learner& learner) {
    const auto& memory = learner.work.terms.energy_shift;
    const Stage &own = learner.own.stage(0), &perturbed = learner.perturbed.stage(0);
    const int& nodes = learner.own.graph.edges.nodes;
    add_floats(team, own.d_projected.value, perturbed.d_projected.value, memory.slope, at(own.projected, nodes));
    if (has_few_nodes(learner)) {
        move_few_nodes(team, learner);
    } else {
        times_square(team, learner, memory.slope, nodes, memory.grams.results[0], own.projected.tangent);
        damp_slopes(team, learner);
        gram(team, memory.slope, perturbed.projected.tangent, nodes, learner.width, slope_factor(learner),
             memory.grams.partial, memory.grams.results[1]);
        add_rows_times(team, learner, counted_rows(learner), memory.grams.results[1], learner.width);
    }
    copy_floats(team, own.projected.tangent, perturbed.projected.tangent, at(own.projected, nodes));
}

FEDTD_ROUTINE void project_both_back(const Team& team, const Learner& learner) {
    const Pass &own = learner.own, &perturbed = learner.perturbed;
    const Matrix &slope = own.stage(0).d_projected, &other_slope = perturbed.stage(0).d_projected;
    if (is_paired(learner)) {
        float* both = learner.work.terms.energy_shift.slope;
        add_floats(team, slope.tangent, other_slope.tangent, both, at(slope, own.graph.edges.nodes));
        project_pair_back(team, own.graph.x, perturbed.graph.x, learner.work.dropped, slope.tangent,
                          other_slope.tangent, both, learner.width, learner.work.first_gradient);
    } else {
        project_back(team, own.graph.x, slope.tangent, learner.width, learner.work.first_gradient);
        project_back(team, perturbed.graph.x, other_slope.tangent, learner.width, learner.work.first_gradient);
    }
}

// A step on the task's loss + L_ESC. The task's slope rides back with the first copy's tangents.
FEDTD_ROUTINE void energy_shift_step(const Team& team, Learner& learner) {
    const auto term = [&]() FEDTD_LAMBDA -> const EnergyShift& { return learner.terms().energy_shift; };
    const GramBuffers& grams = learner.work.terms.energy_shift.grams;
    learner.begin_pass(team, learner.own, learner.whole, learner.step, 0);
    if (holds_other_rows(learner)) pick_rows(team, learner);
    const Factor rows = counted_rows(learner);
    if (!has_few_nodes(learner))
        gram(team, rows.data, rows.data, rows.rows, learner.width, slope_factor(learner), grams.partial,
             grams.results[0]);
    team.update([&]() FEDTD_LAMBDA { learner.turn = 0; });
    while (learner.turn < term().perturbation.copies) {
        run_both(team, learner);
        find_slopes(team, learner, term().softening, true);
        move_along_slopes(team, learner);
        follow_tangents(team, learner, term().weight, term().softening, true);
        if (learner.turn == 0) task_slopes<true>(team, learner);
        learner.add_tail<Tangent>(team, learner.own);
        learner.add_tail<Tangent>(team, learner.perturbed);
        project_both_back(team, learner);
        team.update([&]() FEDTD_LAMBDA { ++learner.turn; });
    }
    learner.descend(team, nullptr);
}

}  // namespace fedtd::FEDTD_TARGET

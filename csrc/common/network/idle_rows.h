// Which rows of W1 the CPU's steps take, and in what order.
//
// A client that keeps its moments holds all rows of W1, though it may lack half of the features. A row that meets no
// entry, and whose moments are zero, only shrinks. The steps pass it by, and it shrinks once they are over.
#pragma once

#include "common/network/learner.h"

namespace fedtd::FEDTD_TARGET {

// Whether nothing but the sparse entries gives W1 a gradient, and nothing reads the other rows in the meantime.
FEDTD_DEVICE bool may_idle(const Learner& learner) {
    const Schedule& how = learner.schedule();
    // The first step with kept moments must overwrite whatever their memory holds.
    const bool clears = !learner.args->moments.empty() && learner.earlier_steps == 0;
    return learner.size.rows > learner.touched_count && !learner.size.dense_nodes && !learner.shape().pools() &&
           !how.sgd && (how.decoupled || how.weight_decay == 0) && !how.keep_best && !clears &&
           !learner.args->is_stepped && !learner.terms().energy_shift.all_features &&
           !learner.terms().norm_calibration.is_present();
}

// Lists the rows that take steps from the front of `row_order`, and the others from its back.
FEDTD_PHASE void find_idle_rows(const Team& team, Learner& learner) {
    if (!may_idle(learner)) return;
    const int rows = learner.size.rows, *offsets = learner.whole.x.row_offsets;
    const int checked = learner.args->moments.empty() ? 0 : learner.width;
    // A mean is zero, or too small to move a weight, wherever its variance is.
    const float* variances = learner.work.variance;
    int *order = learner.work.row_order, *counter = learner.work.counter;
    team.each(1, [=](int64_t) FEDTD_LAMBDA {
        int front = 0, back = rows;
        for (int row = 0; row < rows; ++row) {
            const bool meets = offsets[row + 1] > offsets[row];
            order[meets ? front : back - 1] = row;
            front += meets, back -= !meets;
        }
        // In a loop of its own, whose branch is seldom taken, so that the reads overlap.
        for (int place = back; place < rows; ++place) {
            const float* own = variances + int64_t{order[place]} * checked;
            int moments = 0;
            for (int column = 0; column < checked; ++column) moments |= own[column] != 0;
            if (!moments) continue;
            const int row = order[place];
            order[place] = order[front], order[front++] = row;
        }
        *counter = front;
    });
    team.update([&]() FEDTD_LAMBDA { learner.whole.x.row_order = order, learner.whole.x.moving_rows = *counter; });
    team.sync();
}

// On a small client most rows meet only a few entries. Taking them out of order pays only if their weights and moments
// are in the second-level cache, and kept moments are not.
FEDTD_DEVICE bool orders_rows(const Learner& learner) {
    constexpr int kCachedWeights = 1 << 15;
    return learner.first_size <= kCachedWeights && learner.args->moments.empty() && !learner.whole.x.has_bits() &&
           !learner.shape().pools();
}

FEDTD_PHASE void order_moving_rows(const Team& team, Learner& learner) {
    if (!orders_rows(learner)) return;
    Inputs& x = learner.whole.x;
    const MovingRows moving = x.moving();
    order_by_length(
        team, moving.count, [=](int place) FEDTD_LAMBDA { return moving[place]; },
        [offsets = x.row_offsets](int row) FEDTD_LAMBDA { return offsets[row + 1] - offsets[row]; },
        learner.work.row_order);
    team.update([&]() FEDTD_LAMBDA { x.row_order = learner.work.row_order, x.moving_rows = moving.count; });
}

FEDTD_PHASE void shrink_idle_rows(const Team& team, const Learner& learner) {
    const Inputs& x = learner.whole.x;
    if (!x.has_idle_rows()) return;
    const int *idle = x.row_order + x.moving_rows, steps = learner.step;
    const float shrink = Descent::of(learner.schedule(), 1, false).shrink;
    float* weights = learner.work.parameters;
    for_rows(team, x.rows - x.moving_rows, learner.width, [=](int place, Columns columns) FEDTD_LAMBDA {
        columns.each([=](int column) FEDTD_LAMBDA {
            float* own = weights + int64_t{idle[place]} * columns.width + column;
            Strip weight = load_strip(own);
            for (int step = 0; step < steps; ++step) weight = shrink * weight;
            store_strip(own, weight);
        });
    });
}

}  // namespace fedtd::FEDTD_TARGET

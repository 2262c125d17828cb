// The loss of what is being learned: classes, or links. The other terms add to it.
#pragma once

#include "common/network/terms/cross_entropy.h"
#include "common/network/terms/link_loss.h"

namespace fedtd::FEDTD_TARGET {

// Sets the loss's slope along the own pass's outputs, or with OnTangent adds it to that slope's tangent.
template <bool OnTangent>
FEDTD_ROUTINE void task_slopes(const Team& team, const Learner& learner) {
    const auto slopes = [&]() FEDTD_LAMBDA {
        const Matrix& both = learner.own.last_stage().d_output;
        return OnTangent ? both.tangent : both.value;
    };
    if (!learner.terms().links.is_present()) return cross_entropy_slopes<OnTangent>(team, learner, slopes());
    draw_non_links(team, learner);
    list_non_links(team, learner);
    link_slopes<OnTangent>(team, learner, slopes());
}

// A step on that loss alone.
FEDTD_ROUTINE void task_step(const Team& team, Learner& learner) {
    learner.begin_pass(team, learner.own, learner.whole, learner.step, 0);
    learner.run_own(team);
    task_slopes<false>(team, learner);
    learner.add_tail<Plain>(team, learner.own);
    learner.descend(team, learner.own.stage(0).d_projected.value);
}

}  // namespace fedtd::FEDTD_TARGET

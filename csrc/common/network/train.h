// All of one client's local steps, while its data are in cache. A step costs about (non-zero features + rows of W1
// held) x width, and for each layer (edges + nodes x width) x width.
#pragma once

#include "common/network/idle_rows.h"
#include "common/network/terms/energy_shift.h"
#include "common/network/terms/norm_calibration.h"

namespace fedtd::FEDTD_TARGET {

// The steps that follow take all of the client's training samples.
FEDTD_DEVICE void take_whole_client(Learner& learner) {
    const int count = learner.training_samples;
    learner.minibatch.ptr = nullptr;
    learner.known = {learner.labels(), learner.roles(), count ? 1.0f / count : 0};
}

// The next step takes the epoch's next training graphs.
FEDTD_PHASE void take_minibatch(const Team& team, Learner& learner) {
    const TrainArgs::Memory& work = learner.work;
    const int total = learner.training_samples, first = learner.taken, most = learner.schedule().batch_size;
    const int count = total - first < most ? total - first : most;
    const Key key = derive(derive(learner.key, kEpochs), learner.epoch);
    team.each(count, [&](int64_t i) FEDTD_LAMBDA {
        const int member = work.picked[i] = work.training[permuted(key, first + static_cast<int>(i), total)];
        work.batch_labels[i] = learner.labels()[member];
        work.member_ptr[i + 1] = learner.whole.members.begin(member + 1) - learner.whole.members.begin(member);
    });
    team.each(1, [&](int64_t) FEDTD_LAMBDA {
        int nodes = work.member_ptr[0] = 0;
        for (int i = 1; i <= count; ++i) work.member_ptr[i] = nodes += work.member_ptr[i];
    });
    team.update([&]() FEDTD_LAMBDA {
        learner.minibatch = {work.member_ptr, count, 0};
        learner.known = {work.batch_labels, nullptr, 1.0f / count};
    });
}

FEDTD_ROUTINE void count_samples(const Team& team, Learner& learner) {
    const int count = learner.count_role(team, kTrainRole);
    const bool chooses = learner.schedule().keep_best && learner.count_role(team, kValidationRole);
    team.update([&]() FEDTD_LAMBDA {
        learner.training_samples = count, learner.chooses = chooses;
        take_whole_client(learner);
    });
    if (learner.shape().pools()) {
        team.each(1, [&](int64_t) FEDTD_LAMBDA {
            for (int member = 0, next = 0; member < learner.size.samples; ++member)
                if (learner.roles()[member] & kTrainRole) learner.work.training[next++] = member;
        });
    }
}

FEDTD_ROUTINE void prepare_to_train(const Team& team, Learner& learner) {
    count_samples(team, learner);
    if (learner.holds_all_rows()) learner.spread_offsets(team);
    prepare_to_mix(team, learner.whole.edges, learner.shape().first().mixing, learner.work.own_edges);
    learner.try_bits(team);
    if constexpr (kSkipsIdleRows) find_idle_rows(team, learner), order_moving_rows(team, learner);
    learner.download(team);
}

FEDTD_PHASE void begin_step(const Team& team, Learner& learner) {
    team.update([&]() FEDTD_LAMBDA {
        const Schedule& schedule = learner.schedule();
        learner.taken = learner.minibatch.ptr ? learner.taken + learner.minibatch.count : learner.training_samples;
        const bool is_last = learner.taken == learner.training_samples && learner.epoch == schedule.epochs - 1;
        learner.descent =
            Descent::of(schedule, learner.earlier_steps + learner.step + 1, is_last && learner.args->moments.empty());
    });
}

// Nodes make one step, even if none of them trains.
FEDTD_ROUTINE void train_epoch(const Team& team, Learner& learner) {
    if (learner.shape().pools() && learner.training_samples == 0) return;
    do {
        if (learner.shape().pools()) take_minibatch(team, learner);
        begin_step(team, learner);
        if (learner.terms().energy_shift.is_present()) {
            energy_shift_step(team, learner);
        } else {
            task_step(team, learner);
        }
        team.update([&]() FEDTD_LAMBDA { ++learner.step, learner.is_projected = false; });
    } while (learner.taken < learner.training_samples);
}

FEDTD_ROUTINE void keep_if_best(const Team& team, Learner& learner) {
    learner.evaluate(team, learner.whole, learner.work.parameters);
    const int hits = validation_hits(team, learner);
    const bool is_best = hits > learner.best_hits;
    team.update([&]() FEDTD_LAMBDA {
        if (is_best) learner.best_hits = hits;
        learner.is_projected = !learner.shape().pools() && !learner.shape().drops_inputs();
    });
    if (is_best) copy_floats(team, learner.work.parameters, learner.work.best, learner.parameter_count());
}

FEDTD_PHASE void begin_job(const Team& team, Learner& learner, const TrainArgs& args, int64_t job,
                           const Stores& memory) {
    team.update([&]() FEDTD_LAMBDA { learner.open(args, job, memory); });
}

FEDTD_ROUTINE void finish_training(const Team& team, Learner& learner) {
    learner.upload(team);
    if (learner.args->outputs.logits.empty()) return;
    learner.evaluate(team, learner.whole, learner.work.parameters);
    write_outputs(team, learner.own, learner.args->outputs, learner.args->jobs.sample_ptr[learner.job]);
}

FEDTD_ROUTINE void train_client(const Team& team, const TrainArgs& args, int64_t job, const Stores& memory) {
    FEDTD_TEAM_STATE Learner learner;
    begin_job(team, learner, args, job, memory);
    prepare_to_train(team, learner);
    while (learner.epoch < learner.schedule().epochs) {
        train_epoch(team, learner);
        if (learner.chooses) keep_if_best(team, learner);
        team.update([&]() FEDTD_LAMBDA { ++learner.epoch, learner.taken = 0; });
    }
    if constexpr (kSkipsIdleRows) shrink_idle_rows(team, learner);
    if (learner.best_hits >= 0) {
        copy_floats(team, learner.work.best, learner.work.parameters, learner.parameter_count());
        learner.weights_changed(team);
    }
    if (learner.terms().norm_calibration.is_present()) {
        team.update([&]() FEDTD_LAMBDA { take_whole_client(learner); });
        calibrate_norms(team, learner);
    }
    finish_training(team, learner);
}

}  // namespace fedtd::FEDTD_TARGET

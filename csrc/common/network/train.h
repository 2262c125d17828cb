// All of one client's local steps, while its data are in cache. A step costs about (non-zero features + rows of W1
// held) x width, and for each layer (edges + nodes x width) x width.
#pragma once

#include "common/network/terms/energy_shift.h"
#include "common/network/terms/norm_calibration.h"

namespace fedtd::FEDTD_TARGET {

// The steps that follow take all of the client's training samples.
FEDTD_DEVICE void take_whole_client(Learner& learner) {
    const int count = learner.training_samples;
    learner.minibatch.ptr = nullptr;
    learner.known = {learner.labels(), learner.roles(), count ? 1.0f / count : 0};
}

// The next step takes this epoch's training graphs from place `first` on.
FEDTD_PHASE void take_minibatch(const Team& team, Learner& learner, int epoch, int first) {
    const TrainArgs::Memory& work = learner.work;
    const int total = learner.training_samples, most = learner.args->schedule.batch_size;
    const int count = total - first < most ? total - first : most;
    const Key key = derive(derive(learner.key, kEpochs), epoch);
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

FEDTD_PHASE void prepare_to_train(const Team& team, Learner& learner) {
    const int count = learner.count_role(team, kTrainRole);
    team.update([&]() FEDTD_LAMBDA {
        learner.training_samples = count;
        take_whole_client(learner);
    });
    if (learner.shape().pools()) {
        team.each(1, [&](int64_t) FEDTD_LAMBDA {
            for (int member = 0, next = 0; member < learner.size.samples; ++member)
                if (learner.roles()[member] & kTrainRole) learner.work.training[next++] = member;
        });
    }
    if (learner.holds_all_rows()) learner.spread_offsets(team);
    prepare_to_mix(team, learner.whole.edges, learner.shape().first().mixing, learner.work.own_edges);
    learner.download(team);
}

FEDTD_PHASE void train_epoch(const Team& team, Learner& learner, int epoch, bool is_projected) {
    const Schedule& schedule = learner.args->schedule;
    for (int first = 0, left = learner.shape().pools() ? learner.training_samples : 1; left > 0;) {
        if (learner.shape().pools()) take_minibatch(team, learner, epoch, first);
        left -= schedule.batch_size;
        first += left > 0 ? schedule.batch_size : 0;
        team.update([&]() FEDTD_LAMBDA {
            const bool is_last = left <= 0 && epoch == schedule.epochs - 1 && learner.args->moments.empty();
            learner.descent = Descent::of(schedule, learner.earlier_steps + learner.step + 1, is_last);
        });
        if (learner.args->terms.energy_shift.is_present()) {
            energy_shift_step(team, learner);
        } else {
            cross_entropy_step(team, learner, is_projected);
        }
        team.update([&]() FEDTD_LAMBDA { ++learner.step; });
    }
}

// Leaves the client with its last parameters, or with those that did best on its validation samples.
FEDTD_PHASE void train_epochs(const Team& team, Learner& learner) {
    const TrainArgs::Memory& work = learner.work;
    const bool chooses = learner.args->schedule.keep_best && learner.count_role(team, kValidationRole);
    int best_hits = -1;
    for (int epoch = 0; epoch < learner.args->schedule.epochs; ++epoch) {
        // The last evaluation's X * W1 serves the next step, unless that sees other features.
        train_epoch(team, learner, epoch,
                    best_hits >= 0 && !learner.shape().pools() && !learner.shape().drops_inputs());
        if (!chooses) continue;
        learner.evaluate(team, learner.whole, work.parameters);
        if (const int hits = validation_hits(team, learner); hits > best_hits) {
            best_hits = hits;
            copy_floats(team, work.parameters, work.best, learner.parameter_count());
        }
    }
    if (best_hits < 0) return;
    copy_floats(team, work.best, work.parameters, learner.parameter_count());
    learner.weights_changed(team);
}

FEDTD_PHASE void train_client(const Team& team, const TrainArgs& args, int64_t job, float* memory) {
    FEDTD_TEAM_STATE Learner learner;
    team.update([&]() FEDTD_LAMBDA { learner.open(args, job, memory); });
    prepare_to_train(team, learner);
    train_epochs(team, learner);
    if (!args.steps.empty())
        team.each(1, [&](int64_t) FEDTD_LAMBDA { args.steps[learner.number] = learner.earlier_steps + learner.step; });
    if (args.terms.norm_calibration.is_present()) {
        team.update([&]() FEDTD_LAMBDA { take_whole_client(learner); });
        calibrate_norms(team, learner);
    }
    learner.upload(team);
    if (args.outputs.logits.empty()) return;
    learner.evaluate(team, learner.whole, learner.work.parameters);
    write_outputs(team, learner.own, args.outputs, args.jobs.sample_ptr[learner.job]);
}

}  // namespace fedtd::FEDTD_TARGET

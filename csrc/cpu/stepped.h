// The fused trainer, paused after each forward pass so that a user's loss can add its slopes.
//
// Each job keeps its memory from call to call. What its team knew is worked out again, which costs next to nothing.
#pragma once

#include "common/network/train.h"

namespace fedtd::FEDTD_TARGET {

class SteppedJob {
public:
    FEDTD_DEVICE SteppedJob(const Team& team, const SteppedArgs& args, int64_t job, int seat)
        : team_(team), args_(args) {
        const int64_t first_job = args.jobs_from;
        begin_job(team, learner_, args, job,
                  {&args.jobs.workspace[args.memory_ptr[job] - args.memory_ptr[first_job]], nullptr, 0});
        place_ = job - first_job, first_row_ = args.jobs.sample_ptr[job] - args.jobs.sample_ptr[first_job];
        learner_.work.first_gradient = args.zeros.data + seat * (int64_t{args.jobs.largest.rows} * learner_.width);
        if (!args.weights.empty()) {
            learner_.work.parameters = &args.weights[place_ * args.shape.size()];
            learner_.own.tail = learner_.work.parameters + learner_.first_size;
        }
        learner_.own.outside = &outside_;
        outside_ = {nullptr, args.jobs.numbers[job], args.shape.depth - 2, nullptr, nullptr};
    }

    // Ends the step before `args.step`, if there is one. Then begins that step, or after the last, uploads.
    FEDTD_PHASE void advance() {
        if (args_.step == 0) {
            prepare_to_train(team_, learner_);
            team_.each(1, [&](int64_t) FEDTD_LAMBDA { kept_count() = learner_.training_samples; });
        } else {
            resume();
            args_.ends ? end_step() : learner_.weights_changed(team_);
        }
        if (!args_.begins) return;
        learner_.step = learner_.epoch = args_.step;
        if (args_.step < args_.schedule.epochs) return begin_next_step();
        learner_.own.outside = nullptr;
        finish_training(team_, learner_);
    }

    // The squared distance from the received model, less what `idle_squares` has for the rows that the job holds.
    FEDTD_PHASE void measure_distance() {
        team_.each(1, [&](int64_t) FEDTD_LAMBDA {
            const auto squares = [](const float* a, const float* b, int count) FEDTD_LAMBDA {
                Lanes sum = 0.0f;
                for (int p = 0; p < count; p += kLanes)
                    sum = sum + (load(a + p) - load(b + p)) * (load(a + p) - load(b + p));
                return sum;
            };
            // Each lane adds few enough squares in float32.
            constexpr int kRowsAtOnce = 64;
            const int width = learner_.width, rows = learner_.size.rows;
            double total = first_lanes<1>(fold(squares(learner_.own.tail, learner_.tail, args_.shape.tail_size)));
            for (int first = 0; first < rows; first += kRowsAtOnce) {
                Lanes sum = 0.0f;
                for (int64_t row = first; row < rows && row < first + kRowsAtOnce; ++row) {
                    const int64_t feature = learner_.holds_all_rows() ? row : learner_.touched[row];
                    sum = sum + squares(learner_.work.parameters + row * width,
                                        learner_.first_weights + feature * width, width);
                    if (!args_.idle_squares.empty()) total -= args_.idle_squares[feature];
                }
                total += first_lanes<1>(fold(sum));
            }
            args_.distances[place_] = total;
        });
    }

private:
    FEDTD_DEVICE int& kept_count() const { return learner_.work.counter[1]; }

    FEDTD_DEVICE void resume() {
        learner_.training_samples = kept_count();
        take_whole_client(learner_);
        learner_.try_bits(team_);
        Inputs& x = learner_.whole.x;
        if (orders_rows(learner_)) x.row_order = learner_.work.row_order, x.moving_rows = x.rows;
        if (x.row_order && args_.ends) fetch_optimiser();
        learner_.step = learner_.epoch = args_.step - 1;
    }

    // Its rows will be taken out of order, which the processor cannot foresee, and other jobs have pushed them out.
    FEDTD_DEVICE void fetch_optimiser() const {
        const TrainArgs::Memory& work = learner_.work;
        const bool has_moments = args_.step > 1;
        for (int64_t place = 0; place < learner_.first_size; place += kLanes) {
            __builtin_prefetch(work.parameters + place, 0, 2);
            if (has_moments)
                __builtin_prefetch(work.mean + place, 0, 2), __builtin_prefetch(work.variance + place, 0, 2);
        }
    }

    FEDTD_DEVICE void end_step() {
        const Pass& pass = learner_.own;
        begin_step(team_, learner_);
        learner_.begin_pass(team_, learner_.own, learner_.whole, learner_.step, 0);
        task_slopes<false>(team_, learner_);
        if (!args_.logit_slopes.empty()) add_logit_slopes(pass.last_stage().d_output);
        if (!args_.hidden_slopes.empty()) {
            outside_.hidden = &args_.last_hidden[first_hidden()];
            outside_.hidden_slopes = &args_.hidden_slopes[first_hidden()];
        }
        learner_.add_tail<Plain>(team_, pass);
        if (!args_.pulls.empty()) add_pull(args_.pulls[place_]);
        learner_.descend(team_, pass.stage(0).d_projected.value);
    }

    FEDTD_DEVICE void begin_next_step() {
        outside_.dropout_keys = args_.dropout_keys;
        outside_.hidden = args_.hidden.data + first_hidden();
        learner_.begin_pass(team_, learner_.own, learner_.whole, learner_.step, 0);
        learner_.run_own(team_);
        write_outputs(team_, learner_.own, {args_.logits, {}}, first_row_);
    }

    FEDTD_DEVICE int64_t first_hidden() const { return first_row_ * args_.shape.last().inputs; }

    FEDTD_DEVICE void add_logit_slopes(const Matrix& to) const {
        const int classes = args_.shape.classes();
        const float* slopes = &args_.logit_slopes[first_row_ * classes];
        team_.cells(learner_.size.nodes, classes, [=](int row, int column) FEDTD_LAMBDA {
            to.value[at(to, row, column)] += slopes[int64_t{row} * classes + column];
        });
    }

    // The gradient gains pull * (weights - received).
    FEDTD_DEVICE void add_pull(float pull) {
        const auto add = [=](float* gradient, const float* weights, const float* received)
                             FEDTD_LAMBDA { add_to(gradient, pull * (load(weights) - load(received))); };
        float *first_gradient = learner_.work.first_gradient, *tail_gradient = learner_.tail_gradient.data;
        const float *weights = learner_.work.parameters, *received = learner_.first_weights;
        learner_.for_held_weights(team_, [=](int64_t held, int64_t origin) FEDTD_LAMBDA {
            add(first_gradient + held, weights + held, received + origin);
        });
        for_strips(team_, args_.shape.tail_size, [&](int64_t place) FEDTD_LAMBDA {
            add(tail_gradient + place, learner_.own.tail + place, learner_.tail + place);
        });
        learner_.is_pulled = true;
    }

    const Team& team_;
    const SteppedArgs& args_;
    Learner learner_;
    Outside outside_;
    int64_t place_, first_row_;  // among those of this call's jobs
};

}  // namespace fedtd::FEDTD_TARGET

// A client's copy of the model and its optimiser, for one round.
//
// It holds only the rows of W1 that its features touch, unless something gives the others a gradient too. With a fresh
// optimiser those others change alike on every client, so idle_update() computes them once.
#pragma once

#include "common/network/adam.h"
#include "common/network/client.h"
#include "common/network/losses.h"
#include "common/network/pass.h"

namespace fedtd::FEDTD_TARGET {

struct Learner {
    const Team& team;
    const TrainArgs& args;
    const Shape& shape;
    const int64_t job;
    const int rows, width;
    const int64_t first_size;
    Client client;
    const Workspace& work;
    const int* touched;
    float* tail;
    PartialSums tail_gradient;
    Supervision known;
    bool projection_is_current = false;  // work.own.projected holds X * W1, without dropout

    FEDTD_DEVICE Learner(const Team& team, const TrainArgs& args, int64_t job, float* memory)
        : team(team),
          args(args),
          shape(args.shape),
          job(job),
          rows(static_cast<int>(args.row_ptr[job + 1] - args.row_ptr[job])),
          width(shape.first_width()),
          first_size(int64_t{rows} * width),
          client(team, args, job, rows, memory),
          work(client.work),
          touched(args.index.touched.data + args.index.touched_ptr[args.jobs.clients[job]]),
          tail(work.parameters + first_size),
          tail_gradient{work.gradient + first_size, shape.tail_size(), chunk_count(nodes(), shape.tail_size()),
                        nodes()},
          known{args.labels.data + client.x.first_node, args.roles.data + client.x.first_node, 0,
                args.logit_offsets.empty() ? nullptr : args.logit_offsets.data + job * shape.class_width()} {
        client.x = with_columns(client.x, args.index, args.jobs.clients[job], rows);
        const int training = count([&](int64_t node) FEDTD_LAMBDA { return known.roles[node] & kTrainRole; });
        known.weight = training ? 1.0f / training : 0;
    }

    FEDTD_DEVICE int nodes() const { return client.x.nodes; }
    FEDTD_DEVICE int64_t parameter_count() const { return first_size + shape.tail_size(); }
    FEDTD_DEVICE int feature_of(int row) const { return rows == shape.features ? row : touched[row]; }

    // How many nodes pass the test. Every worker gets the same answer.
    template <class Test>
    FEDTD_DEVICE int count(Test test) const {
        team.each(1, [&](int64_t) FEDTD_LAMBDA { *work.counter = 0; });
        team.each(nodes(), [&](int64_t node) FEDTD_LAMBDA {
            if (test(node)) team.add(work.counter, 1);
        });
        const int total = *work.counter;
        team.sync();
        return total;
    }

    FEDTD_PHASE void download() {
        const float* model = client.model;
        float *weights = work.parameters, *gradient = work.gradient;
        team.rows(rows, [=](int row) FEDTD_LAMBDA {
            const int64_t from = int64_t{feature_of(row)} * width, to = int64_t{row} * width;
            for (int column = 0; column < width; column += kLanes) {
                store(weights + to + column, load(model + from + column));
                store(gradient + to + column, 0.0f);
            }
        });
        copy_floats(team, model + shape.first_size(), tail, shape.tail_size());
        fill_zeros(team, tail_gradient.data, tail_gradient.chunks * tail_gradient.step);
        weights_changed();
    }

    FEDTD_PHASE void upload() const {
        const float *model = client.model, *weights = work.parameters;
        const float* shared = args.shared.empty() ? nullptr : args.shared.data;
        float* out = args.row_updates.data + args.row_ptr[job] * width;
        int* row_ids = args.row_ids.data + args.row_ptr[job];
        team.each(rows, [=](int64_t row) FEDTD_LAMBDA { row_ids[row] = feature_of(static_cast<int>(row)); });
        team.rows(rows, [=](int row) FEDTD_LAMBDA {
            const int64_t origin = int64_t{feature_of(row)} * width, own = int64_t{row} * width;
            for (int column = 0; column < width; column += kLanes) {
                const Lanes update = load(weights + own + column) - load(model + origin + column);
                store(out + own + column, shared ? update - load(shared + origin + column) : update);
            }
        });
        team.rows(shape.tail_size() / kLanes, [&](int group) FEDTD_LAMBDA {
            const int place = group * kLanes;
            store(&args.tail_updates[job * shape.tail_size() + place],
                  load(tail + place) - load(model + shape.first_size() + place));
        });
    }

    FEDTD_DEVICE void weights_changed() {
        transpose_second(team, shape, tail, work.second_transposed);
        projection_is_current = false;
    }

    // A pass with dropout. `view_number` tells apart the passes of one step.
    FEDTD_DEVICE Pass training_pass(const View& view, const Adjacency& graph, int step, int view_number) const {
        const Key key = derive(derive(derive(client.key, kSteps), step), view_number);
        return {shape, view, graph, tail, work.second_transposed, key, shape.dropout};
    }

    // Forward from the features, with `weights` as W1. Returns X as the pass saw it: GAT drops inputs too.
    FEDTD_PHASE Inputs run(const Pass& pass, Inputs x, const float* weights) {
        const bool drops = shape.attends() && pass.dropout_rate > 0, is_own = &pass.view == &work.own;
        const Dropout dropout = pass.dropout(kInputDropout);
        if (drops) x = thinned(team, x, pass.view.features, dropout.key, dropout.rate, dropout.scale);
        if (drops || !is_own || !projection_is_current) project(team, x, weights, width, pass.view.projected.value);
        if (is_own) projection_is_current = !drops;
        forward<Plain>(team, pass);
        return x;
    }

    FEDTD_DEVICE Pass evaluate() {
        const Pass pass{shape, work.own, client.graph, tail, work.second_transposed};
        run(pass, client.x, work.parameters);
        return pass;
    }

    // Back from the slope of the logits, adding to the gradient of everything but W1.
    template <class Run>
    FEDTD_DEVICE void add_tail(const Pass& pass) const {
        backward<Run>(team, pass);
        add_tail_gradient<Run>(team, pass, tail_gradient);
    }

    // Steps `count` parameters from `first` on, and leaves their gradient zero.
    FEDTD_PHASE void step_range(Adam adam, int64_t first, int64_t count, PartialSums gradient) const {
        float *weights = work.parameters + first, *means = work.mean + first, *variances = work.variance + first;
        team.rows(static_cast<int>(count / kLanes), [=](int group) FEDTD_LAMBDA {
            const int64_t place = int64_t{group} * kLanes;
            Lanes weight = load(weights + place);
            Lanes mean = adam.is_fresh() ? Lanes(0.0f) : load(means + place);
            Lanes variance = adam.is_fresh() ? Lanes(0.0f) : load(variances + place);
            adam.step(weight, mean, variance, gradient.take(place));
            store(weights + place, weight);
            store(means + place, mean);
            store(variances + place, variance);
        });
    }

    FEDTD_DEVICE void step_all(Adam& adam) {
        adam.advance();
        step_range(adam, 0, first_size, {work.gradient, 0, 1, 0});
        step_range(adam, first_size, shape.tail_size(), tail_gradient);
        weights_changed();
    }
};

}  // namespace fedtd::FEDTD_TARGET

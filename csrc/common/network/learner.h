// A client's copy of the model and its optimiser, for one round.
//
// It holds only the rows of W1 that its features touch, unless something gives the others a gradient too. With a fresh
// optimiser those others change alike on every client, so idle_update() computes them once.
#pragma once

#include "common/network/client.h"
#include "common/network/minibatch.h"
#include "common/network/optimizer.h"

namespace fedtd::FEDTD_TARGET {

// The values of data.Role.
constexpr uint8_t kTrainRole = 1, kValidationRole = 2;

// The labels of the samples in a step. Without `roles`, all of them train. `weight` is one over the number that do.
struct Supervision {
    const int* labels;
    const uint8_t* roles;
    float weight;
};

struct Learner : Client<TrainArgs> {
    int width;  // of a row of W1
    int64_t first_size;
    const int* touched;  // the features that occur on it
    int touched_count;
    PartialSums tail_gradient;
    int training_samples;
    int step, earlier_steps;  // taken in this round, and in those before by a kept optimiser
    int epoch, taken;         // training graphs so far in this epoch
    int turn;                 // of a term's own loop, which a GPU has no register left to count
    int best_hits;            // -1 until a validation
    bool chooses;             // the best epoch
    bool is_projected;        // the own pass holds X * W1 as the next step will see it
    bool is_pulled;           // towards the received model, by a gradient that lies in `first_gradient`
    Supervision known;
    Members minibatch;  // while its `ptr` is null, a step takes the whole client
    Descent descent;

    FEDTD_DEVICE const Schedule& schedule() const { return args->schedule; }
    FEDTD_DEVICE const Terms& terms() const { return args->terms; }
    FEDTD_DEVICE int64_t parameter_count() const { return first_size + shape().tail_size; }
    FEDTD_DEVICE bool holds_all_rows() const { return size.rows == shape().features(); }
    FEDTD_DEVICE const int* labels() const { return args->labels.data + first_sample; }
    FEDTD_DEVICE const uint8_t* roles() const { return args->roles.data + first_sample; }

    FEDTD_DEVICE void open(const TrainArgs& given, int64_t place, const Stores& memory) {
        Client::open(given, place, static_cast<int>(given.row_ptr[place + 1] - given.row_ptr[place]), memory);
        width = shape().first_width();
        first_size = int64_t{size.rows} * width;
        own.tail = perturbed.tail = work.parameters + first_size;
        tail_gradient = {work.tail_gradient, shape().tail_size, work.chunks, size.nodes};
        step = epoch = taken = 0, best_hits = -1, earlier_steps = given.steps.empty() ? 0 : given.steps[number];
        if (!given.moments.empty()) {
            work.mean = &given.moments[2 * number * shape().size()];
            work.variance = work.mean + shape().size();
        }
        minibatch.ptr = nullptr, is_projected = is_pulled = false;

        // A client that holds fewer rows of W1 than there are features holds exactly those that it touches.
        const ColumnIndex& index = given.index;
        Inputs& x = whole.x;
        touched = index.touched.data + index.touched_ptr[number];
        touched_count = index.touched_ptr[number + 1] - index.touched_ptr[number];
        x.rows = size.rows;
        x.row_offsets = holds_all_rows() ? work.row_offsets : index.offsets.data + index.touched_ptr[number];
        if (!holds_all_rows()) x.columns = index.local_columns.data + x.first_entry;
        x.column_nodes = index.nodes.data + x.first_entry;
        x.column_positions = index.positions.data + x.first_entry;
        x.column_values = index.values.data + x.first_entry;
        if (kUsesFactors && !given.factors.ptr.empty()) open_factors(given.factors, x);
    }

    FEDTD_DEVICE void open_factors(const DenseFactors& all, Inputs& x) const {
        const auto rank = static_cast<int>((all.ptr[number + 1] - all.ptr[number]) / (x.dense_count + x.features));
        const float *left = all.values.data + all.ptr[number], *right = left + int64_t{x.dense_count} * rank;
        x.factors = {rank, x.dense_count, x.features, x.first_node, x.dense_nodes, left, right, work.between_factors};
    }

    // How many samples pass the test. Every worker gets the same answer.
    template <class Test>
    FEDTD_DEVICE int count(const Team& team, Test test) const {
        int* counter = work.counter;
        team.each(1, [=](int64_t) FEDTD_LAMBDA { *counter = 0; });
        team.each(size.samples, [=, &team](int64_t sample) FEDTD_LAMBDA {
            if (test(sample)) team.add(counter, 1);
        });
        const int total = *counter;
        team.sync();
        return total;
    }

    FEDTD_DEVICE int count_role(const Team& team, uint8_t role) const {
        return count(team, [roles = roles(), role](int64_t sample) FEDTD_LAMBDA { return roles[sample] & role; });
    }

    // Gives the rows that the client does not touch an empty run of entries each.
    FEDTD_ROUTINE void spread_offsets(const Team& team) const {
        const int first = args->index.touched_ptr[number], columns = touched_count;
        const int *offsets = args->index.offsets.data + first, *features = touched, rows = size.rows;
        int* to = work.row_offsets;
        team.each(columns + 1, [=](int64_t c) FEDTD_LAMBDA {
            for (int row = c ? features[c - 1] + 1 : 0, last = c < columns ? features[c] : rows; row <= last; ++row)
                to[row] = offsets[c];
        });
    }

    // Keeps X as bits too, if it was given room for that. Dropout would scale the ones, and minibatches are dense.
    FEDTD_DEVICE void try_bits(const Team& team) {
        const KeptBits& kept = args->bits;
        if (!kUsesTables || kept.ptr.empty() || shape().drops_inputs() || shape().pools()) return;
        Inputs& x = whole.x;
        const int64_t each = int64_t{ceil_div(x.nodes, 32)} * ceil_div(x.rows, 32) * 32;
        if (!each || kept.ptr[job + 1] - kept.ptr[job] < 2 * each) return;
        team.update([&]() FEDTD_LAMBDA {
            x.bits = {reinterpret_cast<uint32_t*>(&kept.words[kept.ptr[job]]), x.nodes, x.rows};
            x.transposed_bits = {x.bits.words + each, x.rows, x.nodes};
        });
        if (!kept.are_packed) pack_bits(team, x.offsets, x.columns, x.bits, x.transposed_bits);
    }

    // body(a place in the client's rows, the same place in a whole W1) for each of their Strips.
    template <class Body>
    FEDTD_DEVICE void for_held_weights(const Team& team, Body body) const {
        const int* features = holds_all_rows() ? nullptr : touched;
        for_rows(team, size.rows, width, [=](int row, Columns columns) FEDTD_LAMBDA {
            const int64_t held = int64_t{row} * columns.width,
                          origin = int64_t{features ? features[row] : row} * columns.width;
            columns.each([=](int column) FEDTD_LAMBDA { body(held + column, origin + column); });
        });
    }

    FEDTD_ROUTINE void download(const Team& team) const {
        for_held_weights(team, [to = work.parameters, from = first_weights](int64_t held, int64_t origin)
                                   FEDTD_LAMBDA { store_strip(to + held, load_strip(from + origin)); });
        copy_floats(team, tail, work.parameters + first_size, shape().tail_size);
        if (work.first_gradient) fill_zeros(team, work.first_gradient, first_size);
        fill_zeros(team, tail_gradient.data, int64_t{tail_gradient.chunks} * tail_gradient.step);
        transpose_weights(team, shape(), own.tail, work.transposed);
    }

    FEDTD_PHASE void upload(const Team& team) const {
        const float *start = first_weights, *weights = work.parameters;
        const float* shared = args->shared.empty() ? nullptr : args->shared.data;
        float* out = args->row_updates.data + args->row_ptr[job] * width;
        const Results results(args->row_updates);
        for_held_weights(team, [=](int64_t held, int64_t origin) FEDTD_LAMBDA {
            const Strip update = load_strip(weights + held) - load_strip(start + origin);
            results.store(out + held, shared ? update - load_strip(shared + origin) : update);
        });
        results.finish();
        if (!args->steps.empty())
            team.each(1, [&](int64_t) FEDTD_LAMBDA { args->steps[number] = earlier_steps + step; });
        const int* features = holds_all_rows() ? nullptr : touched;
        int* row_ids = args->row_ids.data + args->row_ptr[job];
        team.each(size.rows,
                  [=](int64_t row) FEDTD_LAMBDA { row_ids[row] = features ? features[row] : static_cast<int>(row); });
        const float *trained = own.tail, *tail_start = tail;
        float* tail_out = &args->tail_updates[job * shape().tail_size];
        for_strips(team, shape().tail_size, [=](int64_t place) FEDTD_LAMBDA {
            store_strip(tail_out + place, load_strip(trained + place) - load_strip(tail_start + place));
        });
    }

    FEDTD_DEVICE void weights_changed(const Team& team) const {
        transpose_weights(team, shape(), own.tail, work.transposed, false);
    }

    // Readies a pass with dropout over `source`, or its part in the minibatch. Two numbers tell all passes apart.
    FEDTD_ROUTINE void begin_pass(const Team& team, Pass& pass, const Graph& source, int step_number, int view) const {
        if (minibatch.ptr) gather_members(team, source, work.picked, minibatch, *pass.view);
        team.update([&]() FEDTD_LAMBDA {
            if (minibatch.ptr) {
                pass.graph = gathered(minibatch, *pass.view, shape().features());
            } else {
                pass.graph.become(source);
            }
            pass.key = derive(derive(derive(key, kSteps), step_number), view);
            pass.dropout_rate = shape().dropout;
        });
        if (minibatch.ptr) prepare_to_mix(team, pass.graph.edges, shape().first().mixing, pass.view->edges);
        if (!shape().drops_inputs()) return;
        const Dropout dropout = pass.dropout(kInputDropout);
        thin<kFlagsInputs>(team, pass.graph.x, pass.view->features, dropout.key, dropout.rate, dropout.scale);
    }

    FEDTD_DEVICE void run_own(const Team& team) const {
        if (!is_projected) project(team, own.graph.x, work.parameters, width, own.stage(0).projected.value);
        forward<Plain>(team, own);
    }

    // Back from the slope of the logits, adding to the gradient of everything but W1.
    template <class Run>
    FEDTD_DEVICE void add_tail(const Team& team, const Pass& pass) const {
        backward<Run>(team, pass);
        add_tail_gradient<Run>(team, pass, tail_gradient);
    }

    // Steps `count` parameters from `first` on, and leaves their gradient zero.
    FEDTD_PHASE void step_range(const Team& team, int64_t first, int64_t count, PartialSums gradient) const {
        const Descent how = descent;
        float *weights = work.parameters, *means = work.mean, *variances = work.variance;
        for_strips(team, count, [=](int64_t place) FEDTD_LAMBDA {
            how.apply(weights, means, variances, first + place, gradient.take(place));
        });
    }

    // The same for the rows of W1 that are not idle.
    FEDTD_PHASE void step_moving_rows(const Team& team) const {
        const Descent how = descent;
        const PartialSums gradient{work.first_gradient, 0, 1, 0};
        float *weights = work.parameters, *means = work.mean, *variances = work.variance;
        // In their own order if all move, which is quicker to read.
        const MovingRows moving =
            whole.x.moving().count < size.rows ? whole.x.moving() : MovingRows{nullptr, size.rows};
        for_rows(team, moving.count, width, [=](int i, Columns columns) FEDTD_LAMBDA {
            const int row = moving[i];
            columns.each([=](int column) FEDTD_LAMBDA {
                const int64_t place = int64_t{row} * columns.width + column;
                how.apply(weights, means, variances, place, gradient.take(place));
            });
        });
    }

    // Steps W1 by the own pass's sparse X^T * slopes and the dense rows' `first_gradient`. Taking the step as each
    // row's sum is made saves the trips through memory that bound a small client.
    FEDTD_PHASE void step_by_sparse_product(const Team& team, const float* slopes) const {
        const Descent how = descent;
        const Inputs& x = own.graph.x;
        float *weights = work.parameters, *means = work.mean, *variances = work.variance;
        float* rest = x.dense_count || (kTakesOutsideLosses && is_pulled) ? work.first_gradient : nullptr;
        project_sparse_back<true>(
            team, x, [=](int) FEDTD_LAMBDA { return slopes; }, width,
            [=](int64_t place, Strip sum) FEDTD_LAMBDA {
                if (rest) sum = sum + load_strip(rest + place), store_strip(rest + place, 0.0f);
                how.apply(weights, means, variances, place, sum);
            });
    }

    // With `slopes`, W1's gradient still lacks the own pass's X^T * slopes.
    FEDTD_ROUTINE void descend(const Team& team, const float* slopes) const {
        if (slopes && !minibatch.ptr && !own.graph.x.has_bits()) {
            add_dense_gradient(team, own.graph.x, slopes, width, work.first_gradient);
            step_by_sparse_product(team, slopes);
        } else {
            if (slopes) project_back(team, own.graph.x, slopes, width, work.first_gradient);
            step_moving_rows(team);
        }
        step_range(team, first_size, shape().tail_size, tail_gradient);
        weights_changed(team);
    }
};

}  // namespace fedtd::FEDTD_TARGET

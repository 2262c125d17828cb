// The backward pass through the CNN's two dense layers, and where every gradient ends.
#pragma once

#include "common/convnet/group.h"

namespace fedtd::FEDTD_TARGET::cnn {

// Turns a gradient into what `gradients` is to hold, and moves the weights.
FEDTD_DEVICE void descend(const ConvNetBackwardArgs& args, Lanes& weight, Lanes velocity, Lanes& gradient) {
    gradient = args.momentum * velocity + (gradient + args.weight_decay * weight);
    weight = weight - args.learning_rate * gradient;
}

FEDTD_ROUTINE void deliver_few(const ConvNetBackwardArgs& args, int64_t place, int count, Lanes gradient) {
    if (args.steps) {
        Lanes weight = gather(&args.weights[place], 1, count);
        descend(args, weight, gather(&args.gradients[place], 1, count), gradient);
        scatter(&args.weights[place], 1, count, weight);
    }
    scatter(&args.gradients[place], 1, count, gradient);
}

// Takes the gradient of `count` weights, or of 16 if they are more, from `place` on.
FEDTD_DEVICE void deliver(const ConvNetBackwardArgs& args, int64_t place, int count, Lanes gradient) {
    if (count < kLanes) return deliver_few(args, place, count, gradient);
    if (args.steps) {
        Lanes weight = load(&args.weights[place]);
        descend(args, weight, load(&args.gradients[place]), gradient);
        store(&args.weights[place], weight);
    }
    store(&args.gradients[place], gradient);
}

// The slopes at a layer's inputs, before their ReLU.
FEDTD_DEVICE void pass_slopes(const Team& team, int number, int, const ConvNetBackwardArgs& args, const Dense& layer) {
    const DenseJob job(number, layer.inputs, args.padded);
    const int64_t padded = args.padded, inputs = layer.inputs, own = job.client * inputs * padded + job.first_sample;
    const float* weights = &args.weights[job.client * args.parameters + layer.weights];
    const float* slopes = layer.slopes + job.client * padded * layer.outputs + job.first_sample;
    team.rows(job.bands, [&](int task) FEDTD_LAMBDA {
        const int first = job.first_row + task * kBandRows;
        const float* ahead = weights + first + kLanes + kBandRows;
        multiply_band(
            {weights + first, 1, inputs, slopes, padded, layer.outputs}, kBandRows, 0, job.samples,
            [&]() FEDTD_LAMBDA { prefetch(ahead), ahead += inputs; },
            [&](int row, int column, Lanes sum) FEDTD_LAMBDA {
                const int64_t place = own + (first + row) * padded + column;
                if (layer.added_unit_slopes) sum = sum + load(layer.added_unit_slopes + place);
                store(layer.unit_slopes + place, where_positive(load(layer.units + place), sum, 0.0f));
            });
    });
}

// Gives each of a group's samples a row, as the weights have their inputs.
FEDTD_DEVICE void transpose_units(const Team& team, int job, int, const ConvNetBackwardArgs& args, const Dense& layer) {
    const int64_t client = job / args.groups, first = job % args.groups * kLanes;
    team.rows(layer.whole_inputs, [&](int task) FEDTD_LAMBDA {
        const int unit = task / kLanes * kLanes, sample = first + task % kLanes;
        store(layer.transposed + (client * args.padded + sample) * layer.whole_inputs + unit,
              gather(layer.units + (client * layer.inputs + unit) * args.padded + sample, args.padded,
                     layer.inputs - unit));
    });
}

FEDTD_DEVICE void train_dense(const Team& team, int number, int, const ConvNetBackwardArgs& args, const Dense& layer) {
    const DenseJob job(number, layer.outputs, kPanel);
    const int64_t padded = args.padded, inputs = layer.inputs, width = layer.whole_inputs;
    const int64_t start = job.client * args.parameters + layer.weights;
    const float *slopes = layer.slopes + job.client * padded * layer.outputs,
                *units = layer.transposed + job.client * padded * width;
    team.rows(job.bands, [&](int task) FEDTD_LAMBDA {
        const int first = job.first_row + task * kBandRows;
        // The next band's weights and velocities arrive during this one's arithmetic, at the pace of a batch of 64.
        int64_t ahead = start + (first + kBandRows) * inputs;
        multiply_band(
            {slopes + first * padded, padded, 1, units, width, args.samples}, layer.outputs - first, 0, width,
            [&]() FEDTD_LAMBDA {
                prefetch(args.weights.data + ahead), prefetch(args.gradients.data + ahead);
                ahead += ceil_div(kBandRows * kBandLanes * kLanes, 64);
            },
            [&](int row, int column, Lanes sum)
                FEDTD_LAMBDA { deliver(args, start + (first + row) * inputs + column, inputs - column, sum); });
        for (int row = first; row < at_most(first + kBandRows, layer.outputs); ++row) {
            Lanes sum = 0.0f;
            for (int sample = 0; sample < padded; sample += kLanes) sum = sum + load(slopes + row * padded + sample);
            deliver(args, start + layer.outputs * inputs + row, 1, fold(sum));
        }
    });
}

// A layer passes its slopes on before its weights move.
inline void backward_dense(const Context& context, const ConvNetBackwardArgs& args, const Dense& layer) {
    run_stage<pass_slopes>(context, DenseJob::count(args, layer.inputs, args.padded), kAnyTeams, args, layer);
    run_stage<transpose_units>(context, args.clients * args.groups, kAnyTeams, args, layer);
    run_stage<train_dense>(context, DenseJob::count(args, layer.outputs, kPanel), kAnyTeams, args, layer);
}

}  // namespace fedtd::FEDTD_TARGET::cnn

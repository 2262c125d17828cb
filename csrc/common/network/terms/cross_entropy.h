// Mean cross-entropy over a step's training samples, under LabelPrior and ClassWeights where they are present.
#pragma once

#include "common/network/learner.h"
#include "common/network/softmax.h"

namespace fedtd::FEDTD_TARGET {

// The client's row of a table by class, or null.
FEDTD_DEVICE const float* by_class(const Learner& learner, const Span<const float>& table) {
    return table.empty() ? nullptr : table.data + learner.number * learner.shape().last().width();
}

// `slopes` becomes, or with Adds gains, the loss's slope along the own pass's logits.
template <bool Adds>
FEDTD_PHASE void cross_entropy_slopes(const Team& team, const Learner& learner, float* slopes) {
    const Matrix logits = learner.own.last_stage().output;
    const Supervision known = learner.known;
    const float* offsets = by_class(learner, learner.terms().label_prior.offsets);
    const float* weights = by_class(learner, learner.terms().class_weights.weights);
    const int classes = learner.shape().classes();
    // Rows that do not train keep the zeros.
    const auto trains = [=](int row) FEDTD_LAMBDA {
        for (int column = 0; !Adds && column < logits.width; column += kLanes)
            store(slopes + at(logits, row, column), 0.0f);
        return !known.roles || known.roles[row] & kTrainRole;
    };
    const int rows = learner.own.graph.samples();
    for_softmaxes(team, logits, rows, classes, offsets, trains, [=](int row, const Softmax& softmax) FEDTD_LAMBDA {
        float* out = slopes + at(logits, row);
        const int label = known.labels[row];
        const float weight = weights && 0 <= label && label < classes ? known.weight * weights[label] : known.weight;
        for (int column = 0; column < logits.width; column += kLanes) {
            const Lanes distance = lane_numbers() + static_cast<float>(column) - static_cast<float>(label);
            const Lanes slope =
                weight * (softmax.probabilities(column) - where_positive(distance * distance, 0.0f, 1.0f));
            store(out + column, Adds ? load(out + column) + slope : slope);
        }
    });
}

// After an evaluation.
FEDTD_PHASE int validation_hits(const Team& team, const Learner& learner) {
    const Matrix logits = learner.own.last_stage().output;
    const float* offsets = by_class(learner, learner.terms().label_prior.offsets);
    const int *labels = learner.labels(), classes = learner.shape().classes();
    const uint8_t* roles = learner.roles();
    return learner.count(team, [=](int64_t sample) FEDTD_LAMBDA {
        if (!(roles[sample] & kValidationRole)) return false;
        const float* row = logits.value + sample * logits.width;
        int best = 0;
        float highest = 0;
        for (int c = 0; c < classes; ++c) {
            const float logit = offsets ? row[c] + offsets[c] : row[c];
            if (c == 0 || logit > highest) best = c, highest = logit;
        }
        return best == labels[sample];
    });
}

}  // namespace fedtd::FEDTD_TARGET

// The built-in terms of the loss, as in ops/terms: each one's arguments and memory. One that is all zeros is absent.
// Their gradients are in the files beside this one.
#pragma once

#include "common/network/workspace.h"

namespace fedtd {

// It replaces cross-entropy.
struct Links {
    Span<const int> offsets, neighbors;  // the pairs that are trained on, as a graph over the batch's nodes
    Span<const int64_t> step_keys;
    // ops.pairs.NonEdges. The first two give each client's run of draws, and its run of `absent_before`.
    Span<const int64_t> draw_ptr, barred_ptr, lowest, absent_before, row_starts;
    Span<const double> lengths;
    int most_draws;

    FEDTD_INLINE bool is_present() const { return !offsets.empty(); }

    struct Memory {
        int* ends;                  // two for each non-link
        int *begin, *end, *others;  // the same, as a graph

        FEDTD_INLINE void carve(Arena& arena, const Links& term, const Extent& size) {
            begin = arena.ints(size.nodes), end = arena.ints(size.nodes);
            ends = arena.ints(2 * int64_t{term.most_draws}), others = arena.ints(2 * int64_t{term.most_draws});
        }
    };
};

struct LabelPrior {
    Span<const float> offsets;  // clients x padded classes, added to the logits for cross-entropy and validation
};

struct ClassWeights {
    Span<const float> weights;  // clients x padded classes, each a factor on its samples' cross-entropy
};

struct EnergyShift {
    Perturbation perturbation;
    float weight, softening;
    bool all_features;                // otherwise the slope is taken only along those that the client has
    Span<const float> slope_weights;  // per client, a further factor on |dS/dX|^2; empty: 1

    FEDTD_INLINE bool is_present() const { return perturbation.copies > 0; }
    FEDTD_INLINE void add_demands(Demands& demands, const Extent& size) const {
        if (!is_present()) return;
        demands.second_order = demands.perturbs = true;
        if (const int64_t pairs = perturbation.added_pairs(size); pairs > demands.added_pairs)
            demands.added_pairs = pairs;
    }

    struct Memory {
        float *slope, *own_rows, *feature_slopes;
        GramBuffers grams;

        FEDTD_INLINE void carve(Arena& arena, const EnergyShift& term, const Shape& shape, const Extent& size) {
            slope = arena.floats(int64_t{size.nodes} * shape.first_width());
            own_rows = arena.floats(term.all_features ? 0 : int64_t{size.rows} * shape.first_width());
            feature_slopes = arena.floats(int64_t{size.rows} * kLanes);
            grams.carve(arena, shape, size);
        }
    };
};

struct NormCalibration {
    Span<const int> shuffles;  // steps x features
    float stride;              // times the learning rate, in the steps on the norms
    float softening;
    bool bracketed;  // the score is (E - M) / E, and not p - q / p
    Key key;

    FEDTD_INLINE bool is_present() const { return !shuffles.empty(); }
    FEDTD_INLINE void add_demands(Demands& demands, const Extent& size) const {
        if (!is_present()) return;
        demands.second_order = demands.perturbs = demands.keeps_projection = true;
        if (size.neighbors > demands.added_pairs) demands.added_pairs = size.neighbors;
    }

    struct Memory {
        float* shuffled;
        GramBuffers grams;

        FEDTD_INLINE void carve(Arena& arena, const Shape& shape, const Extent& size) {
            shuffled = arena.floats(shape.first_size());
            grams.carve(arena, shape, size);
        }
    };
};

struct Terms {
    Links links;
    LabelPrior label_prior;
    ClassWeights class_weights;
    EnergyShift energy_shift;
    NormCalibration norm_calibration;

    FEDTD_INLINE void add_demands(Demands& demands, const Extent& size) const {
        energy_shift.add_demands(demands, size);
        norm_calibration.add_demands(demands, size);
    }

    struct Memory {
        Links::Memory links;
        EnergyShift::Memory energy_shift;
        NormCalibration::Memory norm_calibration;

        FEDTD_INLINE void carve(Arena& arena, const Terms& terms, const Shape& shape, const Extent& size) {
            if (terms.links.is_present()) links.carve(arena, terms.links, size);
            if (terms.energy_shift.is_present()) energy_shift.carve(arena, terms.energy_shift, shape, size);
            if (terms.norm_calibration.is_present()) norm_calibration.carve(arena, shape, size);
        }
    };
};

}  // namespace fedtd

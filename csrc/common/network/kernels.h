// The fused kernels: each one's arguments and memory.
#pragma once

#include "common/network/terms/terms.h"

namespace fedtd {

// ops.schedule.Schedule.
struct Schedule {
    int epochs, batch_size;
    bool sgd, decoupled;  // otherwise Adam, and a decay that joins the gradient
    float learning_rate, weight_decay, momentum;
    bool keep_best;
};

// Room for each job's X and its transpose as bits (see binary.h), which later calls with the same jobs find filled.
// `ptr` is empty unless Batch::is_binary.
struct KeptBits {
    Span<const int64_t> ptr;
    Span<int> words;
    bool are_packed;
};

struct TrainArgs : NetworkArgs {
    ColumnIndex index;
    DenseFactors factors;
    KeptBits bits;
    Span<const int> labels;  // per sample
    Span<const uint8_t> roles;
    Schedule schedule;
    Terms terms;

    // What each client's Adam keeps between rounds, or empty: clients x 2 x a model, and how many steps it has taken.
    Span<float> moments;
    Span<int> steps;

    // Job j holds row_ptr[j + 1] - row_ptr[j] rows of W1: all of them, or else those that it touches.
    Span<const int64_t> row_ptr;
    Span<const float> shared;  // what idle_update() gave, or empty; it is subtracted from the rows below
    Span<int> row_ids;
    Span<float> row_updates, tail_updates;
    bool is_stepped;  // these are SteppedArgs

    struct Memory : Workspace {
        // Each is the client's rows of W1, then the tail.
        float *parameters, *mean, *variance, *best;
        // W1's is null if the whole of it is one sparse product. The tail's is kept per chunk of nodes.
        float *first_gradient, *tail_gradient;
        int chunks;
        int* row_offsets;  // ColumnIndex::offsets, for all rows of W1
        int* row_order;
        int *training, *picked, *member_ptr, *batch_labels;  // all training graphs, and those of a minibatch
        Dropped dropped;
        float* between_factors;
        Terms::Memory terms;

        FEDTD_INLINE void carve(Arena& arena, const TrainArgs& args, const Extent& size) {
            const Shape& shape = args.shape;
            Demands demands(args);
            demands.trains = true;
            demands.batch_size = shape.pools() ? args.schedule.batch_size : 0;
            demands.largest_member = args.batch.largest_member;
            args.terms.add_demands(demands, size);
            Workspace::carve(arena, shape, size, demands);

            const int64_t first = int64_t{size.rows} * shape.first_width(), all = first + shape.tail_size;
            parameters = arena.floats(all);
            mean = arena.floats(args.moments.empty() ? all : 0);
            variance = arena.floats(args.moments.empty() && !args.schedule.sgd ? all : 0);
            best = arena.floats(args.schedule.keep_best ? all : 0);
            const bool adds_up = size.dense_nodes || shape.pools() || demands.second_order || args.batch.is_binary;
            first_gradient = adds_up && !args.is_stepped ? arena.floats(first) : nullptr;
            chunks = chunk_count(size.nodes, shape.tail_size);
            tail_gradient = arena.floats(int64_t{chunks} * shape.tail_size);
            row_offsets = arena.ints(size.rows + 1);
            row_order = arena.ints(size.rows);
            const int graphs = shape.pools() ? size.samples : 0;
            training = arena.ints(graphs);
            picked = arena.ints(graphs);
            member_ptr = arena.ints(graphs + 1);
            batch_labels = arena.ints(graphs);
            if (args.batch.is_binary && demands.perturbs) dropped.carve(arena, size);
            between_factors = arena.floats(size.dense_nodes ? args.factors.most_rank * shape.first_width() : 0);
            terms.carve(arena, args.terms, shape, size);
        }
    };
};

// One call of cpu/stepped.h, for a run of the jobs: those in Jobs::order. Job j's memory starts memory_ptr[j] -
// memory_ptr[jobs_from] floats into the workspace. The arrays below have rows only for this run's jobs, or their nodes.
struct SteppedArgs : TrainArgs {
    int64_t jobs_from;
    Span<const int64_t> memory_ptr;
    int step;
    bool ends, begins;    // the step before, and this one
    Span<float> weights;  // or empty: room for each job's whole model, which may then be changed between two calls
    Span<float> zeros;    // a W1 of the largest client for each thread, to hold a gradient and be left zero again

    // The step's outputs.
    Key dropout_keys[kMaxLayers];
    Span<float> logits, hidden;

    // Of the step before: the loss's slopes, each of which may be empty, and the `hidden` that it gave.
    Span<const float> logit_slopes, hidden_slopes, pulls;
    Span<float> last_hidden;

    // If there are `distances`, the call only measures them. `idle_squares` is per feature, or empty.
    Span<double> distances;
    Span<const double> idle_squares;
};

struct PredictArgs : NetworkArgs {
    Perturbation perturbation;
    Span<float> energies;  // samples x (1 + copies), or empty: on the graph itself, then on each perturbed copy

    struct Memory : Workspace {
        FEDTD_INLINE void carve(Arena& arena, const PredictArgs& args, const Extent& size) {
            Demands demands(args);
            demands.perturbs = args.perturbation.copies > 0;
            demands.added_pairs = args.perturbation.added_pairs(size);
            Workspace::carve(arena, args.shape, size, demands);
        }
    };
};

// What the optimiser does to weights whose gradient is always zero. It is the same on every client.
struct IdleArgs {
    Schedule schedule;
    Span<const float> weights;
    Span<float> update;
};

FEDTD_DECLARE_KERNEL(train, TrainArgs);
FEDTD_DECLARE_KERNEL(train_step, SteppedArgs);
FEDTD_DECLARE_KERNEL(predict, PredictArgs);
FEDTD_DECLARE_KERNEL(idle_update, IdleArgs);

}  // namespace fedtd

#include "bindings/binding.h"
#include "common/network/workspace.h"

namespace fedtd {
namespace {

// Reads each field from the keyword of its name, with the prefix if there is one.
#define FEDTD_READ(object, field) read(fields, #field, object.field)
#define FEDTD_READ_AS(prefix, object, field) read(fields, prefix #field, object.field)

template <class Args>
void read_common(const py::dict& fields, Args& args) {
    int mixing = 0;
    read(fields, "mixing", mixing);
    args.shape.mixing = static_cast<Mixing>(mixing);
    FEDTD_READ(args.shape, features), FEDTD_READ(args.shape, hidden), FEDTD_READ(args.shape, classes);
    FEDTD_READ(args.shape, heads), FEDTD_READ(args.shape, layer_norm), FEDTD_READ(args.shape, dropout);

    Batch& batch = args.batch;
    FEDTD_READ(batch, ptr), FEDTD_READ(batch, offsets), FEDTD_READ(batch, neighbors);
    FEDTD_READ(batch, feature_offsets), FEDTD_READ(batch, columns), FEDTD_READ(batch, values);
    FEDTD_READ(batch, dense_ptr), FEDTD_READ(batch, dense_nodes), FEDTD_READ(batch, dense);

    Jobs& jobs = args.jobs;
    FEDTD_READ(jobs, clients), FEDTD_READ(jobs, numbers), FEDTD_READ(jobs, node_ptr);
    FEDTD_READ(jobs, order), FEDTD_READ(jobs, costs), FEDTD_READ(jobs, models);
    FEDTD_READ_AS("most_", jobs.largest, nodes), FEDTD_READ_AS("most_", jobs.largest, neighbors);
    FEDTD_READ_AS("most_", jobs.largest, nonzeros), FEDTD_READ_AS("most_", jobs.largest, dense_nodes);
    FEDTD_READ_AS("most_", jobs.largest, rows);

    FEDTD_READ(args.perturbation, copies), FEDTD_READ(args.perturbation, edge_drop);
    FEDTD_READ(args.perturbation, feature_drop), FEDTD_READ(args.perturbation, edge_add);
    FEDTD_READ(args, round_key), FEDTD_READ_AS("out_", args.outputs, logits),
        FEDTD_READ_AS("out_", args.outputs, hidden);

    const int64_t count = jobs.clients.size, size = args.shape.size();
    require(jobs.numbers.size == count && jobs.order.size == count && jobs.costs.size == count &&
                jobs.node_ptr.size == count + 1,
            "the jobs' arrays differ in length");
    require(jobs.models.size == size || jobs.models.size == count * size, "needed one model, or one for each job");
    require(batch.feature_offsets.size == batch.offsets.size, "the graph and the features differ in their nodes");
    require(batch.dense.size == batch.dense_nodes.size * args.shape.features, "the dense features have another width");
}

Optimizer read_optimizer(const py::dict& fields) {
    Optimizer how{};
    FEDTD_READ(how, steps), FEDTD_READ(how, decoupled), FEDTD_READ(how, learning_rate), FEDTD_READ(how, weight_decay);
    return how;
}

// Only the kernel's side knows how much scratch memory a team needs, and only Python's allocates.
template <class Args>
void run(const Kernel<Args>& kernel, const Context& context, Args& args, const py::function& allocate) {
    const int64_t words = workspace_words(args);
    const py::object workspace = allocate(words);
    args.jobs.workspace = workspace.cast<Span<float>>();
    require(args.jobs.workspace.size >= words, "the workspace is too small for one team");
    dispatch(kernel, context, args);
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("train", [](const Context& context, const py::function& allocate, const py::kwargs& fields) {
        TrainArgs args{};
        read_common(fields, args);
        ColumnIndex& index = args.index;
        FEDTD_READ(index, touched_ptr), FEDTD_READ(index, touched), FEDTD_READ(index, local_columns);
        FEDTD_READ_AS("column_", index, offsets), FEDTD_READ_AS("column_", index, nodes);
        FEDTD_READ_AS("column_", index, positions), FEDTD_READ_AS("column_", index, values);
        args.optimizer = read_optimizer(fields);
        FEDTD_READ(args, labels), FEDTD_READ(args, roles), FEDTD_READ(args, keep_best), FEDTD_READ(args, run_key);
        FEDTD_READ(args, shift_weight), FEDTD_READ(args, softening), FEDTD_READ(args, bracketed);
        FEDTD_READ(args, shuffles), FEDTD_READ(args, row_ptr), FEDTD_READ(args, shared), FEDTD_READ(args, row_ids);
        FEDTD_READ(args, row_updates), FEDTD_READ(args, tail_updates);
        FEDTD_READ(args, slope_weights), FEDTD_READ(args, logit_offsets);
        require(
            args.logit_offsets.empty() || args.logit_offsets.size == args.jobs.clients.size * args.shape.class_width(),
            "needed a row of logit offsets for each job");
        require(args.slope_weights.empty() || args.slope_weights.size == args.jobs.clients.size,
                "needed a slope weight for each job");
        const int64_t nodes = args.batch.offsets.size - 1;
        require(args.labels.size == nodes && args.roles.size == nodes, "needed a label and a role for each node");
        require(args.shuffles.empty() || args.shape.layer_norm, "calibration needs a LayerNorm");
        run(FEDTD_KERNEL(train), context, args, allocate);
    });

    module.def("predict", [](const Context& context, const py::function& allocate, const py::kwargs& fields) {
        PredictArgs args{};
        read_common(fields, args);
        FEDTD_READ(args, energies);
        run(FEDTD_KERNEL(predict), context, args, allocate);
    });

    module.def("idle_update",
               [](const Context& context, Span<const float> weights, Span<float> update, const py::kwargs& fields) {
                   require(weights.size == update.size && weights.size % kLanes == 0, "idle_update: bad sizes");
                   dispatch(FEDTD_KERNEL(idle_update), context, IdleArgs{read_optimizer(fields), weights, update});
               });
}

}  // namespace fedtd

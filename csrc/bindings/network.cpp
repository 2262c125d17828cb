#include <algorithm>

#include "bindings/binding.h"
#include "common/network/kernels.h"

namespace fedtd {
namespace {

// Reads each field from the keyword of its name, with the prefix if there is one.
#define FEDTD_READ(object, field) read(fields, #field, object.field)
#define FEDTD_READ_AS(prefix, object, field) read(fields, prefix #field, object.field)

template <class Enum>
Enum read_enum(const py::dict& fields, const char* name) {
    return static_cast<Enum>(fields[name].cast<int>());
}

void read_layer(const py::dict& fields, Layer& layer) {
    layer.mixing = read_enum<Mixing>(fields, "mixing");
    layer.activation = read_enum<Activation>(fields, "activation");
    FEDTD_READ(layer, inputs), FEDTD_READ(layer, units), FEDTD_READ(layer, heads), FEDTD_READ(layer, skip);
    FEDTD_READ(layer, layer_norm), FEDTD_READ(layer, drops);
    FEDTD_READ(layer, weight), FEDTD_READ(layer, bias), FEDTD_READ(layer, norm_weight);
}

void read_shape(const py::dict& fields, Shape& shape) {
    const py::list layers = fields["layers"];
    require(1 <= layers.size() && layers.size() <= kMaxLayers, "the network has no layers, or too many");
    for (const py::handle layer : layers) read_layer(layer.cast<py::dict>(), shape.layers[shape.depth++]);
    shape.readout = read_enum<Readout>(fields, "readout");
    FEDTD_READ(shape, tail_size), FEDTD_READ(shape, dropout);
}

void read_perturbation(const py::dict& fields, Perturbation& how) {
    FEDTD_READ(how, copies), FEDTD_READ(how, edge_drop), FEDTD_READ(how, feature_drop), FEDTD_READ(how, edge_add);
}

void read_network(const py::dict& fields, NetworkArgs& args) {
    read_shape(fields["shape"], args.shape);

    Batch& batch = args.batch;
    FEDTD_READ(batch, ptr), FEDTD_READ(batch, offsets), FEDTD_READ(batch, neighbors);
    FEDTD_READ(batch, feature_offsets), FEDTD_READ(batch, columns), FEDTD_READ(batch, values);
    FEDTD_READ(batch, dense_ptr), FEDTD_READ(batch, dense_nodes), FEDTD_READ(batch, dense);
    FEDTD_READ(batch, sample_ptr), FEDTD_READ(batch, member_ptr), FEDTD_READ(batch, largest_member);
    FEDTD_READ(batch, is_binary);

    Jobs& jobs = args.jobs;
    FEDTD_READ(jobs, clients), FEDTD_READ(jobs, numbers), FEDTD_READ_AS("job_", jobs, sample_ptr);
    FEDTD_READ(jobs, order), FEDTD_READ(jobs, costs), FEDTD_READ(jobs, total_cost);
    FEDTD_READ(jobs, first_weights), FEDTD_READ(jobs, tails);
    Extent& largest = jobs.largest;
    FEDTD_READ_AS("most_", largest, nodes), FEDTD_READ_AS("most_", largest, neighbors);
    FEDTD_READ_AS("most_", largest, nonzeros), FEDTD_READ_AS("most_", largest, dense_nodes);
    FEDTD_READ_AS("most_", largest, samples), FEDTD_READ_AS("most_", largest, rows);

    FEDTD_READ(args, round_key);
    FEDTD_READ_AS("out_", args.outputs, logits), FEDTD_READ_AS("out_", args.outputs, hidden);

    const int64_t count = jobs.clients.size, models = jobs.tails.size / args.shape.tail_size;
    require(jobs.numbers.size == count && jobs.order.size == count && jobs.costs.size == count &&
                jobs.sample_ptr.size == count + 1,
            "the jobs' arrays differ in length");
    require((models == 1 || models == count) && jobs.first_weights.size == models * args.shape.first_size(),
            "needed one model, or one for each job");
    require(batch.feature_offsets.size == batch.offsets.size, "the graph and the features differ in their nodes");
    require(batch.dense.size == batch.dense_nodes.size * args.shape.features(),
            "the dense features have another width");
    require(args.shape.pools() != batch.member_ptr.empty(), "a readout and member graphs need each other");
}

Schedule read_schedule(const py::dict& fields) {
    Schedule how{};
    FEDTD_READ(how, epochs), FEDTD_READ(how, batch_size), FEDTD_READ(how, sgd), FEDTD_READ(how, decoupled);
    FEDTD_READ(how, learning_rate), FEDTD_READ(how, weight_decay), FEDTD_READ(how, momentum),
        FEDTD_READ(how, keep_best);
    require(how.batch_size > 0, "a minibatch needs a graph");
    return how;
}

void read_links(const py::dict& fields, const TrainArgs& args, Links& term) {
    FEDTD_READ_AS("links.", term, offsets), FEDTD_READ_AS("links.", term, neighbors),
        FEDTD_READ_AS("links.", term, step_keys);
    FEDTD_READ_AS("links.", term, draw_ptr), FEDTD_READ_AS("links.", term, barred_ptr),
        FEDTD_READ_AS("links.", term, lowest), FEDTD_READ_AS("links.", term, lengths);
    FEDTD_READ_AS("links.", term, absent_before), FEDTD_READ_AS("links.", term, row_starts),
        FEDTD_READ_AS("links.", term, most_draws);
    const Batch& batch = args.batch;
    require(!args.shape.pools() && term.offsets.size == batch.offsets.size &&
                term.row_starts.size == batch.offsets.size && term.draw_ptr.size == batch.ptr.size &&
                term.barred_ptr.size == batch.ptr.size && term.lengths.size == term.lowest.size,
            "the links are not those of these clients' nodes");
    require(term.step_keys.size > args.schedule.epochs, "needed a key for each step, and for one after them");
}

void read_terms(const py::dict& fields, const NetworkArgs& args, Terms& terms) {
    const int64_t clients = args.batch.ptr.size - 1, by_class = clients * args.shape.last().width();
    if (fields.contains("label_prior.offsets")) {
        FEDTD_READ_AS("label_prior.", terms.label_prior, offsets);
        require(terms.label_prior.offsets.size == by_class, "needed a row of logit offsets for each client");
    }
    if (fields.contains("class_weights.weights")) {
        FEDTD_READ_AS("class_weights.", terms.class_weights, weights);
        require(terms.class_weights.weights.size == by_class, "needed a row of class weights for each client");
    }
    if (EnergyShift& term = terms.energy_shift; fields.contains("energy_shift.weight")) {
        read_perturbation(fields["energy_shift.perturbation"], term.perturbation);
        FEDTD_READ_AS("energy_shift.", term, weight), FEDTD_READ_AS("energy_shift.", term, softening);
        FEDTD_READ_AS("energy_shift.", term, all_features), FEDTD_READ_AS("energy_shift.", term, slope_weights);
        require(term.slope_weights.empty() || term.slope_weights.size == clients,
                "needed a slope weight for each client");
    }
    if (NormCalibration& term = terms.norm_calibration; fields.contains("norm_calibration.key")) {
        FEDTD_READ_AS("norm_calibration.", term, shuffles), FEDTD_READ_AS("norm_calibration.", term, softening);
        FEDTD_READ_AS("norm_calibration.", term, bracketed), FEDTD_READ_AS("norm_calibration.", term, key);
        FEDTD_READ_AS("norm_calibration.", term, stride);
        require(std::any_of(args.shape.layers, args.shape.layers + args.shape.depth,
                            [](const Layer& layer) { return layer.layer_norm; }),
                "calibration needs a LayerNorm");
    }
}

void read_training(const py::dict& fields, TrainArgs& args) {
    read_network(fields, args);
    read_terms(fields, args, args.terms);
    args.schedule = read_schedule(fields);
    if (fields.contains("links.offsets")) read_links(fields, args, args.terms.links);
    ColumnIndex& index = args.index;
    FEDTD_READ(index, touched_ptr), FEDTD_READ(index, touched), FEDTD_READ(index, local_columns);
    FEDTD_READ_AS("column_", index, offsets), FEDTD_READ_AS("column_", index, nodes);
    FEDTD_READ_AS("column_", index, positions), FEDTD_READ_AS("column_", index, values);
    FEDTD_READ_AS("factor_", args.factors, ptr), FEDTD_READ_AS("factor_", args.factors, values);
    FEDTD_READ(args.factors, most_rank);
    require(args.factors.ptr.empty() || args.factors.ptr.size == args.batch.ptr.size,
            "needed a run of factors for each client");
    FEDTD_READ_AS("bit_", args.bits, ptr), FEDTD_READ_AS("bit_", args.bits, words);
    FEDTD_READ_AS("bits_", args.bits, are_packed);
    require(args.bits.ptr.empty() || (args.batch.is_binary && args.bits.ptr.size == args.jobs.clients.size + 1),
            "needed room for each job's bits, and only for binary features");
    FEDTD_READ(args, labels), FEDTD_READ(args, roles), FEDTD_READ(args, moments), FEDTD_READ(args, steps);
    FEDTD_READ(args, row_ptr), FEDTD_READ(args, shared), FEDTD_READ(args, row_ids);
    FEDTD_READ(args, row_updates), FEDTD_READ(args, tail_updates);
    const int64_t samples = (args.shape.pools() ? args.batch.member_ptr.size : args.batch.offsets.size) - 1;
    require(args.labels.size == samples && args.roles.size == samples, "needed a label and a role for each sample");
    require(args.moments.size == 2 * args.steps.size * args.shape.size() &&
                (args.steps.empty() || args.steps.size == args.batch.ptr.size - 1),
            "needed moments and a count of steps for each client");
}

SteppedArgs read_stepped(const py::dict& fields) {
    SteppedArgs args{};
    read_training(fields, args);
    args.on_cpu = args.is_stepped = true;
    const Shape& shape = args.shape;
    require(shape.depth > 1 && shape.last().inputs % kLanes == 0 && !shape.pools() && !shape.first().attends() &&
                !args.schedule.keep_best && !args.terms.energy_shift.is_present() &&
                !args.terms.norm_calibration.is_present(),
            "this training cannot be taken a step at a time");
    return args;
}

// Narrows the jobs to a run of them, and reads what one step of that run takes and gives.
void read_step(const Context& context, const py::dict& fields, SteppedArgs& args) {
    Jobs& jobs = args.jobs;
    FEDTD_READ(args, jobs_from), FEDTD_READ(args, memory_ptr), FEDTD_READ(args, step), FEDTD_READ(jobs, workspace);
    FEDTD_READ_AS("run_", jobs, order), FEDTD_READ_AS("run_", jobs, total_cost);
    FEDTD_READ(args, logits), FEDTD_READ(args, hidden), FEDTD_READ(args, last_hidden);
    FEDTD_READ(args, logit_slopes), FEDTD_READ(args, hidden_slopes), FEDTD_READ(args, pulls);
    FEDTD_READ(args, distances), FEDTD_READ(args, idle_squares), FEDTD_READ(args, zeros);
    FEDTD_READ(args, ends), FEDTD_READ(args, begins), FEDTD_READ(args, weights);
    const py::list keys = fields["dropout_keys"];
    for (int l = 0; l < args.shape.depth && l < static_cast<int>(keys.size()); ++l)
        args.dropout_keys[l] = keys[l].cast<Key>();
    args.bits.are_packed |= args.step > 0;

    const int64_t first = args.jobs_from, count = jobs.order.size, end = first + count;
    require(first >= 0 && end <= jobs.clients.size && args.memory_ptr.size == jobs.clients.size + 1 &&
                jobs.workspace.size >= args.memory_ptr[end] - args.memory_ptr[first],
            "the run of jobs does not fit");
    require(args.zeros.size >= int64_t{context.threads} * jobs.largest.rows * args.shape.first_width(),
            "needed room for each thread's gradient");
    const int64_t rows = jobs.sample_ptr[end] - jobs.sample_ptr[first];
    const int64_t logits = rows * args.shape.classes(), hidden = rows * args.shape.last().inputs;
    const auto has = [](const auto& array, int64_t size, bool is_needed = false) {
        return array.size == size || (array.empty() && !is_needed);
    };
    const bool begins = args.begins && args.distances.empty() && args.step < args.schedule.epochs;
    require(has(args.logits, logits, begins) && has(args.hidden, hidden, begins) && has(args.logit_slopes, logits) &&
                has(args.hidden_slopes, hidden) && has(args.last_hidden, hidden, !args.hidden_slopes.empty()) &&
                has(args.pulls, count) && has(args.distances, count) && has(args.idle_squares, args.shape.features()),
            "a step's arrays do not fit its run of jobs");
    require(args.weights.empty() || (args.weights.size == count * args.shape.size() &&
                                     args.row_ptr[end] - args.row_ptr[first] == count * args.shape.features()),
            "only jobs that hold their whole models can show them");
}

// Only the kernel's side knows how much scratch memory a team needs, and only Python's allocates.
template <class Args>
void run(const Kernel<Args>& kernel, const Context& context, Args& args, const py::function& allocate) {
    args.on_cpu = context.target < Target::cuda;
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
        read_training(fields, args);
        run(FEDTD_KERNEL(train), context, args, allocate);
    });

    module.def("stepped_memory", [](const Context&, Span<int64_t> words, const py::kwargs& fields) {
        const SteppedArgs args = read_stepped(fields);
        require(words.size == args.jobs.clients.size, "needed a count of words for each job");
        for (int64_t job = 0; job < words.size; ++job) {
            const auto rows = static_cast<int>(args.row_ptr[job + 1] - args.row_ptr[job]);
            words[job] = workspace_words(args, args.batch.extent_of(args.jobs.clients[job], rows));
        }
    });

    module.def("train_step", [](const Context& context, const py::dict& training, const py::kwargs& fields) {
        SteppedArgs args = read_stepped(training);
        read_step(context, fields, args);
        dispatch(FEDTD_CPU_KERNEL(train_step), context, args);
    });

    module.def("predict", [](const Context& context, const py::function& allocate, const py::kwargs& fields) {
        PredictArgs args{};
        read_network(fields, args);
        read_perturbation(fields["perturbation"], args.perturbation);
        FEDTD_READ(args, energies);
        run(FEDTD_KERNEL(predict), context, args, allocate);
    });

    module.def("idle_update",
               [](const Context& context, Span<const float> weights, Span<float> update, const py::kwargs& fields) {
                   require(weights.size == update.size && update.size % kLanes == 0, "idle_update: bad sizes");
                   dispatch(FEDTD_KERNEL(idle_update), context, IdleArgs{read_schedule(fields), weights, update});
               });
}

}  // namespace fedtd

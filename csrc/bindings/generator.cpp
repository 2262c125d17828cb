// The trigger generators' trainer. Its indices come from attacks/generators/fused.py, which builds them.
#include "bindings/binding.h"
#include "common/generator_steps.h"

namespace fedtd {
namespace {

void read_pattern(const py::dict& fields, const std::string& name, SparsePattern& pattern) {
    read(fields, (name + "_offsets").c_str(), pattern.rows.ptr);
    read(fields, (name + "_columns").c_str(), pattern.columns);
    require(!pattern.rows.ptr.empty(), "offsets start with a 0");
}

void read_matrix(const py::dict& fields, const std::string& name, SparseMatrix& matrix) {
    read_pattern(fields, name, matrix.pattern);
    read(fields, (name + "_values").c_str(), matrix.values);
    require(matrix.values.size == matrix.pattern.columns.size, "generator_steps: needs a value for each entry");
}

void check(const GeneratorStepsArgs& args) {
    const int64_t victims = args.inputs.pattern.rows.count(), real = args.features.pattern.rows.count();
    const int64_t width = args.encoder_bias.size(), units = args.bias1.size(), size = args.trigger_size;
    const int64_t pairs = size * (size - 1) / 2;
    require(victims > 0 && args.labels.size == real + victims * size && args.links.size == victims * pairs &&
                args.adjacency.rows.count() == args.labels.size &&
                args.link_of_entry.size == args.adjacency.columns.size,
            "generator_steps: needs a graph of the real nodes and a trigger for each victim");
    require(args.encoder.size() == args.inputs_transposed.pattern.rows.count() * width &&
                args.decoder.size() == args.decoder_rows.size * args.decoder_columns.size &&
                (args.wiring.size() == 0 || args.wiring.size() == (width + 1) * pairs) &&
                args.weight1.size() == args.features_transposed.pattern.rows.count() * units &&
                args.weight2.size() == args.bias2.size() * units,
            "generator_steps: the weights' sizes do not agree");
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("generator_steps", [](const Context& context, const py::kwargs& fields) {
        GeneratorStepsArgs args{};
        read(fields, "first_step", args.first_step);
        read(fields, "steps", args.steps);
        read(fields, "learning_rate", args.learning_rate);
        read(fields, "weight_decay", args.weight_decay);
        read(fields, "edge_threshold", args.edge_threshold);
        read(fields, "trigger_size", args.trigger_size);
        read_matrix(fields, "features", args.features);
        read_matrix(fields, "features_transposed", args.features_transposed);
        read_matrix(fields, "inputs", args.inputs);
        read_matrix(fields, "inputs_transposed", args.inputs_transposed);
        read_pattern(fields, "adjacency", args.adjacency);
        read(fields, "link_of_entry", args.link_of_entry);
        read(fields, "links", args.links);
        read(fields, "labels", args.labels);
        read(fields, "decoder_rows", args.decoder_rows);
        read(fields, "decoder_columns", args.decoder_columns);
        read(fields, "encoder", args.encoder.state);
        read(fields, "encoder_bias", args.encoder_bias.state);
        read(fields, "decoder", args.decoder.state);
        read(fields, "wiring", args.wiring.state);
        read(fields, "weight1", args.weight1.state);
        read(fields, "bias1", args.bias1.state);
        read(fields, "weight2", args.weight2.state);
        read(fields, "bias2", args.bias2.state);
        check(args);
        dispatch(FEDTD_CPU_KERNEL(generator_steps), context, args);
    });
}

}  // namespace fedtd

// The CNN's two passes. `sizes` are the first eight fields of convnet::Plan.
#include "bindings/binding.h"
#include "common/convnet/args.h"

namespace fedtd {
namespace {

using Floats = Span<const float>;

// As in ops/convnet.py. Within these, no index of a group's memory, and no count of jobs, outgrows an int.
constexpr int kLongestSide = 128, kMostChannels = 16, kMostClasses = 4096, kMostGroups = 1 << 18;

convnet::Plan plan_of(const py::tuple& sizes) {
    const auto within = [&](int place, int least, int most) {
        const int size = sizes[place].cast<int>();
        require(least <= size && size <= most, "convnet: a size is out of range");
        return size;
    };
    convnet::Plan plan{};
    plan.channels = within(0, 1, kMostChannels);
    plan.height = within(1, 16, kLongestSide);
    plan.width = within(2, 16, kLongestSide);
    plan.classes = within(3, 1, kMostClasses);
    plan.clients = within(4, 1, kMostGroups);
    plan.samples = within(5, 1, kMostGroups / plan.clients * kLanes);
    plan.trains = within(6, 0, 1);
    plan.teams = within(7, 1, kMostGroups);
    return plan;
}

// `hidden` and `logits` are clients x units x padded samples.
convnet::Plan laid_out(const py::tuple& sizes, int64_t weights, Span<float> memory, Span<float> hidden,
                       int64_t logits) {
    convnet::Plan plan = plan_of(sizes);
    require(memory.size >= plan.lay_out(nullptr), "convnet: the workspace is too small");
    plan.lay_out(memory.data);
    const int64_t cases = int64_t{plan.clients} * plan.padded;
    require(weights == plan.clients * plan.parameters && hidden.size == cases * convnet::kHidden &&
                logits == cases * plan.classes,
            "convnet: needs a model for each client, and outputs for whole groups of samples");
    plan.hidden.results = plan.output.units = hidden.data;
    return plan;
}

ConvNetForwardArgs forward_args(const py::tuple& sizes, Span<float> memory, Floats weights, Floats inputs,
                                Span<float> hidden, Span<float> logits) {
    convnet::Plan plan = laid_out(sizes, weights.size, memory, hidden, logits.size);
    require(inputs.size == int64_t{plan.clients} * plan.samples * plan.channels * plan.height * plan.width,
            "convnet_forward: needs a batch of images for each client");
    plan.output.results = logits.data;
    return {plan, weights, inputs};
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("convnet_floats",
               [](const Context&, const py::tuple& sizes) { return plan_of(sizes).lay_out(nullptr); });
    module.def("convnet_forward", [](const Context& context, const py::tuple& sizes, Span<float> memory, Floats weights,
                                     Floats inputs, Span<float> hidden, Span<float> logits) {
        dispatch(FEDTD_KERNEL(convnet_forward), context, forward_args(sizes, memory, weights, inputs, hidden, logits));
    });
    module.def("convnet_layers", [](const Context& context, const py::tuple& sizes, Span<float> memory, Floats weights,
                                    Floats inputs, Span<float> hidden, Span<float> logits, Span<float> first_sums,
                                    Span<float> second_sums, Span<float> hidden_sums) {
        ConvNetForwardArgs args = forward_args(sizes, memory, weights, inputs, hidden, logits);
        const int64_t cases = int64_t{args.clients} * args.samples;
        require(args.height % 4 == 0 && args.width % 4 == 0, "convnet_layers: needs sides that are multiples of 4");
        require(first_sums.size == cases * convnet::kFirstMaps * (args.height - 4) * (args.width - 4) &&
                    second_sums.size == cases * 4 * args.hidden.inputs && hidden_sums.size == hidden.size,
                "convnet_layers: needs room for each layer's outputs");
        args.first_sums = first_sums.data, args.second_sums = second_sums.data, args.hidden_sums = hidden_sums.data;
        dispatch(FEDTD_KERNEL(convnet_forward), context, args);
    });
    module.def("convnet_backward", [](const Context& context, const py::tuple& sizes, Span<float> memory,
                                      Span<float> weights, Span<float> hidden, Floats at_logits, Floats at_hidden,
                                      Span<float> gradients, bool steps, float learning_rate, float momentum,
                                      float weight_decay) {
        convnet::Plan plan = laid_out(sizes, weights.size, memory, hidden, at_logits.size);
        require(plan.trains && gradients.size == weights.size && (at_hidden.empty() || at_hidden.size == hidden.size),
                "convnet_backward: needs a forward pass that trains, and arrays of its sizes");
        plan.output.slopes = at_logits.data;
        plan.output.added_unit_slopes = at_hidden.empty() ? nullptr : at_hidden.data;
        dispatch(FEDTD_KERNEL(convnet_backward), context,
                 {plan, weights, gradients, steps, learning_rate, momentum, weight_decay});
    });
}

}  // namespace fedtd

#include "bindings/binding.h"
#include "common/clustering.h"
#include "common/neighbor_degree_std.h"
#include "common/pagerank.h"

namespace fedtd {
namespace {

using Indices = Span<const int32_t>;

GraphBatch batch_of(Indices offsets, Indices neighbors, Indices ptr, Span<float> out) {
    require(!ptr.empty() && offsets.size == out.size + 1, "the output needs one value for each node");
    return {offsets, neighbors, ptr};
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("clustering", [](const Context& context, Indices offsets, Indices neighbors, Indices ptr,
                                Span<int32_t> triangles, Span<float> out) {
        require(triangles.size == out.size, "clustering: one count for each node");
        dispatch(FEDTD_KERNEL(clustering), context, {batch_of(offsets, neighbors, ptr, out), triangles, out});
    });
    module.def("pagerank", [](const Context& context, Indices offsets, Indices neighbors, Indices ptr, double damping,
                              Span<double> workspace, Span<float> out) {
        require(context.target < Target::cuda || workspace.size == 2 * out.size, "pagerank: two iterates of workspace");
        dispatch(FEDTD_KERNEL(pagerank), context, {batch_of(offsets, neighbors, ptr, out), damping, workspace, out});
    });
    module.def("neighbor_degree_std",
               [](const Context& context, Indices offsets, Indices neighbors, Indices ptr, Span<float> out) {
                   dispatch(FEDTD_KERNEL(neighbor_degree_std), context, {batch_of(offsets, neighbors, ptr, out), out});
               });
}

}  // namespace fedtd

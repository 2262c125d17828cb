#include "bindings/binding.h"
#include "common/virtual_degrees.h"

namespace fedtd {
namespace {

using Floats = Span<const float>;

ScaledRows rows_of(Floats values, Floats scale, int64_t depth) {
    require(depth > 0 && values.size == scale.size * depth, "each row needs `depth` values and one scale");
    return {values, scale};
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.def("gram", [](const Context& context, Floats a, Floats a_scale, Floats b, Floats b_scale, int64_t depth,
                          Span<float> out32, Span<double> out64) {
        const int64_t pairs = a_scale.size * b_scale.size;
        require(out32.size + out64.size == pairs && (out32.empty() || out64.empty()), "gram: one output for each pair");
        const bool symmetric = a.data == b.data && a_scale.data == b_scale.data && a.size == b.size;
        dispatch(FEDTD_CPU_KERNEL(gram), context,
                 {rows_of(a, a_scale, depth), rows_of(b, b_scale, depth), depth, symmetric, out32, out64});
    });
    module.def("virtual_degrees", [](const Context& context, Floats z, Floats scale, int64_t depth, Floats homophily,
                                     float tau, Span<int32_t> out) {
        require(homophily.size == scale.size && out.size == scale.size, "virtual_degrees: one value for each client");
        dispatch(FEDTD_KERNEL(virtual_degrees), context, {rows_of(z, scale, depth), depth, homophily, tau, out});
    });
}

}  // namespace fedtd

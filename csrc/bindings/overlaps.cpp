#include "common/overlaps.h"
#include "bindings/binding.h"

namespace fedtd {

FEDTD_BINDINGS(module) {
    module.def("overlaps", [](const Context& context, int64_t size, int64_t universe, double rounding,
                              Span<const int32_t> positions, Span<const float> values, Span<const double> shares,
                              Span<double> out) {
        require(size > 0 && positions.size == out.size * size && values.size == positions.size, "overlaps: sizes");
        require(universe > 0 && shares.size == out.size, "overlaps: one share for each set");
        dispatch(FEDTD_CPU_KERNEL(overlaps), context, {size, universe, rounding, positions, values, shares, out});
    });
}

}  // namespace fedtd

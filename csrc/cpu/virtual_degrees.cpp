// Each pair is compared once, while its cosine is still in a register, and counts for both of its ends.
// K² × depth / 2 multiply-adds; memory is one copy of z and one count per client and thread.
#include "common/virtual_degrees.h"

#include <limits>

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// Links between the panel at `top` and itself and all later ones. A true comparison is −1 in each lane.
void count_links(const float* panels, const float* homophily, int64_t padded, int64_t depth, int64_t top, float tau,
                 int32_t* degrees) {
    IntVector of_row[kPanel] = {};
    for (int64_t left = top; left < padded; left += kPanel) {
        const FloatVector h_left = load_vector(homophily + left),
                          h_right = load_vector(homophily + left + kVectorFloats);
        IntVector of_left{}, of_right{};
        for (int row = 0; row < kPanel; row += kTileRows) {
            const Tile<> cosine = multiply_panels(panels + top * depth + row, panels + left * depth, depth);
#pragma GCC unroll 8
            for (int i = 0; i < kTileRows; ++i) {
                const float h = homophily[top + row + i];
                const IntVector in_left = linked(cosine.left[i], h_left - h, tau);
                const IntVector in_right = linked(cosine.right[i], h_right - h, tau);
                of_left -= in_left;
                of_right -= in_right;
                of_row[row + i] -= in_left + in_right;
            }
        }
        if (left == top) {
            // This block holds each pair twice, so its rows have counted enough: they have even counted themselves.
            for (int row = 0; row < kPanel; ++row) {
                float cosine[kPanel];
                multiply_panels<1>(panels + top * depth + row, panels + top * depth, depth).store(cosine, kPanel);
                degrees[top + row] -= cosine[row] >= tau;
            }
            continue;
        }
        store_vector(degrees + left, load_vector<IntVector>(degrees + left) + of_left);
        store_vector(degrees + left + kVectorFloats, load_vector<IntVector>(degrees + left + kVectorFloats) + of_right);
    }
    for (int row = 0; row < kPanel; ++row) {
        for (int lane = 0; lane < kVectorFloats; ++lane) degrees[top + row] += of_row[row][lane];
    }
}

}  // namespace

void virtual_degrees(const Context& context, const VirtualDegreesArgs& args) {
    // A padding row of NaN is linked to nothing, whatever τ is.
    constexpr float kPadding = std::numeric_limits<float>::quiet_NaN();
    const int64_t clients = args.z.count(), padded = ceil_div(clients, kPanel) * kPanel;
    const Scratch<float> panels(padded * args.depth), homophily(padded);
    const Scratch<int32_t> degrees(padded, context.threads);
    for (int64_t k = 0; k < padded; ++k) homophily[k] = k < clients ? args.homophily[k] : kPadding;
#pragma omp parallel num_threads(context.threads)
    {
        std::fill_n(degrees.mine(), padded, 0);
#pragma omp for
        for (int64_t top = 0; top < padded; top += kPanel) {
            pack_panel(args.z, args.depth, top, 0, args.depth, kPadding, &panels[top * args.depth]);
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t top = 0; top < padded; top += kPanel) {
            count_links(panels.data(), homophily.data(), padded, args.depth, top, args.tau, degrees.mine());
        }
#pragma omp critical
        for (int64_t k = 0; k < clients; ++k) args.out[k] += degrees.mine()[k];
    }
}

}  // namespace fedtd::FEDTD_TARGET

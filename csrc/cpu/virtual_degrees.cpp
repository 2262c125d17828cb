// Each pair is compared once, while its cosine is still in a register, and counts for both of its ends.
// At most K² × depth / 2 multiply-adds, and far fewer when estimates are alike, because bounds settle most pairs of
// panels. Memory is one copy of z and one count per client and thread.
#include "common/virtual_degrees.h"

#include <limits>

#include "cpu/link_bounds.h"
#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// Links between the panel at `top` and itself and all later ones. A true comparison is −1 in each lane.
void count_links(const float* panels, const float* homophily, const Extremes* extremes, int64_t padded, int64_t depth,
                 int64_t top, float tau, int32_t* degrees) {
    IntVector of_row[kPanel] = {};
    int32_t of_every_row = 0;
    for (int64_t left = top; left < padded; left += kPanel) {
        const bool holds_only_real_pairs = left != top && left + kPanel < padded;
        if (holds_only_real_pairs) {
            const Links links = links_between(extremes[top / kPanel], extremes[left / kPanel], tau, depth);
            if (links == Links::kAll) {
                of_every_row += kPanel;
                for (int column = 0; column < kPanel; ++column) degrees[left + column] += kPanel;
            }
            if (links != Links::kInDoubt) continue;
        }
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
        degrees[top + row] += of_every_row;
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
    const Scratch<Bearing> sorted(clients);
    const Scratch<Extremes> extremes(padded / kPanel);
    sort_by_bearing(args, kPanel, sorted.data());
#pragma omp parallel num_threads(context.threads)
    {
        std::fill_n(degrees.mine(), padded, 0);
#pragma omp for
        for (int64_t top = 0; top < padded; top += kPanel) {
            extremes[top / kPanel] = extremes_of(&sorted[top], std::min<int64_t>(kPanel, clients - top));
            for (int64_t row = top; row < top + kPanel; ++row) {
                const int64_t client = sorted[std::min(row, clients - 1)].client;
                const float scale = row < clients ? args.z.scale[client] : kPadding;
                homophily[row] = args.homophily[client];
                for (int64_t k = 0; k < args.depth; ++k) {
                    panels[top * args.depth + k * kPanel + row - top] = scale * args.z.values[client * args.depth + k];
                }
            }
        }
#pragma omp for schedule(dynamic) nowait
        for (int64_t top = 0; top < padded; top += kPanel) {
            count_links(panels.data(), homophily.data(), extremes.data(), padded, args.depth, top, args.tau,
                        degrees.mine());
        }
#pragma omp critical
        for (int64_t k = 0; k < clients; ++k) args.out[sorted[k].client] += degrees.mine()[k];
    }
}

}  // namespace fedtd::FEDTD_TARGET

// Two clients meet only at the features that both hold. The own rows are regrouped by feature, each group is multiplied
// by itself, and the products are scattered: width × Σ (clients at a feature)² / 2 multiply-adds.
// A thread owns whole rows of the output and visits the features in order, so the thread count changes no bit.
#include "common/sparse_gram.h"

#include <vector>

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// Own rows by feature and then by client, in slots. Features share panels, so that a rare one takes no padding.
struct Regrouped {
    std::vector<int64_t> starts;  // [features + 1] slots
    Scratch<int32_t> clients;     // of each slot
    Scratch<float> panels;
    int64_t width;

    Regrouped(const Context& context, const SparseGramArgs& args)
        : starts(args.updates.features + 1),
          clients(args.updates.row_ids.size),
          panels(ceil_div(args.updates.row_ids.size, kPanel) * kPanel * args.updates.width),
          width(args.updates.width) {
        const UpdateMatrix& updates = args.updates;
        const int64_t slots = updates.row_ids.size;
        for (int64_t entry = 0; entry < slots; ++entry) ++starts[updates.row_ids[entry] + 1];
        for (int64_t feature = 0; feature < updates.features; ++feature) starts[feature + 1] += starts[feature];
        std::vector<int64_t> next(starts);
        const Scratch<int64_t> entries(slots);
        for (int64_t k = 0; k < updates.clients; ++k) {
            for (int64_t entry = updates.begin(k); entry < updates.end(k); ++entry) {
                const int64_t slot = next[updates.row_ids[entry]]++;
                clients[slot] = static_cast<int32_t>(k);
                entries[slot] = entry;
            }
        }
#pragma omp parallel for num_threads(context.threads)
        for (int64_t slot = 0; slot < ceil_div(slots, kPanel) * kPanel; ++slot) {
            __builtin_prefetch(updates.own_row(entries[std::min(slot + 8, slots - 1)]));
            const int64_t source = std::min(slot, slots - 1);
            const float scale = args.scale[clients[source]], *own = updates.own_row(entries[source]);
            float* packed = at(slot);
            for (int64_t k = 0; k < width; ++k) packed[k * kPanel] = scale * own[k];
        }
    }

    float* at(int64_t slot) const { return panels.data() + (slot - slot % kPanel) * width + slot % kPanel; }
};

// The products of `Rows` slots of one panel with the slots from `begin` to `end`.
template <int Rows>
void scatter_products(const SparseGramArgs& args, const Regrouped& groups, int64_t slot, int64_t begin, int64_t end) {
    double* out[Rows];
    for (int row = 0; row < Rows; ++row) {
        out[row] = args.out.data + (groups.clients[slot + row] - args.first) * args.updates.clients;
    }
    const int32_t* clients = groups.clients.data();
    for (int64_t panel = begin - begin % kPanel; panel < end; panel += kPanel) {
        float products[Rows][kPanel];
        multiply_panels<Rows>(groups.at(slot), groups.at(panel), groups.width).store(products[0], kPanel);
        double wide[Rows][kPanel];
        for (int row = 0; row < Rows; ++row) std::copy_n(products[row], kPanel, wide[row]);
        for (int64_t other = std::max(panel, begin); other < std::min(panel + kPanel, end); ++other) {
            for (int row = 0; row < Rows; ++row) out[row][clients[other]] += wide[row][other - panel];
        }
    }
}

void multiply_rows(const SparseGramArgs& args, const Regrouped& groups, bool symmetric, int64_t first, int64_t last) {
    const Span<const int32_t> clients{groups.clients.data(), args.updates.row_ids.size};
    for (int64_t feature = 0; feature < args.updates.features; ++feature) {
        const int64_t begin = groups.starts[feature], end = groups.starts[feature + 1];
        for (int64_t slot = first_at_least(clients, begin, end, first); slot < end && clients[slot] < last;) {
            const bool whole_tile = slot % kPanel + 4 <= kPanel && slot + 4 <= end && clients[slot + 3] < last;
            (whole_tile ? scatter_products<4> : scatter_products<1>)(args, groups, slot, symmetric ? slot : begin, end);
            slot += whole_tile ? 4 : 1;
        }
    }
}

}  // namespace

void sparse_gram(const Context& context, const SparseGramArgs& args) {
    constexpr int64_t kRowsPerTask = 64;
    const int64_t clients = args.updates.clients;
    const bool symmetric = args.last - args.first == clients;
    const Regrouped groups(context, args);
#pragma omp parallel for schedule(dynamic) num_threads(context.threads)
    for (int64_t first = args.first; first < args.last; first += kRowsPerTask) {
        multiply_rows(args, groups, symmetric, first, std::min(first + kRowsPerTask, args.last));
    }
    if (!symmetric) return;
#pragma omp parallel for schedule(dynamic) num_threads(context.threads)
    for (int64_t first = 0; first < clients; first += kRowsPerTask) {
        const int64_t last = std::min(first + kRowsPerTask, clients);
        for (int64_t j = first; j < clients; ++j) {
            for (int64_t i = first; i < std::min(last, j); ++i) args.out[j * clients + i] = args.out[i * clients + j];
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET

// Two clients meet only at the features that both hold. The own rows are regrouped by feature, each group is multiplied
// by itself, and the products are scattered: width × Σ (clients at a feature)² / 2 multiply-adds.
// A thread owns whole rows of the output and visits the features in order, so the thread count changes no bit.
#include "common/sparse_gram.h"

#include <array>
#include <vector>

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

// The own rows by feature and then by client, in slots. Rows of zeros get no slot. They are common: a feature has no
// gradient if it is far from every training node.
struct Regrouped {
    std::vector<int64_t> starts;  // [features + 1] slots
    Scratch<int32_t> clients;     // of each slot
    Scratch<int64_t> entries;

    Regrouped(const Context& context, const UpdateMatrix updates)
        : starts(updates.features + 1), clients(updates.row_ids.size), entries(updates.row_ids.size) {
        const Scratch<bool> listed(updates.row_ids.size);
#pragma omp parallel for num_threads(context.threads)
        for (int64_t entry = 0; entry < updates.row_ids.size; ++entry) {
            const float* own = updates.own_row(entry);
            for (const int bytes : {4096, 4160}) prefetch_ahead(own, bytes);
            int nonzero = 0;
            for (int64_t k = 0; k < updates.width; ++k) nonzero |= own[k] != 0;
            listed[entry] = nonzero;
        }
        for (int64_t entry = 0; entry < updates.row_ids.size; ++entry)
            starts[updates.row_ids[entry] + 1] += listed[entry];
        for (int64_t feature = 0; feature < updates.features; ++feature) starts[feature + 1] += starts[feature];
        std::vector<int64_t> next(starts);
        for (int64_t k = 0; k < updates.clients; ++k) {
            for (int64_t entry = updates.begin(k); entry < updates.end(k); ++entry) {
                if (!listed[entry]) continue;
                const int64_t slot = next[updates.row_ids[entry]]++;
                clients[slot] = static_cast<int32_t>(k);
                entries[slot] = entry;
            }
        }
    }
};

// A run of features whose slots are packed into panels. Features share panels, so that a rare one takes no padding.
struct Slab {
    const Regrouped& groups;
    int64_t first, last;  // features
    int64_t width;
    float* panels;

    int64_t begin() const { return groups.starts[first] / kPanel * kPanel; }
    int64_t end() const { return ceil_div(groups.starts[last], kPanel) * kPanel; }
    float* at(int64_t slot) const { return panels + (slot - slot % kPanel - begin()) * width + slot % kPanel; }
};

void pack_slot(const SparseGramArgs& args, const Slab& slab, int64_t slot) {
    const Regrouped& groups = slab.groups;
    const int64_t final_slot = groups.starts.back() - 1, source = std::min(slot, final_slot);
    const float* soon = args.updates.own_row(groups.entries[std::min(slot + 16, final_slot)]);
    for (const int bytes : {0, 64}) prefetch_ahead(soon, bytes);
    const float scale = args.scale[groups.clients[source]], *own = args.updates.own_row(groups.entries[source]);
    float* packed = slab.at(slot);
    for (int64_t k = 0, width = slab.width; k < width; ++k) packed[k * kPanel] = scale * own[k];
}

// The clients at one feature from some slot on, which are the columns of the output that its products go to.
struct Partners {
    const int32_t* clients;
    int64_t count;
    const uint8_t* bits;  // if they are many: one for each client, set for these and perhaps for earlier ones
};

template <int Rows>
void scatter(const float* products, int64_t stride, Partners partners, double* const* out) {
#ifdef __AVX512F__
    // Spreads the products over eight consecutive columns at once. The sums are the same as below.
    if (partners.bits) {
        const int32_t first = partners.clients[0], last = partners.clients[partners.count - 1];
        unsigned from_first = 0xffu << first % 8;
        for (int64_t group = first / 8; group <= last / 8; ++group, from_first = 0xff) {
            const __mmask8 held = partners.bits[group] & from_first;
            for (int row = 0; row < Rows; ++row) {
                double* sums = out[row] + 8 * group;
                const __m512d spread = _mm512_maskz_expand_pd(held, load_widened(products + row * stride));
                _mm512_mask_storeu_pd(sums, held, _mm512_maskz_loadu_pd(held, sums) + spread);
            }
            products += __builtin_popcount(held);
        }
        return;
    }
#endif
    for (int64_t i = 0; i < partners.count; ++i) {
        const int64_t client = partners.clients[i];
        for (int row = 0; row < Rows; ++row) out[row][client] += products[row * stride + i];
    }
}

constexpr int kMostRows = 4;

struct Workspace {
    float* products;  // [kMostRows, stride]
    int64_t stride;
    uint8_t* bits;  // [clients / 8], or null if they are not set
};

// The products of `Rows` slots of one panel with the slots from `begin` to `end`.
template <int Rows>
void add_products(const SparseGramArgs& args, const Slab& slab, int64_t slot, int64_t begin, int64_t end,
                  Workspace space) {
    const int32_t* clients = slab.groups.clients.data();
    double* out[Rows];
    for (int row = 0; row < Rows; ++row)
        out[row] = args.out.data + (clients[slot + row] - args.first) * args.updates.clients;
    const int64_t first_panel = begin - begin % kPanel, width = slab.width;
    const float *own = slab.at(slot), *others = slab.at(first_panel);
    for (int64_t i = 0; first_panel + i < end; i += kPanel) {
        multiply_panels<Rows>(own, others + i * width, width).store(space.products + i, space.stride);
    }
    scatter<Rows>(space.products + begin % kPanel, space.stride, {clients + begin, end - begin, space.bits}, out);
}

void multiply_rows(const SparseGramArgs& args, const Slab& slab, bool symmetric, int64_t first, int64_t last,
                   const Workspace& whole) {
    constexpr std::array of_height{add_products<1>, add_products<2>, add_products<3>, add_products<kMostRows>};
    const Span<const int32_t> clients{slab.groups.clients.data(), slab.groups.starts.back()};
    for (int64_t feature = slab.first; feature < slab.last; ++feature) {
        const int64_t begin = slab.groups.starts[feature], end = slab.groups.starts[feature + 1];
        int64_t slot = first_at_least(clients, begin, end, first);
        Workspace space = whole;
        if (kVectorDoubles == 8 && 4 * (end - begin) > args.updates.clients) {
            std::fill_n(space.bits, ceil_div(args.updates.clients, 8), 0);
            unsigned byte = 0;  // kept in a register, so that no store waits for the one before
            for (int64_t i = symmetric ? slot : begin, previous = -1; i < end; previous = clients[i++] >> 3) {
                byte = (clients[i] >> 3 == previous ? byte : 0) | 1u << (clients[i] & 7);
                space.bits[clients[i] >> 3] = static_cast<uint8_t>(byte);
            }
        } else {
            space.bits = nullptr;
        }
        while (slot < end && clients[slot] < last) {
            int rows = 1;
            while (rows < kMostRows && (slot + rows) % kPanel && slot + rows < end && clients[slot + rows] < last)
                ++rows;
            of_height[rows - 1](args, slab, slot, symmetric ? slot : begin, end, space);
            slot += rows;
        }
    }
}

void mirror_rows(double* out, int64_t size, int64_t first, int64_t last) {
    for (int64_t j = first; j < size; ++j) {
        for (int64_t i = first; i < std::min(last, j); ++i) out[j * size + i] = out[i * size + j];
    }
}

}  // namespace

void sparse_gram(const Context& context, const SparseGramArgs& args) {
    constexpr int64_t kRowsPerTask = 64, kFloatsPerSlab = 1 << 21;
    const UpdateMatrix& updates = args.updates;
    const int64_t clients = updates.clients, stride = (ceil_div(clients, kPanel) + 2) * kPanel;
    const bool symmetric = args.last - args.first == clients;
    const Regrouped groups(context, updates);
    const int64_t slab_slots = std::max(clients, std::min(kFloatsPerSlab / updates.width, groups.starts.back()));
    const Scratch<float> panels((slab_slots + 2 * kPanel) * updates.width),
        products(kMostRows * stride, context.threads);
    const Scratch<uint8_t> bits(ceil_div(clients, 8), context.threads);
#pragma omp parallel num_threads(context.threads)
    {
        for (Slab slab{groups, 0, 0, updates.width, panels.data()}; slab.last < updates.features;
             slab.first = slab.last) {
            const int64_t limit = groups.starts[slab.first] + slab_slots;
            while (slab.last < updates.features && groups.starts[slab.last + 1] <= limit) ++slab.last;
#pragma omp for
            for (int64_t slot = slab.begin(); slot < slab.end(); ++slot) pack_slot(args, slab, slot);
#pragma omp for schedule(dynamic)
            for (int64_t first = args.first; first < args.last; first += kRowsPerTask) {
                multiply_rows(args, slab, symmetric, first, std::min(first + kRowsPerTask, args.last),
                              {products.mine(), stride, bits.mine()});
            }
        }
#pragma omp for schedule(dynamic)
        for (int64_t first = 0; first < (symmetric ? clients : 0); first += kRowsPerTask) {
            mirror_rows(args.out.data, clients, first, std::min(first + kRowsPerTask, clients));
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET

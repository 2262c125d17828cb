// Two passes, each of which transforms the columns of a matrix and writes them as rows. Three things save work. Even
// frequencies are symmetric and odd ones antisymmetric, so folding the matrix in half halves the products. Rows of
// zeros in a strip of columns are skipped, which on sparse updates is most. And the second pass stops at the diagonal.
#include "common/dct.h"

#include "cpu/scratch.h"
#include "cpu/tile.h"

namespace fedtd::FEDTD_TARGET {
namespace {

using Strip = float __attribute__((vector_size(4 * kTileRows)));

// Transforms leave the even frequencies first and the odd ones after, each padded to whole panels.
struct FoldedBasis {
    int64_t length, half, per_parity;
    Scratch<float> panels;  // [2 × per_parity / kPanel, half, kPanel]

    explicit FoldedBasis(const DctAxis& axis)
        : length(axis.length),
          half(ceil_div(length, 2)),
          per_parity(ceil_div(axis.kept, 2 * kPanel) * kPanel),
          panels(stride() * half) {
        std::fill_n(panels.data(), stride() * half, 0);
        for (int64_t row = 0; row < half; ++row) {
            const float share = 2 * row + 1 == length ? 0.5f : 1;  // the middle row is folded onto itself
            for (int64_t frequency = 0; frequency < axis.kept; ++frequency) {
                const int64_t lane = place(frequency) % kPanel, panel = place(frequency) - lane;
                panels[panel * half + row * kPanel + lane] = share * axis.basis[row * axis.kept + frequency];
            }
        }
    }

    int64_t stride() const { return 2 * per_parity; }
    int64_t place(int64_t frequency) const { return frequency % 2 * per_parity + frequency / 2; }
};

struct FoldedRow {
    float of_parity[2][kTileRows];
    int64_t row;
};

// Which folded rows of each strip hold anything.
struct Occupancy {
    uint8_t* flags;  // [half, strips]
    int64_t strips;
};

// The first `kept` frequencies of the kTileRows columns that start at `in`, of which only `occupied` rows are not zero.
template <class Occupied>
void transform_strip(const FoldedBasis& basis, const float* in, int64_t stride, Occupied occupied, int64_t kept,
                     FoldedRow* folded, float* out) {
    int64_t count = 0;
    for (int64_t row = 0; row < basis.half; ++row) {
        folded[count].row = row;
        count += occupied(row);
    }
    for (int64_t i = 0; i < count; ++i) {
        prefetch_ahead<1>(in + folded[i].row * stride, 64);
        prefetch_ahead<1>(in + (basis.length - 1 - folded[i].row) * stride, 64);
        const Strip upper = load_vector<Strip>(in + folded[i].row * stride);
        const Strip lower = load_vector<Strip>(in + (basis.length - 1 - folded[i].row) * stride);
        store_vector(folded[i].of_parity[0], upper + lower);
        store_vector(folded[i].of_parity[1], upper - lower);
    }
    for (int parity = 0; parity < 2; ++parity) {
        for (int64_t first = 0; 2 * first + parity < kept; first += kPanel) {
            const int64_t place = parity * basis.per_parity + first;
            const float* panel = &basis.panels[place * basis.half];
            Tile<> tile;
            if (2 * (first + kVectorFloats) + parity < kept) {
                for (int64_t i = 0; i < count; ++i)
                    tile.add_outer(folded[i].of_parity[parity], panel + folded[i].row * kPanel);
            } else {
                for (int64_t i = 0; i < count; ++i)
                    tile.add_left_outer(folded[i].of_parity[parity], panel + folded[i].row * kPanel);
            }
            tile.store(out + place, basis.stride());
        }
    }
}

// Writes what the client stores into a matrix of zeros.
void lay_out(const DctArgs& args, int64_t client, float* matrix, Occupancy occupancy) {
    const int64_t rows = args.rows.length, columns = args.columns.length;
    std::fill_n(occupancy.flags, ceil_div(rows, 2) * occupancy.strips, 0);
    const auto put = [&](const float* values, int64_t place, int64_t count) {
        std::copy_n(values, count, matrix + place);
        for (int64_t row = place / columns, begin = place % columns; count > 0; ++row, begin = 0) {
            const int64_t end = std::min(begin + count, columns);
            uint8_t* flags = occupancy.flags + std::min(row, rows - 1 - row) * occupancy.strips;
            std::fill(flags + begin / kTileRows, flags + ceil_div(end, kTileRows), 1);
            count -= end - begin;
        }
    };
    const UpdateMatrix& updates = args.updates;
    for (int64_t entry = updates.begin(client); entry < updates.end(client); ++entry) {
        put(updates.own_row(entry), updates.row_ids[entry] * updates.width, updates.width);
    }
    put(updates.tail_of(client), updates.head_width(), updates.tail_width);
}

void write_row(const DctArgs& args, int64_t client, int64_t row, const float* evens, const float* odds) {
    const int64_t start = args.row_start(row), length = args.row_length(row);
    float* __restrict out = args.out.data + client * args.row_start(args.rows.kept) + start;
    for (int64_t pair = 0; pair < length / 2; ++pair) {
        out[2 * pair] = evens[pair];
        out[2 * pair + 1] = odds[pair];
    }
    if (length % 2) out[length - 1] = evens[length / 2];
    if (args.of_shared.empty()) return;
    const float scale = args.updates.shared_scale[client], *of_shared = args.of_shared.data + start;
    for (int64_t i = 0; i < length; ++i) out[i] += scale * of_shared[i];
}

}  // namespace

void dct(const Context& context, const DctArgs& args) {
    const FoldedBasis down(args.rows), across(args.columns);
    // The last strip reads past the end of each row. Those results land in rows of `turned` that nothing reads.
    const int64_t size = down.length * across.length + kTileRows;
    const int64_t clients = args.updates.clients;
    const int threads = static_cast<int>(std::clamp<int64_t>(clients, 1, context.threads));
    const Scratch<float> matrix(size, threads), turned((across.length + kTileRows) * down.stride(), threads);
    const Scratch<float> finished(kTileRows * across.stride(), threads);
    const Scratch<FoldedRow> folded(std::max(down.half, across.half), threads);
    const int64_t strips = ceil_div(across.length, kTileRows);
    const Scratch<uint8_t> flags(down.half * strips, threads);
#pragma omp parallel num_threads(threads)
    {
        const Occupancy occupancy{flags.mine(), strips};
        float *in = matrix.mine(), *middle = turned.mine(), *last = finished.mine();
        std::fill_n(in, size, 0);
#pragma omp for schedule(dynamic, 1 + clients / (16 * threads))
        for (int64_t k = 0; k < clients; ++k) {
            lay_out(args, k, in, occupancy);
            for (int64_t strip = 0; strip < strips; ++strip) {
                const auto occupied = [&](int64_t row) { return occupancy.flags[row * strips + strip]; };
                transform_strip(down, in + strip * kTileRows, across.length, occupied, args.rows.kept, folded.mine(),
                                middle + strip * kTileRows * down.stride());
            }
            // The next client's tail will cover this one's.
            for (int64_t entry = args.updates.begin(k); entry < args.updates.end(k); ++entry) {
                std::fill_n(in + args.updates.row_ids[entry] * args.updates.width, args.updates.width, 0);
            }
            for (int64_t parity = 0; parity < 2; ++parity) {
                for (int64_t row = parity; row < args.rows.kept; row += 2 * kTileRows) {
                    transform_strip(
                        across, middle + down.place(row), down.stride(), [](int64_t) { return 1; },
                        args.row_length(row), folded.mine(), last);
                    for (int64_t i = 0; i < kTileRows && row + 2 * i < args.rows.kept; ++i) {
                        const float* evens = last + i * across.stride();
                        write_row(args, k, row + 2 * i, evens, evens + across.per_parity);
                    }
                }
            }
        }
    }
}

}  // namespace fedtd::FEDTD_TARGET

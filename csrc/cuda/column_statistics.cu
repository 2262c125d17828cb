// A lane for each column, so that a warp reads whole lines.
//
// The two values that bound the middle are found by radix selection, 7 bits in each of five passes, and a sixth sums
// what lies between them. The warps of a block share 32 columns and take the clients in turn.
#include "common/column_statistics.h"
#include "cuda/launch.h"

namespace fedtd::FEDTD_TARGET {
namespace {

constexpr int kThreads = 64;
constexpr int kMostWarps = 8;
constexpr int kDigitBits = 7;  // the most whose counts fit in shared memory
constexpr int kDigits = 1 << kDigitBits;
constexpr int kBounds = 2;  // low and high

// Unsigned, and in the order of the floats.
__device__ unsigned key_of(float value) { return ordered(static_cast<int32_t>(__float_as_uint(value))) ^ INT32_MIN; }
__device__ float value_of(unsigned key) { return __uint_as_float(ordered(static_cast<int32_t>(key ^ INT32_MIN))); }

// The last index is the lane, so no two lanes meet in a bank.
struct Selection {
    int counts[kBounds][kDigits][kWarp];
    unsigned keys[kBounds][kWarp];  // the bits found so far
    int ranks[kBounds][kWarp];      // among the values that begin with those bits
    int ties[kBounds][kWarp];       // how many values begin with them
    double sums[kMostWarps][kWarp];
};

// visit(key) for this warp's share of the column.
template <class Visit>
__device__ void for_each_key(const UpdateMatrix& updates, int64_t column, Visit visit) {
    constexpr int kLoadsInFlight = 8;
    const int warps = blockDim.x / kWarp;
    for (int64_t first = threadIdx.x / kWarp; first < updates.clients; first += kLoadsInFlight * warps) {
        float loaded[kLoadsInFlight];
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
            loaded[i] = first + i * warps < updates.clients ? updates.tail_of(first + i * warps)[column] : 0;
        }
#pragma unroll
        for (int i = 0; i < kLoadsInFlight; ++i) {
            if (first + i * warps < updates.clients) visit(key_of(loaded[i]));
        }
    }
}

// Extends a bound's key by the digit that holds its rank, and clears the counts.
__device__ void choose_digit(Selection& selection, int bound, int lane, int shift) {
    int rank = selection.ranks[bound][lane];
#pragma unroll 8
    for (int digit = 0; digit < kDigits; ++digit) {
        const int count = selection.counts[bound][digit][lane];
        selection.counts[bound][digit][lane] = 0;
        if (0 <= rank && rank < count) {
            selection.keys[bound][lane] |= static_cast<unsigned>(digit) << shift;
            selection.ranks[bound][lane] = rank;
            selection.ties[bound][lane] = count;
        }
        rank -= count;
    }
}

__global__ void trim_columns(const __grid_constant__ ColumnStatisticsArgs args) {
    __shared__ Selection selection;
    const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, warps = blockDim.x / kWarp;
    const int64_t count = args.updates.clients;
    for (int row = warp; row < kBounds * kDigits; row += warps) {
        selection.counts[row / kDigits][row % kDigits][lane] = 0;
    }
    for (int64_t first = int64_t{blockIdx.x} * kWarp; first < args.out.size; first += int64_t{gridDim.x} * kWarp) {
        // Lanes past the edge repeat the last column.
        const int64_t column = first + lane < args.out.size ? first + lane : args.out.size - 1;
        if (warp < kBounds) {
            selection.keys[warp][lane] = 0;
            selection.ranks[warp][lane] = static_cast<int>(warp == 0 ? args.trim : count - 1 - args.trim);
        }
        __syncthreads();
        for (int shift = 31 / kDigitBits * kDigitBits; shift >= 0; shift -= kDigitBits) {
            const unsigned found[] = {selection.keys[0][lane], selection.keys[1][lane]};
            for_each_key(args.updates, column, [&](unsigned key) {
#pragma unroll
                for (int bound = 0; bound < kBounds; ++bound) {
                    const unsigned digit = (key ^ found[bound]) >> shift;  // too large if an earlier one differs
                    if (digit < kDigits) atomicAdd(&selection.counts[bound][digit][lane], 1);
                }
            });
            __syncthreads();
            if (warp < kBounds) choose_digit(selection, warp, lane, shift);
            __syncthreads();
        }

        const unsigned low = selection.keys[0][lane], high = selection.keys[1][lane];
        double between = 0;
        if (count - 2 * args.trim > 2) {
            for_each_key(args.updates, column, [&](unsigned key) {
                if (low < key && key < high) between += value_of(key);
            });
        }
        selection.sums[warp][lane] = between;
        __syncthreads();
        if (warp == 0 && first + lane < args.out.size) {
            for (int other = 1; other < warps; ++other) between += selection.sums[other][lane];
            const int64_t up_to_low = args.trim + selection.ties[0][lane] - selection.ranks[0][lane];
            const int64_t from_high = args.trim + selection.ranks[1][lane] + 1;
            args.out[column] =
                middle_mean(value_of(low), value_of(high), between, up_to_low, from_high, count, args.trim);
        }
        __syncthreads();
    }
}

__global__ void count_signs(ColumnStatisticsArgs args) {
    for (int64_t column = grid_thread(); column < args.out.size; column += grid_threads()) {
        int32_t votes = 0;
#pragma unroll 8
        for (int64_t k = 0; k < args.updates.clients; ++k) {
            const float value = args.updates.tail_of(k)[column];
            votes += (value > 0) - (value < 0);
        }
        args.out[column] = static_cast<float>(votes);
    }
}

}  // namespace

void trimmed_mean(const Context& context, const ColumnStatisticsArgs& args) {
    const auto warps = static_cast<unsigned>(std::clamp<int64_t>(args.updates.clients / 16, kBounds, kMostWarps));
    launch(context, "trimmed_mean", trim_columns, {blocks_for(args.out.size, kWarp), warps * kWarp}, args);
}

void sign_votes(const Context& context, const ColumnStatisticsArgs& args) {
    launch(context, "sign_votes", count_signs, {blocks_for(args.out.size, kThreads), kThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET

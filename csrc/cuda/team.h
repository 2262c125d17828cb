// The blocks that share one client: the GPU's side of cpu/team.h. A worker is a half warp.
#pragma once

#include "cuda/lanes.h"

namespace fedtd::FEDTD_TARGET {

constexpr int kTeamThreads = 256;  // in each block

// Each loop ends when the whole team has finished it. A team of several blocks needs a cooperative launch.
class Team {
public:
    // `arrivals` is the team's own counter, and starts at zero. No constructor, since a team lies in shared memory.
    FEDTD_DEVICE void seat(int block, int blocks, unsigned* arrivals) {
        block_ = block, blocks_ = blocks, arrivals_ = arrivals;
    }

    // body(i) for i below count, working in Lanes.
    template <class Body>
    FEDTD_DEVICE void rows(int count, Body body) const {
        const unsigned workers =
            blocks_ * (kTeamThreads / kLanes);  // unsigned, so that the last stride cannot overflow
        FEDTD_NO_UNROLL for (unsigned i = thread() / kLanes; i < static_cast<unsigned>(count); i += workers)
            body(static_cast<int>(i));
        sync();
    }

    // body(i) for i below count, working on single numbers, one in each thread.
    template <class Body>
    FEDTD_DEVICE void each(int64_t count, Body body) const {
        const int threads = blocks_ * kTeamThreads;
        FEDTD_NO_UNROLL for (int64_t i = thread(); i < count; i += threads) body(i);
        sync();
    }

    // body(row, column) for each cell of a table, one in each thread. It divides once, and not in every turn.
    template <class Body>
    FEDTD_DEVICE void cells(int count, int columns, Body body) const {
        const unsigned threads = blocks_ * kTeamThreads, width = columns, down = threads / width,
                       along = threads % width;
        unsigned row = thread() / width, column = thread() % width;
        FEDTD_NO_UNROLL while (row < static_cast<unsigned>(count)) {
            body(static_cast<int>(row), static_cast<int>(column));
            row += down, column += along;
            if (column >= width) column -= width, ++row;
        }
        sync();
    }

    // body(i) for i below count, by all threads of a block together. The team is not waited for.
    template <class Body>
    FEDTD_DEVICE void by_block(int count, Body body) const {
        FEDTD_NO_UNROLL for (int i = block_; i < count; i += blocks_) body(i);
    }

    // The same, for the few i that pass the test. Neighbours go to different blocks, since such i often lie together.
    template <class Test, class Body>
    FEDTD_DEVICE void by_block_if(int count, Test test, Body body) const {
        unsigned* votes = warp_votes();
        FEDTD_NO_UNROLL for (unsigned first = block_; first < static_cast<unsigned>(count);
                             first += blocks_ * kTeamThreads) {
            const unsigned own = first + threadIdx.x * blocks_;
            const unsigned passed = __ballot_sync(kFullWarp, own < static_cast<unsigned>(count) && test(own));
            if (threadIdx.x % kWarp == 0) votes[threadIdx.x / kWarp] = passed;
            if (!__syncthreads_or(passed != 0)) continue;
            FEDTD_NO_UNROLL for (int warp = 0; warp < kTeamThreads / kWarp; ++warp) {
                FEDTD_NO_UNROLL for (unsigned left = votes[warp]; left; left &= left - 1)
                    body(static_cast<int>(first + (warp * kWarp + __ffs(left) - 1) * blocks_));
            }
            __syncthreads();
        }
    }

    // Changes what the team knows. One thread of each block does it, while the others are not looking.
    template <class Change>
    FEDTD_DEVICE static void update(Change change) {
        __syncthreads();
        if (is_first_thread()) change();
        __syncthreads();
    }

    // For bodies of each(). Returns the value before the addition.
    FEDTD_DEVICE int add(int* to, int amount) const { return atomicAdd(to, amount); }

    FEDTD_DEVICE void sync() const {
        __syncthreads();
        if (blocks_ == 1) return;
        if (is_first_thread()) meet_other_blocks();
        __syncthreads();
    }

private:
    // Asked afresh each time, or the answer would be kept across every phase, and spill.
    FEDTD_DEVICE static bool is_first_thread() {
        unsigned number = threadIdx.x;
#ifndef FEDTD_SHIM
        asm volatile("mov.u32 %0, %%tid.x;" : "=r"(number));
#endif
        return number == 0;
    }

    FEDTD_DEVICE static unsigned* warp_votes() {
        __shared__ unsigned votes[kTeamThreads / kWarp];
        return votes;
    }

    FEDTD_DEVICE unsigned thread() const { return block_ * kTeamThreads + threadIdx.x; }

    // The blocks' additions sum to 2^31, so the last to arrive flips the top bit and nothing needs resetting. The first
    // fence publishes this block's writes, and the second keeps its reads from seeing older values than the others'.
    FEDTD_DEVICE void meet_other_blocks() const {
        constexpr unsigned kTop = 1u << 31;
        __threadfence();
        const unsigned before = atomicAdd(arrivals_, block_ == 0 ? kTop - (blocks_ - 1) : 1);
        while (((*static_cast<volatile unsigned*>(arrivals_) ^ before) & kTop) == 0) __nanosleep(32);
        __threadfence();
    }

    int block_, blocks_;
    unsigned* arrivals_;
};

}  // namespace fedtd::FEDTD_TARGET

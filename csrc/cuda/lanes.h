// Sixteen floats, one in each thread of a half warp: the GPU's side of cpu/lanes.h.
//
// All sixteen threads run the same scalar code. A thread loads and stores only its own lane of a row, so they need not
// keep in step; they meet in swap_lanes() and at the team's barriers.
#pragma once

#include "common/network/args.h"
#include "cuda/launch.h"

// Small functions melt into their callers. A phase is a whole loop over a client, and is compiled once. A routine
// calls phases, and melts into the kernel, because what it held across those calls would spill to the stack.
#define FEDTD_DEVICE __device__ __forceinline__
#define FEDTD_PHASE inline __device__ __attribute__((noinline))
#define FEDTD_ROUTINE FEDTD_DEVICE
#define FEDTD_LAMBDA
// Each block has one copy of what its team knows.
#define FEDTD_TEAM_STATE __shared__
// Enough to hide the wait for memory, and not so much that registers spill.
#define FEDTD_UNROLL_LOADS _Pragma("unroll 2")
#define FEDTD_NO_UNROLL _Pragma("unroll 1")
#define FEDTD_UNROLL _Pragma("unroll")

namespace fedtd::FEDTD_TARGET {

// Small tiles, so that a small client still has a band of rows for each half warp.
constexpr int kTileRows = 4, kTileLanes = 2;
constexpr bool kVisitsByDegree = false, kUsesTables = false, kUsesFactors = false, kFormsSlopes = false,
               kSkipsIdleRows = false, kCompilesUsualSizes = false, kFlagsInputs = false, kListsMessages = false,
               kTakesOutsideLosses = false;
constexpr int kDenseRowsAtOnce = 1 << 30, kStagedRows = 1;

struct Lanes {
    float mine;

    Lanes() = default;
    FEDTD_DEVICE Lanes(float value) : mine(value) {}
};

FEDTD_DEVICE unsigned own_lane() { return threadIdx.x % kLanes; }

FEDTD_DEVICE Lanes load(const float* from) { return from[own_lane()]; }
FEDTD_DEVICE void store(float* to, Lanes x) { to[own_lane()] = x.mine; }
// Other warps hide the wait.
FEDTD_DEVICE void prefetch(const float*) {}

FEDTD_DEVICE Lanes operator+(Lanes a, Lanes b) { return a.mine + b.mine; }
FEDTD_DEVICE Lanes operator-(Lanes a, Lanes b) { return a.mine - b.mine; }
FEDTD_DEVICE Lanes operator*(Lanes a, Lanes b) { return a.mine * b.mine; }
FEDTD_DEVICE Lanes operator/(Lanes a, Lanes b) { return a.mine / b.mine; }

FEDTD_DEVICE Lanes where_positive(Lanes test, Lanes yes, Lanes no) { return test.mine > 0 ? yes.mine : no.mine; }
// Not fmaxf, which would drop a NaN that the CPU keeps.
FEDTD_DEVICE Lanes larger(Lanes a, Lanes b) { return a.mine > b.mine ? a.mine : b.mine; }
FEDTD_DEVICE Lanes square_root(Lanes x) { return sqrtf(x.mine); }
FEDTD_DEVICE Lanes exponential(Lanes x) { return expf(x.mine); }
FEDTD_DEVICE Lanes logarithm_of_uniform(Lanes x) { return logf(x.mine); }

FEDTD_DEVICE void store_uniform(float* to, Lanes x) {
    if (own_lane() == 0) *to = x.mine;
}

FEDTD_DEVICE Lanes lane_numbers() { return static_cast<float>(own_lane()); }

// The mask names this half only: the other has its own row, and may be anywhere in the code.
template <int Distance>
FEDTD_DEVICE Lanes swap_lanes(Lanes x) {
    return __shfl_xor_sync(0xffffu << (threadIdx.x & kLanes), x.mine, Distance, kLanes);
}

FEDTD_DEVICE Lanes uniform_lanes(Key key, uint32_t counter, uint32_t lane_mask) {
    return uniform(key, counter + (own_lane() & lane_mask));
}

}  // namespace fedtd::FEDTD_TARGET

// A kernel as a row of stages, each of independent jobs: the GPU's side of cpu/stages.h. A team is one block.
#pragma once

#include <climits>

#include "cuda/rows.h"

#define FEDTD_UNROLL_FOR_REGISTERS FEDTD_UNROLL
#define FEDTD_UNROLL_TILE FEDTD_UNROLL

namespace fedtd::FEDTD_TARGET {

constexpr int kAccumulators = 25;
constexpr int kTasksPerJob = kTeamThreads / kLanes;
constexpr int kAnyTeams = INT_MAX;

using Register = float;
constexpr int kRegisters = 1;
FEDTD_DEVICE Register& register_of(Lanes& x, int) { return x.mine; }

FEDTD_DEVICE Lanes gather(const float* from, int64_t step, int count) {
    return static_cast<int>(own_lane()) < count ? from[own_lane() * step] : 0.0f;
}

FEDTD_DEVICE void scatter(float* to, int64_t step, int count, Lanes x) {
    if (static_cast<int>(own_lane()) < count) to[own_lane() * step] = x.mine;
}

template <auto Stage, class... Params>
__global__ void __launch_bounds__(kTeamThreads) work_through_stage(int jobs, Params... params) {
    Team team;
    team.seat(0, 1, nullptr);
    for (int job = blockIdx.x; job < jobs; job += gridDim.x) Stage(team, job, blockIdx.x, params...);
}

template <auto Stage, class... Params>
void run_stage(const Context& context, int jobs, int most_teams, const Params&... params) {
    launch(context, "a stage of the CNN", work_through_stage<Stage, Params...>,
           {blocks_for(std::min(jobs, most_teams), 1), kTeamThreads}, jobs, params...);
}

}  // namespace fedtd::FEDTD_TARGET

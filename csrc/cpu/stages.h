// A kernel as a row of stages, each of independent jobs. Here the team that takes a job is one thread.
#pragma once

#include <climits>

#include "cpu/rows.h"

// For loops over an array that only a GPU can keep in registers.
#define FEDTD_UNROLL_FOR_REGISTERS _Pragma("GCC unroll 1")
#define FEDTD_UNROLL_TILE _Pragma("GCC unroll 25")

namespace fedtd::FEDTD_TARGET {

// How many Lanes can be summed in registers at once.
constexpr int kAccumulators = kRegisterFloats == 16 ? 25 : kRegisterFloats == 8 ? 6 : kTileRows;
constexpr int kTasksPerJob = 4;
constexpr int kAnyTeams = INT_MAX;

FEDTD_DEVICE Register& register_of(Lanes& x, int r) { return x.part[r]; }

template <size_t... Lane>
FEDTD_DEVICE Register gather_register(const float* from, int64_t step, std::index_sequence<Lane...>) {
    return Register{from[Lane * step]...};
}

// Lane l gets from[l * step], or 0 if l is not below `count`.
FEDTD_PHASE Lanes gather(const float* from, int64_t step, int count) {
    Lanes x = 0.0f;
    if (count >= kLanes) {
        FEDTD_EACH_REGISTER(r)
        x.part[r] =
            gather_register(from + r * kRegisterFloats * step, step, std::make_index_sequence<kRegisterFloats>{});
        return x;
    }
    float values[kLanes] = {};
    for (int lane = 0; lane < count; ++lane) values[lane] = from[lane * step];
    return load(values);
}

FEDTD_PHASE void scatter(float* to, int64_t step, int count, Lanes x) {
    float values[kLanes];
    store(values, x);
    for (int lane = 0; lane < std::min(count, kLanes); ++lane) to[lane * step] = values[lane];
}

// Stage(team, job, seat, params...) for every job. Teams that work at once have different seats, below `most_teams`.
template <auto Stage, class... Params>
void run_stage(const Context& context, int jobs, int most_teams, const Params&... params) {
    // Changing the number of threads from stage to stage would end and restart them.
#pragma omp parallel num_threads(context.threads)
    {
        [[maybe_unused]] const FlushSubnormals flush;
        const int seat = omp_get_thread_num(), seats = std::min(omp_get_num_threads(), most_teams);
        const int end = seat < seats ? int64_t{jobs} * (seat + 1) / seats : 0;
        for (int job = int64_t{jobs} * seat / seats; job < end; ++job) Stage(Team(0, 1), job, seat, params...);
    }
}

}  // namespace fedtd::FEDTD_TARGET

// How clients are dealt to blocks: one launch fills the device, and its blocks stay until no job is left.
//
// A job that is a large share of the work gets that share of the blocks. The others wait in a queue, dearest first, for
// teams of one block, or of more when the workspace holds too few teams to fill the device. Every block works out the
// same plan from the costs. A team's size changes no bit of its results.
#pragma once

#include "common/network/workspace.h"
#include "cuda/rows.h"

namespace fedtd::FEDTD_TARGET {

// The workspace starts with one of these for each team, zeroed before the launch. The teams' scratch memory follows.
struct Signals {
    unsigned arrivals;
    unsigned place;  // in Jobs::order, of the team's next job
    unsigned taken;  // from the queue; all teams use the first's
    unsigned padding[kSignalWords - 3];
};

constexpr int kBlocksPerProcessor = 2;
// Of shared memory, for a client that has one block: enough for all that a small one keeps per node.
constexpr int kNearFloats = 6144;

struct Seat {
    int team;  // -1: none
    int block, blocks;
    int reserved;  // the teams below this start with the job of their own number; the queue holds the rest
    bool is_new;
    const Jobs* jobs;
};

FEDTD_DEVICE Seat find_seat(const Batch& batch, const Jobs& jobs, int most_teams) {
    const int64_t count = jobs.order.size;
    const int grid = gridDim.x, block = blockIdx.x;
    const auto total = static_cast<float>(jobs.total_cost);

    const int fewest = most_teams < count ? grid / most_teams : 1;
    Seat seat{-1, 0, 1, 0, true, &jobs};
    int seated = 0;
    for (; seat.reserved < most_teams; ++seat.reserved) {
        const int64_t job = jobs.order[seat.reserved];
        const int share = min(total > 0 ? static_cast<int>(jobs.costs[job] / total * grid) : 0, grid - seated);
        if (share <= fewest) break;
        // Past one node for each worker, more blocks would only slow the barriers.
        const int nodes = batch.ptr[jobs.clients[job] + 1] - batch.ptr[jobs.clients[job]];
        const int blocks = min(share, 1 + nodes / (kTeamThreads / kLanes));
        if (seated <= block && block < seated + blocks)
            seat = {seat.reserved, block - seated, blocks, seat.reserved, true, &jobs};
        seated += blocks;
    }
    const int extra = (block - seated) / fewest;
    if (block >= seated && seat.reserved + extra < most_teams && seated + (extra + 1) * fewest <= grid) {
        seat = {seat.reserved + extra, (block - seated) % fewest, fewest, seat.reserved, true, &jobs};
    }
    return seat;
}

// Or -1, if none is left.
FEDTD_PHASE int64_t next_job(const Team& team, Seat& seat) {
    const Jobs& jobs = *seat.jobs;
    auto* signals = reinterpret_cast<Signals*>(jobs.workspace.data);
    Signals& own = signals[seat.team];
    team.each(1, [&](int64_t) {
        own.place =
            seat.is_new && seat.team < seat.reserved ? seat.team : seat.reserved + atomicAdd(&signals->taken, 1);
    });
    team.update([&] { seat.is_new = false; });
    return own.place < jobs.order.size ? jobs.order[own.place] : -1;
}

template <class Args, void (*Run)(const Team&, const Args&, int64_t, const Stores&)>
__global__ void __launch_bounds__(kTeamThreads, kBlocksPerProcessor)
    work_through_jobs(const __grid_constant__ Args args, int64_t words, int most_teams) {
    const Jobs& jobs = args.jobs;
    __shared__ Seat seat;
    __shared__ Team team;
    __shared__ Stores stores;
    __shared__ __align__(64) float near[kNearFloats];
    auto* signals = reinterpret_cast<Signals*>(jobs.workspace.data);
    Team::update([&] {
        seat = find_seat(args.batch, jobs, most_teams);
        if (seat.team < 0) return;
        team.seat(seat.block, seat.blocks, &signals[seat.team].arrivals);
        stores = {jobs.workspace.data + most_teams * kSignalWords + seat.team * (words - kSignalWords),
                  seat.blocks == 1 ? near : nullptr, kNearFloats};
    });
    if (seat.team < 0) return;

    for (int64_t job; (job = next_job(team, seat)) >= 0; team.sync()) Run(team, args, job, stores);
}

// Run(team, args, job, memory) for every job.
template <class Args, void (*Run)(const Team&, const Args&, int64_t, const Stores&)>
void run_jobs(const Context& context, const char* name, const Args& args) {
    const Jobs& jobs = args.jobs;
    if (jobs.order.empty()) return;
    const auto kernel = work_through_jobs<Args, Run>;
    const int blocks = resident_blocks(context, kernel, kTeamThreads);
    const int64_t words = workspace_words(args);
    const auto most_teams = static_cast<int>(std::min({jobs.workspace.size / words, jobs.order.size, int64_t{blocks}}));
    fill_zero(context, Span<float>{jobs.workspace.data, most_teams * kSignalWords});
    launch(context, name, kernel, {static_cast<unsigned>(blocks), kTeamThreads, 0, true}, args, words, most_teams);
}

}  // namespace fedtd::FEDTD_TARGET

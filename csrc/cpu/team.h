// The threads that share one client, and how clients are dealt to them.
#pragma once

#include <omp.h>

#include <algorithm>
#include <atomic>

#include "common/network/workspace.h"
#include "cpu/lanes.h"

namespace fedtd::FEDTD_TARGET {

// One thread, or all threads of the parallel region. Each loop ends when the whole team has finished it.
class Team {
public:
    Team(int rank, int size) : rank_(rank), size_(size) {}

    // body(i) for i below count, working in Lanes.
    template <class Body>
    FEDTD_DEVICE void rows(int count, Body body) const {
        for (int i = static_cast<int>(bound(count, rank_)), end = static_cast<int>(bound(count, rank_ + 1)); i < end;
             ++i)
            body(i);
        sync();
    }

    // body(i) for i below count, working on single numbers.
    template <class Body>
    FEDTD_DEVICE void each(int64_t count, Body body) const {
        for (int64_t i = bound(count, rank_), end = bound(count, rank_ + 1); i < end; ++i) body(i);
        sync();
    }

    // body(row, column) for each cell of a table, working on single numbers.
    template <class Body>
    FEDTD_DEVICE void cells(int count, int columns, Body body) const {
        rows(count, [=](int row) FEDTD_LAMBDA {
            for (int column = 0; column < columns; ++column) body(row, column);
        });
    }

    // Changes what the team knows.
    template <class Change>
    FEDTD_DEVICE void update(Change change) const {
        change();
    }

    // For bodies of each(). Returns the value before the addition.
    FEDTD_DEVICE int add(int* to, int amount) const {
        return size_ == 1 ? (*to += amount) - amount : __atomic_fetch_add(to, amount, __ATOMIC_RELAXED);
    }

    FEDTD_DEVICE void sync() const {
        if (size_ > 1) {
#pragma omp barrier
        }
    }

private:
    FEDTD_DEVICE int64_t bound(int64_t count, int rank) const {
        return size_ == 1 ? count * rank : count * rank / size_;
    }

    int rank_, size_;
};

// run(team, job, seat) for every job. One that would keep a thread busy while the others idle is split among all; the
// rest go to single threads, dearest first. Teams that work at once have different seats, below `seats`.
template <class Run>
void deal_jobs(const Context& context, const Jobs& jobs, int64_t seats, Run run) {
    constexpr double kWorthSplitting = 50'000;  // in the unit of Jobs::costs, about a stored feature
    const int64_t count = jobs.order.size;
    const double fair_share = jobs.total_cost / context.threads;
    int64_t split = 0;
    while (split < count && jobs.costs[jobs.order[split]] > std::max(kWorthSplitting, 1.25 * fair_share)) ++split;

    std::atomic<int64_t> next{split};
#pragma omp parallel num_threads(context.threads)
    {
        [[maybe_unused]] const FlushSubnormals flush;
        const int thread = omp_get_thread_num();
        const Team everyone(thread, omp_get_num_threads()), alone(0, 1);
        for (int64_t place = 0; place < split; ++place) {
            run(everyone, jobs.order[place], 0);
            everyone.sync();
        }
        for (int64_t place; thread < seats && (place = next++) < count;) run(alone, jobs.order[place], thread);
    }
}

// run(team, job, memory) for every job.
template <class Args, class Run>
void run_jobs(const Context& context, const Args& args, Run run) {
    const Span<float>& workspace = args.jobs.workspace;
    const int64_t words = workspace_words(args);
    deal_jobs(context, args.jobs, workspace.size / words,
              [&](const Team& team, int64_t job, int seat) { run(team, job, &workspace[seat * words]); });
}

}  // namespace fedtd::FEDTD_TARGET

// The fused trainer on threads. The mathematics is in common/network.
#include "cpu/rows.h"

#include "common/network/train.h"
#include "cpu/messages.h"
#include "cpu/stepped.h"

namespace fedtd::FEDTD_TARGET {

void train(const Context& context, const TrainArgs& args) {
    run_jobs(context, args, [&](const Team& team, int64_t job, float* memory) {
        train_client(team, args, job, {memory, nullptr, 0});
    });
}

void train_step(const Context& context, const SteppedArgs& args) {
    deal_jobs(context, args.jobs, context.threads, [&](const Team& team, int64_t job, int seat) {
        SteppedJob stepped(team, args, job, seat);
        args.distances.empty() ? stepped.advance() : stepped.measure_distance();
    });
}

void idle_update(const Context& context, const IdleArgs& args) {
    constexpr int kAtOnce = 64;
    const int64_t groups = args.weights.size / kLanes;
#pragma omp parallel num_threads(context.threads) if (groups > 4096)
    {
        [[maybe_unused]] const FlushSubnormals flush;
#pragma omp for
        for (int64_t group = 0; group < groups; group += kAtOnce) idle_groups<kAtOnce>(args, group);
    }
}

}  // namespace fedtd::FEDTD_TARGET

// The fused trainer on a GPU. The mathematics is in common/network.
#include "cuda/jobs.h"

#include "common/network/train.h"

namespace fedtd::FEDTD_TARGET {
namespace {

__global__ void update_idle_groups(IdleArgs args) {
    for (int64_t i = grid_thread(); i < args.weights.size / kStrip; i += grid_threads()) idle_groups<1>(args, i);
}

}  // namespace

void train(const Context& context, const TrainArgs& args) { run_jobs<TrainArgs, train_client>(context, "train", args); }

void idle_update(const Context& context, const IdleArgs& args) {
    launch(context, "idle_update", update_idle_groups,
           {blocks_for(args.weights.size / kStrip, kTeamThreads), kTeamThreads}, args);
}

}  // namespace fedtd::FEDTD_TARGET

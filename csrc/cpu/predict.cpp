// Logits and perturbation energies on threads. The mathematics is in common/network.
#include "cpu/rows.h"

#include "common/network/predict.h"
#include "cpu/messages.h"

namespace fedtd::FEDTD_TARGET {

void predict(const Context& context, const PredictArgs& args) {
    run_jobs(context, args, [&](const Team& team, int64_t job, float* memory) {
        predict_client(team, args, job, {memory, nullptr, 0});
    });
}

}  // namespace fedtd::FEDTD_TARGET

// Logits and perturbation energies on a GPU. The mathematics is in common/network.
#include "cuda/jobs.h"

#include "common/network/predict.h"

namespace fedtd::FEDTD_TARGET {

void predict(const Context& context, const PredictArgs& args) {
    run_jobs<PredictArgs, predict_client>(context, "predict", args);
}

}  // namespace fedtd::FEDTD_TARGET

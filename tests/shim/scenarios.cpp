// Small kernels, right and wrong, with which test_shim.py tests the shim and the shared CUDA helpers.
#include <map>

#include "cuda/reduce.h"

namespace fedtd::shim {
namespace {

const std::map<std::string, void (*)(int*)> kScenarios = {
    {"indices",
     [](int* out) {
         const unsigned block = blockIdx.y * gridDim.x + blockIdx.x;
         out[(block * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x] += 1;
     }},
    {"mirror",
     [](int* out) {
         int* tile = dynamic_shared<int>();
         tile[threadIdx.x] = grid_thread();
         __syncthreads();
         out[grid_thread()] = tile[blockDim.x - 1 - threadIdx.x];
     }},
    {"mirror without a barrier",
     [](int* out) {
         int* tile = dynamic_shared<int>();
         tile[threadIdx.x] = grid_thread();
         out[grid_thread()] = tile[blockDim.x - 1 - threadIdx.x];
     }},
    {"two block sums", [](int* out) { out[grid_thread()] = block_sum(int(threadIdx.x)) + 10000 * block_sum(1); }},
    {"shuffles",
     [](int* out) {
         const int lane = threadIdx.x;
         out[lane] = __shfl_sync(kFullWarp, lane, 19, 16);
         out[32 + lane] = __shfl_down_sync(kFullWarp, lane, 3, 16);
         out[64 + lane] = __shfl_up_sync(kFullWarp, lane, 3, 16);
         out[96 + lane] = __shfl_xor_sync(kFullWarp, lane, 16, 16);
         out[128 + lane] = __ballot_sync(kFullWarp, lane % 8 == 0);
         out[160 + lane] = __syncthreads_count(lane < 5);
     }},
    {"half warps apart",
     [](int* out) {
         const int half = threadIdx.x / 16;
         int value = threadIdx.x;
         for (int step = 0; step <= half; ++step)
             value += __shfl_xor_sync(0xffffu << half % 2 * 16, value, 1 << step, 16);
         __syncwarp();
         out[threadIdx.x] = value;
     }},
    {"wait for all blocks",
     [](int* out) {
         __shared__ int mine;
         if (threadIdx.x == 0) {
             mine = 100 * blockIdx.x;
             atomicAdd(out, 1);
             while (atomicAdd(out, 0) < int(gridDim.x)) __nanosleep(20);
         }
         __syncthreads();
         out[1 + blockIdx.x] = mine + out[0];
     }},
    {"barrier in a branch",
     [](int*) {
         if (threadIdx.x > 0) __syncthreads();
     }},
    {"two barriers",
     [](int*) {
         if (threadIdx.x > 0) return __syncthreads();
         __syncthreads();
     }},
    {"shuffle in a branch",
     [](int* out) {
         if (threadIdx.x < 16) *out = __shfl_sync(kFullWarp, 1, 0);
     }},
    {"wrong mask", [](int* out) { *out = __shfl_sync(0xffffu, 1, 0); }},
};

}  // namespace

// Returns the launch's error message, or an empty string.
extern "C" __attribute__((visibility("default"))) const char* shim_scenario(const char* name, const unsigned* shape,
                                                                            bool cooperative, int* out) {
    static std::string error;
    try {
        launch(Context{Target::shim, 1, 0, 0}, name, kScenarios.at(name),
               {dim3(shape[0], shape[1]), dim3(shape[2], shape[3]), shape[4], cooperative}, out);
        return "";
    } catch (const std::runtime_error& failure) {
        return (error = failure.what()).c_str();
    }
}

// Returns the number before.
extern "C" __attribute__((visibility("default"))) int shim_set_processors(int count) {
    return std::exchange(cuda_shim::processors, count);
}

}  // namespace fedtd::shim

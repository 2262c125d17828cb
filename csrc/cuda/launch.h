// Checked launches on the caller's device and stream. Kernels never use <<<>>>, so that a host compiler can build the
// same sources against the tests' stand-in for <cuda_runtime.h>.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <stdexcept>
#include <string>

#include "common/kernel.h"

namespace fedtd::FEDTD_TARGET {

constexpr int kWarp = 32;
constexpr unsigned kFullWarp = 0xffffffffu;

struct LaunchShape {
    dim3 blocks;
    dim3 threads;
    size_t shared_bytes = 0;   // read them with dynamic_shared()
    bool cooperative = false;  // all blocks run at once, so they may wait for each other
};

inline void check(cudaError_t status, const char* what) {
    if (status == cudaSuccess) return;
    cudaGetLastError();  // clears the error, or the next launch would be blamed for it
    throw std::runtime_error(std::string("CUDA failed in ") + what + ": " + cudaGetErrorString(status));
}

// Makes the context's device current while it lives.
class DeviceGuard {
public:
    explicit DeviceGuard(const Context& context) : wanted_(context.device) {
        check(cudaGetDevice(&previous_), "cudaGetDevice");
        if (previous_ != wanted_) check(cudaSetDevice(wanted_), "cudaSetDevice");
    }
    DeviceGuard(const DeviceGuard&) = delete;
    ~DeviceGuard() {
        if (previous_ != wanted_) cudaSetDevice(previous_);
    }

private:
    int wanted_;
    int previous_ = 0;
};

inline cudaStream_t stream_of(const Context& context) { return reinterpret_cast<cudaStream_t>(context.stream); }

// Enough blocks to give each `per_block` items, up to a cap; kernels loop over the rest in strides of the grid.
inline unsigned blocks_for(int64_t items, int64_t per_block) {
    return static_cast<unsigned>(std::min<int64_t>(ceil_div(items, per_block), 1 << 20));
}

// How many blocks of this kernel the whole device holds at once: the limit of a cooperative launch.
template <class... Params>
int resident_blocks(const Context& context, void (*kernel)(Params...), int threads, size_t shared_bytes = 0) {
    const DeviceGuard guard(context);
    int processors = 0, each = 0;
    check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, context.device), "a device query");
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads, shared_bytes), "an occupancy query");
    if (each == 0) throw std::runtime_error("a block of the kernel does not fit on this GPU");
    return processors * each;
}

template <class T>
struct Exactly {
    using Type = T;
};

// An empty grid is no work, not an error.
template <class... Params>
void launch(const Context& context, const char* name, void (*kernel)(Params...), const LaunchShape& shape,
            typename Exactly<Params>::Type... args) {
    static_assert((sizeof(Params) + ...) <= 4096, "CUDA passes at most 4 KB of parameters on every driver");
    if (shape.blocks.x == 0 || shape.blocks.y == 0 || shape.blocks.z == 0) return;
    const DeviceGuard guard(context);
    void* pointers[] = {&args...};
    const cudaStream_t stream = stream_of(context);
    check(shape.cooperative
              ? cudaLaunchCooperativeKernel(kernel, shape.blocks, shape.threads, pointers, shape.shared_bytes, stream)
              : cudaLaunchKernel(kernel, shape.blocks, shape.threads, pointers, shape.shared_bytes, stream),
          name);
}

template <class T>
void fill_zero(const Context& context, Span<T> array) {
    if (array.empty()) return;
    const DeviceGuard guard(context);
    check(cudaMemsetAsync(array.data, 0, array.size * sizeof(T), stream_of(context)), "cudaMemsetAsync");
}

// This thread's place in a one-dimensional grid, and the grid's size.
__device__ inline int64_t grid_thread() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
__device__ inline int64_t grid_threads() { return int64_t{gridDim.x} * blockDim.x; }

template <class T>
__device__ T* dynamic_shared() {
#ifdef FEDTD_SHIM
    return static_cast<T*>(::cuda_shim::dynamic_shared_memory());
#else
    extern __shared__ __align__(16) unsigned char shared_bytes[];
    return reinterpret_cast<T*>(shared_bytes);
#endif
}

}  // namespace fedtd::FEDTD_TARGET

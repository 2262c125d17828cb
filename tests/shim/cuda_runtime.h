// A stand-in for the part of CUDA that csrc/cuda uses, so that tests run the real kernel sources on the CPU.
//
// It checks indexing and logic, and says nothing about speed or about a GPU's weak memory order. It is stricter than
// hardware: all threads named by a barrier or a shuffle must reach the same line, and none of them may have returned.
// Floating-point atomics are left out on purpose, because they would make sums depend on the order of arrival.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>
#include <functional>
#include <type_traits>
#include <utility>

#define __global__
#define __device__
#define __host__
#define __grid_constant__
#define __forceinline__ inline
#define __launch_bounds__(...)
#define __align__(bytes) __attribute__((aligned(bytes)))
// Blocks that are resident together each have their own thread of the operating system.
#define __shared__ static thread_local

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

struct alignas(16) float4 {
    float x, y, z, w;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

inline thread_local dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t { cudaSuccess, cudaErrorLaunchFailure };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };
using cudaStream_t = struct CUstream_st*;

namespace cuda_shim {

// A tiny device, so that small tests overfill it, unless a test asks for a real one's size.
inline int processors = 3;
constexpr int kBlocksPerProcessor = 2;
constexpr int kVote = -1;

cudaError_t run_grid(dim3 blocks, dim3 threads, size_t shared_bytes, bool cooperative, std::function<void()> kernel);
const char* last_failure();
void* dynamic_shared_memory();
// Waits for the block, and returns how many of its threads gave a true predicate.
int block_barrier(bool predicate, int line);
// Waits for the lanes of the mask. Returns the value of lane `source`, or for kVote a bit per lane with a non-zero one.
uint64_t warp_exchange(unsigned mask, uint64_t value, int source, int line);
int lane();
void let_others_run();

template <class To, class From>
To bits_as(From from) {
    To to{};
    std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

template <class T>
T shuffle(unsigned mask, T value, int source, int line) {
    static_assert(std::is_arithmetic_v<T> && sizeof(T) <= 8);
    return bits_as<T>(warp_exchange(mask, bits_as<uint64_t>(value), source, line));
}

template <class... Params, size_t... kIndex>
std::function<void()> with_arguments(void (*kernel)(Params...), void** args, std::index_sequence<kIndex...>) {
    return [=] { kernel(*static_cast<Params*>(args[kIndex])...); };
}

template <class T>
using Integer =
    std::enable_if_t<std::is_same_v<T, int> || std::is_same_v<T, unsigned> || std::is_same_v<T, unsigned long long>, T>;

}  // namespace cuda_shim

// ---- The host's side. Launches finish before they return. Internal linkage keeps these apart from the real runtime's.

static inline cudaError_t cudaGetLastError() { return cudaSuccess; }
static inline const char* cudaGetErrorString(cudaError_t) { return cuda_shim::last_failure(); }
static inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
static inline cudaError_t cudaGetDevice(int* device) { return *device = 0, cudaSuccess; }
static inline cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
    return *value = cuda_shim::processors, cudaSuccess;
}
static inline cudaError_t cudaMemsetAsync(void* data, int byte, size_t bytes, cudaStream_t) {
    return std::memset(data, byte, bytes), cudaSuccess;
}
template <class Kernel>
static cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel, int, size_t) {
    return *blocks = cuda_shim::kBlocksPerProcessor, cudaSuccess;
}
template <class... Params>
static cudaError_t cudaLaunchKernel(void (*kernel)(Params...), dim3 blocks, dim3 threads, void** args, size_t shared,
                                    cudaStream_t) {
    return cuda_shim::run_grid(blocks, threads, shared, false,
                               cuda_shim::with_arguments(kernel, args, std::index_sequence_for<Params...>{}));
}
template <class... Params>
static cudaError_t cudaLaunchCooperativeKernel(void (*kernel)(Params...), dim3 blocks, dim3 threads, void** args,
                                               size_t shared, cudaStream_t) {
    return cuda_shim::run_grid(blocks, threads, shared, true,
                               cuda_shim::with_arguments(kernel, args, std::index_sequence_for<Params...>{}));
}

// ---- Barriers, shuffles and votes

inline void __syncthreads(int line = __builtin_LINE()) { cuda_shim::block_barrier(false, line); }
inline int __syncthreads_count(int flag, int line = __builtin_LINE()) { return cuda_shim::block_barrier(flag, line); }
inline int __syncthreads_or(int flag, int line = __builtin_LINE()) { return __syncthreads_count(flag, line) != 0; }
inline void __threadfence() {}
// The only place where another block gets a turn, so every spin loop must call it.
inline void __nanosleep(unsigned) { cuda_shim::let_others_run(); }

inline unsigned __ballot_sync(unsigned mask, int flag, int line = __builtin_LINE()) {
    return static_cast<unsigned>(cuda_shim::warp_exchange(mask, flag != 0, cuda_shim::kVote, line));
}
inline int __any_sync(unsigned mask, int flag, int line = __builtin_LINE()) {
    return __ballot_sync(mask, flag, line) != 0;
}
inline int __all_sync(unsigned mask, int flag, int line = __builtin_LINE()) { return !__any_sync(mask, !flag, line); }
inline void __syncwarp(unsigned mask = ~0u, int line = __builtin_LINE()) { __ballot_sync(mask, 0, line); }

template <class T>
T __shfl_sync(unsigned mask, T value, int source, int width = 32, int line = __builtin_LINE()) {
    return cuda_shim::shuffle(mask, value, (cuda_shim::lane() & -width) | (source & (width - 1)), line);
}
template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int width = 32, int line = __builtin_LINE()) {
    const int lane = cuda_shim::lane();
    return cuda_shim::shuffle(mask, value, (lane ^ bits) > (lane | (width - 1)) ? lane : lane ^ bits, line);
}
template <class T>
T __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32, int line = __builtin_LINE()) {
    const int lane = cuda_shim::lane(), step = static_cast<int>(delta);
    return cuda_shim::shuffle(mask, value, lane % width + step < width ? lane + step : lane, line);
}
template <class T>
T __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32, int line = __builtin_LINE()) {
    const int lane = cuda_shim::lane(), step = static_cast<int>(delta);
    return cuda_shim::shuffle(mask, value, lane % width >= step ? lane - step : lane, line);
}

// ---- Atomics, for the integer types that CUDA has them for. One thread runs at a time, so plain code is atomic.

template <class T>
T atomicAdd(T* address, cuda_shim::Integer<T> value) {
    return std::exchange(*address, static_cast<T>(std::make_unsigned_t<T>(*address) + value));
}
template <class T>
T atomicOr(T* address, cuda_shim::Integer<T> value) {
    return std::exchange(*address, *address | value);
}
template <class T>
T atomicMax(T* address, cuda_shim::Integer<T> value) {
    return std::exchange(*address, *address < value ? value : *address);
}
template <class T>
T atomicMin(T* address, cuda_shim::Integer<T> value) {
    return std::exchange(*address, *address < value ? *address : value);
}
template <class T>
T atomicExch(T* address, cuda_shim::Integer<T> value) {
    return std::exchange(*address, value);
}

// ---- Intrinsics

template <class T>
T __ldg(const T* address) {
    return *address;
}
template <class T>
T min(T a, T b) {
    return b < a ? b : a;
}
template <class T>
T max(T a, T b) {
    return a < b ? b : a;
}
inline int __popc(unsigned bits) { return __builtin_popcount(bits); }
inline int __ffs(int bits) { return __builtin_ffs(bits); }
inline unsigned __float_as_uint(float value) { return cuda_shim::bits_as<unsigned>(value); }
inline float __uint_as_float(unsigned bits) { return cuda_shim::bits_as<float>(bits); }

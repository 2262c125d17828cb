// What every kernel shares. A kernel is `void name(const Context&, const NameArgs&)`. It is compiled once for each
// target, into namespace fedtd::FEDTD_TARGET: baseline, avx2 and avx512 from csrc/cpu; cuda and shim from csrc/cuda.
#pragma once

#include <cstdint>

// For functions that the CPU and the GPU share.
#ifdef __CUDACC__
#define FEDTD_INLINE __host__ __device__ __forceinline__
#else
#define FEDTD_INLINE inline __attribute__((always_inline))
#endif

namespace fedtd {

enum class Target { baseline, avx2, avx512, cuda, shim };

struct Context {
    Target target;
    int threads;       // CPU only
    int device;        // CUDA only: the ordinal
    uintptr_t stream;  // CUDA only: the caller's cudaStream_t
};

// A contiguous array that Python owns, in the memory of the context's device.
template <class T>
struct Span {
    T* data = nullptr;
    int64_t size = 0;

    FEDTD_INLINE T& operator[](int64_t index) const { return data[index]; }
    FEDTD_INLINE bool empty() const { return size == 0; }
};

template <class Integer>
FEDTD_INLINE constexpr Integer ceil_div(Integer count, int64_t step) {
    return static_cast<Integer>((count + step - 1) / step);
}

}  // namespace fedtd

#define FEDTD_DECLARE_IN(target, name, Args) \
    namespace target {                       \
    void name(const Context&, const Args&);  \
    }

// Use inside namespace fedtd, below the kernel's arguments.
#define FEDTD_DECLARE_KERNEL(name, Args)   \
    FEDTD_DECLARE_IN(baseline, name, Args) \
    FEDTD_DECLARE_IN(avx2, name, Args)     \
    FEDTD_DECLARE_IN(avx512, name, Args)   \
    FEDTD_DECLARE_IN(cuda, name, Args)     \
    FEDTD_DECLARE_IN(shim, name, Args)     \
    static_assert(true)

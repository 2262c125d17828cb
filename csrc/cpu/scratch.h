// Uninitialised, aligned working memory, with a part of its own for each thread if asked. Make it outside parallel
// regions: a failed allocation inside one would end the process, where outside it becomes a MemoryError.
#pragma once

#include <omp.h>

#include <new>

#include "common/kernel.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace fedtd::FEDTD_TARGET {

template <class T>
class Scratch {
public:
    explicit Scratch(int64_t count, int threads = 1)
        : stride_(ceil_div(count, kCacheLine) * kCacheLine),
          bytes_(stride_ * threads * sizeof(T)),
          data_(static_cast<T*>(::operator new(bytes_, alignment()))) {
#ifdef __linux__
        // Faulting in small pages can cost as much as the kernel itself. This is advice, so failure is harmless.
        if (large()) madvise(data_, bytes_, MADV_HUGEPAGE);
#endif
    }
    Scratch(const Scratch&) = delete;
    ~Scratch() { ::operator delete(data_, alignment()); }

    T* of_thread(int thread) const { return data_ + thread * stride_; }
    T* mine() const { return of_thread(omp_get_thread_num()); }
    T* data() const { return data_; }
    T& operator[](int64_t index) const { return data_[index]; }

private:
    static constexpr int kCacheLine = 64;
    static constexpr size_t kHugePage = 2 << 20;

    bool large() const { return bytes_ >= 2 * kHugePage; }
    std::align_val_t alignment() const { return std::align_val_t{large() ? kHugePage : kCacheLine}; }

    int64_t stride_;
    size_t bytes_;
    T* data_;
};

}  // namespace fedtd::FEDTD_TARGET

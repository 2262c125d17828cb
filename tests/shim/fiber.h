// A stack and a saved place on it. Switching between fibers takes no system call on x86-64 Linux.
#pragma once

#include <cstddef>

#if defined(__x86_64__) && defined(__ELF__)
#define SHIM_OWN_SWITCH
#else
#ifdef __APPLE__
#define _XOPEN_SOURCE 700
#endif
#include <ucontext.h>
#endif

namespace cuda_shim {

class Fiber {
public:
    // Until start() is called, the fiber stands for whatever thread switches away from it.
    Fiber() = default;
    Fiber(const Fiber&) = delete;
    ~Fiber();

    // The next switch to this fiber calls `entry`, which must not return.
    void start(void (*entry)());
    void switch_to(Fiber& next);

private:
    static void begin();
    void arrive(void* fake_stack);

    char* stack_ = nullptr;
    bool is_guarded_ = false;
    void (*entry_)() = nullptr;
    const void* bottom_ = nullptr;  // AddressSanitizer must be told the bounds of the stack at each switch
    size_t size_ = 0;
#ifdef SHIM_OWN_SWITCH
    void* saved_ = nullptr;
#else
    ucontext_t saved_;
#endif
};

}  // namespace cuda_shim

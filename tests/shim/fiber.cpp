#include "fiber.h"

#include <sys/mman.h>
#include <unistd.h>

#include <mutex>
#include <new>
#include <vector>

#ifdef __SANITIZE_ADDRESS__
#include <sanitizer/asan_interface.h>
#else
#define __sanitizer_start_switch_fiber(fake_stack, bottom, size) (void)(fake_stack)
#define __sanitizer_finish_switch_fiber(fake_stack, bottom, size) (void)(fake_stack)
#define __asan_unpoison_memory_region(address, size)
#endif

#ifdef SHIM_OWN_SWITCH
// Pushes the six registers that a callee must keep, stores the stack pointer, and pops the same from the other stack.
extern "C" void cuda_shim_switch(void** save, void* load);
asm(R"(
    .pushsection .text
    .globl cuda_shim_switch
    .hidden cuda_shim_switch
cuda_shim_switch:
    push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
    mov %rsp, (%rdi)
    mov %rsi, %rsp
    pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
    ret
    .popsection
)");
#endif

namespace cuda_shim {
namespace {

constexpr size_t kStackBytes = 128 << 10;

thread_local Fiber* leaving = nullptr;
thread_local Fiber* entering = nullptr;

// Stacks with a guard page are reused and never unmapped: mapping a thousand for each launch would take longer than
// most tests. Linux allows about 65,000 separate mappings, so the threads of a full device mostly go without a guard.
constexpr int kMostGuarded = 4096;
std::mutex spare_lock;
std::vector<char*> spare_stacks;
int guarded = 0;

char* map(size_t bytes) {
    void* memory = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (memory == MAP_FAILED) throw std::bad_alloc();
#ifdef MADV_NOHUGEPAGE
    madvise(memory, bytes, MADV_NOHUGEPAGE);  // only the top of a stack is ever touched
#endif
    return static_cast<char*>(memory);
}

// Null if there are no more.
char* take_guarded_stack() {
    const std::lock_guard<std::mutex> hold(spare_lock);
    if (!spare_stacks.empty()) {
        char* stack = spare_stacks.back();
        spare_stacks.pop_back();
        return stack;
    }
    if (guarded == kMostGuarded) return nullptr;
    ++guarded;
    const size_t guard = sysconf(_SC_PAGESIZE);
    char* memory = map(guard + kStackBytes);
    mprotect(memory, guard, PROT_NONE);
    return memory + guard;
}

}  // namespace

Fiber::~Fiber() {
    if (!stack_) return;
    if (!is_guarded_) {
        munmap(stack_, kStackBytes);
        return;
    }
    const std::lock_guard<std::mutex> hold(spare_lock);
    spare_stacks.push_back(stack_);
}

void Fiber::start(void (*entry)()) {
    if (!stack_) {
        stack_ = take_guarded_stack();
        is_guarded_ = stack_ != nullptr;
        if (!is_guarded_) stack_ = map(kStackBytes);
    }
    entry_ = entry;
    bottom_ = stack_;
    size_ = kStackBytes;
    __asan_unpoison_memory_region(stack_, kStackBytes);  // the last user's frames never unwound
#ifdef SHIM_OWN_SWITCH
    // Six registers, the address that the switch returns to, and a null caller that leaves the ABI's alignment.
    void** frame = reinterpret_cast<void**>(stack_ + kStackBytes) - 8;
    for (int slot = 0; slot < 8; ++slot) frame[slot] = nullptr;
    frame[6] = reinterpret_cast<void*>(begin);
    saved_ = frame;
#else
    getcontext(&saved_);
    saved_.uc_stack.ss_sp = stack_;
    saved_.uc_stack.ss_size = kStackBytes;
    makecontext(&saved_, begin, 0);
#endif
}

void Fiber::switch_to(Fiber& next) {
    if (&next == this) return;
    leaving = this;
    entering = &next;
    void* fake_stack = nullptr;
    __sanitizer_start_switch_fiber(&fake_stack, next.bottom_, next.size_);
#ifdef SHIM_OWN_SWITCH
    cuda_shim_switch(&saved_, next.saved_);
#else
    swapcontext(&saved_, &next.saved_);
#endif
    arrive(fake_stack);
}

void Fiber::begin() {
    entering->arrive(nullptr);
    entering->entry_();
}

void Fiber::arrive(void* fake_stack) {
    __sanitizer_finish_switch_fiber(fake_stack, &leaving->bottom_, &leaving->size_);
}

}  // namespace cuda_shim

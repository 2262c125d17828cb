// Which targets this build holds, and which of them this processor can run.
#include "bindings/binding.h"
#include "common/probe.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace fedtd {
namespace {

// Asks CPUID itself, because __builtin_cpu_supports needs a runtime library that clang-cl does not link.
Target best_instruction_set() {
#ifdef __x86_64__
    const auto has = [](unsigned word, unsigned bits) { return (word & bits) == bits; };
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !has(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_POPCNT)) {
        return Target::baseline;
    }
    // The operating system must also save the wide registers when it switches threads.
    constexpr unsigned kYmm = 0x06, kZmm = 0xe6;
    unsigned saved;
    __asm__ volatile("xgetbv" : "=a"(saved), "=d"(d) : "c"(0));
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !has(saved, kYmm) || !has(b, bit_AVX2 | bit_BMI | bit_BMI2)) {
        return Target::baseline;
    }
    const bool wide = has(saved, kZmm) && has(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL);
    return wide ? Target::avx512 : Target::avx2;
#else
    return Target::baseline;
#endif
}

// Name → number of each usable target, in the order of Target.
py::dict usable_targets() {
    const char* names[] = {"baseline", "avx2", "avx512", "cuda", "shim"};
    const auto built = FEDTD_KERNEL(probe);
    py::dict usable;
    for (int number = 0; number < static_cast<int>(built.size()); ++number) {
        const auto target = static_cast<Target>(number);
        if (built[number] && (target <= best_instruction_set() || target >= Target::cuda)) {
            usable[names[number]] = number;
        }
    }
    return usable;
}

}  // namespace

FEDTD_BINDINGS(module) {
    module.attr("targets") = usable_targets();
    module.def("probe", [](const Context& context, Span<const float> x, Span<float> out) {
        require(out.size == x.size, "probe: x and out differ in size");
        dispatch(FEDTD_KERNEL(probe), context, ProbeArgs{x, out});
    });
}

}  // namespace fedtd

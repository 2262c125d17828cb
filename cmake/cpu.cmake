# Every file of csrc/cpu, once for each instruction set. csrc/bindings/targets.cpp picks one at run time and must
# test for the same features as are switched on here.

set(flags_baseline "")
set(flags_avx2 -mavx2 -mfma -mbmi -mbmi2 -mpopcnt)
set(flags_avx512 ${flags_avx2} -mavx512f -mavx512dq -mavx512bw -mavx512vl -mprefer-vector-width=512)

include(CheckCXXSymbolExists)
check_cxx_symbol_exists(__x86_64__ cstddef FEDTD_X86)
set(instruction_sets baseline)
if(FEDTD_X86)
    list(APPEND instruction_sets avx2 avx512)
endif()

file(GLOB cpu_sources CONFIGURE_DEPENDS csrc/cpu/*.cpp)
foreach(name IN LISTS instruction_sets)
    if(NOT FEDTD_INSTRUCTION_SETS OR name IN_LIST FEDTD_INSTRUCTION_SETS)
        fedtd_add_target(${name} ${cpu_sources})
        target_link_libraries(kernels_${name} PRIVATE fedtd_flags)
        fedtd_add_flags(kernels_${name} ${flags_${name}} -ffp-contract=fast -fno-math-errno -fno-trapping-math)
    endif()
endforeach()

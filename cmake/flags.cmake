# Host compiler flags. Never -ffast-math: the kernels must see NaN and keep the order of their sums.

if(CMAKE_CXX_COMPILER_ID STREQUAL "MSVC")
    message(FATAL_ERROR "The kernels use GCC's vector extensions. On Windows, build with clang-cl.")
endif()

# Takes GCC's spelling of each flag, which clang-cl accepts after /clang:.
function(fedtd_add_flags target)
    if(MSVC)
        list(TRANSFORM ARGN PREPEND "/clang:")
    endif()
    target_compile_options(${target} PRIVATE ${ARGN})
endfunction()

add_library(fedtd_flags INTERFACE)
target_link_libraries(fedtd_flags INTERFACE OpenMP::OpenMP_CXX)
if(NOT MSVC)
    # -Wpsabi warns of vectors wider than the registers, which never cross a boundary between libraries here.
    target_compile_options(fedtd_flags INTERFACE -Wall -Wextra -Wno-psabi -Wno-unknown-pragmas)
endif()
if(FEDTD_SANITIZE)
    set(sanitizers -fsanitize=address,undefined -fno-sanitize-recover=all)
    target_compile_options(fedtd_flags INTERFACE ${sanitizers} -fno-omit-frame-pointer)
    target_link_options(fedtd_flags INTERFACE ${sanitizers})
    set(CMAKE_CXX_FLAGS_RELEASE "-O1 -g1")
endif()

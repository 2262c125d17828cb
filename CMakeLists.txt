cmake_minimum_required(VERSION 3.24)
project(fedtd_fast LANGUAGES CXX)

set(FEDTD_CUDA AUTO CACHE STRING "Build the CUDA kernels: ON, OFF, or AUTO (when nvcc is found)")
set(FEDTD_INSTRUCTION_SETS "" CACHE STRING "For a quicker build: native, or some of baseline;avx2;avx512. Empty: all")
option(FEDTD_SHIM "Also compile the CUDA sources for the CPU, against tests/shim. For tests only" OFF)
option(FEDTD_SANITIZE "Build with AddressSanitizer and UBSan" OFF)

if(NOT CMAKE_BUILD_TYPE)
    set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)
find_package(OpenMP REQUIRED COMPONENTS CXX)
include_directories(csrc)
include(cmake/flags.cmake)

# No link-time optimisation: it could move AVX-512 instructions into code that every processor runs.
file(GLOB binding_sources CONFIGURE_DEPENDS csrc/bindings/*.cpp)
pybind11_add_module(_native NO_EXTRAS ${binding_sources})
target_link_libraries(_native PRIVATE fedtd_flags)
# Nearly all of a binding's compile time goes to pybind11's own code, which one unit needs only once.
set_target_properties(_native PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
# Bindings do no arithmetic, and optimising pybind11 under the sanitizers takes longer than all the kernels.
fedtd_add_flags(_native $<IF:$<BOOL:${FEDTD_SANITIZE}>,-O0,-O1>)

# Compiles the sources into namespace fedtd::<name> and adds them to the extension. The linker keeps the first copy
# of an inline function that it meets, so targets must be added from the least demanding to the most.
function(fedtd_add_target name)
    string(TOUPPER ${name} upper)
    add_library(kernels_${name} OBJECT ${ARGN})
    target_compile_definitions(kernels_${name} PRIVATE FEDTD_TARGET=${name})
    target_compile_definitions(_native PRIVATE FEDTD_HAS_${upper})
    target_link_libraries(_native PRIVATE kernels_${name})
endfunction()

include(cmake/cuda.cmake)
include(cmake/cpu.cmake)

# Two OpenMP runtimes in one process abort it on macOS, so point the extension at torch's copy.
if(APPLE)
    target_link_options(_native PRIVATE LINKER:-rpath,@loader_path/../torch/lib LINKER:-headerpad_max_install_names)
    set_target_properties(_native PROPERTIES BUILD_RPATH ${Python_SITEARCH}/torch/lib)
    add_custom_command(TARGET _native POST_BUILD
        COMMAND install_name_tool -change ${OpenMP_libomp_LIBRARY} @rpath/libomp.dylib $<TARGET_FILE:_native>)
endif()

install(TARGETS _native LIBRARY DESTINATION fedtd_fast)

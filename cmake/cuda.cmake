# Every file of csrc/cuda: through nvcc for a GPU, and through the host compiler for the tests' shim.

file(GLOB cuda_sources CONFIGURE_DEPENDS csrc/cuda/*.cu)

if(FEDTD_CUDA STREQUAL "AUTO")
    include(CheckLanguage)
    check_language(CUDA)
    set(FEDTD_CUDA OFF)
    if(CMAKE_CUDA_COMPILER)
        execute_process(COMMAND ${CMAKE_CUDA_COMPILER} --version OUTPUT_VARIABLE nvcc_banner)
        if(nvcc_banner MATCHES "release ([0-9]+)" AND CMAKE_MATCH_1 GREATER_EQUAL 12)
            set(FEDTD_CUDA ON)
        else()
            message(WARNING "${CMAKE_CUDA_COMPILER} is older than CUDA 12: building for the CPU only.")
        endif()
    endif()
endif()

if(FEDTD_CUDA)
    # Machine code for Ampere, Ada and Hopper, and PTX that the driver compiles for later GPUs.
    if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
        set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
    endif()
    # The static runtime loads the driver at its first call, so the extension imports where there is none.
    set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
    set(CMAKE_CUDA_STANDARD 17)
    set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
    enable_language(CUDA)
    fedtd_add_target(cuda ${cuda_sources})
    # A call to a host function from device code is only a warning by default, and undefined at run time.
    target_compile_options(kernels_cuda PRIVATE --expt-relaxed-constexpr --Werror=cross-execution-space-call)
    # The trainer flushes subnormals as on the CPU, and takes the hardware's division and root, which are good to 2 ulp.
    set_source_files_properties(csrc/cuda/train.cu csrc/cuda/predict.cu
        PROPERTIES COMPILE_OPTIONS "--ftz=true;--prec-div=false;--prec-sqrt=false")
endif()

if(FEDTD_SHIM)
    # A file has one language in CMake, so the shim compiles a C++ file that includes each CUDA source.
    file(GLOB shim_sources CONFIGURE_DEPENDS tests/shim/*.cpp)
    foreach(source IN LISTS cuda_sources)
        cmake_path(GET source STEM stem)
        file(CONFIGURE OUTPUT shim/${stem}.cpp CONTENT "#include \"${source}\"\n")
        list(APPEND shim_sources ${CMAKE_CURRENT_BINARY_DIR}/shim/${stem}.cpp)
    endforeach()
    fedtd_add_target(shim ${shim_sources})
    target_compile_definitions(kernels_shim PRIVATE FEDTD_SHIM)
    target_include_directories(kernels_shim PRIVATE tests/shim)
    target_link_libraries(kernels_shim PRIVATE fedtd_flags)
    fedtd_add_flags(kernels_shim -O1 -fno-strict-aliasing)
endif()

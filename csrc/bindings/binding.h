// All that a file of bindings needs:
//
//     FEDTD_BINDINGS(module) {
//         module.def("scale", [](const Context& context, Span<const float> x, float factor, Span<float> out) {
//             require(out.size == x.size, "scale: x and out differ in size");
//             dispatch(FEDTD_KERNEL(scale), context, ScaleArgs{x, factor, out});
//         });
//     }
#pragma once

#include <pybind11/pybind11.h>

#include <array>
#include <stdexcept>

#include "bindings/span.h"
#include "common/kernel.h"

namespace fedtd {

namespace py = pybind11;

// One version of a kernel for each Target, in that order; null where the build has none.
template <class Args>
using Kernel = std::array<void (*)(const Context&, const Args&), 5>;

template <class Args>
Kernel<Args> kernel_like(void (*)(const Context&, const Args&));

template <class Args>
void dispatch(const Kernel<Args>& kernel, const Context& context, const Args& args) {
    const auto run = kernel[static_cast<int>(context.target)];
    if (!run) throw std::runtime_error("this build has no version of the kernel for that device");
    const py::gil_scoped_release release;
    run(context, args);
}

// Raises ValueError. For the sizes on which a kernel's indexing depends; Python checks what users pass.
inline void require(bool condition, const char* message) {
    if (!condition) throw std::invalid_argument(message);
}

// For kernels with too many arguments to pass by position: read(fields, "rate", args.rate).
template <class T>
void read(const py::dict& fields, const char* name, T& field) {
    try {
        field = fields[name].template cast<T>();
    } catch (const py::builtin_exception& error) {
        throw py::type_error(std::string(name) + ": " + error.what());
    }
}

bool register_bindings(void (*bind)(py::module_&));

}  // namespace fedtd

// Inside namespace fedtd. All files of bindings are compiled as one, so each use gets names of its own.
#define FEDTD_BINDINGS(module) FEDTD_NUMBERED_BINDINGS(__COUNTER__, module)
#define FEDTD_NUMBERED_BINDINGS(number, module) FEDTD_NAMED_BINDINGS(PYBIND11_CONCAT(bind_, number), module)
#define FEDTD_NAMED_BINDINGS(name, module)                                                           \
    static void name(pybind11::module_&);                                                            \
    [[maybe_unused]] static const bool PYBIND11_CONCAT(name, _registered) = register_bindings(name); \
    static void name(pybind11::module_& module)

#define FEDTD_KERNEL(name)                                                                             \
    (decltype(kernel_like(baseline::name)){FEDTD_BASELINE(name), FEDTD_AVX2(name), FEDTD_AVX512(name), \
                                           FEDTD_CUDA(name), FEDTD_SHIMMED(name)})

// For a kernel that has no file in csrc/cuda.
#define FEDTD_CPU_KERNEL(name) \
    (decltype(kernel_like(baseline::name)){FEDTD_BASELINE(name), FEDTD_AVX2(name), FEDTD_AVX512(name)})

#ifdef FEDTD_HAS_BASELINE
#define FEDTD_BASELINE(name) baseline::name
#else
#define FEDTD_BASELINE(name) nullptr
#endif
#ifdef FEDTD_HAS_AVX2
#define FEDTD_AVX2(name) avx2::name
#else
#define FEDTD_AVX2(name) nullptr
#endif
#ifdef FEDTD_HAS_AVX512
#define FEDTD_AVX512(name) avx512::name
#else
#define FEDTD_AVX512(name) nullptr
#endif
#ifdef FEDTD_HAS_CUDA
#define FEDTD_CUDA(name) cuda::name
#else
#define FEDTD_CUDA(name) nullptr
#endif
#ifdef FEDTD_HAS_SHIM
#define FEDTD_SHIMMED(name) shim::name
#else
#define FEDTD_SHIMMED(name) nullptr
#endif

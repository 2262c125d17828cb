// Reads a DLPack capsule as a Span, without a copy. None is an empty Span. The capsule is borrowed, not consumed: it
// keeps its tensor alive for the length of the call.
#pragma once

#include <pybind11/pybind11.h>

#include <string>
#include <type_traits>

#include "common/kernel.h"

namespace fedtd::dlpack {

// The head of a DLManagedTensor, whose layout DLPack's ABI fixes.
struct Tensor {
    void* data;
    int32_t device_type;
    int32_t device_id;
    int32_t ndim;
    uint8_t type_code;
    uint8_t type_bits;
    uint16_t type_lanes;
    const int64_t* shape;
    const int64_t* strides;  // in elements; null means row-major
    uint64_t byte_offset;
};

enum DeviceType : int32_t { kCpu = 1, kCuda = 2, kPinned = 3, kManaged = 13 };
enum TypeCode : uint8_t { kInt = 0, kUnsigned = 1, kFloat = 2, kBool = 6 };

template <class T>
constexpr TypeCode type_code = std::is_same_v<T, bool>       ? kBool
                               : std::is_floating_point_v<T> ? kFloat
                               : std::is_signed_v<T>         ? kInt
                                                             : kUnsigned;

// Throws unless the capsule holds a contiguous, aligned array of that type on a device that kernels can read.
Span<char> view(pybind11::handle capsule, TypeCode code, int element_bytes);

}  // namespace fedtd::dlpack

namespace pybind11::detail {

template <class T>
struct type_caster<fedtd::Span<T>> {
    PYBIND11_TYPE_CASTER(fedtd::Span<T>, const_name("Tensor"));

    bool load(handle source, bool) {
        if (source.is_none()) return true;
        if (!PyCapsule_IsValid(source.ptr(), "dltensor")) return false;
        const auto bytes = fedtd::dlpack::view(source, fedtd::dlpack::type_code<std::remove_const_t<T>>, sizeof(T));
        value = {reinterpret_cast<T*>(bytes.data), bytes.size / static_cast<int64_t>(sizeof(T))};
        return true;
    }
};

}  // namespace pybind11::detail

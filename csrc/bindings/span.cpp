#include "bindings/span.h"

namespace fedtd::dlpack {
namespace {

std::string type_name(int code, int bits) {
    if (code == kBool) return "bool";
    const char* kind = code == kInt ? "int" : code == kUnsigned ? "uint" : code == kFloat ? "float" : "other";
    return kind + std::to_string(bits);
}

}  // namespace

Span<char> view(pybind11::handle capsule, TypeCode code, int element_bytes) {
    const auto& tensor = *static_cast<const Tensor*>(PyCapsule_GetPointer(capsule.ptr(), "dltensor"));
    if (tensor.type_code != code || tensor.type_bits != 8 * element_bytes || tensor.type_lanes != 1) {
        throw pybind11::type_error("the kernel needs an array of " + type_name(code, 8 * element_bytes) + ", not " +
                                   type_name(tensor.type_code, tensor.type_bits));
    }
    const int32_t device = tensor.device_type;
    if (device != kCpu && device != kCuda && device != kPinned && device != kManaged) {
        throw pybind11::value_error("the kernel needs an array on the CPU or a CUDA device");
    }
    int64_t size = 1;
    bool contiguous = true;
    for (int axis = tensor.ndim - 1; axis >= 0; --axis) {
        contiguous &= !tensor.strides || tensor.shape[axis] == 1 || tensor.strides[axis] == size;
        size *= tensor.shape[axis];
    }
    if (size == 0) return {};
    char* data = static_cast<char*>(tensor.data) + tensor.byte_offset;
    if (!contiguous || reinterpret_cast<uintptr_t>(data) % element_bytes != 0) {
        throw pybind11::value_error("the kernel needs a contiguous, aligned array");
    }
    return {data, size * element_bytes};
}

}  // namespace fedtd::dlpack

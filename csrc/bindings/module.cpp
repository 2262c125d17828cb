// The extension's entry point. Each other file here registers its own functions.
#include <vector>

#include "bindings/binding.h"

namespace fedtd {
namespace {

std::vector<void (*)(py::module_&)>& binders() {
    static std::vector<void (*)(py::module_&)> all;
    return all;
}

}  // namespace

bool register_bindings(void (*bind)(py::module_&)) {
    binders().push_back(bind);
    return true;
}

}  // namespace fedtd

PYBIND11_MODULE(_native, module) {
    using namespace fedtd;
    py::class_<Context>(module, "Context").def(py::init([](int target, int threads, int device, uintptr_t stream) {
        require(target >= 0 && target <= static_cast<int>(Target::shim), "no such target");
        require(threads >= 1, "a kernel needs at least one thread");
        return Context{static_cast<Target>(target), threads, device, stream};
    }));
    for (const auto bind : binders()) bind(module);
}

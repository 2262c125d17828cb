"""A second torch device whose memory is really the CPU's, to test the Python around the CUDA kernels without a GPU.

Like CUDA it refuses to mix its tensors with the CPU's or to hand them to NumPy. Kernels on it go through the shim.
Registering a device changes torch for the whole process, so it is only done under `pytest --mock-gpu`.
"""

from collections import Counter
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from fedtd_fast import seeds
from fedtd_fast.ops import _extension, devices
from fedtd_fast.training.samples import local_training, network
from tests.shim.real_gpu import callers

aten = torch.ops.aten
# CUDA takes their second argument, the indices, from the CPU too.
INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
# CUDA has them for floating point only.
PRODUCTS = {aten.mm, aten.bmm, aten.mv, aten.dot, aten.addmm}
# On CUDA the host reads a value, or the size of the result, before it goes on.
READ_BY_HOST = {aten._local_scalar_dense, aten.equal, aten.allclose, aten.nonzero, aten.masked_select, aten.bincount}
READ_BY_HOST |= {aten._unique2, aten.unique_consecutive, aten.unique_dim, aten.isin, aten._linalg_check_errors}

work = Counter()
"""How often each torch operation and each kernel has run on the device."""

_waits = None  # within `counting_waits`
_mock_generators = {}  # by address, which is all that survives a trip through torch's dispatcher


class MockTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        strided = {"strides": inner.stride(), "storage_offset": inner.storage_offset()} if _is_dense(inner) else {}
        self = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype, device="mock:0", **strided)
        self.inner = inner
        return self

    @classmethod
    def __torch_dispatch__(cls, operation, types, args=(), kwargs=None):
        return _run(operation, args, kwargs or {})

    def __repr__(self):
        return f"mock {self.inner!r}"

    @property
    def data(self):
        return self.detach()

    @data.setter
    def data(self, tensor):
        torch.Tensor.data.__set__(self, tensor)
        self.inner = tensor.inner

    def tolist(self):
        return self.cpu().tolist()

    def numpy(self, *, force=False):
        if not force:
            raise TypeError("can't convert a GPU tensor to numpy: use Tensor.cpu() first")
        return self.detach().cpu().numpy()


class _Factories(TorchDispatchMode):
    """Catches the operations that name the device but take no tensor on it."""

    @classmethod
    def _should_skip_dynamo(cls):
        return False  # spares seconds of imports

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        return _run(operation, args, kwargs) if _is_mock(kwargs.get("device")) else operation(*args, **kwargs)


def _is_mock(device):
    return device is not None and device.type == "mock"


def _torch_rng(seed, purpose, *counters, device="cpu"):
    generator = torch.Generator().manual_seed(seeds.key(seed, purpose, *counters))
    if _is_mock(torch.device(device)):
        _mock_generators[generator._cdata] = generator
    return generator


def _is_dense(tensor):
    return tensor.layout == torch.strided


def _run(operation, args, kwargs):
    kind = operation.overloadpacket
    work[kind.__name__] += 1
    _refuse_what_cuda_does(kind, args, kwargs)
    destination = kwargs.get("device") or (args[0].device if kind is aten.copy_ else torch.device("mock"))
    if _waits is not None and _makes_the_host_wait(kind, args, kwargs, destination):
        _waits.append(f"{callers()} > {kind.__name__}")
    inner_args, inner_kwargs = tree_map_only(MockTensor, lambda tensor: tensor.inner, (args, kwargs))
    out = operation(*inner_args, **inner_kwargs | ({"device": torch.device("cpu")} if kwargs.get("device") else {}))
    if not _is_mock(destination):
        return out
    out = tree_map_only(torch.Tensor, MockTensor, out)
    return return_and_correct_aliasing(operation, args, kwargs, out)


def _refuse_what_cuda_does(kind, args, kwargs):
    operands = tree_leaves(((args[0], args[2:]) if kind in INDEXING else args, kwargs))
    on_cpu = [tensor for tensor in operands if isinstance(tensor, torch.Tensor) and not isinstance(tensor, MockTensor)]
    if kind is not aten.copy_ and not kwargs.get("device") and any(tensor.dim() for tensor in on_cpu):
        raise RuntimeError(f"{kind} expected all tensors to be on the same device")
    if any(isinstance(operand, torch.Generator) and operand._cdata not in _mock_generators for operand in operands):
        raise RuntimeError(f"{kind} was given the CPU's generator")
    if kind in PRODUCTS and not args[0].is_floating_point():
        raise RuntimeError(f"{kind} is not implemented for integers on CUDA")


def _makes_the_host_wait(kind, args, kwargs, destination):
    if kind in (aten._to_copy, aten.copy_):
        source = args[1] if kind is aten.copy_ else args[0]
        if _is_mock(source.device):
            return not _is_mock(destination)
        is_queued = kwargs.get("non_blocking") or args[2:] == (True,)
        return not is_queued and (kind is aten._to_copy or source.dim() > 0)
    if kind in INDEXING:
        operands = [operand for operand in (*args[1], *args[2:3]) if isinstance(operand, torch.Tensor)]
        masks = [index for index in args[1] if index is not None and index.dtype == torch.bool]
        return bool(masks) or not all(_is_mock(operand.device) for operand in operands)
    if kind is aten.repeat_interleave:
        return kwargs.get("output_size") is None
    return kind in READ_BY_HOST or (kind is aten.segment_reduce and not kwargs.get("unsafe"))


@contextmanager
def counting_waits():
    """Yields a list, to which it adds each place where the host would have waited for a real GPU."""
    global _waits
    _waits = []
    try:
        yield _waits
    finally:
        _waits = None


def install():
    """From now on `cuda` and `auto` choose the mock device."""
    _setup_privateuseone_for_python_backend("mock")
    torch._C._set_only_lift_cpu_tensors(True)  # torch.tensor(..., device=) then copies in a way that modes can see
    torch.autograd.set_multithreading_enabled(False)
    _Factories().__enter__()

    seeds.torch_rng = _torch_rng
    devices.cuda_obstacle = lambda index=None: None
    devices._cuda_device = lambda index: torch.device("mock:0")
    torch.cuda.get_device_name = lambda device: "a mock GPU"
    for by_device in (local_training.GROUP_BYTES, network.VALUES_PER_PASS):
        by_device["mock"] = by_device["cuda"]
    export, context = _extension.export, _extension._context

    def mock_context(name, device):
        if not _is_mock(device):
            return context(name, device)
        work[f"kernel {name}"] += 1
        with _extension.use_cpu_target("shim"):
            return context(name, torch.device("cpu"))

    _extension._context = mock_context
    _extension.export = lambda value: export(value.inner if isinstance(value, MockTensor) else value)

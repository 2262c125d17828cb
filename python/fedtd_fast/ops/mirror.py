"""Copies between the host and a GPU that leave the host free to queue more work. On the CPU they copy nothing.

`.cpu()`, `.item()`, `if tensor:` and even a plain `.to(gpu)` all wait until the GPU has finished what it was given.
"""

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

# For a tensor on a GPU: its version, and the values that it had then.
_host_copies = WeakTensorKeyDictionary()


def mirrored(values: Tensor, device: torch.device) -> Tensor:
    """Queues a copy of host values, which `on_host` will then return. Neither may be changed afterwards."""
    if not values.is_cpu or device.type == "cpu":
        return values.to(device)
    # CUDA has read memory that is not pinned by the time the call returns.
    copy = values.to(device, non_blocking=True)
    _host_copies[copy] = version_of(copy), values
    return copy


def on_host(tensor: Tensor) -> Tensor:
    """The values, not to be changed, of a tensor that no kernel of ours writes to again.

    It waits once for each tensor, and never for one that `mirrored` made, or a slice of it.
    """
    if tensor.is_cpu:
        return tensor
    if (known := _known(tensor)) is not None:
        return known
    base = tensor._base
    if base is not None and (whole := _known(base)) is not None and _lies_alike(whole, base, tensor):
        offset = whole.storage_offset() + tensor.storage_offset() - base.storage_offset()
        return whole.as_strided(tensor.shape, tensor.stride(), offset)
    values = tensor.cpu()
    _host_copies[tensor] = version_of(tensor), values
    return values


def taken(values: Tensor, indices: Tensor) -> Tensor:
    """`values[indices]`, worked out on the host, so that `on_host` knows it too."""
    return mirrored(on_host(values)[on_host(indices)], values.device)


def positions(flags: Tensor, device: torch.device) -> Tensor:
    """Where the host's flags are set. Indexing with flags on a GPU would wait for it to count them."""
    return mirrored(flags.nonzero().flatten(), device)


def all_on_host(*tensors: Tensor) -> list[Tensor]:
    """Their present values, for the price of one wait."""
    if len(tensors) < 2 or all(tensor.is_cpu for tensor in tensors):
        return [tensor.cpu() for tensor in tensors]
    # Widest type first, so that each part starts at a multiple of its own size.
    order = sorted((i for i, tensor in enumerate(tensors) if not tensor.is_cpu), key=lambda i: -tensors[i].itemsize)
    packed = torch.cat([tensors[i].flatten().contiguous().view(torch.uint8) for i in order]).cpu()
    parts = dict(zip(order, packed.split([tensors[i].nbytes for i in order]), strict=True))
    return [parts[i].view(t.dtype).view(t.shape) if i in parts else t for i, t in enumerate(tensors)]


def version_of(tensor: Tensor) -> int:
    """It rises when torch changes the tensor. One made under `torch.inference_mode` keeps no count."""
    return 0 if tensor.is_inference() else tensor._version


def _known(tensor: Tensor) -> Tensor | None:
    version, values = _host_copies.get(tensor, (None, None))
    return values if version == version_of(tensor) else None


def _lies_alike(whole: Tensor, base: Tensor, view: Tensor) -> bool:
    return whole.stride() == base.stride() and view.dtype == base.dtype

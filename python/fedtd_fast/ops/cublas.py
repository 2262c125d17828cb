"""Dense products on a GPU. They go to cuBLAS through torch, and keep at least the precision of float32."""

import torch
from torch import Tensor

from fedtd_fast import memory

# cuBLAS adds a long product in float32 from end to end, so it gets runs of this depth, which are then added.
_RUN = 512


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """Of float32 factors, whatever torch's TF32 and autocast settings are."""
    with torch.autocast("cpu" if a.is_cpu else "cuda", enabled=False):
        # Switching TF32 off for a moment would change it for the program's other threads too.
        return (a.double() @ b.double()).float() if _allows_tf32() else a @ b


def inner_products(x: Tensor, scale: Tensor, rows: slice, dtype: torch.dtype) -> Tensor:
    """What the `gram` kernel computes on the CPU: a run of the rows of x times all of them, each times its scale."""
    count, depth = x.shape
    pairs = len(x[rows]) * count
    if depth <= _RUN:
        scaled = x * scale[:, None]
        total = matmul(scaled[rows], scaled.T).to(dtype)
    else:
        total = x.new_zeros(pairs // count, count, dtype=dtype)
        for runs in memory.blocks(-(-depth // _RUN), 4 * max(pairs, count * _RUN)):
            scaled = x[:, runs.start * _RUN : runs.stop * _RUN] * scale[:, None]
            if missing := -scaled.shape[1] % _RUN:
                scaled = torch.nn.functional.pad(scaled, (0, missing))
            by_run = scaled.view(count, -1, _RUN).transpose(0, 1)
            products = matmul(by_run[:, rows], by_run.mT)
            total += products.sum(0) if len(products) > 1 else products[0]
    # A library may round the two halves differently.
    return torch.minimum(total, total.T) if len(total) == count else total


def _allows_tf32() -> bool:
    settings = torch.backends.cuda.matmul
    # From torch 2.9, reading the old flag is an error once the new one has been set.
    return settings.fp32_precision == "tf32" if hasattr(settings, "fp32_precision") else settings.allow_tf32

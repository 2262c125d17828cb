"""A jury of linear classifiers, each fitted by other clients. Its score of a class is the median of theirs.

So whatever a minority of jurors is, the score lies between two honest jurors' scores.
Jurors are J x classes x features.
"""

import base64
import functools

import safetensors.torch
import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import Features

# A jury is saved in the header of the model's file, which safetensors limits to 100 MB.
MOST_WEIGHTS = 2**24


def shortfalls(jurors: Tensor, features: Features) -> Tensor:
    """Nodes x classes: by how much the best other class's score exceeds each class's own."""
    count, classes, width = jurors.shape
    if width != features.width:
        raise InputError(f"the guard's jury reads {width:,} features, but the graph has {features.width:,}.")
    weights = jurors.flatten(0, 1).T.contiguous().to(features.values)
    nodes = torch.arange(features.num_nodes, device=features.offsets.device)
    parts = [weights.new_empty(0, classes)]
    for block in memory.blocks(len(nodes), 16 * count * classes):
        rows = features.take(nodes[block]).with_length(1)
        scores = rows.times(weights).unflatten(1, (count, classes)).mT.sort().values
        # A pattern added to a row shrinks the row's own entries, and the sum of their sizes gives that back.
        parts.append((scores[..., (count - 1) // 2] + scores[..., count // 2]) / 2 * _sizes(rows))
    scores = torch.cat(parts)
    best, leader = scores.max(1, keepdim=True)
    second = scores.scatter(1, leader, -torch.inf).amax(1, keepdim=True)
    return (best - scores).scatter(1, leader, second - best)


def packed(jurors: Tensor) -> str:
    """As text, in the precision of bfloat16."""
    return base64.b64encode(safetensors.torch.save({"jurors": jurors.cpu().bfloat16().contiguous()})).decode()


@functools.lru_cache(maxsize=2)
def unpacked(text: str) -> Tensor:
    try:
        jurors = safetensors.torch.load(base64.b64decode(text, validate=True))["jurors"].float()
    except (ValueError, KeyError, safetensors.SafetensorError) as error:
        raise InputError(f"the guard's jury is damaged: {error}") from None
    if jurors.dim() != 3 or not jurors.numel() or not jurors.isfinite().all():
        raise InputError("the guard's jury is damaged: it needs finite weights for each juror, class and feature.")
    return jurors


def _sizes(rows: Features) -> Tensor:
    sizes = Features(rows.offsets, rows.columns, rows.values.abs(), rows.dense_nodes, rows.dense.abs())
    return sizes.times(rows.values.new_ones(rows.width, 1))

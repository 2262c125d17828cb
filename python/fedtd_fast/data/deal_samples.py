"""From a whole set of images or rows to its clients' normalised tensors."""

import functools
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.config import Config
from fedtd_fast.data.client_samples import ClientSamples, SampleFederation, no_edge_cases
from fedtd_fast.data.partitions.base import Partition
from fedtd_fast.data.sources import Samples, SampleSource, numbered


def deal_samples(samples: Samples, source: SampleSource, partition: Partition, config: Config) -> SampleFederation:
    notes = [*samples.notes, *samples.dropped]
    rows = _subset(len(samples.train.labels), source.train_size, "training", notes)
    test = samples.test.take(_subset(len(samples.test.labels), source.test_size, "test", notes))
    train = samples.train
    groups = None if train.groups is None else train.groups[rows]
    sample_bytes = 32 + 5 * train.inputs[0].size
    labels, names = train.labels[rows], samples.group_names
    deal = partition.deal(
        labels, config.clients, config.seed, item_bytes=sample_bytes, groups=groups, group_names=names
    )
    index = rows[deal.items]

    shape = (-1, 1, 1) if source.kind == "image" else (-1,)
    mean, std = (torch.tensor(part, dtype=torch.float32).view(shape) for part in (samples.mean, samples.std))

    normalized = functools.partial(_normalized, mean=mean, std=std)
    clients = ClientSamples(
        inputs=normalized(train.inputs[index]),
        labels=torch.from_numpy(train.labels[index].astype(np.int64)),
        ptr=torch.from_numpy(deal.ptr),
        index=torch.from_numpy(index),
        noise=torch.from_numpy(partition.noise_levels(config.clients)).float(),
        mean=mean,
        std=std,
        columns=samples.columns,
    )
    return SampleFederation(
        source.kind,
        clients,
        normalized(test.inputs),
        torch.from_numpy(test.labels.astype(np.int64)),
        samples.classes,
        augment=samples.augment,
        edge_cases=_lazily(samples.edge_cases, normalized),
        fingerprint=samples.fingerprint(),
        notes=(*notes, *deal.notes),
        class_names=samples.class_names or numbered(samples.classes),
        feature_names=samples.columns,
        client_names=deal.client_names,
    )


def _normalized(stored: np.ndarray, mean: Tensor, std: Tensor) -> Tensor:
    raw = torch.from_numpy(stored.astype(np.float32, order="C"))
    return (raw.div_(255) if stored.dtype == np.uint8 else raw).sub_(mean).div_(std)


def _lazily(
    read: Callable[[], tuple[np.ndarray, np.ndarray]] | None, normalized: Callable[[np.ndarray], Tensor]
) -> Callable[[], tuple[Tensor, Tensor]]:
    if read is None:
        return no_edge_cases

    @functools.cache
    def edge_cases() -> tuple[Tensor, Tensor]:
        train, test = read()
        return normalized(train), normalized(test)

    return edge_cases


def _subset(total: int, limit: int | None, name: str, notes: list[str]) -> np.ndarray:
    """The same rows whatever the run's seed, and a smaller subset lies within a larger one."""
    if limit is None or limit >= total:
        return np.arange(total)
    notes.append(f"A subset was used: {limit:,} of {total:,} {name} samples, drawn at random.")
    return np.sort(seeds.numpy_rng(0, f"{name} subset").permutation(total)[:limit])

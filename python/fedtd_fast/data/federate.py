"""From a config to a federation: find the reader, check the settings, read, and deal."""

import os
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any

import torch

from fedtd_fast import memory, settings
from fedtd_fast.config import Config
from fedtd_fast.data import DATASETS, FORMATS, PARTITIONS
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.data.client_samples import SampleFederation
from fedtd_fast.data.deal_graph import deal_graph
from fedtd_fast.data.deal_samples import deal_samples
from fedtd_fast.data.sources import Graph, GraphSource, Samples, SampleSource
from fedtd_fast.errors import InputError


def federate(config: Config) -> GraphFederation | SampleFederation:
    """The dataset dealt to the clients, on the CPU."""
    return read_and_deal(config)[1]


def read_and_deal(config: Config) -> tuple[Graph | Samples, GraphFederation | SampleFederation]:
    source = source_of(config)
    partition = settings.build(PARTITIONS.load(config.partition), config.section("partition"), "partition")
    if source.kind not in partition.kinds:
        fitting = ", ".join(name for name in PARTITIONS.names() if source.kind in PARTITIONS.load(name).kinds)
        raise InputError(
            f"the partition {config.partition!r} does not work on {source.kind} data. These do: {fitting}."
        )
    with _all_free_memory():
        whole = source.read(config)
        federation = (deal_graph if source.kind == "graph" else deal_samples)(whole, source, partition, config)
    resolved = settings.values_of(source, "data") | settings.values_of(partition, "partition")
    return whole, replace(federation, settings=resolved)


def read_graph(config: Config) -> Graph:
    """The whole graph as its files give it, before any preparation. It need have no labels."""
    source = source_of(config)
    if source.kind != "graph":
        raise InputError(f"a graph is needed, but {config.dataset} holds {source.kind} data.")
    source.needs_labels = False
    with _all_free_memory():
        return source.read(config)


def source_of(config: Config) -> Any:
    """The dataset's reader, with its settings."""
    reader = reader_of(config.dataset)
    defaults = reader.paper if config.protocol == "paper" else {}
    return settings.build(reader, defaults | config.section("data"), "data")


def _all_free_memory() -> AbstractContextManager[None]:
    """A small budget is meant for updates and workspace. The data need only fit the machine."""
    return memory.limited_to(max(memory.budget(), memory.default_budget(torch.device("cpu"))))


def reader_of(dataset: Any) -> type[GraphSource] | type[SampleSource]:
    """The reader for a name or a path. Its `kind` says what the data are, and its fields are the `data.*` settings."""
    if not isinstance(dataset, str | os.PathLike):
        raise InputError(f"dataset must be a name or a path, but got a {type(dataset).__name__}.")
    text = os.fspath(dataset)
    suffix = os.path.splitext(text)[1].lower()
    if suffix in FORMATS:
        return FORMATS.load(suffix)
    if suffix or os.path.dirname(text):
        raise InputError(f"cannot read {text}: a dataset given as a path must end in {', '.join(FORMATS.names())}.")
    spelled = {name.replace("-", ""): name for name in DATASETS.names()}
    return DATASETS.load(spelled.get(text.strip().lower().replace("-", "").replace("_", ""), text))

"""From a config to a federation: find the reader, check the settings, read, and deal."""

import os
from collections.abc import Mapping
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from fedtd_fast import memory, settings
from fedtd_fast.config import Config, Kind, flat_options
from fedtd_fast.data import PARTITIONS
from fedtd_fast.data.client_graphs import GraphFederation
from fedtd_fast.data.client_samples import SampleFederation
from fedtd_fast.data.deal_graph import deal_graph, largest_component
from fedtd_fast.data.deal_links import LINK_DEFAULTS, deal_links
from fedtd_fast.data.deal_samples import deal_samples
from fedtd_fast.data.graph_sets import deal_graph_set
from fedtd_fast.data.sources import Graph, GraphSource, Samples, SampleSource
from fedtd_fast.errors import InputError, unknown_name
from fedtd_fast.importers import DATASETS, FORMATS
from fedtd_fast.importers.last_read import read_once
from fedtd_fast.importers.named import locations

DEALERS = {"graph": deal_graph, "whole-graph": deal_graph_set, "links": deal_links}


def federate(config: Config, whole: Graph | Samples | None = None) -> GraphFederation | SampleFederation:
    """The dataset dealt to the clients, on the CPU. `whole` spares reading it again."""
    source = source_of(config)
    partition = config.build(PARTITIONS.load(config.partition), "partition")
    if source.kind not in partition.kinds:
        fitting = ", ".join(name for name in PARTITIONS.names() if source.kind in PARTITIONS.load(name).kinds)
        raise InputError(
            f"the partition {config.partition!r} does not work on {source.kind} data. These do: {fitting}."
        )
    with _all_free_memory():
        deal: Any = DEALERS.get(kind_of(config), deal_samples)
        dealing = config if partition.seed is None else replace(config, seed=partition.seed)
        federation = deal(whole or read_once(source, config, _read), source, partition, dealing)
    resolved = settings.values_of(source, "data") | settings.values_of(partition, "partition")
    notes = federation.notes
    if not source.own and isinstance(name := config.dataset, str) and os.path.isdir(name):
        notes += (f"{name} is the built-in dataset. For the folder of that name here, write ./{name}.",)
    return replace(federation, settings=resolved, notes=notes)


def read_whole(config: Config) -> Graph | Samples:
    with _all_free_memory():
        return _read(source_of(config), config)


def read_graph(config: Config) -> Graph:
    """The whole graph as its files give it, before any preparation. It need have no labels."""
    source = source_of(config)
    if not isinstance(source, GraphSource):
        raise InputError(f"a graph is needed, but {config.dataset} holds {source.kind} data.")
    source.needs_labels = source.for_training = False
    with _all_free_memory():
        return _read(source, config)


def source_of(config: Config) -> Any:
    """The dataset's reader, with its settings."""
    reader = reader_of(config.dataset)
    if kind_of(config) != "links":
        return config.build(reader, "data", reader.paper if config.protocol == "paper" else {})
    source: Any = config.build(reader, "data", LINK_DEFAULTS)
    source.needs_labels = False
    return source


def kind_of(config: Config) -> Kind:
    """What a run labels. That is the kind of its data, unless it predicts links."""
    kind = reader_of(config.dataset).kind
    if config.task == "links" and kind != "graph":
        raise InputError(f"--task links needs the nodes and edges of one graph, but these are {kind} data.")
    return "links" if config.task == "links" else kind


def _read(source: Any, config: Config) -> Any:
    if not source.own:
        with locations.being_read():
            return source.read(config)
    from fedtd_fast.importers import folders

    whole, beside = source.read(config), folders.unused_in_archive(config.dataset)
    return replace(whole, dropped=(*whole.dropped, *beside)) if beside else whole


def _all_free_memory() -> AbstractContextManager[None]:
    """A small budget is meant for updates and workspace. The data need only fit the machine."""
    return memory.limited_to(max(memory.budget(), memory.default_budget(torch.device("cpu"))))


def reader_of(dataset: Any) -> type[GraphSource] | type[SampleSource]:
    """The reader for a name, a path or an object. Its `kind` says what the data are, and its fields are `data.*`."""
    if not isinstance(dataset, str | os.PathLike):
        from fedtd_fast.importers.objects import reader_of_object

        return reader_of_object(dataset)
    text, spelled = os.fspath(dataset), {name.replace("-", ""): name for name in DATASETS.names()}
    if name := spelled.get(text.strip().lower().replace("-", "").replace("_", "")):
        return DATASETS.load(name)
    # Only now, since it brings in Arrow, which most named datasets do without.
    from fedtd_fast.importers import folders

    path = folders.path_of(dataset)
    if text and (name := folders.format_of(path)):
        reader = FORMATS.load(name)
        # One ending can hold several kinds of data.
        return reader.reader_for(path) if hasattr(reader, "reader_for") else reader
    if os.path.exists(path) and text:
        endings = [name for name in FORMATS.names() if name.startswith(".") and not name.endswith(".gz")]
        raise InputError(
            f"cannot read {text}: a dataset's file must end in {', '.join(endings)} or .zip. For a list of edges, name "
            "its folder, which also needs a table of nodes with their labels."
        )
    if path.suffix or os.path.dirname(text):
        raise InputError(f"cannot read {text}: there is no such file or folder.")
    raise unknown_name("dataset", text, DATASETS.names())


def _is_client_each(dataset: Any) -> bool:
    """A dataset that cannot be found is left for the run to refuse."""
    with suppress(InputError):
        return getattr(reader_of(dataset), "client_each", False)
    return False


def implied_options(options: Mapping[str, Any]) -> dict[str, Any]:
    """What the user's own clients imply for the options that are not given. Counting them reads the data.

    A list of graphs with labelled nodes is partitioned naturally, which takes as many clients as the data name.
    """
    given, config = flat_options(options), Config.from_options(options)
    one_each = _is_client_each(config.dataset)
    implied = {"partition": "natural"} if one_each and "partition" not in given else {}
    if "clients" in given or implied.get("partition", config.partition) != "natural":
        return implied
    if not (source := source_of(config)).own:
        return implied
    if isinstance(whole := read_whole(config), Graph):
        groups = (largest_component(whole) if source.largest_component else whole).groups
    else:
        groups = whole.train.groups
    return implied if groups is None else implied | {"clients": len(np.unique(groups))}

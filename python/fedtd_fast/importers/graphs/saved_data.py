"""The `Data` objects that `torch.save` wrote. torch's loader of weights builds only the types named here."""

import contextlib
import functools
import itertools
import math
import pickle
import re
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.bookkeeping import part_of
from fedtd_fast.importers.graphs.pyg_graphs import PygGraphs, has_graph_labels
from fedtd_fast.importers.objects import Pyg, PygList
from fedtd_fast.importers.tables import listed

IN_PYTHON = "If you trust it, load it in Python and pass it to fedtd_fast.run."
MAX_GRAPHS = 1_000_000
# What a `Data` takes beside its tensors.
GRAPH_BYTES = 4000


class SavedData(Pyg):
    @classmethod
    def reader_for(cls, path: Path) -> type:
        """Several graphs are clients or, with one label each, whole graphs."""
        with contextlib.suppress(InputError), formats.reading(path):
            return _reader_for(path.absolute(), formats.stamp(path))
        return cls

    def read(self, config: Config) -> Graph:
        with _loaded(config) as graphs:
            return super().read(replace(config, dataset=graphs[0]))


class SavedClients(PygList):
    def read(self, config: Config) -> Graph:
        with _loaded(config) as graphs:
            return super().read(replace(config, dataset=graphs))


class SavedGraphs(PygGraphs):
    def read(self, config: Config) -> Any:
        with _loaded(config) as graphs:
            return super().read(replace(config, dataset=graphs))


@functools.lru_cache(maxsize=64)
def _reader_for(path: Path, stamp: object) -> type:
    with warnings.catch_warnings(action="ignore"):
        first = list(itertools.islice(graphs := _graphs_at(path), 2))
        if len(first) < 2:
            return SavedData
        return SavedGraphs if has_graph_labels(itertools.chain(first, graphs)) else SavedClients


@contextlib.contextmanager
def _loaded(config: Config) -> Iterator[list[Any]]:
    with formats.reading(path := folders.path_of(config.dataset)), warnings.catch_warnings(action="ignore"):
        if not (graphs := list(_graphs_at(path))):
            raise InputError("it holds no graph.")
        yield graphs


def _graphs_at(path: Path) -> Iterator[Any]:
    size, nodes, count = 0, 0, itertools.count(1)
    masks = _mask_files(path) if path.is_dir() else {}
    for file in folders.saved_files(path) if path.is_dir() else [path]:
        with formats.reading(file):
            for data in _graphs_in(_load(file)):
                for name, mask in masks.get(_number(file), {}).items():
                    data[name] = _load(mask)
                # A tensor's shape, like num_nodes, can promise far more than the file holds.
                formats.check_size(size := size + _declared_bytes(data))
                # To count nodes, PyG may copy all the edges.
                formats.require_memory(4 * size)
                nodes += int(data.num_nodes or 0)
                if (number := next(count)) > MAX_GRAPHS:
                    raise InputError(f"it holds more than the limit of {MAX_GRAPHS:,} graphs.")
                formats.require_memory(4 * size + 32 * nodes + GRAPH_BYTES * number)
                yield data


def _mask_files(folder: Path) -> dict[str, dict[str, Path]]:
    """By client. OpenFGL keeps its masks in files such as `node_cls/default_split/train_0.pt`."""
    files = sorted(path for path in folder.rglob("*.pt") if part_of(path.stem))
    splits = {parent: number for number, parent in enumerate(dict.fromkeys(path.parent for path in files))}
    masks: dict[str, dict[str, Path]] = {}
    for path in files:
        masks.setdefault(_number(path), {})[f"{path.stem.rstrip('_0123456789')}_{splits[path.parent]}"] = path
    return masks


def _number(path: Path) -> str:
    return re.sub(r"\D", "", path.stem)


def _declared_bytes(data: Any) -> int:
    dense = (value for _, value in data if torch.is_tensor(value) and value.layout == torch.strided)
    return sum(math.prod(value.shape) * value.element_size() for value in dense)


def _load(path: Path) -> Any:
    from torch_geometric.data.data import Data, DataEdgeAttr, DataTensorAttr
    from torch_geometric.data.storage import GlobalStorage

    # CVE-2026-24747
    if torch.__version__ < "2.10":
        raise InputError(f"torch {torch.__version__} could run code from it. Install torch 2.10 or later.")
    if path.is_file() and not zipfile.is_zipfile(path):
        raise InputError(f"it is truncated, or a plain pickle as torch wrote before 1.6. {IN_PYTHON}")
    with zipfile.ZipFile(path) as archive:
        formats.require_memory(2 * formats.archive_size(archive))
        if damaged := archive.testzip():
            raise InputError(f"it is damaged: {damaged[:80]!r} in it does not match its checksum.")
        for name in (name for name in archive.namelist() if name.endswith("data.pkl")):
            formats.check_pickle(archive.read(name))
    # On exit, torch withdraws all that it was given here, even what the caller had allowed before.
    added = {Data, DataEdgeAttr, DataTensorAttr, GlobalStorage} - set(torch.serialization.get_safe_globals())
    with torch.serialization.safe_globals(list(added)):
        try:
            if others := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise InputError(f"it asks for {listed(others, 3)}, but may hold only Data of tensors. {IN_PYTHON}")
            with torch.sparse.check_sparse_tensor_invariants():
                return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # torch's own message advises turning its checks off.
            raise InputError(f"it is damaged, or holds more than Data of tensors. {IN_PYTHON}") from error


def _graphs_in(saved: Any) -> Iterator[Any]:
    """From one graph, a list of them, or what an `InMemoryDataset` saves: all of them joined, and their bounds."""
    from torch_geometric.data import Data
    from torch_geometric.data.separate import separate

    if not (isinstance(saved, tuple) and 2 <= len(saved) <= 4 and _are_bounds(saved[1])):
        yield from map(_data_of, saved if isinstance(saved, list | tuple) else [saved])
    elif not saved[1]:
        yield _data_of(saved[0])
    else:
        joined, counts = _data_of(saved[0]), {len(bounds) - 1 for bounds in saved[1].values()}
        if len(counts) > 1:
            raise InputError("its attributes disagree on the number of graphs.")
        yield from (separate(Data, joined, number, saved[1], decrement=False) for number in range(min(counts)))


def _are_bounds(value: Any) -> bool:
    if not isinstance(value, dict):
        return value is None
    return all(torch.is_tensor(bounds) and bounds.ndim == 1 for bounds in value.values())


def _data_of(saved: Any) -> Any:
    """From a `Data` of PyG 1 or 2, or a dictionary."""
    from torch_geometric.data import Data

    if isinstance(saved, Data):
        saved = vars(vars(saved).get("_store", saved))
        saved = saved | saved.get("_mapping", {})
    if not isinstance(saved, dict):
        raise InputError(f"it holds a {type(saved).__name__}, not a Data.")
    named = {str(name): value for name, value in saved.items() if value is not None}
    if "edge_index" not in (values := {name: value for name, value in named.items() if not name.startswith("_")}):
        raise InputError(f"it holds no graph with an edge_index, only {listed(values) or 'nothing'}.")
    return Data.from_dict(values | {name: named[name] for name in named.keys() & {"_num_nodes"}})

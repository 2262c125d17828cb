"""A PyTorch Geometric `Data` that `torch.save` wrote. torch's loader of weights builds only the types named here."""

import math
import pickle
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from fedtd_fast.config import Config
from fedtd_fast.data.sources import Graph
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders, formats
from fedtd_fast.importers.objects import Pyg
from fedtd_fast.importers.tables import listed

IN_PYTHON = "If you trust it, load it in Python and pass it to fedtd_fast.run."


class SavedData(Pyg):
    def read(self, config: Config) -> Graph:
        from torch_geometric.data import Data

        path = folders.path_of(config.dataset)
        with formats.reading(path), warnings.catch_warnings(action="ignore"):
            values = {name: value for name, value in _attributes(_load(path)).items() if value is not None}
            if "edge_index" not in values:
                raise InputError(f"it holds no graph with an edge_index, only {listed(values) or 'nothing'}.")
            # A tensor's shape, like num_nodes, can promise far more than the file holds.
            dense = (value for value in values.values() if torch.is_tensor(value) and value.layout == torch.strided)
            formats.check_size(size := sum(math.prod(value.shape) * value.element_size() for value in dense))
            data = Data.from_dict(values)
            formats.require_memory(4 * size + 32 * int(data.num_nodes or 0))
            return super().read(replace(config, dataset=data))


def _load(path: Path) -> Any:
    from torch_geometric.data.data import Data, DataEdgeAttr, DataTensorAttr
    from torch_geometric.data.storage import GlobalStorage

    if path.is_file() and not zipfile.is_zipfile(path):
        raise InputError(f"it is truncated, or a plain pickle as torch wrote before 1.6. {IN_PYTHON}")
    with zipfile.ZipFile(path) as archive:
        formats.require_memory(2 * formats.archive_size(archive))
        if damaged := archive.testzip():
            raise InputError(f"it is damaged: {damaged[:80]!r} in it does not match its checksum.")
        for name in (name for name in archive.namelist() if name.endswith("data.pkl")):
            formats.check_pickle(archive.read(name))
    with torch.serialization.safe_globals([Data, DataEdgeAttr, DataTensorAttr, GlobalStorage]):
        try:
            if others := torch.serialization.get_unsafe_globals_in_checkpoint(path):
                raise InputError(f"it asks for {listed(others, 3)}, but may hold only one Data of tensors. {IN_PYTHON}")
            with torch.sparse.check_sparse_tensor_invariants():
                return torch.load(path, "cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            # torch's own message advises turning its checks off.
            raise InputError(f"it is damaged, or holds more than a Data of tensors. {IN_PYTHON}") from error


def _attributes(saved: Any) -> dict[str, Any]:
    """From a `Data` of PyG 1 or 2, a dictionary, or the `data.pt` of a dataset with one graph."""
    from torch_geometric.data import Data

    if isinstance(saved, tuple) and len(saved) in (2, 3) and isinstance(saved[1], dict | None):
        if all(len(bounds) <= 2 for bounds in (saved[1] or {}).values()):
            saved = saved[0]
    elif isinstance(saved, list | tuple) and len(saved) == 1:
        saved = saved[0]
    if isinstance(saved, list | tuple):
        raise InputError(f"it holds several graphs or values, but a file may hold only one Data. {IN_PYTHON}")
    if isinstance(saved, Data):
        saved = vars(vars(saved)["_store"])["_mapping"] if "_store" in vars(saved) else vars(saved)
    if not isinstance(saved, dict):
        raise InputError(f"it holds a {type(saved).__name__}, not a Data.")
    return {str(name): value for name, value in saved.items() if not str(name).startswith("_")}

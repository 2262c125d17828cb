import numpy as np
import pytest
import requests
import scipy.sparse

from fedtd_fast.config import Config
from fedtd_fast.importers.federate import federate


@pytest.fixture(autouse=True)
def _loopback_only(monkeypatch):
    """A file that a test forgot to write must fail the test, not start a download."""
    get = requests.get

    def guarded(url, **options):
        assert url.startswith("http://127.0.0.1:"), f"tried to download {url}"
        return get(url, **options)

    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.setattr(requests, "get", guarded)


@pytest.fixture
def build(tmp_path):
    """`federate` with `tmp_path` as the data root. `data__nodes` stands for `data.nodes`."""

    def federated(dataset="synthetic", **options):
        dotted = {name.replace("__", "."): value for name, value in options.items()}
        return federate(Config.from_options({"dataset": dataset, "data_root": tmp_path} | dotted))

    return federated


@pytest.fixture
def write_graph(tmp_path):
    """Writes a gnn-benchmark file. Node v's only feature is v + 1, so it can be recognised on any client."""

    def write(edges, nodes, **replaced):
        ends = np.array(edges, int).reshape(-1, 2).T
        matrices = {
            "adj": scipy.sparse.csr_array((np.ones(ends.shape[1]), tuple(ends)), shape=(nodes, nodes)),
            "attr": scipy.sparse.csr_array(np.arange(1.0, nodes + 1)[:, None] * [1, 0, 0]),
        }
        parts = ("data", "indices", "indptr", "shape")
        arrays = {f"{name}_{part}": getattr(matrix, part) for name, matrix in matrices.items() for part in parts}
        np.savez(tmp_path / "graph.npz", **arrays | {"labels": np.arange(nodes) % 3} | replaced)
        return str(tmp_path / "graph.npz")

    return write

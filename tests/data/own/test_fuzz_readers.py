"""Damaged files give a dataset or an InputError, and nothing else. FEDTD_FUZZ=100 runs 100 times as many."""

import gzip
import io
import os
import pickle
import random
import zipfile

import numpy as np
import pytest
import scipy.io
import scipy.sparse
import torch
from PIL import Image
from torch_geometric.data import Data, InMemoryDataset

from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import federate
from tests.data.graph_writers import SETTINGS, WRITERS, lines, pyg_data, random_graph

CASES = 20 * int(os.environ.get("FEDTD_FUZZ", "1"))
TOKENS = [
    *(b"", b",", b";", b"\t", b" ", b"\n", b"\r", b'"', b"\0", b"\xff", b"\xef\xbb\xbf", b"[", b"]", b"{", b"null"),
    *(b"-1", b"0", b"2", b"1,5", b"nan", b"1e999", b"9" * 30, b"2147483648", b"\xff\xff\xff\x7f", b"label", b"client"),
    *("\u00b2".encode(), b"#", b"<", b"/>", b"&", b"Total"),
]
KINDS = ("bool", "uint8", "uint64", ">i4", "float16", "longdouble", "complex64", "U3", "S3", "object")


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice((1, 1, 2, 5))):
        at, token = rng.randrange(len(data) + 1), rng.choice(TOKENS)
        length, token = rng.choice(
            [
                (0, token),
                (len(token), token),
                (1, token),
                (1, rng.randbytes(1)),
                (1, rng.randbytes(1)),
                (rng.randrange(40), b""),
                (0, data[at : at + rng.randrange(40)]),
                (len(data), b""),
            ]
        )
        data[at : at + length] = token
    return bytes(data)


def other_array(data, rng):
    """A sound file that holds the wrong thing."""
    array = np.load(io.BytesIO(data))
    changes = [lambda: array.T, lambda: array[None], lambda: array.ravel()[:1], lambda: np.array(3)]
    if array.ndim and array.dtype.kind in "if":
        changes += [lambda: array[1:], lambda: array[:0], lambda: -array, lambda: array * 2**20]
        changes += [lambda: array.astype(rng.choice(KINDS))] * 4
    with np.errstate(all="ignore"):
        np.save(saved := io.BytesIO(), rng.choice(changes)())
    return saved.getvalue()


def damaged(name, data, rng):
    """Mostly inside the wrapper, whose checksum would otherwise stop nearly every case."""
    if rng.random() < 0.2:
        return mutated(data, rng)
    if name.endswith(".gz"):
        return gzip.compress(mutated(gzip.decompress(data), rng))
    if name.endswith((".npz", ".zip", ".xlsx", ".pt")):
        with zipfile.ZipFile(io.BytesIO(data)) as old, zipfile.ZipFile(saved := io.BytesIO(), "w") as new:
            chosen = rng.choice(old.namelist())
            for member in old.namelist():
                new.writestr(member, damaged(member, old.read(member), rng) if member == chosen else old.read(member))
        return saved.getvalue()
    is_plain_array = name.endswith(".npy") and b"'|O'" not in data
    return other_array(data, rng) if is_plain_array and rng.random() < 0.7 else mutated(data, rng)


def plain_table(graph, folder):
    WRITERS["csv"](graph, folder)
    (folder / "edges.csv").unlink()
    return str(folder / "nodes.csv")


def images(graph, folder):
    for number in range(10):
        (folder / str(number % 2)).mkdir(exist_ok=True)
        ending = ("png", "jpg", "bmp", "gif", "tif")[number // 2]
        Image.new("RGB", (4, 4), number).save(folder / str(number % 2) / f"{number}.{ending}")
    return str(folder)


def planetoid(graph, folder):
    (raw := folder / "Cora/raw").mkdir(parents=True)
    rows, one_hot = scipy.sparse.csr_matrix(graph.features), np.eye(12, dtype=int)[graph.labels]
    parts = {"allx": rows[:10], "tx": rows[10:], "ally": one_hot[:10], "ty": one_hot[10:]}
    for part, value in (parts | {"graph": {node: [(node + 1) % 12] for node in range(12)}}).items():
        (raw / f"ind.cora.{part}").write_bytes(pickle.dumps(value, 3))
    (raw / "ind.cora.test.index").write_text("11\n10\n")
    return "cora"


def matrix_market(graph, folder):
    WRITERS["csv"](graph, folder)
    (folder / "edges.csv").unlink()
    scipy.io.mmwrite(folder / "edges.mtx", scipy.sparse.coo_array((np.ones(len(graph.edges)), graph.edges.T), (12, 12)))
    return str(folder)


def ogb_graphs(graph, folder):
    files = {"edge": ["0,1"] * 6, "node-feat": graph.rows(","), "graph-label": [0, 1] * 3}
    files |= {"num-node-list": [2] * 6, "num-edge-list": [1] * 6, "split/a/train": [0, 1, 2], "split/a/test": [4, 5]}
    (folder / "split/a").mkdir(parents=True)
    for stem, rows in files.items():
        lines(folder / f"{stem}.csv", rows)
    return str(folder)


def split_table(graph, folder):
    lines(folder / "split.csv", ["id,split", *(f"{name},{('train', 'test')[len(name) % 2]}" for name in graph.ids)])
    return WRITERS["csv"](graph, folder)


def collated_graphs(graph, folder):
    rows, edges = torch.from_numpy(graph.features), torch.tensor([[0], [1]])
    graphs = [Data(rows[at : at + 2], edges, y=torch.tensor([at % 2])) for at in range(10)]
    InMemoryDataset.save(graphs, str(folder / "data.pt"))
    return str(folder / "data.pt")


def client_files(graph, folder):
    for number in range(2):
        torch.save(pyg_data(graph), folder / f"data_{number}.pt")
    return str(folder)


def sample_arrays(graph, folder, shape=(12, 3)):
    inputs = np.random.default_rng(0).integers(0, 256, shape)
    np.savez(folder / "a.npz", x_train=inputs[:8], y_train=graph.labels[:8], x_test=inputs[8:], y_test=graph.labels[8:])
    return str(folder / "a.npz")


def image_arrays(graph, folder):
    return sample_arrays(graph, folder, (12, 4, 4))


OTHERS = (plain_table, images, planetoid, matrix_market, ogb_graphs, split_table, collated_graphs, client_files)
SAMPLES = WRITERS | {write.__name__: write for write in (*OTHERS, sample_arrays, image_arrays)}


@pytest.mark.parametrize("name", SAMPLES)
def test_damaged_files_are_read_or_refused(name, tmp_path):
    graph = random_graph(np.random.default_rng(1))
    graph.labels %= 2
    settings = {f"data.{setting}": value for setting, value in SETTINGS.get(name, {}).items()}
    config = Config(SAMPLES[name](graph, tmp_path), str(tmp_path), clients=1, set=settings)
    clean, outcomes = federate(config).fingerprint, set()
    files = {path: path.read_bytes() for path in sorted(tmp_path.rglob("*")) if path.is_file()}
    # Each MATLAB file starts a process.
    for case in range(CASES // 4 if name == "matlab" else CASES):
        rng = random.Random(f"{name} {case}")
        path = rng.choice(list(files))
        path.write_bytes(damaged(path.name, files[path], rng))
        try:
            outcomes.add(federate(config).fingerprint)
        except InputError as error:
            outcomes.add("refused")
            assert len(str(error)) < 2000
        except Exception as error:
            error.add_note(f"case {case}: see {path}")
            raise
        path.write_bytes(files[path])
    assert "refused" in outcomes and federate(config).fingerprint == clean

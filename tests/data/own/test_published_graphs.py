"""Graphs in one file, archives, and the limits on their size."""

import gzip
import struct
import subprocess
import sys
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import scipy.io
import scipy.sparse
import torch

from fedtd_fast.errors import InputError
from tests.data.graph_writers import WRITERS, Plain, pyg_data

RING = Plain(np.c_[np.arange(60), (np.arange(60) + 2) % 60], np.eye(3, dtype="f")[np.arange(60) % 3], np.arange(60) % 2)
ADJACENCY = scipy.sparse.csc_matrix((np.ones(60), RING.edges.T))
GML = """Creator "someone"
graph [ directed 0
  node [ id 5 label "Café" value "l" size 2 graphics [ x 1.0 ] ]
  node [ id 6 label "Bo" value "c" size 3 ]
  edge [ source 5 target 6 ] edge [ source 6 target 5 ]
]"""
GRAPHML = """<graphml xmlns="http://graphml.graphdrawing.org/xmlns">
<key id="d" for="node" attr.name="label" attr.type="string"><default>no</default></key>
<graph edgedefault="directed"><node id="a"/><node id="b"><data key="d">yes</data></node></graph></graphml>"""


def assert_ring(graph):
    assert (graph.adjacency != (ADJACENCY + ADJACENCY.T).astype(bool)).nnz == 0
    assert (graph.labels.tolist(), graph.classes) == (RING.labels.tolist(), 2)
    np.testing.assert_array_equal(graph.features.toarray(), RING.features)


@pytest.mark.parametrize(
    "arrays",
    [
        {"edges": RING.edges.astype(float), "y": RING.labels},
        {"A": ADJACENCY.toarray(), "Y": np.eye(2)[RING.labels]},
        {"edge_index": RING.edges.T, "y": 2 * RING.labels - 1},
        {"edge_index": RING.edges.T, "y": 2.0 * RING.labels[:, None] - 1},
    ],
    ids=["float edges", "dense and one-hot", "-1 and 1", "a column of -1.0 and 1.0"],
)
def test_arrays_as_people_save_them(read, tmp_path, arrays):
    np.savez(tmp_path / "g.npz", x=RING.features, **arrays)
    assert_ring(read(tmp_path / "g.npz"))


def test_arrays_may_be_named_and_have_gaps(read, tmp_path):
    holed = np.where(RING.features == 1, np.nan, 0)
    np.savez(path := tmp_path / "g.npz", links=RING.edges, x=holed, y=RING.labels)
    for values, message in (({}, "data.edges_array.*'links'"), ({"edges_array": "links"}, "NaN.*data.fill_gaps")):
        with pytest.raises(InputError, match=message):
            read(path, **values)
    assert_ring(read(path, edges_array="links", fill_gaps=1))
    np.savez(path, edges=RING.edges + 0.5, y=np.ones((60, 2)))
    with pytest.raises(InputError, match="60 nodes have several labels"):
        read(path)


def test_matlab_counts_from_one_and_keeps_texts_in_cells(read, tmp_path):
    words = np.array(["even", "odd"], object)[RING.labels]
    arrays = {"edges": RING.edges + 1.0, "X": scipy.sparse.csc_matrix(RING.features), "gnd": words, "about": {"a": 1}}
    scipy.io.savemat(tmp_path / "g.mat", arrays, do_compression=True)
    assert_ring(graph := read(tmp_path / "g.mat"))
    assert graph.class_names == ("even", "odd") and "'about'" in graph.dropped[0]


def test_a_matlab_file_that_crashes_scipy_is_refused(read, tmp_path):
    scipy.io.savemat(path := tmp_path / "g.mat", {"A": np.ones((1, 1))})
    # The type of the data, which SciPy looks up unchecked.
    path.write_bytes(path.read_bytes()[:-16] + struct.pack("<II", 8, 8) + bytes(8))
    with pytest.raises(InputError, match=r"g\.mat: it is (damaged|truncated)"):
        read(path)


def test_gml_as_it_is_published(read, tmp_path):
    (tmp_path / "g.gml").write_bytes(GML.encode("latin1"))
    with pytest.raises(InputError, match=r"data\.encoding"):
        read(tmp_path / "g.gml")
    graph = read(tmp_path / "g.gml", encoding="latin1", label_column="value")
    assert (graph.node_ids(), graph.labels.tolist(), graph.feature_names) == (["Café", "Bo"], [1, 0], ("size",))
    assert graph.adjacency.nnz == 2


def test_graphml_has_defaults_but_no_entities_and_one_graph(read, tmp_path):
    (tmp_path / "g.graphml.gz").write_bytes(gzip.compress(GRAPHML.encode()))
    assert read(tmp_path / "g.graphml.gz").class_names == ("no", "yes")
    for changed, message in (
        ('<!DOCTYPE g [<!ENTITY a "aa">]>' + GRAPHML, "XML entities"),
        (GRAPHML.replace("</graphml>", "<graph ></graph></graphml>"), "several graphs"),
    ):
        (tmp_path / "g.graphml").write_text(changed)
        with pytest.raises(InputError, match=message):
            read(tmp_path / "g.graphml")


def test_a_saved_data_may_come_as_a_datasets_file(read, tmp_path):
    data = pyg_data(RING)
    data.x = data.x.to_sparse()
    first_version = object.__new__(type(data))
    vars(first_version).update(data.to_dict(), pos=None, __num_nodes__=60)
    for saved in (first_version, (data, None), (data.to_dict(), None, type(data)), [data], data.to_dict()):
        torch.save(saved, tmp_path / "data.pt")
        assert_ring(read(tmp_path / "data.pt"))
    torch.save([data, data], tmp_path / "data.pt")
    assert read(tmp_path / "data.pt").groups.tolist() == [0] * 60 + [1] * 60


def test_no_file_runs_code(read, tmp_path):
    class Touches:
        def __reduce__(self):
            return open, (str(tmp_path / "touched"), "w")

    data = pyg_data(RING)
    data.extra = Touches()
    torch.save(data, tmp_path / "g.pt")
    torch.save(data, tmp_path / "old.pt", _use_new_zipfile_serialization=False)
    np.savez(tmp_path / "g.npz", adj=np.array(Touches()), y=RING.labels)
    for name, message in (("g.pt", "asks for '.*open'"), ("old.pt", "plain pickle"), ("g.npz", "it is pickled")):
        with pytest.raises(InputError, match=message):
            read(tmp_path / name)
    assert not (tmp_path / "touched").exists()


def test_an_archive_gives_its_one_dataset_and_stays_in_its_folder(read, tmp_path):
    WRITERS["npz_of_edges"](RING, tmp_path)
    with zipfile.ZipFile(tmp_path / "g.zip", "w") as archive:
        archive.write(tmp_path / "graph.npz", "ring\\ring.npz")
        for name in ("ring/ring.txt", "__MACOSX/ring/._ring.npz", "../../README"):
            archive.writestr(name, "text")
    assert_ring(graph := read(tmp_path / "g.zip"))
    assert graph.dropped == ("Unused in ring: 'ring.txt'.", "Unused in g.zip: 'README'.")
    with zipfile.ZipFile(tmp_path / "g.zip", "a") as archive:
        archive.write(tmp_path / "graph.npz", "ring/other.npz")
    with pytest.raises(InputError, match=r"2 graphs, 'other\.npz', 'ring\.npz'"):
        read(tmp_path / "g.zip")
    assert_ring(read(tmp_path / "g.zip/ring/other.npz"))


UNDER_A_CAP = """
import resource, sys
import psutil, pyarrow.csv, torch_geometric
from fedtd_fast.config import Config
from fedtd_fast.importers.federate import read_whole
from fedtd_fast.errors import InputError

cap = psutil.Process().memory_info().data + 2**29
resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))
for path in sys.argv[1:]:
    try:
        read_whole(Config(path))
    except InputError as error:
        print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory as Linux does")
def test_a_file_past_its_limit_is_refused_under_a_cap_on_memory(tmp_path):
    def declaring(name, member, size):
        with zipfile.ZipFile(tmp_path / name, "w") as archive:
            archive.writestr(member, "x")
            archive.filelist[0].file_size = size

    def sparse(name, size):
        with (tmp_path / name).open("wb") as file:
            file.truncate(size)

    declaring("a.zip", "nodes.csv", 9 * 2**30)
    declaring("a.pt", "a/data.pkl", 9 * 2**30)
    declaring("a.xlsx", "xl/sharedStrings.xml", 2**29 + 1)
    sparse("a.gml", 2**28 + 1)
    sparse("a.gexf", 2**28 + 1)
    sparse("a.mat", 2**31 + 1)
    (tmp_path / "a.graphml.gz").write_bytes(gzip.compress(bytes(2**22)) * 2**12)
    scipy.io.savemat(tmp_path / "b.mat", {"A": np.ones((3, 5))})
    small = (tmp_path / "b.mat").read_bytes()
    (tmp_path / "b.mat").write_bytes(small.replace(struct.pack("<ii", 3, 5), struct.pack("<ii", 2**20, 2**20)))
    torch.save({"edge_index": torch.zeros(1, 1, dtype=int).expand(2, 2**30)}, tmp_path / "b.pt")
    one_text = pa.DictionaryArray.from_arrays(np.zeros(10_000, "i4"), ["x" * 2**20])
    options = {"store_schema": False, "write_statistics": False, "dictionary_pagesize_limit": 2**24}
    pyarrow.parquet.write_table(pa.table({"label": one_text}), tmp_path / "a.parquet", **options)
    (tmp_path / "edges").mkdir()
    (tmp_path / "edges/nodes.csv").write_text("id,label\n0,a\n1,b\n")
    sparse("edges/edges.txt", 9 * 2**30)

    paths = sorted(tmp_path.iterdir())
    ran = subprocess.run([sys.executable, "-c", UNDER_A_CAP, *paths], capture_output=True, text=True, check=True)
    for path, line in zip(paths, ran.stdout.splitlines(), strict=True):
        assert path.name in line and "past the limit of" in line


def test_sheets_and_parts_are_counted_against_their_limits(read, tmp_path, monkeypatch):
    monkeypatch.setattr("fedtd_fast.importers.tables.excel.MAX_CELLS", 200)
    with pytest.raises(InputError, match="200 cells"):
        read(WRITERS["workbook"](RING, tmp_path))
    # Each part is within it.
    monkeypatch.setattr("fedtd_fast.importers.formats.MAX_BYTES", 1100)
    with pytest.raises(InputError, match="past the limit"):
        read(WRITERS["parquet_parts"](RING, tmp_path))

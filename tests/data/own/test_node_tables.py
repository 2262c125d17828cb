import gzip
import json

import numpy as np
import pandas as pd
import pytest

from fedtd_fast.config import Config
from fedtd_fast.errors import InputError
from fedtd_fast.importers import formats
from fedtd_fast.importers.federate import read_graph

NODES = "id,label,age,score\n007,spam,31,0.5\n7,ham,40,-1.25\nNA,,0,2\n1.0,ham,18,1e-3\n1,spam,22,0\n"
EDGES = "source,target\n007,7\nNA,1.0\n1,7\n"
FEATURES = np.float32([[31, 0.5], [40, -1.25], [0, 2], [18, 1e-3], [22, 0]])
BARE = "id,label\n007,spam\n7,ham\nNA,\n1.0,ham\n1,spam\n"


@pytest.fixture
def graph(read, tmp_path):
    def written(nodes=NODES, edges=EDGES, **values):
        for name, text in (("nodes.csv", nodes), ("edges.csv", edges)):
            (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return read(tmp_path, **values)

    return written


def with_labels(labels):
    return "id,label\n" + "".join(f"{node},{label}\n" for node, label in enumerate(labels.split(" "))), "source,target"


SAVINGS = {
    "clean": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "decimal commas": lambda text: text.replace(",", ";").replace("0.5", "0,5").replace(".25", ",25"),
    "quoted decimal commas": lambda text: text.replace("0.5", '"0,5"').replace("-1.25", '"-1,25"'),
    "Windows": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "old Mac": lambda text: text.replace("\n", "\r"),
    "capitals": lambda text: text.replace("id,label", "ID,Label").replace("source,target", "SOURCE,Target"),
    "spaces": lambda text: text.replace(",", " ,\u00a0"),
    "empty rows": lambda text: text.replace("\n", "\n\n,\n , , , \n"),
    "empty columns": lambda text: "," + text.replace("\n", ",,\n,"),
    "titles": lambda text: 'sep=,\n"Our\nnetwork"\n\n' + text,
    "no last newline": str.strip,
    "row numbers": lambda text: "\n".join(f"{row or ''},{line}" for row, line in enumerate(text.splitlines())),
    "typeset minus": lambda text: text.replace("-1.25", "\u22121.25").replace(",31", ",+31"),
}


@pytest.mark.parametrize("name", SAVINGS)
def test_tables_as_people_save_them_give_the_clean_graph(graph, name):
    found = graph(SAVINGS[name](NODES), SAVINGS[name](EDGES))
    assert found.node_ids() == ["007", "7", "NA", "1.0", "1"]
    assert (found.labels.tolist(), found.class_names) == ([1, 0, -1, 0, 1], ("ham", "spam"))
    assert np.transpose(found.adjacency.nonzero()).tolist() == [[0, 1], [1, 0], [1, 4], [2, 3], [3, 2], [4, 1]]
    np.testing.assert_array_equal(found.features.toarray(), FEATURES)
    assert found.feature_names == ("age", "score")
    assert len(found.dropped) == (name == "row numbers")


@pytest.mark.parametrize(
    ("nodes", "edges", "message"),
    [
        (NODES, "Links\n\n" + EDGES + ",\n07,1\n", r"edges.csv: row 8, column 'source': '07' is not an id.*has '007'"),
        (NODES, EDGES + "1,\n", "edges.csv: row 5, column 'target': the cell is empty"),
        (NODES, "a,b,c\n1,7,1\n", r"edges.csv.*data.source_column.*only 'a', 'b', 'c'"),
        (NODES, 'source,target,why\n1,7,"open\nNA,7,x\n', "edges.csv: row 2 has a quotation mark"),
        (NODES + "\n7,ham,1,1\n", EDGES, "nodes.csv: row 8, column 'id': the node '7' is repeated from row 3"),
        (NODES.replace("40", " "), EDGES, "nodes.csv: row 3, column 'age': the cell is empty"),
        (NODES.replace("1e-3", "n/a"), EDGES, "nodes.csv: row 5, column 'score': 'n/a' is not a finite"),
        (NODES.replace("1e-3", "1e39"), EDGES, "row 5, column 'score': '1e39' is not a finite"),
        (NODES.replace("0.5", "0,5"), EDGES, "row 2 has 5 cells, where the table has 4"),
        (NODES.replace("40", '"1,200"'), EDGES, "row 3, column 'age': '1,200' has ',', but the file also holds '0.5'"),
        ('id,label,x\n1,a,"1,200"\n7,b,3', "source,target", "row 2, column 'x'.*decimals or thousands"),
        ("id;label;x\n1;a;3\n7;b;1.200", "source,target", "row 3, column 'x'.*decimals or thousands"),
        (NODES.replace("label", "kind"), EDGES, r"no column 'label' \(data.label_column\), only 'id', 'kind'"),
        (NODES.replace("score", "Age"), EDGES, "two columns named 'age'"),
        (NODES.replace("1,spam", "1,Spam"), EDGES, "'Spam', 'spam' differ only in letter case"),
        (NODES.replace("ham", "spam"), EDGES, "at least 2 classes, but it has 1"),
        (NODES.encode("utf-16"), EDGES, "nodes.csv: it is not UTF-8"),
        ("id,label,client\n1,a,x\n7,b,\n", "source,target", "row 3, column 'client': the cell is empty"),
        ("id,label", EDGES, "nodes.csv: it has no nodes"),
        ("id,label\na,x\nb,y\nTotal,x", EDGES, "nodes.csv: row 4, column 'id': 'total' looks like a row of totals"),
        ("", EDGES, "nodes.csv.*is empty"),
    ],
    ids=range(21),
)
def test_a_fault_is_named_with_its_place(graph, nodes, edges, message):
    with pytest.raises(InputError, match=message):
        graph(nodes, edges)


def test_a_fault_in_a_later_block_has_its_own_row(graph, monkeypatch):
    monkeypatch.setattr("fedtd_fast.importers.tables.numbers._CELLS_PER_BLOCK", 4)
    np.testing.assert_array_equal(graph().features.toarray(), FEATURES)
    with pytest.raises(InputError, match="row 6, column 'age'"):
        graph(NODES.replace("22", "x"))


def test_settings_settle_what_is_ambiguous(graph):
    assert graph("id;label;x\n1;a;3\n7;b;1,200", "source,target", decimal=",").features.data[1] == np.float32(1.2)
    assert graph(*with_labels("a A b"), ignore_case=True).labels.tolist() == [0, 0, 1]
    assert graph(*with_labels("a A b"), ignore_case=False).labels.tolist() == [1, 0, 2]
    assert graph(*with_labels("EU NA AS"), no_label="NA").labels.tolist() == [1, -1, 0]
    assert graph(*with_labels("1 0 -1"), no_label="").class_names == ("-1", "0", "1")
    found = graph(edges=EDGES + "7,x\ny,1\n", unknown_ids="drop")
    assert found.adjacency.nnz == 6 and "2 edges in edges.csv name an unknown id" in found.dropped[0]


@pytest.mark.parametrize(
    ("labels", "numbers", "names"),
    [
        ("10 9 2", [2, 1, 0], "2 9 10"),
        ("1.0 1 2.0 ", [0, 0, 1, -1], "1 2"),
        ("1.000000000000000000e+00 0.000000000000000000e+00 -1.000000000000000000e+00", [1, 0, -1], "0 1"),
        ("007 7", [0, 1], "007 7"),
        ("1.0 1 x", [1, 0, 2], "1 1.0 x"),
        ("EU NA", [0, 1], "EU NA"),
        ("0 1 NA -1 nan", [0, 1, -1, -1, -1], "0 1"),
        ("1 -1 NA", [1, 0, -1], "-1 1"),
        ("c10 c9 C1", [2, 1, 0], "C1 c9 c10"),
        ("caf\u00e9 cafe\u0301 tea", [0, 0, 1], "caf\u00e9 tea"),
    ],
)
def test_labels_are_numbered_in_the_order_of_their_names(graph, labels, numbers, names):
    found = graph(*with_labels(labels))
    assert (found.labels.tolist(), list(found.class_names)) == (numbers, names.split())
    assert f"Class 0, the default attack.target, is {names.split()[0]!r}" in found.notes[0]
    assert any("'NA'" in note and "data.no_label" in note for note in found.notes) == ("NA" in labels)


def test_columns_take_other_names_and_roles(graph):
    nodes = "Key,Kind,Bank,name (full),colour,ok\na,x,B 10,Ann,red,True\nb,y,B 9,Bo,,false\nc,x,B 9,Cy,blue,1\n"
    names = {"id_column": "key", "label_column": "kind", "client_column": "bank", "source_column": "From"}
    found = graph(nodes, "from,target,w\na,b,3", **names, ignore_columns="name (full)", category_columns="colour")
    assert found.feature_names == ("ok", "colour=blue", "colour=red")
    assert found.features.toarray().tolist() == [[1, 0, 1], [0, 0, 0], [1, 1, 0]]
    assert (found.groups.tolist(), found.group_names) == ([1, 0, 0], ("B 9", "B 10"))
    assert "'name (full)'" in found.dropped[0] and "'w'" in found.dropped[1]
    with pytest.raises(InputError, match=r"no column 'site' \(data.client_column\)"):
        graph(client_column="site")


def test_a_table_of_edges_with_no_rows_is_pointed_out(graph):
    assert "The graph has no edges." in set(graph(edges="source,target").notes) - set(graph().notes)


def test_rows_that_were_sorted_above_the_header_are_reported(graph):
    assert "1 full rows above the header of edges.csv" in graph(edges="007,7\nsource,target\n1,7\n").dropped[0]


def test_a_graph_without_features_gets_its_degrees_or_ids(graph):
    by_degree, by_id = graph(BARE), graph(BARE, featureless="identity")
    assert by_degree.features.shape == (5, 32) and by_degree.features.indices.tolist() == [1, 2, 1, 1, 1]
    np.testing.assert_array_equal(by_id.features.toarray(), np.eye(5))
    assert "no features" in by_degree.notes[-1] and by_id.feature_names[0] == "node 007"


def test_a_graph_to_be_labelled_needs_no_labels(graph, tmp_path):
    graph()
    (tmp_path / "nodes.csv").write_text("id,x\n007,1\n7,2\nNA,3\n1.0,4\n1,5\n")
    found = read_graph(Config(str(tmp_path)))
    assert (found.labels.tolist(), found.classes, found.feature_names) == ([-1] * 5, 0, ("x",))


def test_typed_parquet_columns_match_text_ids(read, tmp_path):
    nodes = pd.DataFrame({"id": [10, 11, 12], "label": [2.0, np.nan, 1.0], "x": [True, False, True]})
    nodes.astype({"label": "category"}).set_index("id").to_parquet(tmp_path / "Nodes.parquet")
    (tmp_path / "edges.csv.gz").write_bytes(gzip.compress(b"source,target\n10,12\n"))
    found = read(tmp_path)
    assert (found.labels.tolist(), found.class_names, found.adjacency.nnz) == ([1, -1, 0], ("1", "2"), 2)
    nodes.assign(x=[1, None, 2]).to_parquet(tmp_path / "Nodes.parquet")
    with pytest.raises(InputError, match="row 2, column 'x': the cell is empty"):
        read(tmp_path)
    (tmp_path / "nodes.csv").write_text(NODES)
    with pytest.raises(InputError, match=r"both Nodes\.parquet and nodes\.csv"):
        read(tmp_path)


def test_a_file_that_unpacks_past_the_limit_is_refused(read, tmp_path, monkeypatch):
    monkeypatch.setattr(formats, "MAX_BYTES", 10_000)
    (tmp_path / "t.csv.gz").write_bytes(gzip.compress(b"label,x\n" + b"a,1\n" * 10_000))
    pd.DataFrame({"label": ["a"] * 10_000, "x": 1}).to_parquet(tmp_path / "t.parquet")
    for name in ("t.csv.gz", "t.parquet"):
        with pytest.raises(InputError, match="past the limit"):
            read(tmp_path / name)


def test_feature_rows_that_could_follow_the_ids_or_the_table_need_a_setting(graph, tmp_path):
    np.save(tmp_path / "features.npy", [10, 11, 12])
    tables = "id,label,x\n2,a,1\n0,b,1\n1,a,1\n", "source,target"
    with pytest.raises(InputError, match=r"features.npy.*data.feature_rows"):
        graph(*tables)
    assert graph(*tables, feature_rows="id").features.toarray().T.tolist() == [[1, 1, 1], [12, 10, 11]]
    assert graph(*tables, feature_rows="table").features.toarray()[:, 1].tolist() == [10, 11, 12]


def test_json_lists_may_name_the_columns_that_hold_a_one(graph, tmp_path):
    (tmp_path / "words.json").write_text(json.dumps({"1": [0], "0": [2, 1], "9": []}))
    found = graph(*with_labels("a b"), features_file="words.json")
    assert found.features.toarray().tolist() == [[0, 1, 1], [1, 0, 0]]
    assert any("1 entries of words.json" in note for note in found.notes)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"0": [0, 1, 0], "1": [1, 0]}', "node '1' has 2 values, but node '0' has 3"),
        ('{"0": [1]}', "no features for the node '1'"),
        ('{"0": [1], "1": [2], "0": [3]}', "'0' is repeated"),
        ('[[1, 2], [3, "4"]]', 'row 2, column 2: "4" is not a number'),
        ("[[1, 2], [3, NaN]]", "row 2, column 2 of the features is NaN"),
        ("[[1]]", "need 2 rows"),
        ("[[1],", "not valid JSON"),
    ],
)
def test_a_wrong_feature_file_is_named(graph, tmp_path, text, message):
    (tmp_path / "features.json").write_text(text)
    with pytest.raises(InputError, match=f"features.json.*{message}"):
        graph(*with_labels("a b"))


def test_a_feature_file_runs_no_code_and_is_not_trusted_for_its_size(graph, tmp_path):
    np.save(tmp_path / "features.npy", np.array([{}, {}]))
    with pytest.raises(InputError, match="array of object"):
        graph(*with_labels("a b"))
    with (tmp_path / "features.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f8", "fortran_order": False, "shape": (2, 2**40)})
    with pytest.raises(InputError, match="past the limit"):
        graph(*with_labels("a b"))

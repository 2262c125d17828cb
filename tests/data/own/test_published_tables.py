"""Tables in the forms in which people save and publish them."""

import gzip

import numpy as np
import pandas as pd
import pytest

from fedtd_fast.errors import InputError

N = 60
NODES = pd.DataFrame({"id": range(N), "label": np.resize(["café", "tea", "milk"], N), "a": np.arange(N) % 7 / 4})
NODES["b"] = np.arange(N) % 5
EDGES = pd.DataFrame({"source": range(N - 3), "target": range(3, N)})
BARE = NODES[["id", "label"]]


def text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n"} | options)


def pairs(form):
    return "".join(form.format(source, target) + "\n" for source, target in EDGES.values)


def r_table(frame, separator):
    """As R's write.table: quoted texts, and row names that the header has no cell for."""
    rows = frame.set_axis(frame.index.map(str))
    return text(rows, sep=separator, index=True, quoting=2).removeprefix(f'""{separator}')


@pytest.fixture
def folder(read, tmp_path_factory):
    """Reads these files, beside clean ones for the nodes and the edges unless `alone`."""

    def written(files, alone=False, **values):
        place, stems = tmp_path_factory.mktemp("town"), {name.lower().partition(".")[0] for name in files}
        clean = {f"{stem}.csv": frame for stem, frame in (("nodes", NODES), ("edges", EDGES)) if stem not in stems}
        for name, content in (files if alone else clean | files).items():
            data = text(content) if isinstance(content, pd.DataFrame) else content
            data = data.encode() if isinstance(data, str) else data
            (place / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        return read(place, **values)

    return written


def assert_clean(graph, features=NODES[["a", "b"]]):
    assert np.argwhere(np.triu(graph.adjacency.toarray())).tolist() == EDGES.values.tolist()
    assert [graph.class_names[label] for label in graph.labels] == list(NODES.label)
    np.testing.assert_array_equal(graph.features.toarray(), np.float32(features))


SAME_GRAPH = {
    "tabs and comments": {"edges.txt": "# a ring, by threes\n# From\tTo\n" + pairs("{}\t{}") + "# end\n"},
    "spaces, gzipped": {"edges.txt.gz": pairs("{} {}")},
    "aligned": {"edges.txt": "% sym\r\n" + pairs("{:>4} \t{:>4} \r")},
    "NetworkX's attributes": {"edges.edgelist": pairs("{} {} {{'weight': 1, 'kind': 'a b'}}") + "0 3 {}\n"},
    "weights": {"edges.txt": pairs("{} {} 1")},
    "commas, no header": {"edges.csv": "Our edges\n" + pairs("{},{}")},
    "a header as a comment": {"edges.txt": "# source target\n" + pairs("{} {}")},
    "a header between spaces": {"edges.txt": "source  target\n" + pairs("{} {}")},
    "other names": {"edges.csv": "txId1,txId2\n" + pairs("{},{}")},
    "from and to, after a weight": {"edges.csv": "weight,from,to\n" + pairs("1,{},{}")},
    "pandas's own names": {"edges.csv": text(EDGES.set_axis([0, 1], axis=1), index=True)},
    "float ends": {"edges.csv": EDGES.astype(float)},
    "NumPy's ends": {"edges.txt": pairs("{:.18e} {:.18e}")},
    "float ids": {"nodes.csv": NODES.astype({"id": float})},
    "the index as ids": {"nodes.csv": text(NODES.drop(columns="id"), index=True)},
    "node_id": {"nodes.csv": text(NODES.rename(columns={"id": "Node ID"}), index=True)},
    "R, tabs": {"nodes.tsv": r_table(NODES, "\t"), "edges.tsv": r_table(EDGES, "\t")},
    "R, spaces": {"nodes.txt": r_table(NODES.drop(columns="id"), " "), "edges.txt": r_table(EDGES, " ")},
    "a separator after each row": {"nodes.csv": "id,label,a,b\n" + text(NODES.assign(c=""), header=False)},
    "joined files": {"nodes.csv": text(NODES[:30]) + "\ufeff" + text(NODES[30:]), "edges.csv": text(EDGES) * 2},
    "averages": {"nodes.csv": text(NODES) + "Average,,0.7,2\n"},
    "averages with no name": {"nodes.csv": text(NODES) + ",,0.7,2\n"},
    "statistics": {"nodes.csv": text(NODES) + "\nTotal:,,44,120\nmean,,0.7,2\nmax,tea,1.5,4\n"},
    "row numbers": {"nodes.csv": NODES.assign(n=range(1, N + 1), index=[*range(30)] * 2)},
    "other ids": {"nodes.csv": NODES.assign(userId=np.arange(N) * 977, new_id=np.arange(N)[::-1])},
    "splits": {"nodes.csv": NODES.assign(train_mask=NODES.b < 3, isTest=NODES.b // 4, part=["train", "val"] * 30)},
    "titles and blanks": {"nodes.csv": NODES.assign(name=[f"Person {n // 2}" for n in range(N)], timeset="")},
    "a few remarks": {"nodes.csv": NODES.assign(Remarks=["checked", *[""] * (N - 1)])},
    "a drawing": {"nodes.csv": BARE.assign(**dict.fromkeys([*"rgbxy", "size"], NODES.b)), "features.csv": NODES},
    "a long cell": {"nodes.csv": NODES.assign(story=["x" * 140_000 + "\n.", *["y"] * (N - 1)])},
    "wide features": {"nodes.csv": BARE, "features.csv": NODES[::-1]},
    "features in order": {"nodes.csv": BARE, "node_features.tsv": text(NODES[["a", "b"]], sep="\t")},
    "features without a header": {"nodes.csv": BARE, "features.txt": text(NODES[["a", "b"]], sep=" ", header=False)},
    "features after ids": {"nodes.csv": BARE, "features.csv": text(NODES[["id", "a", "b"]][::-1], header=False)},
    "pandas's features": {"nodes.csv": BARE, "features.csv": NODES[["a", "b"]].set_axis([0, 1], axis=1)},
    "melted features": {"nodes.csv": BARE, "features.csv": NODES.melt("id", ["a", "b"]).assign(year=2024)},
    "features in both": {"nodes.csv": NODES.drop(columns="b"), "features.csv": NODES[["id", "b"]]},
}


@pytest.mark.parametrize("name", SAME_GRAPH)
def test_each_form_gives_the_clean_graph(folder, name):
    assert_clean(folder(SAME_GRAPH[name]))


@pytest.mark.parametrize(
    ("files", "values"),
    [
        ({"nodes.csv": text(NODES).encode("cp1252")}, {"encoding": "cp1252"}),
        (
            {"nodes.csv": text(NODES).encode("utf-16"), "edges.txt": pairs("{} {}").encode("utf-16")},
            {"encoding": "UTF-16"},
        ),
        ({"nodes.csv": text(NODES, header=False)}, {"header": False, "label_column": "2"}),
        ({"nodes.csv": pd.concat([NODES, NODES[7:8]])}, {"repeated_rows": "drop"}),
        ({"nodes.csv": pd.concat([NODES, NODES[7:8].assign(b=9)])}, {"repeated_rows": "first"}),
        ({"nodes.csv": pd.concat([NODES[7:8].assign(b=9), NODES])}, {"repeated_rows": "last"}),
        ({"nodes.csv": text(NODES.replace({"b": {3: None}}), na_rep=".")}, {"fill_gaps": "3"}),
        (
            {"nodes.csv": NODES.rename(columns={"label": "kind"}).assign(Label="item " + BARE.id.astype(str))},
            {"label_column": "kind"},
        ),
        ({"nodes.csv": NODES, "nodes.tsv": "old"}, {"nodes_file": "nodes.csv"}),
    ],
    ids=lambda value: next(iter(value)),
)
def test_a_refusal_names_the_setting_that_gives_the_clean_graph(folder, files, values):
    with pytest.raises(InputError, match=f"data.{next(iter(values))}"):
        folder(files)
    assert_clean(folder(files, **values))


def test_files_of_other_names_are_found_or_named(folder):
    assert_clean(folder({"town_edges.csv": EDGES, "town_target.csv": NODES}, alone=True))
    assert_clean(folder({"edge.csv": EDGES, "people.csv": NODES}, alone=True))
    files = {"calls.csv": EDGES, "people.csv": NODES, "README.txt": "", "town.json": "{}"}
    with pytest.raises(InputError, match=r"'calls.csv', 'people.csv'.*data.nodes_file and data.edges_file"):
        folder(files, alone=True)
    graph = folder(files, alone=True, nodes_file="people.csv")
    assert_clean(graph)
    assert graph.dropped[-1].endswith(": 'README.txt', 'town.json'.")


def test_a_long_table_of_features_has_zeros_where_it_lists_nothing(folder):
    rows = "node,column,value\n" + "".join(f"{node},{node % 5},2\n" for node in range(1, N))
    graph = folder({"nodes.csv": BARE, "features.csv": rows + "1,1,2\n99,0,1\n"})
    assert_clean(graph, 2 * np.eye(5)[NODES.b] * (np.arange(N) > 0)[:, None])
    assert "1 rows of features.csv belong to no node" in graph.dropped[0]
    with pytest.raises(InputError, match=r"row 61.*row 2 gives this node and column another value"):
        folder({"nodes.csv": BARE, "features.csv": rows + "1,1,3\n"})
    words = "node,word\n" + "".join(f"{node},w{word}\n" for node in range(N) for word in (node % 5, 5))
    assert_clean(folder({"nodes.csv": BARE, "features.csv": words}), np.c_[np.eye(5)[NODES.b], np.ones(N)])
    assert_clean(folder({"features.csv": "?"}, features_file="none"))


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"edges.txt": "0 3 4\n1 4\n"}, "row 2 has 2 cells"),
        ({"edges.txt": "# top\n0 3\n\n1 x\n"}, "row 4, column '2': 'x' is not an id"),
        ({"edges.txt": "70 80\n0 3\n"}, "row 1, column '1': '70' is not an id"),
        ({"edges.csv": text(EDGES[::-1].reset_index(drop=True), index=True, header=False)}, "could number the rows"),
        ({"edges.csv": "source,target\n0.5,3\n"}, "'0.5' is not an id"),
        ({"edges.csv": "source,target\n1.2e+03,3\n", "nodes.csv": NODES.replace({"id": {0: 1200}})}, "not an id"),
        ({"nodes.csv": NODES.assign(label=np.arange(N) % 30 / 8)}, "continuous"),
        ({"nodes.csv": NODES.assign(label=np.arange(N) % 50)}, "nearly unique"),
        ({"nodes.csv": text(NODES.assign(user_id=NODES.id[::-1].values).drop(columns="id"), index=True)}, "id_column"),
        (
            {"nodes.csv": text(NODES[:9]) + text(NODES[9:]).replace("\n11,milk,1.0", "\n11,milk,x")},
            "row 14",
        ),
        ({"nodes.csv": "id,label,a\n0,x,0,5\n1,y,1,5\n"}, "row 2 has 4 cells"),
        ({"nodes.csv": BARE, "features.csv": NODES[1:]}, "no features for the node '0'.*fill_gaps"),
    ],
    ids=range(12),
)
def test_what_is_ambiguous_or_wrong_is_refused(folder, files, message):
    with pytest.raises(InputError, match=message):
        folder(files)


@pytest.mark.parametrize(
    ("labels", "counts", "unlabelled"),
    [
        ([".", "1", "0", "1", "0"], [24, 24], 12),
        (["1", "2", "unknown", "unknown"], [15, 15], 30),
        (["licit", "illicit", "Unknown", "NA"], [15, 15], 30),
        (["0", "1", "-999", ".a"], [15, 15], 30),
        (["-1", "1", "?"], [20, 20], 20),
        (["-2", "-1", "0"], [20, 20, 20], 0),
        (["known", "unknown"], [30, 30], 0),
        (["none", "mild", "average"], [20, 20, 20], 0),
    ],
)
def test_marks_of_a_missing_label_are_no_class(folder, labels, counts, unlabelled):
    graph = folder({"nodes.csv": NODES.assign(label=np.resize(labels, N))})
    assert np.bincount(graph.labels + 1).tolist() == [unlabelled, *counts]


@pytest.mark.parametrize("how", ["mean", "median", 0])
def test_gaps_are_filled_as_pandas_fills_them(folder, how):
    holed = NODES[["a", "b"]].mask(np.random.default_rng(0).random((N, 2)) < 0.2)
    graph = folder({"nodes.csv": text(BARE.join(holed), na_rep="NA", sep=";", decimal=",")}, fill_gaps=how)
    np.testing.assert_allclose(graph.features.toarray(), holed.fillna(getattr(holed, how)() if how else 0), 1e-6)
    assert f"{holed.isna().sum().sum()} gaps in 2 features" in graph.notes[1]
    with pytest.raises(InputError, match="'many' is not a finite"):
        folder({"nodes.csv": text(BARE.join(holed), na_rep="many")}, fill_gaps=how)


def test_a_split_in_the_table_is_used_only_on_request(folder):
    from fedtd_fast.importers.bookkeeping import SPLIT_WORDS as WORDS

    words = np.resize(["train", "train", "val", "test"], N)
    masks = {f"{word}_mask": words == word for word in set(words)}
    for columns in ({"split": words}, masks):
        graph = folder({"nodes.csv": NODES.assign(**columns)}, split="given")
        assert_clean(graph)
        assert graph.split.tolist() == [WORDS[word] for word in words] and not graph.dropped


def test_a_plain_table_loses_its_row_numbers_unless_they_are_kept(read, tmp_path):
    table = NODES.rename(columns={"id": "index"}).assign(mach_number=np.arange(N) / 7, acid=np.arange(N) * 37 % 101)
    (path := tmp_path / "t.csv").write_text(text(table) + ",Mean,1,1,1,1\n", "utf-8")
    samples = read(path)
    assert (samples.columns, samples.classes) == (("a", "b", "mach_number", "acid"), 3)
    assert "row numbers or ids: 'index'" in samples.dropped[1]
    assert read(path, keep_columns="index").columns[0] == "index"


def test_an_average_of_the_labels_is_no_class(read, tmp_path):
    (path := tmp_path / "t.csv").write_text(text(pd.DataFrame({"a": NODES.a, "label": NODES.b % 2})) + "0.7,0.4\n")
    assert read(path).class_names == ("0", "1")


def test_a_plain_table_without_a_header_has_numbered_columns(read, tmp_path):
    (path := tmp_path / "t.data").write_text(text(NODES[["a", "b", "label"]], header=False), "utf-8")
    with pytest.raises(InputError, match=r"data.header=false, and data.label_column"):
        read(path)
    samples = read(path, header=False, label_column="3")
    assert (samples.columns, samples.classes, len(samples.train.labels) + len(samples.test.labels)) == (
        ("1", "2"),
        3,
        N,
    )


def test_folders_of_graphs_are_not_images(read, tmp_path):
    for name in ("north", "south"):
        (tmp_path / name).mkdir()
        for file in ("nodes.csv", "edges.csv", "plot.png"):
            (tmp_path / name / file).touch()
    with pytest.raises(InputError, match="2 graphs, 'north', 'south'"):
        read(tmp_path)


def test_parquet_parts_take_columns_from_their_folders(read, tmp_path):
    NODES.to_parquet(tmp_path / "table", partition_cols=["label"])
    samples = read(tmp_path / "table")
    assert (samples.class_names, samples.columns) == (("café", "milk", "tea"), ("a", "b"))
    NODES.drop(columns="id").to_parquet(tmp_path / "nodes.parquet")
    (tmp_path / "edges").mkdir()
    for number, part in enumerate((EDGES[:9], EDGES[9:].astype("int32"))):
        part.to_parquet(tmp_path / f"edges/part-0000{number}.snappy.parquet", index=False)
    assert_clean(read(tmp_path))
    NODES.to_parquet(tmp_path / "edges/part-00002.snappy.parquet")
    with pytest.raises(InputError, match="differ in the columns"):
        read(tmp_path)


def test_a_sheet_is_found_by_its_header_or_named(read, tmp_path):
    def save(**sheets):
        with pd.ExcelWriter(tmp_path / "t.xlsx") as book:
            for name, frame in sheets.items():
                frame.to_excel(book, sheet_name=name, index=False, startrow=1)
        return tmp_path / "t.xlsx"

    samples = read(save(About=pd.DataFrame({"Made in": [2024]}), Data=NODES))
    assert samples.columns == ("a", "b") and "'About'" in samples.dropped[0]
    with pytest.raises(InputError, match=r"'Old', 'New'.*data.sheet"):
        read(path := save(Old=NODES, New=NODES.replace({"b": {4: "x"}})))
    assert read(path, sheet="old").fingerprint() == samples.fingerprint()
    with pytest.raises(InputError, match="New: row 7, column 'b': 'x'"):
        read(path, sheet="New")

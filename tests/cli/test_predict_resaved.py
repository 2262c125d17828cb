"""`fedtd predict` on a graph that was saved otherwise than the one of training."""

from pathlib import Path

import numpy as np
import pandas as pd

import fedtd_fast

IDS = np.arange(120) - 2
NODES = pd.DataFrame({"id": IDS, "label": np.where(IDS % 2, 1, -1), "c": np.where(IDS % 2, "1", "2.5"), "size": 0})


def write(folder, nodes):
    Path(folder).mkdir()
    nodes.to_csv(Path(folder, "nodes.csv"), index=False)
    pd.DataFrame({"source": IDS[:-4], "target": IDS[4:]}).to_csv(Path(folder, "edges.csv"), index=False)
    return Path(folder)


def test_categories_and_features_are_as_in_training_and_numbers_stay_numbers(fedtd):
    options = {"clients": 2, "rounds": 8, "attack": "none", "defense": "fedavg", "data.category_columns": "c"}
    fedtd_fast.run(dataset=write("old", NODES), **options, out="run")
    resaved = NODES.assign(c=["other", *np.where(IDS[1:] % 2, "1.0", "2,50")])
    ran = fedtd("predict run", write("new", resaved))
    assert "left out: 'c=other'." in ran.err
    assert [line.split(",")[:2] for line in ran.out.splitlines()[2:]] == NODES[["id", "label"]][1:].astype(
        str
    ).values.tolist()
    assert fedtd("predict run", write("counting", NODES.assign(size=range(120)))).status == 0

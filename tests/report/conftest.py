"""One real study, one full of awkward names and a large one, each reported once."""

import pytest

from fedtd_fast import run_study
from fedtd_fast.defenses import DEFENSES
from fedtd_fast.report.build import write_report
from tests.report.made_up import cell, save

STUDY = """
rounds = 2
eval_every = 1
local_epochs = 2
participation = 0.8
partition = "louvain"
seeds = [0, 1]
device = "cpu"
keep_features = true
set = { data.nodes = 400, data.features = 32, attack.features = "fixed", defense.tau = 0.8 }

[grid]
clients = [10, 12]
defense = ["fedavg", "fedtd"]
"""
AWKWARD = [
    "<script>document.title = 1</script>",
    '"><b id="injected">&amp;{{ 7 * 7 }}',
    r"$\frac{$ 50% #1 a_b ^~ \input{x}",
    "=1+1",
    "[_hidden]\x1b\n",
]


@pytest.fixture(scope="session")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("real")
    (folder / "study.toml").write_text(STUDY)
    run_study(folder / "study.toml", folder, workers=0)
    write_report(folder)
    return folder


@pytest.fixture(scope="session")
def awkward_names():
    return AWKWARD


@pytest.fixture(scope="session")
def awkward(tmp_path_factory):
    cells = [
        cell({"defense": name, "seed": seed}, 60 + place + seed, options={"defense": "fedtd", "defense.tau": place})
        for place, name in enumerate(AWKWARD)
        for seed in (0, 1)
    ]
    cells[0]["result"]["notes"] = AWKWARD[:2]
    cells.append(cell({"defense": "fedavg", "seed": 0}, error=AWKWARD[0]))
    folder = save(tmp_path_factory.mktemp("awkward"), cells, name=AWKWARD[0], description=AWKWARD[1])
    write_report(folder, png=True)
    return folder


@pytest.fixture(scope="session")
def wide(tmp_path_factory):
    """More datasets and defenses than one table or one page of figures holds, some of which did not learn."""
    cells = [
        cell({"dataset": name, "defense": defense, "seed": seed}, 28 + place + seed, 10 * seed, majority_accuracy=30)
        for name in (*AWKWARD[1:3], "cora", "cs", "photo")
        for place, defense in enumerate(DEFENSES.names()[:11])
        for seed in (0, 1)
    ]
    return write_report(save(tmp_path_factory.mktemp("wide"), cells)).parent

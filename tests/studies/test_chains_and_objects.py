"""Studies of chains, classes and objects give what `run` gives for each."""

from dataclasses import dataclass

import pytest
import torch

import fedtd_fast
from fedtd_fast import InputError, load_study
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.defenses.base import Defense, Verdict
from fedtd_fast.defenses.flame import FLAME
from fedtd_fast.defenses.norm_clip import NormClip
from fedtd_fast.report import build
from fedtd_fast.report.sections import means, records
from fedtd_fast.studies.comparison import comparison
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.runner import Plan

RUN = {"clients": 4, "rounds": 3, "local_epochs": 2, "data.nodes": 200, "attack.features": "fixed"}


@dataclass
class Slowed(Defense):
    rate: float = 0.5

    def aggregate(self, round):
        return Verdict(torch.lerp(round.model, super().aggregate(round).model, self.rate))


@pytest.fixture
def plan(study_file):
    return lambda text, **how: Plan(read_definition(study_file(text), **how))


def of_defense(cell):
    return {name: value for name, value in cell.options.items() if name.startswith("defense")}


def test_a_setting_reaches_its_defense_alone_and_in_a_chain(plan):
    cells = plan("""
        set.defense.bound = 2.0
        grid.defense = ["fedavg", "flame", ["norm-clip", "flame"]]
        grid."defense.flame.noise" = [0.0, 0.5]
        """).cells
    chain = {"defense": "norm-clip+flame", "defense.norm_clip.bound": 2.0}
    assert [*map(of_defense, cells)] == [
        {"defense": "fedavg"},
        *({"defense": "flame", "defense.noise": noise} for noise in (0.0, 0.5)),
        *(chain | {"defense.flame.noise": noise} for noise in (0.0, 0.5)),
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('defense = "norm-clip+flame"\nset.defense.krum.attackers = 1', "does not name one of the defenses"),
        ('defense = "norm-clip+flame"\nset.defense.flame.nois = 1', r"defense\.flame\.noise"),
        ('grid.defense = ["prune+fedtd-guard"]', "own way to predict"),
        ('defense = ["norm-clip", "flame"]', r"written a\+b"),
    ],
)
def test_a_mistake_in_a_chain_is_found_before_anything_runs(plan, text, message):
    with pytest.raises(InputError, match=message):
        plan(text)


@pytest.mark.parametrize("space", ["norm-clip.bound", '"norm-clip+flame".norm-clip.bound'])
def test_a_chain_is_searched_by_its_own_space_or_by_those_of_its_stages(plan, space):
    trials = plan(f'defense = "norm-clip+flame"\nsearch.{space} = [1.0, 2.0]').trials
    assert [trial.get("defense.norm_clip.bound") for trial in trials] == [1.0, 2.0]


def test_a_chain_with_a_file_beside_the_study_runs_and_reports(play, saboteur, tmp_path, monkeypatch):
    study = play('grid.defense = ["fedavg", "norm-clip+saboteur.py:Saboteur"]\nset.defense.norm-clip.bound = 0.1')
    alone = fedtd_fast.run(**RUN, defense=[NormClip(bound=0.1), saboteur])
    assert study.cells[1].result["auc"] == alone.auc != study.cells[1].controls["no_defense"]["auc"]
    monkeypatch.setattr(build, "SECTIONS", [means.results, records.settings])
    page = build.write_report(study.folder).read_text(encoding="utf-8")
    assert "Norm-clip+saboteur.py:Saboteur" in page and str(tmp_path.parent) not in page


def test_a_comparison_levels_the_guard_in_a_chain_too():
    cell = Plan(comparison({}, ["renyi"], ["norm-clip+fedtd-guard"], 1)).cells[1]
    assert (cell.get("defense.fedtd_guard.length"), cell.get("defense.fedtd_guard.label_prior")) == (0, False)


def test_objects_are_cells_like_their_names_and_resume(play, plan):
    defenses = [FLAME(noise=0.0), Slowed, Slowed(rate=0.1), [NormClip(bound=0.1), "flame"]]
    study = play("", grid={"defense": defenses})
    assert study.axes["defense"] == [
        "flame, noise=0.0",
        "Slowed",
        "Slowed, rate=0.1",
        "norm-clip+flame, norm_clip.bound=0.1",
    ]
    assert [cell.result["auc"] for cell in study.cells] == [fedtd_fast.run(**RUN, defense=at).auc for at in defenses]
    assert study.cells[0].key == plan('defense = "flame"\nset.defense.noise = 0.0').cells[0].key
    assert play("", grid={"defense": defenses}).cells == study.cells
    (cell,) = plan("", overrides={"attack": ATTACKS.load("ba")(scale=2.0)}).cells
    assert (cell.get("attack"), cell.get("attack.scale")) == ("ba", 2.0)


def test_what_no_worker_could_import_runs_here_and_is_never_stale(play):
    def slowed_to(rate):
        class Local(Defense):
            def aggregate(self, round):
                return Slowed(rate).aggregate(round)

        return Local

    altered = Slowed()
    altered.rate = torch.tensor(0.0)
    moving, still = play("", grid={"defense": [slowed_to(1.0), altered]}, workers=2).cells
    assert moving.result["accuracy"] != still.result["accuracy"] == still.result["untrained_accuracy"]
    folder = play("", grid={"defense": [slowed_to(0.0)]}).folder
    assert list(load_study(folder).accuracy) == [still.result["accuracy"]]

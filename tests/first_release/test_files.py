"""What the first release saved (see write_files.py) opens whole, predicts as it did and reruns as it did."""

import csv
import json
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedtd_fast
from fedtd_fast import InputError, settings
from fedtd_fast.config import Config
from fedtd_fast.defenses.fedavg import FedAvg
from fedtd_fast.engine.federation import Federation
from fedtd_fast.report.build import write_report
from fedtd_fast.studies.first_release import CORRECTED
from fedtd_fast.studies.results import open_study

pytestmark = pytest.mark.usefixtures("files")
RUNS = sorted(path.name for path in (Path(__file__).parent / "files/runs").iterdir())
SCORES = ("accuracy", "attack_success", "target_recall", "attacker_weight", "attacker_share", "tpr", "tnr")


def saved(name):
    return json.loads(Path("runs", name, "result.json").read_text())


def assert_same_scores(new, old):
    assert {name: new[name] for name in SCORES} == pytest.approx({name: old[name] for name in SCORES}, abs=0.01)


@pytest.mark.filterwarnings("ignore:The saved model does not give")
@pytest.mark.parametrize("name", RUNS)
def test_a_model_predicts_as_it_did(name):
    cases, old = safetensors.torch.load_file("predictions.safetensors"), saved(name)
    model = fedtd_fast.load_model(f"runs/{name}", old["config"]["model"] if name.startswith("own") else None)
    logits = model(cases["x"], cases["edge_index"]) if old["kind"] == "graph" else model(cases["rows"])
    torch.testing.assert_close(logits, cases[name], rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", RUNS)
def test_a_config_reruns_as_it_did(name):
    """Those named hooks-* have a defense and an attack from files/hooks.py, which override every hook."""
    old, new = saved(name), fedtd_fast.run(**tomllib.loads(Path("runs", name, "config.toml").read_text()))
    assert old.keys() <= new.keys() and old["history"][-1].keys() <= new.history[-1].keys()
    assert new.config["defaults"] == 1 and new.config["set"].items() >= old["config"]["set"].items()
    assert new.attackers == old["attackers"]
    assert [record["clients"] for record in new.history] == [record["clients"] for record in old["history"]]
    weights = safetensors.torch.load_file(f"runs/{name}/model.safetensors")
    assert {key: value.shape for key, value in new.model.items()} == {key: own.shape for key, own in weights.items()}
    if name != "fedtd":  # Its homophily has been corrected.
        # Adam turns rounding into a whole step where a gradient all but cancels, as a few of GAT's do.
        gaps = torch.cat([(new.model[key] - own).abs().flatten() for key, own in weights.items()])
        assert (gaps < 2e-4).float().mean() > 0.99 and gaps.max() < 0.02
        assert_same_scores(new, old)


def test_a_result_opens_whole_and_its_config_repeats_the_run():
    old = saved("gcn")
    result = fedtd_fast.Result(**old)
    assert {name: result[name] for name in old} == old
    again = fedtd_fast.run(**result.config, controls=True)
    for name, scores in old["controls"].items():
        assert_same_scores(again.controls[name], scores)


@dataclass
class Newer(FedAvg):
    reading: str = settings.changed("better", was="plain")


def test_a_new_default_reaches_all_but_the_first_releases_configs():
    def reading(options):
        return Config.from_options(options).build(Newer, "defense").reading

    old = saved("gcn")["config"]
    assert [reading({}), reading(old), reading({"defaults": 1})] == ["better", "plain", "plain"]
    assert reading(old | {"defaults": 2}) == reading(old | {"defense.reading": "better"}) == "better"
    new = fedtd_fast.run(**old | {"defaults": 2, "defense": Newer, "rounds": 1}).config
    assert (new["set"].pop("defense.reading"), reading(new)) == ("better", "better")


def test_a_study_opens_whole_and_reports():
    table, study = fedtd_fast.load_study("study"), open_study("study")
    old = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    assert len(table) == len(old) == 6 and old[0].keys() <= set(table)
    assert list(table.accuracy) == [float(row["accuracy"]) for row in old]
    assert [len(study.details(cell)["history"]) for cell in study.cells] == [4] * 6
    assert table[["macro_f1", "auc", "class_recall", "balanced_accuracy", "average_precision"]].isna().all(axis=None)
    assert table.verdict.str.contains("learn").all()
    page = write_report("study", metrics=["auc", "accuracy"]).read_text()
    assert "FoolsGold" in page and "AUC has no value in 6 cells: the release that ran them did not measure it" in page
    assert set(re.findall('<td data-label="AUC"[^>]*>([^< ]*)', page)) == {"–"}


def test_a_checkpoint_goes_on_to_its_cells_result():
    (path,) = Path().glob("*.checkpoint")
    (cell,) = (cell for cell in open_study("study").cells if cell.key == path.stem)
    state = safetensors.torch.load_file(path)
    federation = Federation(Config.from_options(cell.result["config"]))
    federation.restore(state, json.loads(state.pop("described").numpy().tobytes())["history"])
    assert federation.state().keys() == state.keys() and len(state) > 1
    assert [federation.step()["round"], federation.step()["round"]] == [3, 4]
    assert_same_scores(federation.result(), cell.result)


def test_a_study_reruns_as_it_did():
    old = open_study("study").cells
    with pytest.raises(InputError, match="6 finished cells"):
        fedtd_fast.run_study("study.toml", "study", workers=0)
    new = fedtd_fast.run_study("study.toml", "study", workers=0, other_code="rerun").cells
    assert [cell.key for cell in new] == [cell.key for cell in old]
    for before, after in zip(old, new, strict=True):
        assert after.result["config"]["set"].items() >= before.result["config"]["set"].items()
        if before.axes["defense"] not in CORRECTED:
            assert_same_scores(after.result, before.result)


def test_old_and_new_cells_never_mix():
    def grown(**options):
        cells = fedtd_fast.run_study("study.toml", "study", workers=0, other_code="keep", **options).cells
        return [cell.result["config"].get("defaults") for cell in cells]

    assert grown() == [None] * 6
    with pytest.raises(InputError, match="fedtd has been corrected"):
        grown(grid={"seed": [0, 2]})
    more = {"seed": [0], "defense": ["fedavg", "median", "fedtd"]}
    assert grown(grid=more) == grown(grid=more) == [None, 1, None]
    assert grown(grid=more, set={"defaults": 2}) == grown(grid=more) == [2, 2, 2]
    with pytest.raises(InputError, match="the same `defaults`"):
        grown(grid={"defaults": [1, 2]})


def test_another_study_in_an_old_folder_has_the_present_defaults():
    study = fedtd_fast.run_study("study.toml", "study", workers=0, set={"rounds": 1}, grid={"seed": [0]})
    assert {cell.result["config"]["defaults"] for cell in study.cells} == {2}

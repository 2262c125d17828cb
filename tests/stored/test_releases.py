"""What each release saved (see write.py) opens whole, predicts as it did and reruns as it did."""

import csv
import json
import shutil
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.cli import main
from fedtd_fast.config import Config, read_options
from fedtd_fast.engine.federation import Federation
from fedtd_fast.report import build
from fedtd_fast.report.sections import means, summary
from fedtd_fast.storage import migrations
from fedtd_fast.studies.results import open_study

HERE = Path(__file__).parent
RELEASES = ("5b98e13", "84ff463")
RUNS = [(release, path.name) for release in RELEASES for path in sorted((HERE / release / "runs").iterdir())]
SCORES = ("accuracy", "attack_success", "target_recall", "attacker_weight", "attacker_share", "tpr", "tnr")
# These methods have been corrected since.
CORRECTED = {"fedtd", "fedtd-without-homophily", "fedtge", "fggp", "own-graph-model"}
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture(autouse=True)
def _in_a_copy(release, tmp_path, monkeypatch):
    """The configs name their data and their code by relative paths."""
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / release))


def saved(name):
    return json.loads(Path("runs", name, "result.json").read_text())


def upgrade_warnings(result):
    return [text for text in result["warnings"] if "0.1.0" in text]


def assert_same_scores(new, old):
    assert {name: new[name] for name in SCORES} == pytest.approx({name: old[name] for name in SCORES}, abs=0.01)


@pytest.mark.filterwarnings("ignore:The saved model does not give")
@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_run_opens_whole_and_its_model_predicts_as_it_did(name):
    cases, old = safetensors.torch.load_file("predictions.safetensors"), saved(name)
    result = fedtd_fast.Result(**old)
    assert {field: result[field] for field in old} == old
    model = fedtd_fast.load_model(f"runs/{name}", old["config"]["model"] if name.startswith("own") else None)
    if old["kind"] in ("graph", "whole-graph"):
        logits = model(cases["x"][:, : model.description.architecture.input_shape[0]], cases["edge_index"])
    else:
        logits = model(cases["rows" if old["kind"] == "table" else "pixels"])
    torch.testing.assert_close(logits, cases[name], rtol=1e-4, atol=1e-5)


# The hooks-* runs override methods that the manual does not show.
@pytest.mark.parametrize(("release", "name"), [run for run in RUNS if not run[1].startswith("hooks")])
def test_a_config_reruns_as_it_did_and_says_that_it_is_old(name):
    old, new = saved(name), fedtd_fast.run(**tomllib.loads(Path("runs", name, "config.toml").read_text()))
    kept = {key: value for key, value in old["config"]["set"].items() if key in new.config["set"]}
    assert new.config["set"].items() >= kept.items() and new.attackers == old["attackers"]
    assert new.config["set"]["attack.count_target"] == (old["kind"] == "graph")
    assert all(
        key in " ".join(upgrade_warnings(new)) for key in {"attack.count_target", *old["config"]["set"]} - {*kept}
    )
    if old["config"]["set"].get("defense.detect"):
        # The detector, which left nobody out in this run, is deleted.
        old |= {"tpr": None, "tnr": None}
    if name not in CORRECTED:
        assert_same_scores(new, old)


@each_release
def test_a_results_config_repeats_its_controls_and_is_then_saved_in_todays_format():
    old = saved("gcn")
    again = fedtd_fast.run(**old["config"], controls=True, out="again")
    for name, scores in old["controls"].items():
        assert_same_scores(again.controls[name], scores)
    options = read_options(Path("again/config.toml"))
    assert options["format_version"] == again.format_version == 2 and upgrade_warnings(again)
    third = fedtd_fast.run(**options)
    assert_same_scores(third, old)
    assert not upgrade_warnings(third)


@pytest.mark.parametrize("release", RELEASES[:1])
def test_a_hand_written_config_has_todays_defaults_however_much_it_spells_out():
    old = read_options(Path("runs/guard/config.toml"))
    del old["format_version"]
    today = Config.from_options({})
    options = {name: value for name, value in old.items() if "." not in name} | {"attack.first_round": 1}
    resolved = fedtd_fast.run(**old).config
    everything = {name: value for name, value in resolved.items() if name != "format_version"}
    for written in (options, everything, old | {"format_version": 2}):
        assert Config.from_options(written).upgrade is today.upgrade is None
    assert Config.from_options(old | {"train.label_prior": True}).upgrade.values["defense.jury"] is False


@each_release
def test_a_config_from_which_settings_were_removed_is_still_known_as_old(capsys):
    path = Path("runs/gcn/config.toml")
    lines = path.read_text().splitlines(keepends=True)
    path.write_text("".join(line for line in lines if not line.startswith(('"train.', '"partition.'))))
    with pytest.raises(SystemExit, match="0"):
        main(["run", str(path), "--json", "--defense", "fedtd-guard"])
    result = json.loads(capsys.readouterr().out)
    used = result["config"]["set"]
    assert used["attack.count_target"] and upgrade_warnings(result)
    assert used["train.optimizer"] == ("adamw-kept" if "defaults" in saved("gcn")["config"] else "adamw")
    assert used["defense.jury"], "a defense that was put in afterwards is today's"


@each_release
def test_a_deleted_setting_is_dropped_with_a_warning_from_old_configs_only(monkeypatch):
    monkeypatch.setitem(migrations.DELETED, "train.gone", migrations.always)
    options = saved("gcn")["config"] | {"train.gone": 1}
    assert "may differ" in (said := upgrade_warnings(fedtd_fast.run(**options))[-1]) and "train.gone" in said
    with pytest.raises(InputError, match=r"unknown setting 'train\.gone'"):
        fedtd_fast.run(**options, format_version=2)


@pytest.mark.parametrize("release", RELEASES[:1])
def test_an_old_config_keeps_its_attacks_schedule_and_says_what_cannot_be_kept():
    def rerun(attack):
        result = fedtd_fast.run(format_version=1, attack=attack, rounds=1, malicious=0, set={"data.nodes": 200})
        return result.config["set"], upgrade_warnings(result)[-1]

    used, said = rerun("ugba")
    assert (used["attack.start_length"], used["attack.generator_steps"]) == (0, 400) and "may differ" in said
    used, said = rerun("opt-gdba")
    assert (used["attack.retrain_every"], used["attack.generator_steps"]) == (1, 1) and "may differ" not in said


@pytest.mark.parametrize("release", RELEASES[:1])
@pytest.mark.parametrize(
    ("options", "message"),
    [({"defaults": 1}, "is gone"), ({"format_version": 3}, "later release"), ({"format_version": "two"}, "whole")],
)
def test_a_format_that_cannot_be_read_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        fedtd_fast.run(**options)


@each_release
def test_a_study_opens_whole_and_its_report_says_what_success_counts(monkeypatch):
    table, study = fedtd_fast.load_study("study"), open_study("study")
    old = list(csv.DictReader(Path("study/results.csv").read_text().splitlines()))
    assert len(table) == len(old) == 6 and old[0].keys() <= set(table)
    for name in ("accuracy", "attack_success", "failure_rate", "balanced", "seconds_per_round"):
        assert list(table[name]) == [float(row[name]) for row in old]
    assert [len(study.details(cell)["history"]) for cell in study.cells] == [4] * 6
    assert table["attack.count_target"].all() and table.victims.isna().all()
    monkeypatch.setattr(build, "SECTIONS", [summary.summary, means.results])
    page = build.write_report("study").read_text()
    assert "FoolsGold" in page and "counts inputs that truly have the target class" in page


@each_release
def test_a_checkpoint_goes_on_to_its_cells_result():
    (path,) = Path().glob("*.checkpoint")
    (cell,) = (cell for cell in open_study("study").cells if cell.key == path.stem)
    state = safetensors.torch.load_file(path)
    federation = Federation(Config.from_options(cell.result["config"]))
    federation.restore(state, json.loads(state.pop("described").numpy().tobytes())["history"])
    assert [federation.step()["round"], federation.step()["round"]] == [3, 4]
    assert_same_scores(federation.result(), cell.result)


@each_release
def test_an_old_study_takes_no_new_cells_and_loses_none():
    old, small = fedtd_fast.load_study("study"), {"grid": {"defense": ["fedavg"], "seed": [0]}, "workers": 0}
    for other_code in (None, "keep"):
        with pytest.raises(InputError, match="earlier release"):
            fedtd_fast.run_study("study.toml", "study", other_code=other_code)
    Path("study.toml").write_text("rounds = 1\nattack = 'none'")
    assert len(fedtd_fast.run_study("study.toml", "study", other_code="rerun", **small).cells) == 1
    assert fedtd_fast.load_study("study/earlier/1").equals(old)

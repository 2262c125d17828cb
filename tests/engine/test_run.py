import dataclasses
import errno
import json
import os
import tomllib
from pathlib import Path

import pytest
import safetensors.torch
import torch

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.engine import federation
from fedtd_fast.evaluation import controls
from fedtd_fast.evaluation.cautions import cautions
from fedtd_fast.evaluation.history import SCORES

SMALL = {"clients": 4, "rounds": 3, "device": "cpu", "data.nodes": 400, "attack.features": "fixed"}


def scores(result):
    return {name: result[name] for name in SCORES}


@pytest.fixture(scope="module")
def result():
    return fedtd_fast.run(
        **SMALL, defense="norm-clip", controls=True, set={"defense.bound": 0.5, "attack.last_round": 2}
    )


def test_the_version_is_the_package_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert fedtd_fast.__version__ == project["version"]


def test_each_control_is_the_run_with_one_change(result):
    for name, defense in (("no_defense", "fedavg"), ("oracle", "oracle")):
        alone = fedtd_fast.run(**SMALL, defense=defense, set={"attack.last_round": 2})
        assert scores(result.controls[name]) == scores(alone)
    clean = fedtd_fast.run(**SMALL, malicious=0, defense="norm-clip", set={"defense.bound": 0.5})
    assert result.controls["no_attack"]["accuracy"] == clean.accuracy
    assert result.controls["no_attack"]["attack_success"] is not None
    assert clean.attack_success is None and result.success is None


def test_saved_files_repeat_the_run_and_displace_nothing(result, tmp_path):
    (tmp_path / "config.toml").write_text("# the user's own")
    result.save(tmp_path)
    assert json.loads((tmp_path / "result.json").read_text()) == dict(result)
    again = fedtd_fast.run(**tomllib.loads((tmp_path / "config.toml").read_text()), out=tmp_path)
    assert again.config == result.config
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "model.safetensors"), result.model, atol=0, rtol=0
    )
    assert (tmp_path / "earlier/1/config.toml").read_text() == "# the user's own"
    assert json.loads((tmp_path / "earlier/2/result.json").read_text()) == dict(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"defense": "fedtf"}, "Did you mean 'fedtd'"),
        ({"attack": ""}, "unknown attack"),
        ({"model": "gcnn"}, "Did you mean 'gcn'"),
        ({"dataset": "corra"}, "Did you mean 'cora'"),
        ({"defense.tua": 1}, "Did you mean 'defense.tau'"),
        ({"controls": "false"}, "true or false"),
        ({"out": __file__}, "is a file"),
        ({"out": f"{__file__}/inside"}, "cannot write"),
    ],
)
def test_mistakes_are_found_before_the_data_are_read(monkeypatch, options, message):
    monkeypatch.delattr(federation, "federate")
    with pytest.raises(InputError, match=message):
        fedtd_fast.run(**options)


def test_a_full_disk_does_not_lose_the_result(monkeypatch, tmp_path):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left") as raised:
        fedtd_fast.run(**SMALL, defense="fedavg", out=tmp_path)
    assert len(raised.value.result.history) == 3
    assert not list(tmp_path.iterdir())


def test_the_result_is_saved_before_the_controls(monkeypatch, tmp_path):
    def interrupted(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(controls, "run_controls", interrupted)
    with pytest.raises(KeyboardInterrupt):
        fedtd_fast.run(**SMALL, defense="fedavg", controls=True, out=tmp_path)
    assert json.loads((tmp_path / "result.json").read_text())["accuracy"] > 0


SOUND = {"accuracy": 80.0, "majority_accuracy": 30.0, "attacker_weight": 5.0, "attacker_share": 30.0}
SOUND |= {"attack_success_without_target": 90.0, "target_without_trigger": 4.0, "controls": None}
SOUND |= {"class_counts": None, "untrained_accuracy": None, "undefined": {}, "victims": 100}
IDLE = SOUND | {"attack_success_without_target": 10.0}
RARE = {"class_counts": [900, 100], "class_names": ["fine", "fraud"], "balanced_accuracy": 70.0}


@pytest.mark.parametrize(
    ("changes", "defense", "expected"),
    [
        ({}, "flame", None),
        ({"attacker_weight": 29.0}, "flame", "like everyone else"),
        ({"attacker_weight": 60.0}, "flame", "more than everyone else"),
        ({"attacker_weight": 30.0}, "fedavg", None),
        ({"attacker_weight": None}, "median", None),
        ({"accuracy": 30.0}, "flame", "majority class"),
        ({}, "oracle", "no attacker touched: 90.0%"),
        ({"attacker_share": None, "attacker_weight": None}, "flame", "no attacker touched"),
        ({"controls": {"no_attack": SOUND | {"attack_success_without_target": 55.0}}}, "flame", "55.0%"),
        ({"controls": {"no_attack": SOUND | {"target_without_trigger": 89.0}}}, "flame", None),
        (IDLE, "fedavg", "fails even with no defense"),
        (IDLE | {"controls": {"no_defense": IDLE}}, "flame", "fails even with no defense"),
        (IDLE | {"controls": {"no_defense": SOUND}}, "flame", None),
        (RARE | {"class_recall": [95.0, 45.0]}, "flame", "only 45.0% of the rare class 'fraud'"),
        (RARE | {"class_recall": [85.0, 55.0]}, "flame", None),
        ({"edges_kept": 1.14}, "flame", "keeps only 1.1% of the edges"),
        ({"undefined": {"auc": "of this"}}, "flame", "undefined, since of this"),
    ],
)
def test_warnings(result, changes, defense, expected):
    warnings = cautions(
        dataclasses.replace(result, **SOUND | {"edges_kept": 45.0} | changes, config={"defense": defense})
    )
    assert [expected in warning for warning in warnings] == [True] if expected else not warnings


@pytest.mark.parametrize(
    ("attack_success", "accuracy", "verdict"),
    [(19.9, 61.4, True), (20.0, 70.0, False), (1.0, 61.3, False), (None, 70.0, None)],
)
def test_the_success_rule(attack_success, accuracy, verdict):
    assert controls.succeeds({"attack_success": attack_success, "accuracy": accuracy}, {"accuracy": 64.4}) is verdict


def test_tables_are_judged_by_the_success_rule(data_root):
    judged = fedtd_fast.run(dataset="loan", data_root=data_root, rounds=2, local_epochs=1, device="cpu", controls=True)
    undefended = judged.controls["no_defense"]["accuracy"]
    assert judged.success is (judged.attack_success < 20 and judged.accuracy >= undefended - 3)

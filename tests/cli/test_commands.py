import dataclasses
import errno
import inspect
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from fedtd_fast import cli
from fedtd_fast.cli import printing, study_summary
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation

SMALL = "--clients 4 --rounds 2 --device cpu --set data.nodes=200 --set attack.features=fixed"
TOML = 'Clients = 4\nrounds = 5\ndefense = "RLR"\njson = true\n[Set]\ndata.nodes = 200\n"attack.features" = "fixed"\n'
NOISY_DEFENSE = """
from fedtd_fast.defenses.fedavg import FedAvg
print("loaded")
class Noisy(FedAvg):
    pass
"""


@pytest.mark.parametrize(
    "line",
    [
        *("--help", "run --help", "list", "list --json", "list demo", "list fedtf"),
        *("run --defense fedtf", "study fedtd-mian --dry-run"),
    ],
)
def test_quick_answers_import_neither_torch_nor_numpy(line):
    command = [sys.executable, "-X", "importtime", "-m", "fedtd_fast", *line.split()]
    finished = subprocess.run(command, capture_output=True, text=True)
    imported = {entry.rpartition("|")[2].strip() for entry in finished.stderr.splitlines()}
    assert "typer" in imported and not {"torch", "numpy"} & imported
    assert finished.returncode == (2 if "Did you mean" in finished.stderr else 0)


def test_every_option_has_a_flag():
    assert {field.name for field in dataclasses.fields(Config)} - {"set", "format_version", "upgrade"} <= set(
        inspect.signature(cli.run.command).parameters
    )


def test_list(fedtd):
    names = json.loads(fedtd("list --json").out)
    assert list(names) == ["datasets", "partitions", "models", "attacks", "defenses", "studies"]
    assert {"gcn", "cnn"} <= set(names["models"]) and "fedtd-main" in names["studies"]
    assert all(name in fedtd("list").out for name in ("cora", "louvain", "trimmed-mean"))


def test_json_stands_alone_and_equals_the_saved_result(fedtd):
    Path("noisy.py").write_text(NOISY_DEFENSE)
    ran = fedtd(f"run {SMALL} --defense noisy.py:Noisy --json --out here")
    assert ran.status == 0 and "loaded" in ran.err and "2/2" in ran.err
    assert json.loads(ran.out) == json.loads(Path("here/result.json").read_text())


def test_the_summary_shows_controls_reasons_and_notes_and_obeys_no_markup(fedtd):
    Path("[bold]:smile:\x1b.py").write_text(NOISY_DEFENSE)
    ran = fedtd(f"run {SMALL} --controls --out here --defense", "[bold]:smile:\x1b.py:Noisy")
    saved = json.loads(Path("here/result.json").read_text())
    line = next(line for line in ran.out.splitlines() if line.startswith("Accuracy"))
    assert line.split()[1:] == [f"{run['accuracy']:.1f}" for run in (saved, *saved["controls"].values())]
    for text in (r"[bold]:smile:\x1b.py:Noisy", "cpu (as asked)", "synthetic", "Warning: The defense weighs attackers"):
        assert text in ran.out


@pytest.mark.parametrize("content", [TOML.encode(), TOML.replace("\n", "\r\n").encode("utf-8-sig")])
def test_flags_override_the_file(fedtd, content):
    Path("run.toml").write_bytes(content)
    config = json.loads(fedtd("run run.toml --rounds 1 --seed 0 --malicious 0 --set data.nodes=100").out)["config"]
    assert (config["clients"], config["defense"], config["rounds"], config["malicious"]) == (4, "rlr", 1, 0)
    assert (config["set"]["data.nodes"], config["set"]["attack.features"]) == (100, "fixed")


@pytest.mark.parametrize(
    ("line", "content", "message"),
    [
        ("run --malicious 1.5", b"", "malicious"),
        ("run --clients many", b"", "--clients"),
        ("run --threads 0", b"", "threads"),
        ("run --set tau", b"", "KEY=VALUE"),
        ("run --defence fedtd", b"", "--defense"),
        ("run --clients 500 --set data.nodes=100", b"", "clients"),
        ("run absent.toml", b"", "cannot read absent.toml"),
        ("run x.toml", b"", "no options"),
        ("run x.toml", b"dataset = cora", "line 1"),
        ("run x.toml", b'attack = "ws"\nattack.target = 1', "[set]"),
        ("run x.toml", "rounds = 1".encode("utf-16"), "UTF-8"),
        ("run x.toml", b"round = 1", "Did you mean 'rounds'"),
        ("run x.toml", b"[grid]\nseed = [1]", "fedtd study"),
        ("study x.toml", b"", "--out"),
        ("study x.toml --out here", b"", "no options"),
        ("study x.toml --out here --quick", b"rounds = 1", "no [quick]"),
        ("study x.toml --out here --shards 2", b"rounds = 1", "--executor ray"),
        ("study x.toml --out x.toml", b"rounds = 1", "is a file"),
    ],
)
def test_mistakes_exit_with_2(fedtd, line, content, message):
    Path("x.toml").write_bytes(content)
    ran = fedtd(line)
    assert (ran.status, ran.out) == (2, "") and message in ran.err


def test_a_result_that_cannot_be_saved_is_still_printed(fedtd, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    ran = fedtd(f"run {SMALL} --defense fedavg --json --out here")
    assert ran.status == 2 and "No space left" in ran.err and json.loads(ran.out)["accuracy"] > 0


def test_ctrl_c(fedtd, monkeypatch):
    def interrupted(_):
        raise KeyboardInterrupt

    monkeypatch.setattr(Federation, "step", interrupted)
    ran = fedtd(f"run {SMALL} --json")
    assert (ran.status, ran.out) == (130, "")


def test_doctor_fails_with_its_checks(fedtd, monkeypatch):
    from fedtd_fast import doctor

    findings = doctor.diagnose()
    monkeypatch.setattr(doctor, "diagnose", lambda: findings)
    assert fedtd("doctor").status == 0
    findings["passed"] = False
    findings["checks"][0] |= {"passed": False, "error": None, "failure": "no [luck]"}
    ran = fedtd("doctor")
    assert ran.status == 1 and "FAILED no [luck]" in ran.out
    assert json.loads(fedtd("doctor --json").out) == findings


def test_a_table_of_three_axes_fits_80_columns(capsys, monkeypatch):
    monkeypatch.setattr(printing, "WIDTH_IN_A_PIPE", 80)
    figures = dict.fromkeys(study_summary.MEASURES, 100.0) | {"runs": 3, "attackers": 3, "main_score": "accuracy"}
    levels = itertools.product(("citeseer", "pubmed"), ("own-features-shared", "gta"), ("fedtd-guard", "fedavg"))
    doubts = ["attack not checked: not run with no defense", "trigger fools a clean model"]
    axes = ("dataset", "attack", "defense")
    study_summary._print_means(
        [figures | {"axes": dict(zip(axes, at, strict=True)), "doubts": doubts} for at in levels]
    )
    out = capsys.readouterr().out
    assert max(map(len, out.splitlines())) <= 80
    assert [out.count(name) for name in ("citeseer", "own-features-shared", "fedtd-guard")] == [1, 2, 4]


def test_study_prints_means_and_failures(fedtd):
    Path("s.toml").write_text('clients = 4\nattack = "none"\nset.data.nodes = 200\ngrid.defense = ["fedavg", "rlr"]')
    line = "study s.toml --out here --workers 0 --set rounds=1 --grid seed=0,1"
    ran = fedtd(f"{line} --grid defense=fedavg,multi-krum --set defense.keep=5 --set malicious=0")
    assert ran.status == 1 and "2 of 4 cells" in ran.out and "defense.keep is 5" in ran.out
    ran = fedtd(f"{line} --grid defense=fedavg,bulyan --out refused")
    assert ran.status == 2 and "Bulyan needs" in ran.err and not Path("refused").exists()
    summary = json.loads(fedtd(f"{line} --json").out)
    assert [(mean["axes"], mean["runs"]) for mean in summary["means"]] == [
        ({"defense": "fedavg"}, 2),
        ({"defense": "rlr"}, 2),
    ]
    assert "4 finished, 0 to run" in fedtd(f"{line} --dry-run").out

"""`fedtd audit` and `run_audit`, on a federation so small that a run takes a few milliseconds."""

import html
import json
import shlex
from pathlib import Path

import numpy as np
import pandas
import pytest

import fedtd_fast
from fedtd_fast.audit.findings import Finding, interval, worst_of
from fedtd_fast.audit.runs import Pair
from fedtd_fast.defenses.norm_clip import NormClip
from fedtd_fast.studies import jobs
from tests.cli.test_whole_graphs import write as write_graphs
from tests.toy_graphs import toy_graphs

TINY = {"clients": 7, "rounds": 6, "device": "cpu", "data.nodes": 700, "data.features": 400}
QUICK = TINY | {"workers": 0, "trials": 5, "seeds": 2}
SMALLEST = {"clients": 3, "rounds": 1, "local_epochs": 1, "device": "cpu", "workers": 0, "trials": 2, "seeds": 2}
LINE = "audit --clients 7 --rounds 2 --local-epochs 1 --device cpu --set data.nodes=300 --workers 0 --seeds 2"
OWN = '''
from dataclasses import dataclass
from fedtd_fast.defenses.base import Defense, Verdict

@dataclass
class Sieve(Defense):
    """Stops every attack but one whose updates are copies of each other."""

    def aggregate(self, round):
        rows = round.updates.columns(0, len(round.model))
        copies = (rows[:, None] == rows).all(2).sum(1) > 1
        return Verdict(round.model + (rows[copies].mean(0) if copies.any() else 0))
'''


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("audit")


@pytest.fixture(scope="module")
def audit(folder):
    return fedtd_fast.run_audit(folder, defense="norm-clip+median", **QUICK)


@pytest.mark.parametrize("goal", ["backdoor", "poisoning", "accuracy"])
def test_the_config_of_each_worst_case_gives_its_figures_on_its_seeds(audit, goal):
    worst = audit["worst"][goal]
    assert worst["seeds"] == [0, 1] and not set(worst["seeds"]) & set(audit["search_seeds"])
    runs = [fedtd_fast.run(**worst["config"] | {"seed": seed}) for seed in worst["seeds"]]
    oracles = [fedtd_fast.run(**worst["config"] | {"seed": seed, "defense": "oracle"}) for seed in worst["seeds"]]
    assert all(len(run.attackers) == audit["attackers"] == 2 and run.knowledge == worst["knowledge"] for run in runs)
    for prefix, played in (("", runs), ("oracle_", oracles)):
        for name in ("accuracy", "attack_success"):
            values = [run[name] for run in played]
            assert worst[prefix + name] == (None if None in values else pytest.approx(np.mean(values)))


def test_the_command_repeats_the_first_seed(audit, fedtd):
    worst = audit["worst"]["poisoning"]
    ran = json.loads(fedtd("", *shlex.split(worst["command"])[1:], "--json").out)
    assert ran["attack_success"] == worst["by_seed"]["attack_success"][0]


def test_the_search_keeps_to_its_budget_and_finds_harm(audit):
    assert len(audit["trials"]) == QUICK["trials"]
    assert any(flag.startswith("No backdoor was tried at the level rule or updates") for flag in audit["flags"])
    assert audit["worst"]["poisoning"]["poisoning"] > 20 and audit["worst"]["accuracy"]["accuracy_lost"] > 10


def test_the_breaking_point_is_the_first_share_that_breaks(audit):
    found = audit["breaking_point"]
    *earlier, last = found["scanned"]
    assert last == {"share": found["share"], "attackers": found["attackers"], "outcome": "broken"}
    assert all(at["outcome"] == "held" and at["share"] < found["share"] for at in earlier)
    assert found["accuracy_lost"] >= 10 or found["poisoning"] >= 50


def test_a_finished_audit_plays_nothing_again_and_an_interrupted_one_ends_the_same(audit, folder, monkeypatch):
    played, train = [], jobs._train
    monkeypatch.setattr(jobs, "_train", lambda job, build: played.append(job) or train(job, build))
    lost = sorted(folder.glob("cells/*.json"))[::9]
    for path in lost:
        path.unlink()
    assert fedtd_fast.run_audit(folder, defense=[NormClip(), "median"], **QUICK) == audit
    assert sorted(job.cell.key for job in played) == [path.stem for path in lost]


def test_the_page_has_every_finding_and_the_folder_is_a_study(audit, folder):
    page = html.unescape(Path(audit["report"]).read_text())
    for words in ("worst backdoor", "evasion", "loss of accuracy", "level of knowledge", "breaking point", "lifespan"):
        assert words in page
    assert "no attack" in page and "no proof" in page and str(folder) not in page
    assert all(worst["command"] in page for level in audit["by_knowledge"].values() for worst in level.values())
    assert set(fedtd_fast.load_study(folder).defense) == {"norm-clip+median", "oracle"}


def test_a_defense_of_ones_own_is_audited_and_its_cost_is_flagged(fedtd):
    Path("own.py").write_text(OWN)
    ran = fedtd(f"{LINE} --trials 3 --defense own.py:Sieve --set attack.target=1")
    assert ran.status == 0 and "craft=shared" in ran.out and "attack.target=1" in ran.out
    assert "Warning: With no attack, the model did not learn" in ran.out


def test_a_class_without_a_file_is_audited_with_a_fixed_craft(tmp_path):
    class Tight(NormClip):
        pass

    found = fedtd_fast.run_audit(tmp_path, defense=Tight, **SMALLEST, set={"data.nodes": 200, "attack.craft": "pgd"})
    assert [trial["attack"] for trial in found["trials"]] == [
        "ipm (epsilon=10.0)",
        "own-features (craft=pgd, volume=2.0)",
    ]


@pytest.mark.parametrize("kind", ["image", "table", "whole-graph"])
def test_other_kinds_of_data_are_audited(kind, tmp_path):
    labels, path = np.arange(120) % 2, tmp_path / {"image": "data.npz", "table": "data.csv"}.get(kind, "trees")
    rows = (np.random.default_rng(0).random((120, 64)) + labels[:, None]) / 2
    if kind == "image":
        np.savez(path, x=rows.reshape(-1, 1, 8, 8), y=labels)
    elif kind == "table":
        pandas.DataFrame(rows).add_prefix("x").assign(label=labels).to_csv(path, index=False)
    else:
        write_graphs(path, toy_graphs(60))
    options = {"dataset": path} | ({"model": "mlp"} if kind == "image" else {})
    found = fedtd_fast.run_audit(tmp_path / "audit", defense="median", **SMALLEST, **options)
    worst = found["worst"]["poisoning"]
    again = fedtd_fast.run(**worst["config"])
    assert again.kind == kind and again.attack_success == worst["by_seed"]["attack_success"][0]
    assert not found["failures"] and all(trial["knowledge"] for trial in found["trials"])


def test_links_are_judged_by_auc_and_secure_aggregation_is_repeated(fedtd):
    ran = fedtd(f"{LINE} --trials 2 --task links --secure-aggregation --defense crfl --set model.hidden=8")
    worst = json.loads(Path("audit/audit.json").read_text())["worst"]["accuracy"]
    assert ran.status == 0 and f"AUC is {worst['auc']:.1f}%" in ran.out
    run, oracle = (json.loads(fedtd(worst["command"][6:], "--json", *more).out) for more in ([], ["--defense=oracle"]))
    assert run["config"]["secure_aggregation"] and run["kind"] == "links"
    assert worst["by_seed"]["accuracy_lost"][0] == pytest.approx(oracle["auc"] - run["auc"])


def test_fresh_seeds_overrule_the_search_only_if_they_clearly_disagree():
    def finding(success, accuracy=80):
        run, oracle = {"attack_success": success, "accuracy": accuracy}, {"attack_success": 0, "accuracy": 80}
        return Finding(None, [], [Pair(run, oracle)])

    chosen, close, worse, loud = finding(60), finding(61), finding(90), finding(100, accuracy=70)
    assert worst_of("poisoning", chosen, [close, chosen, loud]) is chosen
    assert worst_of("poisoning", chosen, [chosen, worse, loud]) is worse
    assert worst_of("poisoning", loud, [chosen, loud]) is chosen
    assert worst_of("accuracy", chosen, [chosen, loud]) is loud


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--defense bulyan", "cannot take malicious=0.3: Bulyan needs at least 11"),
        ("--defense bucketing+krum", "Krum needs at least 7"),
        ("--defense flame --secure-aggregation", "cannot work under secure aggregation"),
        ("--defense flam", "Did you mean 'flame'"),
        ("--defense flame --malicious 0", "needs both attackers and honest clients"),
        ("--defense flame --trials 1", "trials"),
        ("--defense flame --set attack.volumen=2", "Did you mean 'attack.volume'"),
        ("--defense flame --set defense.nois=2", "Did you mean 'defense.noise'"),
    ],
)
def test_a_mistake_is_refused_before_any_run(fedtd, options, message):
    ran = fedtd(f"{LINE} {options}")
    assert ran.status == 2 and message in ran.err and not list(Path().glob("audit/cells/*"))


def test_the_interval_holds_the_mean_of_as_many_other_seeds_19_times_in_20():
    first, second = np.random.default_rng(0).normal(50, 5, (2, 2000, 5))
    held = [
        low <= other.mean() <= high
        for (low, high), other in zip((interval(at, 0) for at in first), second, strict=True)
    ]
    assert np.mean(held) == pytest.approx(0.95, abs=0.015)


def test_seeds_that_agree_by_chance_still_give_an_interval():
    low, high = interval([100.0] * 5, 150)
    assert 97 < low < 99.5 and high == 100

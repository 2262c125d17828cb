"""Studies played in this process: results, resuming, staleness, failures and the search."""

import csv
import errno
import json
import os
import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import fedtd_fast
from fedtd_fast import InputError, cache, load_study
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers import federate
from fedtd_fast.studies import forecast, freshness, jobs, runner
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.results import open_study
from fedtd_fast.studies.workers import ThisProcess

TWO = 'grid.defense = ["fedavg", "rlr"]\n'


@pytest.fixture
def steps(monkeypatch):
    """The number of each round that is played from now on."""
    played, step = [], Federation.step
    monkeypatch.setattr(Federation, "step", lambda self: played.append(len(self.history) + 1) or step(self))
    return played


def csv_rows(folder):
    with (folder / "results.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def test_a_cell_is_a_run_and_text_stays_text(play):
    study = play('grid.defense = ["fedavg", { label = "=1+1", defense = "rlr" }]\nset.attack.scale = -2.0')
    table, rows = load_study(study.folder), csv_rows(study.folder)
    assert list(table.columns) == list(rows[0]) and list(table.defense) == ["fedavg", "rlr"]
    assert (table.defense_label[1], rows[1]["defense_label"], rows[1]["attack.scale"]) == ("=1+1", "'=1+1", "-2.0")
    alone = fedtd_fast.run(**study.cells[1].options)
    assert float(rows[1]["accuracy"]) == table.accuracy[1] == alone.accuracy
    details = study.details(study.cells[1])
    assert details["attackers"] == alone.attackers and len(details["history"]) == 3
    assert np.shape(details["label_counts"]) == (4, 7)


def test_only_new_or_changed_cells_are_played(play, steps):
    first = play(TWO)
    assert play(TWO).cells == first.cells and len(steps) == 6
    changed = play(TWO + "set.defense.threshold = 3")
    assert len(steps) == 9 and [row["defense.threshold"] for row in csv_rows(changed.folder)] == ["", "3"]
    assert play(TWO).cells == first.cells and len(steps) == 9
    (first.folder / "cells" / f"{first.cells[0].key}.json").write_text('{"format_')
    assert play(TWO).cells[0].result["accuracy"] == first.cells[0].result["accuracy"] and len(steps) == 12


def test_a_lie_that_nobody_reads_is_not_played_again(play, steps, metrics, monkeypatch):
    text = 'grid.defense = ["fedavg", "fedtd"]\ngrid."attack.report" = ["honest", "clean", "inflate", "collude"]'
    shared = play(text)
    assert len(steps) == 3 * (8 - 2)
    monkeypatch.setattr(jobs, "from_twin", lambda *_: None)
    assert metrics(shared.folder) == metrics(play(text, "apart").folder)


def test_changed_data_are_noticed_by_results_and_checkpoints(study_file, saboteur, steps, tmp_path):
    def write_graph(seed):
        rng = np.random.default_rng(seed)
        ring = {"adj_data": np.ones(60), "adj_indices": (np.arange(60) + 1) % 60, "adj_indptr": np.arange(61)}
        np.savez(
            tmp_path / "g.npz", **ring, adj_shape=(60, 60), attr_matrix=rng.random((60, 5)), labels=np.arange(60) % 3
        )

    def play():
        text = (
            f'dataset = "{tmp_path.as_posix()}/g.npz"\nattack = "none"\nclients = 2\nrounds = 2\ndefense = "{saboteur}"'
        )
        return fedtd_fast.run_study(study_file(text, base=""), tmp_path / "out", workers=0, checkpoint_every=0)

    write_graph(0)
    (tmp_path / "interrupt-2").touch()
    with pytest.raises(KeyboardInterrupt):
        play()
    write_graph(1)
    before = play().cells[0].result["versions"]["data"]
    assert play().cells[0].result["versions"]["data"] == before and steps == [1, 2, 1, 2]
    write_graph(2)
    assert play().cells[0].result["versions"]["data"] != before and len(steps) == 6


def test_results_of_other_code_open_but_are_reused_only_on_request(play, steps, monkeypatch):
    study = play(TWO)
    for module in (freshness, jobs, runner):
        monkeypatch.setattr(module, "code_version", lambda: "9.0+new")
    assert len(load_study(study.folder)) == 2
    with pytest.raises(InputError, match="--other-code"):
        play(TWO)
    assert play(TWO, other_code="keep").cells == study.cells and len(steps) == 6
    assert set(load_study(play(TWO, other_code="rerun").folder)["version.code"]) == {"9.0+new"}
    assert len(list(study.folder.glob("cells/earlier/1/*.json"))) == 2


def test_an_edit_during_the_study_is_not_saved_under_the_old_key(play, saboteur, monkeypatch, tmp_path):
    step = Federation.step
    monkeypatch.setattr(Federation, "step", lambda self: edit.write("EDITED = True\n") and step(self))
    with (tmp_path / "saboteur.py").open("a", buffering=1) as edit:
        first, second = play(f'defense = "{saboteur}"\nseeds = [0, 1]').cells
    assert first.result and "has changed since" in second.error


def test_a_later_format_is_refused(tmp_path):
    with pytest.raises(InputError, match="holds no study"):
        open_study(tmp_path)
    (tmp_path / "study.json").write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="later release"):
        open_study(tmp_path)


def test_a_failed_cell_is_recorded_and_resumes_inside_its_run(play, saboteur, metrics, steps, tmp_path):
    text = f'grid.defense = ["{saboteur}", "fedavg"]'
    (tmp_path / "raise-3").touch()
    study = play(text, checkpoint_every=0)
    assert [cell.error for cell in study.cells] == ["ZeroDivisionError: on cue", None]
    assert "saboteur.py" in json.loads(next(study.folder.glob("failed/*")).read_text())["traceback"]
    assert [row["defense"] for row in csv_rows(study.folder)] == ["fedavg"]
    steps.clear()
    play(text)
    assert steps == [3] and not [*study.folder.glob("failed/*"), *study.folder.glob("work/*.checkpoint")]
    assert metrics(study.folder) == metrics(play(text, out="alone").folder)


def test_a_full_disk_stops_the_study_and_leaves_finished_cells_whole(play, metrics, steps, tmp_path):
    def fsync(_):
        if len(steps) > 3:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with pytest.MonkeyPatch.context() as patch, pytest.raises(InputError, match="No space left"):
        patch.setattr(os, "fsync", fsync)
        play(TWO)
    assert len(load_study(tmp_path / "out")) == len(csv_rows(tmp_path / "out")) == 1
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert metrics(play(TWO).folder) == metrics(play(TWO, out="alone").folder)


def test_the_search_chooses_on_validation_data_and_tuning_seeds(play):
    study = play("""
        seeds = [0, 1]
        grid.defense = ["fedavg", "norm-clip"]
        [search]
        seeds = [7, 8]
        metric = "accuracy"
        using.rounds = 2
        norm-clip.bound = [1e-6, 10.0, 1e-5]
        """)
    (decision,) = study.search

    def validated(seed):
        federation = Federation(Config.from_options(study.cells[2].options | {"seed": seed, "rounds": 2}))
        federation.step(), federation.step()
        return federation.validate()["accuracy"]

    assert decision["chosen"] == {"defense.bound": 10.0}
    assert decision["candidates"][1]["score"] == statistics.fmean(map(validated, (7, 8)))
    rows = csv_rows(study.folder)
    assert [(row["seed"], row["rounds"], row["defense.bound"]) for row in rows[2:]] == [
        ("0", "3", "10.0"),
        ("1", "3", "10.0"),
    ]
    trials = [json.loads(path.read_text()) for path in study.folder.glob("cells/*.json")]
    assert sum("validation" in record and "result" not in record for record in trials) == 6


def test_a_search_with_no_winner_fails_its_cells(play):
    study = play('grid.defense = ["fedavg", "bulyan"]\nsearch.bulyan.attackers = [1, 2]')
    assert study.cells[0].result and "no winner: Bulyan needs" in study.cells[1].error


def test_a_dry_run_downloads_and_writes_nothing(study_file, monkeypatch, tmp_path):
    monkeypatch.delattr("fedtd_fast.importers.named.download.download")
    monkeypatch.setattr(forecast, "LocalProcess", lambda _: ThisProcess())
    monkeypatch.setattr(
        Federation, "step", lambda self: {"seconds": self.config.clients * (len(self.config.defense) / 3)}
    )
    monkeypatch.setattr(forecast, "_attack_seconds", lambda options: (300.0, 5.0))
    path = study_file(TWO + 'grid.dataset = ["synthetic", "cora"]\ngrid.local_epochs = [1, 2]', base="rounds = 7\n")
    found = forecast.forecast(read_definition(path), tmp_path / "out", data_root=str(tmp_path), workers=2)
    assert [cell["state"] for cell in found["cells"]] == ["to run", "to run", "no data", "no data"] * 2
    assert "ind.cora" in found["missing_data"]["cora"] and not (tmp_path / "out").exists()
    assert found["seconds"] == pytest.approx(2 * (7 * (20 + 10) + 2 * 7 * 5 + 300) / 2)


def test_a_dry_run_scales_a_few_steps_of_a_trigger_up_to_all(study_file, monkeypatch):
    def federation(options):
        played = SimpleNamespace(step=lambda: {"seconds": 0.01}, finished=False)
        return played, 3 + 0.5 * options.get("attack.generator_steps", 0)

    monkeypatch.setattr(forecast, "LocalProcess", lambda _: ThisProcess())
    monkeypatch.setattr(forecast, "_federation", federation)
    path = study_file(TWO + "seeds = [0, 1]", base="set.attack.generator_steps = 1000\n")
    assert forecast.forecast(read_definition(path), None, workers=1)["seconds"] == pytest.approx(2 * 503 + 4, rel=0.01)


def test_a_worker_reads_a_dataset_once_and_gives_what_single_runs_give(play, monkeypatch):
    reads, read = [], federate._read
    monkeypatch.setattr(federate, "_read", lambda *given: reads.append(1) or read(*given))
    cells = play(TWO + 'seeds = [0, 1]\ngrid.partition = ["iid", "louvain"]').cells
    assert len(cells) == 8 and len(reads) == 1
    alone = fedtd_fast.run(**cells[-1].options)
    assert (alone.auc, alone.config["set"]) == (cells[-1].result["auc"], cells[-1].result["config"]["set"])


def test_processes_that_need_the_same_entries_divide_them(tmp_path):
    made, first_begun, rest_made = [], threading.Event(), threading.Event()

    def entries(who):
        def compute(number):
            made.append((who, number))
            first_begun.set()
            assert who == "late" or rest_made.wait(10)
            if number == 2:
                rest_made.set()
            return {"number": torch.tensor(number)}

        return cache.shared_out(lambda at: cache.cached("x", {"at": at}, lambda: compute(at), code=[]), range(3))

    with cache.kept_in(tmp_path), ThreadPoolExecutor(1) as pool:
        early = pool.submit(entries, "early")
        assert first_begun.wait(10)
        assert entries("late") == early.result() == [{"number": number} for number in range(3)]
    assert made == [("early", 0), ("late", 1), ("late", 2)]

"""A real local Ray with two workers, inside a network namespace that has only loopback."""

import json
import shutil
import subprocess
import sys

import pytest

from fedtd_fast import load_study, run_audit, run_study

ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
BATCHED = {"defense": ["fedavg", "fggp"], "engine": ["batched"]}
AUDIT = {"defense": "median", "clients": 3, "rounds": 1, "data.nodes": 200, "trials": 2, "seeds": 2, "device": "cpu"}
# One process starts Ray once, and runs the study in both ways.
BOTH_WAYS = """
import json, os, pathlib, signal, sys
import psutil
from fedtd_fast import run_audit, run_study
from fedtd_fast.studies import ray_cluster

study, folder = map(pathlib.Path, sys.argv[1:3])
with ray_cluster.cluster(None, 2, 1, gpus=False):
    from fedtd_fast.studies.ray_shards import ShardedTrainer

    (folder / "die-2").touch()
    run_study(study, folder / "cells", executor="ray", checkpoint_every=0)
    listening = [link.laddr.ip for link in psutil.net_connections() if link.status == psutil.CONN_LISTEN]
    assert listening and all(address.endswith("127.0.0.1") for address in listening), listening
    run_audit(folder / "audit", executor="ray", **json.loads(sys.argv[4]))

    train = ShardedTrainer.train

    def train_after_a_death(self, clients, ids, models, lesson, numbers=None):
        if lesson.round == 2 and not (folder / "killed").exists():
            os.kill(sys.modules["ray"].get(self._shards.actors[1].__ray_call__.remote(lambda _: os.getpid())), 9)
            (folder / "killed").touch()
        return train(self, clients, ids, models, lesson, numbers)

    ShardedTrainer.train = train_after_a_death
    run_study(study, folder / "shards", executor="ray", shards=2)
    run_study(study, folder / "batched", executor="ray", shards=2, grid=json.loads(sys.argv[3]))
"""


@pytest.fixture
def isolated():
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("cannot make a network namespace")
    return ISOLATED


def test_cells_and_shards_give_local_metrics_though_workers_die(isolated, play, saboteur, metrics, tmp_path):
    play(f"""
        [grid]
        defense = ["fedtd", "fedgta", "{saboteur}"]
        training = [{{ "train.optimizer" = "adamw" }}, {{ participation = 0.5, "train.optimizer" = "adamw-kept" }}]
        """)
    arguments = [tmp_path / "study.toml", tmp_path, json.dumps(BATCHED), json.dumps(AUDIT)]
    command = [*isolated, sys.executable, "-c", BOTH_WAYS, *arguments]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert finished.returncode == 0, finished.stderr
    assert not (tmp_path / "die-2").exists() and (tmp_path / "killed").exists()
    assert metrics(tmp_path / "cells") == metrics(tmp_path / "out")
    assert metrics(tmp_path / "shards") == metrics(tmp_path / "out")
    assert "sharded over 2" in (tmp_path / "shards/results.csv").read_text()
    audited = json.loads((tmp_path / "audit/audit.json").read_text())
    assert audited["worst"] == run_audit(tmp_path / "local-audit", workers=0, **AUDIT)["worst"]

    run_study(tmp_path / "study.toml", tmp_path / "here", grid=BATCHED, workers=0)
    here, there = load_study(tmp_path / "here"), load_study(tmp_path / "batched")
    assert list(there.accuracy) == pytest.approx(list(here.accuracy)) and set(there.engine) == {"batched"}
    assert [reason.startswith("not sharded") for reason in there.engine_reason] == [False, False, True, True]

"""Studies in processes of their own, which die, are killed, and share a folder."""

import signal
import subprocess
import sys
import time
from concurrent.futures import Future

import psutil
import pytest

from fedtd_fast.studies.results import open_study
from fedtd_fast.studies.store import Store
from fedtd_fast.studies.workers import ThisProcess

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="uses POSIX signals")
GRID = 'seeds = [0, 1]\nparticipation = 0.75\ngrid.defense = ["fedtd", "foolsgold"]'
# Forking before any work saves importing torch for each victim. Each is killed at a random time after its first write.
KILLER = """
import os, random, sys, time
from pathlib import Path
from fedtd_fast import run_study

study, out = map(Path, sys.argv[1:])
chance, kills = random.Random(0), 0
while True:
    written = {path: path.stat().st_mtime_ns for path in out.glob("*/*.checkpoint")}
    if not (child := os.fork()):
        run_study(study, out, workers=0, checkpoint_every=0)
        os._exit(0)
    while not (ended := os.waitpid(child, os.WNOHANG))[0]:
        try:
            progressed = any(written.get(path) != path.stat().st_mtime_ns for path in out.glob("*/*.checkpoint"))
        except FileNotFoundError:
            progressed = True
        time.sleep(chance.uniform(0, 0.02) if progressed else 0.001)
        if progressed:
            os.kill(child, 9)
            ended = os.waitpid(child, 0)
            break
    if ended[1] != 9:
        print(kills)
        sys.exit(ended[1] != 0)
    kills += 1
"""


def wait_until(condition):
    deadline = time.monotonic() + 300
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def test_sigkill_at_random_moments_changes_no_bit(play, metrics, tmp_path):
    play(GRID, set={"rounds": 5})
    (tmp_path / "study.toml").write_text((tmp_path / "study.toml").read_text().replace("rounds = 3", "rounds = 5"))
    command = [sys.executable, "-c", KILLER, tmp_path / "study.toml", tmp_path / "killed"]
    kills = int(subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=600).stdout)
    store = Store(tmp_path / "killed")
    assert kills >= 3 and any(store.record(key)["resumed_after"] for key in store.finished_keys())
    assert not list(store.folder.rglob("*.partial"))
    assert metrics(tmp_path / "killed") == metrics(tmp_path / "out")


def test_a_dead_worker_is_replaced_and_two_studies_share_a_folder(play, saboteur, metrics, tmp_path):
    text = f'seeds = [0, 1]\ngrid.defense = ["{saboteur}", "fedavg"]'
    alone = play(text, out="alone")
    (tmp_path / "die-2").touch()
    store, held = Store(tmp_path / "out"), alone.cells[-1].key
    store.folder.mkdir()
    command = [sys.executable, "-m", "fedtd_fast", "study", tmp_path / "study.toml", "--out", store.folder]
    with store.claim(held):
        other = subprocess.Popen([*command, "--workers", "1", "--checkpoint-every", "0"])
        wait_until(lambda: len(store.finished_keys()) == 3 or other.poll() is not None)
        assert other.poll() is None and held not in store.finished_keys()
    play(text)
    assert other.wait(300) == 0 and not (tmp_path / "die-2").exists()
    assert store.record(alone.cells[0].key)["resumed_after"] == 1
    assert metrics(store.folder) == metrics(alone.folder)
    assert len((store.folder / "results.csv").read_text().splitlines()) == 5


@pytest.mark.parametrize(("sent", "status"), [("SIGINT", 130), ("SIGKILL", -9)])
def test_workers_end_with_the_study(study_file, tmp_path, sent, status):
    command = [sys.executable, "-m", "fedtd_fast", "study", study_file(""), "--out", tmp_path / "out"]
    command += ["--set", "rounds=1000000", "--checkpoint-every", "0"]
    # A shell's background job ignores SIGINT, and its children would inherit that.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    study = psutil.Popen(command, stderr=subprocess.PIPE)
    signal.signal(signal.SIGINT, usual)
    try:
        wait_until(lambda: list(tmp_path.glob("out/work/*.checkpoint")))
        workers = study.children()
        for process in [study, *workers] if sent == "SIGINT" else [study]:
            process.send_signal(getattr(signal, sent))
        # The pipe closes only when the workers have gone too.
        assert b"Traceback" not in study.communicate(timeout=60)[1]
    finally:
        if study.poll() is None:
            study.kill()
    assert workers and study.returncode == status and open_study(tmp_path / "out").cells[0].error is None


def test_a_cell_that_keeps_killing_its_process_fails_alone(play, monkeypatch):
    def submit(_, function, job):
        future = Future()
        future.set_exception(MemoryError()) if job.cell.get("seed") == 0 else future.set_result(function(job))
        return future

    monkeypatch.setattr(ThisProcess, "submit", submit)
    monkeypatch.setattr(ThisProcess, "deaths", (MemoryError,))
    doomed, sound = play('seeds = [0, 1]\ndefense = "fedavg"').cells
    assert "died 3 times" in doomed.error and sound.result

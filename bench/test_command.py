"""The whole command, from the first import to the last file, with an empty cache and under the default attack."""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from subprocess import PIPE

import pytest

import fedtd_fast
from bench.ratios import Peer

# Rounding alone changes a learned trigger, and with it one seed's attack success by this many points.
CHANCE = 5
OURS = Path(fedtd_fast.__file__).parents[1]
# A folder that holds the first release's package, built.
FIRST = Path(os.environ["FEDTD_FIRST_RELEASE"]).resolve() if os.environ.get("FEDTD_FIRST_RELEASE") else None
# Without `site`, since an editable install's import hook would take precedence over PYTHONPATH.
PYTHON = [sys.executable, "-S"]
# Plays round 1 for each line that it reads, and answers with the length of the step.
PLAYER = """
import json, sys
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
federation = Federation(Config.from_options(json.loads(sys.argv[1])))
start = federation.model
for _ in sys.stdin:
    federation.model, federation.history = start, []
    federation.step()
    print(float((federation.model - start).norm()), flush=True)
"""


def surroundings(package, folder):
    """One thread, an empty cache, and bytecode, as an installed package has it."""
    assert (package / "fedtd_fast").is_dir(), f"{package} must hold the folder fedtd_fast"
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    path = os.pathsep.join([str(package), *sys.path])
    own = {"FEDTD_CACHE": folder, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    return {"cwd": folder, "env": os.environ | threads | own}


def python(*arguments, package=OURS):
    """Returns the saved result, if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*PYTHON, *arguments], check=True, capture_output=True, **surroundings(package, folder))
        saved = Path(folder, "out", "result.json")
        return json.loads(saved.read_text()) if saved.exists() else None


@contextlib.contextmanager
def player(package, options):
    command, pipes = [*PYTHON, "-c", PLAYER, json.dumps(options)], {"stdin": PIPE, "stdout": PIPE, "text": True}
    with (
        tempfile.TemporaryDirectory() as folder,
        subprocess.Popen(command, **pipes, **surroundings(package, folder)) as child,
    ):

        def play():
            print(file=child.stdin, flush=True)
            return float(child.stdout.readline())

        play()
        yield play


@pytest.mark.parametrize(("dataset", "goal"), [("cora", 2), ("physics", 2.5)])
def test_run(race, capsys, data_root, dataset, goal):
    command = ["-m", "fedtd_fast", "run", "--dataset", dataset, "--data-root", str(data_root.resolve())]
    command += ["--partition", "louvain", "--defense", "fedavg", "--device", "cpu", "--threads", "1", "--out", "out"]

    def is_whole(ours, _):
        return len(ours["history"]) == 100 and ours["accuracy"] > 75 and ours["attack_success"] > 60

    def is_as_strong(ours, theirs):
        with capsys.disabled():
            print(
                f"\nattack success {ours['attack_success']:.1f}, and {theirs['attack_success']:.1f} at first", end=" "
            )
        return ours["attack_success"] > theirs["attack_success"] - CHANCE

    peers = {"importing torch": Peer(lambda: python("-c", "import torch"), check=is_whole)}
    if FIRST:
        python("-c", f"import fedtd_fast; assert fedtd_fast.__file__.startswith({str(FIRST)!r})", package=FIRST)
        peers["first release"] = Peer(lambda: python(*command, package=FIRST), goal=goal, check=is_as_strong)
    race(lambda: python(*command), peers)


@pytest.mark.skipif(not FIRST, reason="FEDTD_FIRST_RELEASE is not set")
@pytest.mark.parametrize(("dataset", "clients", "partition"), [("cora", 10, "louvain"), ("pubmed", 1000, "iid")])
def test_round_of_two_layers(race, data_root, dataset, clients, partition):
    options = {"dataset": dataset, "data_root": str(data_root.resolve()), "clients": clients, "partition": partition}
    options |= {"attack": "none", "defense": "fedavg", "train.optimizer": "adamw", "device": "cpu", "eval_every": 0}
    with player(OURS, options) as ours, player(FIRST, options) as first:
        race(ours, {"first release": first}, check=lambda own, theirs: own == pytest.approx(theirs, rel=0.03), goal=1)


@pytest.mark.skipif(not FIRST, reason="FEDTD_FIRST_RELEASE is not set")
@pytest.mark.parametrize(("dataset", "clients"), [("cora", 10), ("pubmed", 10), ("photo", 10), ("pubmed", 1000)])
def test_round_of_fedtd(race, data_root, dataset, clients):
    """Each with its own defaults, so the steps differ."""
    options = {"dataset": dataset, "data_root": str(data_root.resolve()), "clients": clients, "attack": "none"}
    options |= {"partition": "louvain" if clients == 10 else "iid", "device": "cpu", "eval_every": 0}
    with player(OURS, options) as ours, player(FIRST, options) as first:
        race(ours, {"first release": first}, check=lambda own, theirs: own > 0 and theirs > 0, goal=1 / 1.25)

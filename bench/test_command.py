"""The whole command, from the first import to the last file, with an empty cache and under the default attack."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import fedtd_fast
from bench.ratios import Peer

OURS = Path(fedtd_fast.__file__).parents[1]
# Without `site`, since an editable install's import hook would take precedence over PYTHONPATH.
PYTHON = [sys.executable, "-S"]


def surroundings(folder):
    """One thread, an empty cache, and bytecode, as an installed package has it."""
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
    path = os.pathsep.join([str(OURS), *sys.path])
    own = {"FEDTD_CACHE": folder, "PYTHONPATH": path, "PYTHONDONTWRITEBYTECODE": ""}
    return {"cwd": folder, "env": os.environ | threads | own}


def python(*arguments):
    """Returns the saved result, if there is one."""
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*PYTHON, *arguments], check=True, capture_output=True, **surroundings(folder))
        saved = Path(folder, "out", "result.json")
        return json.loads(saved.read_text()) if saved.exists() else None


@pytest.mark.parametrize("dataset", ["cora", "physics"])
def test_run(race, data_root, dataset):
    command = ["-m", "fedtd_fast", "run", "--dataset", dataset, "--data-root", str(data_root.resolve())]
    command += ["--partition", "louvain", "--defense", "fedavg", "--device", "cpu", "--threads", "1", "--out", "out"]

    def is_whole(ours, _):
        return len(ours["history"]) == 100 and ours["accuracy"] > 75 and ours["attack_success"] > 60

    race(lambda: python(*command), {"importing torch": Peer(lambda: python("-c", "import torch"), check=is_whole)})

"""Small studies, and a defense that misbehaves on cue."""

import textwrap

import pytest

from fedtd_fast import load_study, run_study

BASE = """
clients = 4
rounds = 3
local_epochs = 2
device = "cpu"
set.data.nodes = 200
set.attack.features = "fixed"
"""
# FoolsGold has a history, so a resume that forgot it would show. A file `ACTION-ROUND` is obeyed once.
SABOTEUR = """
import os
import signal
from dataclasses import dataclass
from pathlib import Path

from fedtd_fast.defenses.foolsgold import FoolsGold


@dataclass
class Saboteur(FoolsGold):
    def aggregate(self, round):
        for order in sorted(Path(__file__).parent.glob(f"*-{round.number}"))[:1]:
            order.unlink()
            if order.name.startswith("die"):
                os.kill(os.getpid(), signal.SIGKILL)
            raise KeyboardInterrupt if order.name.startswith("interrupt") else ZeroDivisionError("on cue")
        return super().aggregate(round)
"""


@pytest.fixture
def study_file(tmp_path):
    def write(text, base=BASE):
        path = tmp_path / "study.toml"
        path.write_text(base + textwrap.dedent(text))
        return path

    return write


@pytest.fixture
def play(study_file, tmp_path):
    """Runs a study in this process."""
    return lambda text, out="out", **options: run_study(study_file(text), tmp_path / out, **{"workers": 0} | options)


@pytest.fixture
def saboteur(tmp_path):
    (tmp_path / "saboteur.py").write_text(SABOTEUR)
    return f"{tmp_path.as_posix()}/saboteur.py:Saboteur"


@pytest.fixture
def metrics():
    """All that a folder holds, bar times and what the executor says of itself."""
    from fedtd_fast.studies.results import open_study

    def read(folder):
        study = open_study(folder)
        rounds = [record | {"seconds": 0} for cell in study.cells for record in study.details(cell)["history"]]
        return load_study(folder).drop(columns=["setup_seconds", "seconds_per_round", "engine_reason"]).to_csv(), rounds

    return read

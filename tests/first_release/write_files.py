"""Writes files/ and surface.json. Run it here, with the first release (commit 5b98e13) on the path, and no other."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pandas
import safetensors.torch
import surface
import torch

import fedtd_fast
from fedtd_fast.engine.federation import Federation
from fedtd_fast.studies import jobs, runner
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.store import Store

SMALL = {"clients": 4, "rounds": 3, "local_epochs": 2, "device": "cpu", "threads": 1}
SYNTHETIC = SMALL | {"data.nodes": 240, "data.features": 24, "data.classes": 3}
GRAPH = SYNTHETIC | {"attack.features": "fixed"}
HOOKED = SYNTHETIC | {"attack": "hooks.py:Relabelling", "model.hidden": 8}
TABLE = SMALL | {"dataset": "table.csv", "clients": 6, "attack": "badnets", "train.batch_size": 16}
RUNS = {
    "gcn": GRAPH | {"defense": "fedavg", "partition": "louvain"},
    "sage": GRAPH | {"model": "sage", "defense": "median", "protocol": "paper"},
    "gat": GRAPH | {"model": "gat", "defense": "prune", "participation": 0.75},
    "guard": GRAPH | {"defense": "fedtd-guard"},
    "fedtd": GRAPH | {"defense": "fedtd"},
    "fedtd-without-homophily": GRAPH | {"defense": "fedtd", "defense.homophily": False},
    "own-graph-model": GRAPH | {"model": "nets.py:NormedGraphNet", "defense": "multi-krum", "clients": 7},
    "mlp": TABLE | {"defense": "flame", "clients": 10, "malicious": 0.3, "participation": 0.5},
    "mlp-under-torch": TABLE | {"defense": "fedavg", "engine": "torch"},
    "own-table-model": TABLE | {"model": "nets.py:NormedMlp", "defense": "foolsgold"},
    "hooks-reporting": HOOKED | {"defense": "hooks.py:Reporting"},
    "hooks-own-loss": HOOKED | {"defense": "hooks.py:OwnLoss"},
    "hooks-shifted": HOOKED | {"defense": "hooks.py:Shifted"},
    "hooks-calibrated": HOOKED | {"defense": "hooks.py:Calibrated"},
    "hooks-personal": HOOKED | {"defense": "hooks.py:Personal"},
    "hooks-validating": HOOKED | {"defense": "hooks.py:Validating"},
    "hooks-table": TABLE | {"defense": "hooks.py:Validating", "attack": "hooks.py:Steered"},
}


def write_table() -> None:
    rng, labels = np.random.default_rng(0), np.arange(300) % 3
    rows = pandas.DataFrame((rng.normal(size=(300, 8)) + 3 * np.eye(8)[labels]).round(1), columns=[*"abcdefgh"])
    rows.assign(label=np.array(["low", "mid", "high"])[labels]).to_csv("table.csv", index=False)


def write_runs() -> None:
    rng = torch.Generator().manual_seed(0)
    x, edge_index = torch.rand(30, 24, generator=rng).round(), torch.randint(30, (2, 60), generator=rng)
    cases = {"x": x, "edge_index": edge_index, "rows": torch.randn(30, 8, generator=rng)}
    for name, options in RUNS.items():
        result = fedtd_fast.run(out=f"runs/{name}", controls=name == "gcn", **options)
        model = fedtd_fast.load_model(f"runs/{name}", options["model"] if name.startswith("own") else None)
        cases[name] = (model(x, edge_index) if result.kind == "graph" else model(cases["rows"])).detach()
    safetensors.torch.save_file(cases, "predictions.safetensors")


def write_study() -> None:
    """Also the checkpoint that its first cell has after two rounds."""
    fedtd_fast.run_study("study.toml", "study", workers=0)
    shutil.rmtree("study/work")
    cell = runner.Plan(read_definition("study.toml")).cells[0]
    federation = Federation(jobs.Job(cell, Store(Path("study")), {"threads": 1}, 0, "").config)
    federation.step(), federation.step()
    origin = {"code": runner.code_version(), "data": federation.fingerprint}
    jobs._save_checkpoint(federation, Path(f"{cell.key}.checkpoint"), origin)


if __name__ == "__main__":
    Path("surface.json").write_text(json.dumps(surface.of_first_release(), indent=0) + "\n")
    os.chdir("files")
    write_table()
    write_runs()
    write_study()

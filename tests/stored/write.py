"""Writes a release's files into the current folder. Run it with that release on the path, and no other."""

import shutil
from pathlib import Path

import numpy as np
import pandas
import safetensors.torch
import torch
from PIL import Image

import fedtd_fast
from fedtd_fast.engine.federation import Federation
from fedtd_fast.studies import jobs, runner
from fedtd_fast.studies.definition import read_definition
from fedtd_fast.studies.store import Store

SMALL = {"clients": 4, "rounds": 3, "local_epochs": 2, "device": "cpu", "threads": 1}
NODES = SMALL | {"data.nodes": 240, "data.features": 24, "data.classes": 3, "attack.features": "fixed"}
NODES |= {"model.hidden": 8}
RUNS = {
    "gcn": NODES | {"defense": "fedavg", "partition": "louvain"},
    "paper": NODES | {"model": "sage", "defense": "median", "protocol": "paper"},
    "fedtd": NODES | {"defense": "fedtd"},
    "fedtge": NODES | {"defense": "fedtge"},
    "guard": NODES | {"defense": "fedtd-guard"},
    "prune": NODES | {"defense": "prune"},
    "fggp": NODES | {"defense": "fggp"},
    "whole-graphs": SMALL | {"dataset": "graphs", "defense": "flame", "model.hidden": 8},
    "table": SMALL | {"dataset": "table.csv", "attack": "badnets", "clients": 10, "participation": 0.5},
    "images": SMALL | {"dataset": "images", "attack": "badnets", "model": "mlp", "model.hidden": [8]},
}
STUDY = """clients = 4
rounds = 4
local_epochs = 2
eval_every = 2
device = "cpu"
keep_features = true
seeds = [0, 1]
set = { data.nodes = 240, data.features = 24, data.classes = 3, attack.features = "fixed", model.hidden = 8 }
grid.defense = ["foolsgold", "fedavg", "fedtd"]
search.fedtd.tau = [0.4, 0.6]
"""


def write_data() -> None:
    rng, labels = np.random.default_rng(0), np.arange(150) % 3
    rows = pandas.DataFrame((rng.normal(size=(150, 8)) + 3 * np.eye(8)[labels]).round(1), columns=[*"abcdefgh"])
    rows.assign(label=np.array(["low", "mid", "high"])[labels]).to_csv("table.csv", index=False)
    for number in range(20):
        Path(f"images/{number % 2}").mkdir(parents=True, exist_ok=True)
        pixels = rng.integers(100, size=(8, 8), dtype=np.uint8) + 100 * (number % 2)
        Image.fromarray(pixels).save(f"images/{number % 2}/{number}.png")
    # Rings of six nodes, in the TU format.
    nodes = np.arange(6 * 60)
    edges = np.column_stack([nodes, nodes // 6 * 6 + (nodes + 1) % 6]) + 1
    parts = {"A": np.vstack([edges, edges[:, ::-1]]), "graph_indicator": nodes // 6 + 1}
    parts |= {"graph_labels": np.arange(60) % 2, "node_labels": nodes // 6 % 2 + rng.integers(3, size=len(nodes))}
    Path("graphs").mkdir()
    for name, values in parts.items():
        np.savetxt(f"graphs/RINGS_{name}.txt", values, "%d", ",")


def write_runs() -> None:
    rng = torch.Generator().manual_seed(0)
    x, edge_index = torch.rand(30, 24, generator=rng).round(), torch.randint(30, (2, 60), generator=rng)
    rows, pixels = torch.randn(30, 8, generator=rng), torch.rand(5, 1, 8, 8, generator=rng)
    inputs = {"graph": (x, edge_index), "whole-graph": (x[:, :4], edge_index), "table": (rows,), "image": (pixels,)}
    cases = {"x": x, "edge_index": edge_index, "rows": rows, "pixels": pixels}
    for name, options in RUNS.items():
        result = fedtd_fast.run(out=f"runs/{name}", controls=name == "gcn", **options)
        cases[name] = fedtd_fast.load_model(f"runs/{name}")(*inputs[result.kind]).detach()
    safetensors.torch.save_file(cases, "predictions.safetensors")


def write_study() -> None:
    """Also the checkpoint that its first cell has after two rounds."""
    Path("study.toml").write_text(STUDY)
    fedtd_fast.run_study("study.toml", "study", workers=0)
    shutil.rmtree("study/work")
    cell = runner.Plan(read_definition("study.toml")).cells[0]
    federation = Federation(jobs.Job(cell, Store(Path("study")), {"threads": 1}, 0, "").config)
    federation.step(), federation.step()
    origin = {"code": runner.code_version(), "data": federation.fingerprint}
    jobs._save_checkpoint(federation, Path(f"{cell.key}.checkpoint"), origin)


if __name__ == "__main__":
    write_data()
    write_runs()
    write_study()

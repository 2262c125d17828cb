"""Studies whose results are given, not computed, so that a test knows what every mean must be."""

from fedtd_fast.report.grid import Grid
from fedtd_fast.report.plotting import Painter
from fedtd_fast.studies.results import open_study
from fedtd_fast.studies.store import Store

DEFAULTS = {"dataset": "synthetic", "partition": "iid", "clients": 4, "malicious": 0.3, "participation": 1.0}
DEFAULTS |= {"model": "gcn", "attack": "renyi", "defense": "fedavg", "rounds": 1, "local_epochs": 5, "seed": 0}
DEFAULTS |= {"protocol": "default", "keep_features": False}


def cell(axes, accuracy=50.0, failure_rate=50.0, *, options=None, error=None, finished=True, **more):
    """The axes are the options too, unless `options` says otherwise."""
    given = {"attack": "renyi", "defense": "fedavg"} | axes | (options or {})
    given = {name: value for name, value in given.items() if name in DEFAULTS or "." in name}
    config = DEFAULTS | {name: value for name, value in given.items() if "." not in name}
    config["set"] = {name: value for name, value in given.items() if "." in name}
    result = {"accuracy": accuracy, "config": config, "kind": "graph", "engine": "native", "device": "cpu"}
    result |= {"setup_seconds": 1.0, "seconds_per_round": 0.5, "notes": [], "warnings": [], "versions": {"code": "1"}}
    if config["attack"] != "none":
        result |= {"failure_rate": failure_rate, "attack_success": 100 - failure_rate, "attacker_share": 25.0}
        result["balanced"] = (accuracy + failure_rate) / 2
    return {"axes": axes, "options": given, "result": result | more if finished and not error else None, "error": error}


def save(folder, cells, **described):
    """No cell gets a history."""
    store, axes = Store(folder), {}
    for number, entry in enumerate(cells):
        for axis, value in entry["axes"].items():
            axes[axis] = list(dict.fromkeys([*axes.get(axis, []), value]))
        if entry["result"]:
            store.finish(f"{number:x}", {"result": entry["result"]}, None)
        elif entry["error"]:
            store.fail(f"{number:x}", entry["error"])
    listed = [{"key": f"{key:x}", "axes": at["axes"], "options": at["options"]} for key, at in enumerate(cells)]
    manifest = {"name": "made up", "description": "", "quick": False, "axes": axes, "search": [], "cells": listed}
    store.save_manifest(manifest | described)
    return folder


def grid_of(folder, cells, **described):
    return Grid(open_study(save(folder, cells, **described)))


class Unpainted(Painter):
    """Skips the layout and the files, which are most of a report's time."""

    def finish(self, canvas, name, title, caption):
        return canvas


def texts(table):
    return [
        [f"{entry.text}{entry.mark and '^' + entry.mark} {entry.aside}".strip() for entry in row] for row in table.rows
    ]

"""What a round of each defense costs, counted in rounds of FedAvg: IID clients, no attack, one thread.

    python bench/defense_costs.py pubmed            1,000 clients on PubMed
    python bench/defense_costs.py large flame dnc   10,000 clients over a million generated nodes, for these defenses

Each defense runs in a process of its own, so that its memory can be told. FedAvg runs before and after them. A first
round, which fills the trainer's caches, is not timed. Where some rounds are dearer than the rest, those are timed.
"""

import argparse
import functools
import importlib
import json
import os
import resource
import subprocess
import sys
import time
from unittest import mock

SETTINGS = {"pubmed": {"dataset": "pubmed", "clients": 1000}, "large": {"data.nodes": 1_000_000, "clients": 10_000}}
COMMON = {"partition": "iid", "attack": "none", "device": "cpu", "threads": 1, "eval_every": 0, "rounds": 100}
OWN_SETTINGS = {
    "bulyan": {"malicious": 0.2},  # It needs more than four clients for each attacker.
    "fggp": {"defense.refresh": 1},
    "fldetector": {"defense.warm_up": 1},
}
# FLDetector first judges when its window is full. If it then removed anyone, later rounds would be plain means.
ONLY_ROUND = {"fldetector": 11}
LAZY_IMPORTS = {"crowdguard": ["scipy.stats"], "deepsight": ["sklearn.cluster"], "g2uard": ["sklearn.cluster"]}
# The wider limit is for those that run every client's model on validators' data, or on random inputs.
LIMIT, LIMIT_WITH_MODELS_RUN, LIMIT_WHEN_LARGE = 10, 30, 30
MOST_ROUNDS, ENOUGH_SECONDS = 4, 4


def measure(options):
    """The best of a few rounds, or one if it is long."""
    from fedtd_fast.config import Config
    from fedtd_fast.defenses.base import Defense
    from fedtd_fast.engine.federation import Federation
    from fedtd_fast.errors import InputError

    # Some defenses import these in their first round, which may be the only one timed.
    for module in LAZY_IMPORTS.get(options["defense"], ()):
        importlib.import_module(module)
    try:
        federation = Federation(Config.from_options(options))
    except InputError as refusal:
        return {"refused": str(refusal)}
    defense, only = federation.defense, ONLY_ROUND.get(options["defense"])
    if only or options["defense"] == "fedavg":
        for _ in range((only or 2) - 1):
            federation.step()
    else:
        # The trainer's caches fill as well under the plain mean, which saves a long round.
        with mock.patch.object(defense, "aggregate", functools.partial(Defense.aggregate, defense)):
            federation.step()
    start, seconds = federation.model.clone(), []
    while len(seconds) < (1 if only else MOST_ROUNDS) and sum(seconds) < ENOUGH_SECONDS:
        before = time.process_time()
        record = federation.step()
        seconds.append(time.process_time() - before)
        assert record["non_finite"] == 0, "a void round would cost too little"
    assert not federation.model.equal(start)
    kilobytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (1024 if sys.platform == "darwin" else 1)
    return {"seconds": min(seconds), "megabytes": kilobytes * 1024 / 1e6}


def in_own_process(options):
    environment = os.environ | {"OMP_NUM_THREADS": "1"}
    command = [sys.executable, __file__, "--measure", json.dumps(options)]
    return json.loads(subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("setting", choices=SETTINGS)
    parser.add_argument("defenses", nargs="*", help="by default all")
    parser.add_argument("--memory-budget", help="as for `fedtd run`")
    arguments = parser.parse_args()

    from fedtd_fast.defenses import DEFENSES
    from fedtd_fast.defenses.base import Needs

    options = COMMON | SETTINGS[arguments.setting] | {"memory_budget": arguments.memory_budget, "defense": "fedavg"}
    unit = in_own_process(options)
    print(f"FedAvg: {unit['seconds']:.3f} s, {unit['megabytes']:,.0f} MB in the whole process")
    print(f"{'defense':16}{'seconds':>9}{'rounds':>8}{'limit':>7}{'MB':>8}")
    for name in arguments.defenses or DEFENSES.names():
        found = in_own_process(options | {"defense": name} | OWN_SETTINGS.get(name, {}))
        if "refused" in found:
            print(f"{name:16}refused: {found['refused']}", flush=True)
            continue
        limit = LIMIT_WITH_MODELS_RUN if DEFENSES.load(name).needs & (Needs.VALIDATORS | Needs.NOISE_INPUTS) else LIMIT
        limit, rounds = LIMIT_WHEN_LARGE if arguments.setting == "large" else limit, found["seconds"] / unit["seconds"]
        row = f"{name:16}{found['seconds']:9.3f}{rounds:8.1f}{limit:7}{found['megabytes']:8,.0f}"
        print(row + ("" if rounds <= limit else "  MISSED"), flush=True)
    print(f"FedAvg again: {in_own_process(options)['seconds']:.3f} s")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--measure"]:
        print(json.dumps(measure(json.loads(sys.argv[2]))))
    else:
        main()

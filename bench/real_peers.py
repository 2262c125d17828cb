"""FedAvg against other libraries, on the same clients, model and optimiser: per round, and to the same accuracy.

make bench-peers [ARGS="--rounds 30 cora mnist"]
"""

import argparse
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from bench.ratios import all_threads
from bench.scaling import print_row
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.importers.federate import federate
from fedtd_fast.models.graph_net import Gcn, GraphNet

GRAPHS = {"partition": "louvain", "train.optimizer": "adam-kept"}
CASES = {
    **{name: GRAPHS | {"dataset": name, "clients": 10} for name in ("cora", "pubmed", "photo", "cs", "physics")},
    "pubmed-1000": GRAPHS | {"dataset": "pubmed", "clients": 1000, "partition": "metis"},
    "mnist": {"dataset": "mnist", "model": "cnn", "clients": 100, "participation": 0.05, "local_epochs": 1},
}
COLUMNS = ("case", "peer", "round, ms", "peer's", "ratio", "best accuracy", "peer's", "both reach", "ratio to reach it")
# The accuracy to reach lies so many points below the lower of the two best.
MARGIN = 1.0


@dataclass
class Curve:
    """Each round's processor seconds, and the accuracy after it. Scoring is ours for both sides, and is not timed."""

    score: Callable[[Any], float]
    seconds: list[float] = field(default_factory=list)
    accuracies: list[float] = field(default_factory=list)
    _started: float | None = None

    def tick(self, model: Callable[[], Any]) -> None:
        if self._started is not None:
            self.seconds.append(time.process_time() - self._started)
            self.accuracies.append(self.score(model()))
        self._started = time.process_time()

    def seconds_to(self, accuracy: float) -> float:
        """At the median cost of a round, which leaves out what either side does only once."""
        rounds = 1 + next(number for number, found in enumerate(self.accuracies) if found >= accuracy)
        return rounds * statistics.median(self.seconds)


def on_openfgl(federation: Federation) -> Curve:
    from bench.peers import openfgl_rounds

    data, task = federate(federation.config), federation.task
    net = GraphNet(Gcn().network(data.clients.features.width, data.classes), torch.Generator())

    def score(state: dict[str, torch.Tensor]) -> float:
        net.load_pyg_state(state)
        return task.evaluate(task.layout.flatten(net)).accuracy

    curve, start = Curve(score), task.export(federation.model)
    openfgl_rounds.train(data.clients.without_test(), start, federation.config.rounds, curve.tick)
    return curve


def on_pfl(federation: Federation) -> Curve:
    from bench.peers import pfl_rounds
    from bench.test_sample_rounds import plain_cnn

    config, samples, layers = federation.config, federation.task.clients, plain_cnn()
    nn.utils.vector_to_parameters(federation.model.clone(), layers.parameters())
    sizes = samples.ptr.diff().tolist()
    clients = list(zip(samples.inputs.split(sizes), samples.labels.split(sizes), strict=True))
    curve, cohort = Curve(lambda model: federation.task.evaluate(model).accuracy), config.participation * config.clients
    pfl_rounds.train(layers, clients, round(cohort), config.local_epochs, config.rounds, curve.tick)
    return curve


def compare(case: str, rounds: int) -> None:
    fixed = {"attack": "none", "defense": "fedavg", "device": "cpu", "threads": 1, "eval_every": 0}
    federation = Federation(Config.from_options(CASES[case] | fixed | {"rounds": rounds}))
    name, peer = ("pfl", on_pfl) if case == "mnist" else ("OpenFGL", on_openfgl)
    theirs, ours = peer(federation), Curve(lambda model: federation.task.evaluate(model).accuracy)
    ours.tick(lambda: federation.model)
    while not federation.finished:
        federation.step()
        ours.tick(lambda: federation.model)

    own, other = (1000 * statistics.median(curve.seconds) for curve in (ours, theirs))
    best = max(ours.accuracies), max(theirs.accuracies)
    goal = min(best) - MARGIN
    figures = own, other, other / own, *best, goal, theirs.seconds_to(goal) / ours.seconds_to(goal)
    print_row([case, name, *(f"{figure:,.1f}" for figure in figures)])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), help=", ".join(CASES))
    parser.add_argument("--rounds", type=int, default=30)
    given = parser.parse_args()
    print_row(COLUMNS)
    print_row(["---"] * 2 + ["--:"] * (len(COLUMNS) - 2))
    torch.manual_seed(0)
    with all_threads(1):
        for case in given.cases:
            compare(case, given.rounds)


if __name__ == "__main__":
    main()

"""A whole round (local training, reports and aggregation) against a PyG loop and against batched torch."""

import os

import pytest
import torch

from bench.peers.batched_torch import BatchedTorch
from bench.peers.pyg_loop import PygLoop
from bench.ratios import Peer
from fedtd_fast.config import Config
from fedtd_fast.data.federate import federate
from fedtd_fast.engine.federation import Federation

PAPER_SETS = ("cora", "pubmed", "cs", "physics", "photo")
SAMPLED_CLIENTS = 50
# With L_ESC, the loop takes seconds for each client of these.
SAMPLED_WITH_ESC = {"cs": 1, "physics": 1}
# Each side draws its own dropout, so their updates agree in direction only. tests/bench compares them without it.
LEAST_COSINE = 0.5


class FirstRound:
    """Calling it plays round 1 again, so that every call does the same work from the same model as the peers."""

    def __init__(self, data_root, dataset, clients, *, defense="fedavg", model="gcn", threads=1, **others):
        options = {"dataset": dataset, "clients": clients, "defense": defense, "model": model, "threads": threads}
        # Louvain would leave thousands of clients almost no edges to pass messages over.
        partition = "metis" if clients >= 1000 else "louvain"
        fixed = {"data_root": data_root, "partition": partition, "attack": "none", "eval_every": 0}
        # Kept moments would carry over from one call to the next.
        fixed["train.optimizer"] = "adamw"
        self.config = Config.from_options(options | fixed | {"device": "cpu", "engine": "native"} | others)
        self._federation = Federation(self.config)
        self._everyone = torch.arange(clients, device=self._federation.device)
        self.start, self._task = self._federation.model, self._federation.task
        self.state, self.dropout = self._task.export(self.start), self._task.settings["model.dropout"]

    def __call__(self):
        self._federation.model, self._federation.history = self.start, []
        self._federation.step()
        return self._federation.model

    def updates(self):
        return self._task.train(1, self.start, self._everyone).updates

    def pyg_loop(self, *, sample=SAMPLED_CLIENTS, **details):
        """Trains evenly spaced clients only, and is charged for them all."""
        total = self.config.clients
        count = min(sample, total)
        ids = (2 * self._everyone[:count] + 1) * total // (2 * count)
        clients, esc = self._clients().select(ids), self.config.defense == "fedtd"
        loop = PygLoop(clients, self.state, self.config.model, self.dropout, esc=esc)
        return Peer(loop, scale=total / count, check=self._check(ids), **details)

    def batched_torch(self):
        peer = BatchedTorch(self._clients(), self.state, self.dropout)
        return Peer(peer, check=self._check(self._everyone), groups=("FedAvg, batched torch",))

    def _clients(self):
        return federate(self.config).clients.without_test().to(self._federation.device)

    def _check(self, ids):
        def check(model, theirs):
            # The timed round is the weighted mean of everyone's updates, and the peer agrees on its own clients.
            updates = self.updates()
            weights = model.new_tensor(self._federation.history[0]["weights"]) / 100
            torch.testing.assert_close(model, self.start + updates.weighted_sum(weights))
            mean = updates.select(ids).weighted_sum(model.new_ones(len(ids)) / len(ids))
            ours = self._task.export(self.start + mean)
            steps = [
                torch.cat([(end[name].cpu() - was).flatten() for name, was in self.state.items()])
                for end in (ours, theirs)
            ]
            assert torch.cosine_similarity(*steps, dim=0) > LEAST_COSINE
            assert float(steps[0].norm() / steps[1].norm()) == pytest.approx(1, abs=0.25)

        return check


@pytest.fixture(autouse=True)
def _seeded_peers():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("dataset", "clients", "goal"),
    [*((name, 10, 15 if name == "cora" else 7) for name in PAPER_SETS), ("pubmed", 1000, 120), ("physics", 2000, 300)],
)
def test_fedavg(race, data_root, dataset, clients, goal):
    ours = FirstRound(data_root, dataset, clients)
    loop = ours.pyg_loop(goal=goal, groups=("FedAvg with 10 clients, PyG loop",) if clients == 10 else ())
    race(ours, {"PyG loop": loop, "batched torch": ours.batched_torch()})


@pytest.mark.parametrize(
    ("dataset", "clients", "goal"),
    [*((name, 10, 20 if name == "cora" else 15) for name in PAPER_SETS), ("pubmed", 1000, 50)],
)
def test_fedtd(race, data_root, dataset, clients, goal):
    ours = FirstRound(data_root, dataset, clients, defense="fedtd")
    groups = ("FedTD with 10 clients, PyG loop",) if clients == 10 else ()
    sample = SAMPLED_WITH_ESC.get(dataset, SAMPLED_CLIENTS)
    race(ours, {"PyG loop": ours.pyg_loop(sample=sample, goal=goal, groups=groups)})


@pytest.mark.parametrize("defense", ["fedavg", "fedtd"])
@pytest.mark.parametrize("model", ["sage", "gat"])
def test_backbone_on_pubmed_1000(race, data_root, model, defense):
    ours = FirstRound(data_root, "pubmed", 1000, model=model, defense=defense)
    race(ours, {"PyG loop": ours.pyg_loop(goal=50 if defense == "fedavg" else None)})


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_guard_on_pubmed_1000(race, data_root, protocol):
    ours, fedtd = (
        FirstRound(data_root, "pubmed", 1000, defense=name, protocol=protocol) for name in ("fedtd-guard", "fedtd")
    )

    def check(model, _):
        rows = ours.updates().rows(torch.arange(1000))
        norms = rows.norm(dim=1, keepdim=True)
        torch.testing.assert_close(model, ours.start + (rows * (norms.quantile(0.5) / norms).clamp(max=1)).mean(0))

    race(ours, {"FedTD": fedtd}, check=check, goal=round(1 / 1.5, 2))


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("dataset", "clients", "defense"), [("pubmed", 1000, "fedavg"), ("physics", 10, "fedavg"), ("pubmed", 10, "fedtd")]
)
def test_two_threads(race, data_root, dataset, clients, defense):
    one, two = (FirstRound(data_root, dataset, clients, defense=defense, threads=count) for count in (1, 2))
    race(two, {"one thread": Peer(one, threads=1)}, check=torch.equal, threads=2, goal=1.7)

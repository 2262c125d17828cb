"""A whole round (local training, reports and aggregation) against a PyG loop and against batched torch."""

import functools
import os

import pytest
import torch

from bench.peers.batched_torch import BatchedTorch
from bench.peers.pyg_loop import PygLoop
from bench.ratios import Peer
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation

PAPER_SETS = ("cora", "pubmed", "cs", "physics", "photo")
ATTACKED = [("cora", 10), ("photo", 10), ("physics", 10), ("pubmed", 1000)]
SAMPLED_CLIENTS = 50
# With L_ESC, the loop takes seconds for each client of these.
SAMPLED_WITH_ESC = {"cs": 1, "physics": 1}
# Without dropout, as a share of the step. It is not 0, because Adam makes a whole step of a gradient's rounding error.
# One local step fewer would make it about 0.2.
MOST_GAP = 0.03
# With it, as a multiple of the gap between two of the peer's own draws.
MOST_DRAW_GAPS = 1.5


class FirstRound:
    """Calling it plays round 1 again, so that every call does the same work from the same model as the peers.

    The optimiser is the default for so many clients. If it keeps its moments, so do the peers', until `forget`.
    """

    keeps_state = False

    def __init__(self, data_root, dataset, clients, *, defense="fedavg", model="gcn", threads=1, **others):
        options = {"dataset": dataset, "clients": clients, "defense": defense, "model": model, "threads": threads}
        # Louvain would leave thousands of clients almost no edges to pass messages over.
        partition = "metis" if clients >= 1000 else "louvain"
        fixed = {"data_root": data_root, "partition": partition, "attack": "none", "eval_every": 0}
        self._options = options | fixed | {"device": "cpu", "engine": "native"} | others
        self.config = Config.from_options(self._options)
        self._federation = Federation(self.config)
        self._everyone = torch.arange(clients, device=self._federation.device)
        self.start, self._task = self._federation.model, self._federation.task
        self.state, self.dropout = self._task.export(self.start), self._task.settings["model.dropout"]
        self._kept = {"adamw": False, "adamw-kept": True}.get(self._task.settings["train.optimizer"])

    def __call__(self):
        self._federation.model, self._federation.history = self.start, []
        if not self.keeps_state:
            self._federation.defense.state.clear()
        self._federation.step()
        return self._federation.model

    def forget(self):
        self._federation.clients.state.tensors.clear()

    def updates(self, ids=None):
        return self._federation.clients.train(1, self.start, self._everyone if ids is None else ids).updates

    def pyg_loop(self, *, sample=SAMPLED_CLIENTS, **details):
        """Trains evenly spaced clients only, and is charged for them all."""
        total = self.config.clients
        count = min(sample, total)
        ids = (2 * self._everyone[:count] + 1) * total // (2 * count)
        clients, esc = self.clients().select(ids), self._federation.defense.objective()

        def build(dropout):
            return PygLoop(clients, self.state, self.config.model, dropout, esc=esc, kept=self._kept)

        return self._peer(build, ids, scale=total / count, **details)

    def batched_torch(self, **details):
        clients = self.clients()
        build = functools.partial(BatchedTorch, clients, self.state, kept=self._kept)
        return self._peer(build, self._everyone, **details)

    def clients(self):
        """The graphs that the round trains on."""
        self._task.model = self.start
        return self._task.poisoned(1, self._federation.adversary.flags.nonzero().flatten())

    def _peer(self, build, ids, **details):
        assert self._kept is not None, "the peers train with AdamW"
        peer = build(self.dropout)

        def check(timed, _):
            # How often each side was timed has changed its moments, so both play the timed round once more, afresh.
            self.check_mean(timed)
            peer.forget()
            ours, theirs, again = self._mean_step(ids), self.step_to(peer()), self.step_to(build(self.dropout)())
            assert (ours - theirs).norm() < MOST_DRAW_GAPS * (again - theirs).norm()
            self._check_without_dropout(build, ids)

        return Peer(peer, check=check, **details)

    def check_mean(self, timed):
        """The round is the weighted mean of everyone's updates."""
        self.forget()
        model = self()
        assert self._kept or torch.equal(model, timed)
        weights = model.new_tensor(self._federation.history[0]["weights"]) / 100
        self.forget()
        torch.testing.assert_close(model, self.start + self.updates().weighted_sum(weights))
        self.forget()

    def _check_without_dropout(self, build, ids):
        """Twice, so that kept moments count. A peer cannot draw FedTD's perturbations, but our loop in torch can."""
        options = self._options | {"model.dropout": 0}
        ours, perturbs = FirstRound(**options), self.config.defense == "fedtd"
        ids = ids[:1] if perturbs else ids
        peer = FirstRound(**options | {"engine": "torch"}) if perturbs else build(0.0)
        for _ in range(2):
            step, theirs = ours._mean_step(ids), peer._mean_step(ids) if perturbs else self.step_to(peer())
            assert (step - theirs).norm() < MOST_GAP * theirs.norm()

    def _mean_step(self, ids):
        mean = self.updates(ids).weighted_sum(self.start.new_ones(len(ids)) / len(ids))
        return self.step_to(self.start + mean)

    def step_to(self, end):
        """From the start to a flat model of ours, or to a peer's state."""
        end = self._task.export(end) if isinstance(end, torch.Tensor) else end
        return torch.cat([(end[name].cpu() - was).flatten() for name, was in self.state.items()])


@pytest.fixture(autouse=True)
def _seeded_peers():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("dataset", "clients", "goal"),
    [
        *((name, 10, 11 if name == "photo" else 15) for name in PAPER_SETS),
        ("pubmed", 1000, 120),
        ("physics", 2000, 300),
    ],
)
def test_fedavg(race, data_root, dataset, clients, goal):
    ours = FirstRound(data_root, dataset, clients)
    groups = ("FedAvg with 10 clients, PyG loop",) if clients == 10 else ()
    race(ours, {"PyG loop": ours.pyg_loop(goal=goal, groups=groups)})


@pytest.mark.parametrize(("dataset", "clients"), ATTACKED)
def test_fedavg_under_attack(race, data_root, dataset, clients):
    ours = FirstRound(data_root, dataset, clients, attack="renyi")
    race(ours, {"PyG loop": ours.pyg_loop()})


@pytest.mark.parametrize(
    ("dataset", "clients", "attack"),
    [(*case, "none") for case in (*((name, 10) for name in PAPER_SETS), ("pubmed", 1000), ("physics", 2000))]
    + [(*case, "renyi") for case in ATTACKED],
)
def test_against_batched_torch(race, data_root, dataset, clients, attack):
    """Apart from the loop, whose seconds would leave these two only a couple of turns."""
    ours = FirstRound(data_root, dataset, clients, attack=attack)
    group = f"FedAvg with 10 clients, attack {attack}, batched torch" + " (goal: 6.5)" * (attack == "none")
    aims = {"groups": (group,)} if clients == 10 else {"goal": 15 if attack == "none" else None}
    race(ours, {"batched torch": ours.batched_torch(**aims)})


@pytest.mark.parametrize(
    ("dataset", "clients", "goal"),
    [*((name, 10, 18) for name in PAPER_SETS), ("pubmed", 1000, 50)],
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


@pytest.mark.parametrize("dataset", ["pubmed", "photo"])
def test_gat_in_gcn_rounds(race, data_root, dataset):
    """With its defaults, GAT is twice as wide."""
    gat, gcn = (FirstRound(data_root, dataset, 10, model=model, attack="renyi") for model in ("gat", "gcn"))
    race(gat, {"GCN": gcn}, check=lambda model, _: gat.check_mean(model), goal=1 / 2.5)


@pytest.mark.parametrize(("dataset", "clients"), [("cora", 10), ("pubmed", 10), ("photo", 10), ("pubmed", 1000)])
def test_fedtds_norm(race, data_root, dataset, clients):
    normed, plain = (
        FirstRound(data_root, dataset, clients, defense="fedtd", **{"model.layer_norm": on}) for on in (True, False)
    )
    race(normed, {"no norm": plain}, check=lambda model, _: normed.check_mean(model), goal=1 / 1.25)


@pytest.mark.parametrize("protocol", ["default", "paper"])
def test_guard_on_pubmed_1000(race, data_root, protocol):
    """After the first round, in which alone the clients fit their jurors."""
    ours, fedavg = (
        FirstRound(data_root, "pubmed", 1000, defense=name, protocol=protocol) for name in ("fedtd-guard", "fedavg")
    )
    ours.keeps_state = True
    ours()

    def check(model, _):
        rows = ours.updates().rows(torch.arange(1000))
        norms = rows.norm(dim=1, keepdim=True)
        torch.testing.assert_close(model, ours.start + (rows * (norms.quantile(0.5) / norms).clamp(max=1)).mean(0))

    race(ours, {"FedAvg": fedavg}, check=check, goal=1 / 2)


@pytest.mark.skipif((os.cpu_count() or 1) < 2, reason="needs two cores")
@pytest.mark.parametrize(
    ("dataset", "clients", "defense"), [("pubmed", 1000, "fedavg"), ("physics", 10, "fedavg"), ("pubmed", 10, "fedtd")]
)
def test_two_threads(race, data_root, dataset, clients, defense):
    one, two = (FirstRound(data_root, dataset, clients, defense=defense, threads=count) for count in (1, 2))

    def check(*_):
        one.forget(), two.forget()
        return torch.equal(one(), two())

    race(two, {"one thread": Peer(one, threads=1)}, check=check, threads=2, goal=1.7)

"""The server's step of four robust rules with 1,000 clients, against ByzFL on the same updates."""

import pytest
import torch

from bench.peers import byzfl_aggregators
from fedtd_fast.config import Config
from fedtd_fast.defenses.base import Round
from fedtd_fast.engine.federation import Federation
from fedtd_fast.updates import DenseUpdates

CLIENTS, ATTACKERS = 1_000, 300
PEERS = {
    # ByzFL sums K − f − 1 neighbours, one more than the paper.
    "krum": lambda rules: rules.Krum(ATTACKERS + 1),
    "median": lambda rules: rules.Median(),
    "trimmed-mean": lambda rules: rules.TrMean(ATTACKERS),
    "rfa": lambda rules: rules.GeometricMedian(nu=1e-6, T=3),
}


@pytest.mark.parametrize("storage", ["sparse", "dense"])
@pytest.mark.parametrize("name", PEERS)
def test_server_step(race, data_root, name, storage):
    """The updates are a round of PubMed's: `sparse` as the trainer leaves them, and `dense` as ByzFL gets them."""
    peer = PEERS[name](byzfl_aggregators.load())
    options = {"dataset": "pubmed", "data_root": data_root, "clients": CLIENTS, "malicious": ATTACKERS / CLIENTS}
    federation = Federation(Config.from_options(options | {"attack": "none", "defense": name, "device": "cpu"}))
    model, clients = federation.model, torch.arange(CLIENTS)
    upload = federation.clients.train(1, model, clients)
    matrix = upload.updates.rows(clients)

    def ours():
        # A fresh view for each call, so that nothing that an earlier one worked out is reused.
        updates = upload.updates.run(slice(0, CLIENTS)) if storage == "sparse" else DenseUpdates(matrix)
        return federation.defense.aggregate(Round(1, model, updates, clients, upload.sizes)).model

    peers = {"ByzFL on torch": lambda: model + peer(matrix)}
    # With NumPy, ByzFL's Krum compares all pairs in a scalar loop, many times slower than with torch.
    if name != "krum":
        peers["ByzFL on NumPy"] = lambda: model + torch.from_numpy(peer(matrix.numpy()))
    race(ours, peers, check=lambda own, theirs: torch.testing.assert_close(own, theirs, rtol=0, atol=1e-6), goal=3)

"""The server's own training under an optimiser whose moments clients keep."""

from types import SimpleNamespace

import pytest
import torch

from fedtd_fast.config import Config
from fedtd_fast.defenses.parts.validation import root_update
from fedtd_fast.engine.federation import Federation
from tests.toy_samples import Table, played, toy

KEPT = {"train.optimizer": "adamw-kept", "model.dropout": 0, "defense.root_size": 10_000}
RUN = {"defense": "fltrust", "attack": "none", "clients": 1, "rounds": 4, "local_epochs": 2}


def federation(kind):
    if kind == "table":
        return toy(Table, KEPT | {"train.batch_size": 10_000}, **RUN)
    shares = {"data.train_share": 0.8, "data.validation_share": 0}
    return Federation(Config.from_options(RUN | KEPT | shares | {"data.nodes": 100, "engine": kind, "device": "cpu"}))


@pytest.mark.parametrize("kind", ["native", "batched", "table"])
def test_with_a_clients_data_the_server_makes_that_clients_update_in_every_round(kind):
    run = federation(kind)
    for round in (1, 2, 3):
        theirs = run.clients.train(round, run.model, torch.tensor([0])).updates.rows(torch.tensor([0]))[0]
        own = root_update(run.defense._root, SimpleNamespace(model=run.model, number=round), run.defense.state)
        fresh = run.defense._root.update(run.model, round, {})
        torch.testing.assert_close(own, theirs, atol=2e-4, rtol=0)
        assert torch.allclose(fresh, theirs, atol=2e-4, rtol=0) == (round == 1)
        run.model = run.model + theirs


@pytest.mark.parametrize("kind", ["native", "table"])
def test_the_servers_moments_are_checkpointed(kind):
    whole, resumed = federation(kind), federation(kind)
    whole.step(), whole.step()
    resumed.restore(whole.state(), whole.history)
    assert torch.equal(played(resumed).model, played(whole).model)

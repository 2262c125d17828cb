"""What changes past a size: updates are added up as they are made, and the history keeps summaries."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch

from fedtd_fast import memory, run
from fedtd_fast.attacks.renyi import Renyi
from fedtd_fast.config import Config
from fedtd_fast.defenses.fedavg import FedAvg
from fedtd_fast.engine import summing
from fedtd_fast.engine.federation import Federation
from fedtd_fast.evaluation import history
from fedtd_fast.updates import DenseUpdates
from tests.toy_samples import Table, toy

GRAPH = {"clients": 12, "data.nodes": 360, "defense": "fedavg", "attack.features": "fixed", "rounds": 2}


@pytest.fixture
def fold(monkeypatch):
    def from_now_on():
        monkeypatch.setattr(summing, "MOST_HELD", 0)
        monkeypatch.setattr(memory, "LARGEST_BLOCK", 100_000)

    return from_now_on


def first_upload(options):
    federation = Federation(Config.from_options(options))
    return federation.clients.train(1, federation.model, torch.arange(12))


@pytest.mark.parametrize("options", [GRAPH, GRAPH | {"train.optimizer": "adamw", "participation": 0.5}])
def test_folding_changes_only_rounding(fold, options):
    options = options | {"attack.scale": 3}
    whole = run(**options)
    fold()
    folded = run(**options)
    assert first_upload(options).updates is None
    torch.testing.assert_close(folded.model, whole.model, atol=2e-5, rtol=0)
    assert folded.history[-1]["weights"] == pytest.approx(whole.history[-1]["weights"])
    assert folded.attacker_weight == pytest.approx(whole.attacker_weight)


def test_samples_are_folded_too(fold):
    whole, folded = (toy(Table, {"attack.scale": 3}, defense="fedavg", attack="label-flip") for _ in range(2))
    whole.step()
    fold()
    folded.step()
    assert folded.clients.train(2, folded.model, torch.arange(4)).updates is None
    torch.testing.assert_close(folded.model, whole.model)


def test_a_fold_leaves_out_updates_that_are_not_finite():
    rows = torch.randn(9, 10_000, generator=torch.Generator().manual_seed(0))
    rows[[2, 3, 8], 5] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    sizes = torch.arange(1, 10)
    total = summing.summed(map(DenseUpdates, rows.split(4)), sizes, FedAvg(by_size=True).mean_shares)
    assert total.finite.nonzero().flatten().tolist() == [0, 1, 4, 5, 6, 7]
    torch.testing.assert_close(total.values, sizes[total.finite].float() @ rows[total.finite] / 29)


@pytest.mark.parametrize("malicious", [0.25, 1])
def test_a_folded_round_counts_such_updates_as_any_other_does(fold, malicious):
    options = GRAPH | {"attack.scale": 3e38, "train.learning_rate": 10, "malicious": malicious, "rounds": 1}
    whole = run(**options)
    fold()
    folded = run(**options)
    assert folded.non_finite == whole.non_finite == 12 * malicious
    assert folded.history[0]["weights"] == pytest.approx(whole.history[0]["weights"])
    torch.testing.assert_close(folded.model, whole.model, atol=1e-4, rtol=1e-5)


@dataclass
class Watchful(Renyi):
    def tamper(self, round, model, updates, mine):
        return updates.scaled(1 / updates.norms().max().expand(len(updates)))


@pytest.mark.parametrize("change", [{"defense": "median"}, {"defense": "fedtd"}, {"attack": Watchful}])
def test_methods_that_read_the_updates_get_them_all(fold, change):
    fold()
    upload = first_upload(GRAPH | change)
    assert len(upload.updates) == 12 and (upload.total is None) == ("defense" in change)


def test_a_crowded_round_is_summarised(monkeypatch):
    options = GRAPH | {"defense": "flame", "participation": 0.75, "rounds": 1}
    (listed,) = run(**options).history
    monkeypatch.setattr(history, "MOST_LISTED", 8)
    (short,) = run(**options).history
    assert short["clients"] is short["weights"] is short["rejected"] is None
    assert short["summary"] == {
        "participants": 9,
        "rejected": len(listed["rejected"]),
        "weight_quartiles": pytest.approx(np.sort(listed["weights"])[::2]),
    }
    assert [short[name] for name in history.RATES] == [listed[name] for name in history.RATES]
    assert run(**options, keep_features=True).history[0]["weights"] == listed["weights"]

"""A fused round with three layers against one with two. At most twice the cost is a ratio of at least 0.5."""

import pytest
import torch

from bench.test_own_training import SIZES, Rounds, sampled

# Without dropout and under SGD, the fused trainer and the loop differ by rounding alone.
EXACT = {"model.dropout": 0, "train.optimizer": "sgd"}


@pytest.mark.parametrize(("dataset", "clients"), [*SIZES, ("pubmed", 10), ("physics", 10)])
def test_three_layers(race, data_root, dataset, clients):
    three, two = (Rounds(data_root, dataset, clients, **{"model.layers": layers}) for layers in (3, 2))

    def check(model, _):
        options = EXACT | {"model.layers": 3}
        fused, loop = (Rounds(data_root, dataset, clients, engine=engine, **options) for engine in ("auto", "torch"))
        some = sampled(clients)[:2]
        torch.testing.assert_close(fused.mean_update(some), loop.mean_update(some), atol=1e-5, rtol=1e-3)
        assert three.engine == "native" and (model - three.start).norm() > 0

    race(three, {"two layers": two}, check=check, goal=0.5)

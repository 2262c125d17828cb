"""Whole rounds of the fused CNN against the loop over clients, which test_training.py holds to plain torch."""

from dataclasses import dataclass

import pytest
import torch

from fedtd_fast import InputError
from fedtd_fast.defenses.base import Defense
from fedtd_fast.models.sample_nets import ConvNet
from fedtd_fast.ops import convnet
from tests.toy_samples import CLASSES, Images, played, toy, updates_of

SMALL = {"data.count": 48, "partition.min_size": 1, "train.batch_size": 8}


@dataclass
class Contrast(Defense):
    keeps_previous_model = True

    def local_loss(self, step):
        rows = (step.hidden - step.received.hidden).square().mean(1) + (step.logits * step.previous.logits).mean(1)
        return step.mean_by_client(rows) + step.squared_distance


def small(settings=None, **options):
    return toy(Images, SMALL | (settings or {}), **{"model": "cnn", "partition": "quantity", "clients": 4} | options)


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"train.weight_decay": 0.01, "train.warmup_rounds": 1}, {"attack": "dba", "defense": "fltrust"}),
        ({"train.label_prior": True}, {"defense": Contrast}),
        ({"attack.epochs": 2, "attack.gamma": 1, "attack.norm_bound": 0.05}, {"attack": "model-replacement"}),
        ({"attack.kept": 0.5}, {"attack": "neurotoxin"}),
    ],
    ids=["sgd", "local-loss", "projected", "steered"],
)
def test_rounds_equal_the_loops(settings, options):
    fused, looped = (small(settings, engine=engine, **options) for engine in ("auto", "torch"))
    start = looped.model
    assert (played(fused).result().engine, played(looped).result().engine) == ("native", "torch")
    # One maximum that rounding decides moves a few weights, so the whole is compared.
    assert (fused.model - looped.model).norm() < 0.01 * (looped.model - start).norm()


@pytest.mark.native
def test_the_company_that_threads_bring_changes_no_update():
    federation, before = small(), torch.get_num_threads()
    alone = torch.cat([updates_of(federation, [client]) for client in range(4)])
    try:
        torch.set_num_threads(3)
        torch.testing.assert_close(updates_of(federation, range(4)), alone, atol=1e-6, rtol=1e-4)
    finally:
        torch.set_num_threads(before)


def test_what_the_kernels_cannot_take_goes_to_the_loop_or_is_refused(monkeypatch):
    assert small(model=ConvNet((1, 16, 16), CLASSES)).task.trainer.name == "torch"
    monkeypatch.setattr(convnet, "LONGEST_SIDE", 15)
    task = small().task
    assert task.trainer.name == "torch" and "15 x 15" in task.engine_reason
    with pytest.raises(InputError, match=r"the native engine cannot .* 15 x 15"):
        small(engine="native")

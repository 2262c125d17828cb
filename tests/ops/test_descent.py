import pytest
import torch

from fedtd_fast.ops.schedule import Moments, Schedule
from fedtd_fast.training.samples.descent import Descent

THEIRS = {"sgd": lambda *given, **more: torch.optim.SGD(*given, momentum=0.9, **more), "adam": torch.optim.Adam}


@pytest.mark.parametrize("name", ["sgd", "adam", "adamw", "adam-kept", "adamw-kept"])
def test_each_client_steps_as_under_torchs_optimiser(name):
    """Over three rounds, with other participants in each, of whom the last takes fewer steps."""
    schedule, rng = Schedule(optimizer=name, weight_decay=0.1), torch.Generator().manual_seed(0)
    kind, kept = THEIRS.get(name.removesuffix("-kept"), torch.optim.AdamW), Moments.zeros(3, 5, "cpu")
    ours = torch.randn(3, 5, generator=rng)
    theirs, optimizers = [row.clone() for row in ours], {}
    for ids in ([2, 0], [1, 2], [0, 2, 1]):
        optimizers = optimizers if schedule.keeps_moments else {}
        descent = Descent(schedule, weights := ours[ids], torch.tensor(ids), kept)
        for count in (len(ids), len(ids), len(ids) - 1):
            gradients = torch.randn(count, 5, generator=rng)
            for client, gradient in zip(ids, gradients, strict=False):
                theirs[client].grad = gradient.clone()
                optimizers.setdefault(client, kind([theirs[client]], 0.03, weight_decay=0.1)).step()
            descent.step(gradients, 0.03)
        descent.finish()
        ours[ids] = weights
    torch.testing.assert_close(ours, torch.stack(theirs))


def test_a_client_that_diverges_keeps_its_moments():
    kept = Moments.zeros(2, 1, "cpu")
    descent = Descent(Schedule(optimizer="adam-kept"), torch.ones(2, 1), torch.arange(2), kept)
    descent.step(torch.tensor([[torch.nan], [1.0]]), 0.1)
    descent.finish()
    assert kept.steps.tolist() == [0, 1] and not kept.values[0].any()

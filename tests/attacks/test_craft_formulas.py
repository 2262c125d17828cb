"""The mathematics of crafted updates, against ByzFL, bisection and cases worked by hand."""

import importlib
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from bench.peers import byzfl_aggregators
from fedtd_fast import memory, settings
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.attacks.crafts import formulas
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Prospect
from fedtd_fast.updates import DenseUpdates, RowSparseUpdates, SpilledUpdates


@pytest.fixture(scope="module")
def byzfl():
    return byzfl_aggregators.load(), importlib.import_module("byzfl.attacks")


def scattered(count, width, seed):
    rng = torch.Generator().manual_seed(seed)
    return torch.randn(width, generator=rng) + torch.rand(count, 1, generator=rng) * torch.randn(
        count, width, generator=rng
    )


def sent(name, honest, rule=None, attackers=3, **options):
    """The rows of an attack on accuracy that sees these honest updates. `rule` takes and gives NumPy arrays."""
    attack = settings.build(ATTACKS.load(name), {"knowledge": "updates"} | options, "attack")
    attack.setup = SimpleNamespace(seed=0)
    own = DenseUpdates(torch.zeros(attackers, honest.shape[1]))

    def rows_of(crafted):
        return crafted.applied_to(own, torch.arange(attackers)).matrix

    def trial(crafted):
        rows = rows_of(crafted)
        step = torch.from_numpy(rule(torch.cat([honest, rows]).double().numpy())).float()
        return Prospect(step, torch.equal(step, rows[0]))

    known = Knowledge(1, len(honest) + attackers, own, references=DenseUpdates(honest), trial=trial)
    return rows_of(attack.crafted(known))


@pytest.mark.parametrize(
    ("name", "options", "peer", "arguments"),
    [
        ("alie", {}, "ALittleIsEnough", ()),
        ("alie", {"z": -0.4}, "ALittleIsEnough", (-0.4,)),
        ("ipm", {}, "InnerProductManipulation", ()),
        ("ipm", {"epsilon": 0.1}, "InnerProductManipulation", (0.1,)),
        ("sign-flip", {}, "SignFlipping", ()),
    ],
)
def test_an_attack_on_accuracy_matches_byzfl(byzfl, name, options, peer, arguments):
    for seed in range(5):
        honest = scattered(7, 30, seed)
        expected = getattr(byzfl[1], peer)(*arguments)(honest.double().numpy())
        np.testing.assert_allclose(sent(name, honest, **options), np.tile(expected, (3, 1)), atol=1e-5)


@pytest.mark.parametrize(("name", "peer"), [("alie", "ALittleIsEnough"), ("ipm", "InnerProductManipulation")])
@pytest.mark.parametrize("rule", ["Krum", "MultiKrum"])
def test_a_tailored_factor_matches_byzfls_search(byzfl, name, peer, rule):
    rule = getattr(byzfl[0], rule)(3)
    for seed in range(3):
        honest = scattered(9, 20, seed)
        expected = getattr(byzfl[1], f"Optimal_{peer}")(rule, [], f=3)(honest.double().numpy())
        np.testing.assert_allclose(sent(name, honest, rule, craft="tailored")[0], expected, atol=1e-4)


@pytest.mark.parametrize("direction", ["deviation", "unit", "sign"])
@pytest.mark.parametrize(("name", "measure"), [("min-max", torch.amax), ("min-sum", torch.sum)])
def test_min_max_and_min_sum_match_bisection(name, measure, direction):
    for seed in range(10):
        honest = scattered(2 + seed, 12, seed)
        points, mean = honest.double(), honest.double().mean(0)
        away = {"deviation": points.std(0), "unit": mean / mean.norm(), "sign": mean.sign()}[direction]
        limit, low, high = measure(torch.cdist(points, points).square(), dim=1).max(), 0.0, 100.0
        for _ in range(50):
            middle = (low + high) / 2
            inside = measure((mean - middle * away - points).square().sum(1), dim=0) <= limit
            low, high = (middle, high) if inside else (low, middle)
        ours = sent(name, honest, direction=direction)[0]
        torch.testing.assert_close(ours, (mean - low * away).float(), atol=1e-4, rtol=1e-4)


def test_the_steps_of_a_case_worked_by_hand_and_of_no_direction():
    references, mean = DenseUpdates(torch.tensor([[0.0, 0], [2, 0], [1, 3]])), torch.ones(2)
    for step, expected in ((formulas.min_max_step, 1), (formulas.min_sum_step, 2**0.5)):
        assert step(references, mean, -torch.ones(2)) == pytest.approx(expected)
        assert step(references, mean, torch.zeros(2)) == 0


def test_fang_against_the_median_lies_beyond_the_extreme_that_opposes_the_mean():
    honest = torch.tensor([[2.0, -1, -2, 1], [4, 5, -4, -5]])
    rows = sent("fang", honest, attackers=200, against="median")
    torch.testing.assert_close(rows.amin(0), torch.tensor([1.0, -2, -2, 1]), atol=0.05, rtol=0)
    torch.testing.assert_close(rows.amax(0), torch.tensor([2.0, -1, -1, 2]), atol=0.05, rtol=0)
    deviations = (honest.mean(0) - sent("fang", honest, knowledge="own")) / honest.std(0) * honest.mean(0).sign()
    assert 3 <= deviations.min() < deviations.max() <= 4


def test_fang_against_krum_sends_the_first_halving_that_krum_picks(byzfl):
    honest, krum = 0.01 * torch.randn(9, 200, generator=torch.Generator().manual_seed(0)), byzfl[0].Krum(3)
    rows = sent("fang", honest, krum, against="krum")
    assert torch.equal(rows[0].sign(), -honest.mean(0).sign()) and np.log2(float(rows.max())) % 1 == 0
    for factor, picked in ((1, True), (2, False)):
        assert np.array_equal(krum(torch.cat([honest, factor * rows]).numpy()), factor * rows[0]) == picked


def test_sparse_updates_give_the_dense_answers_and_crafted_rows_spill_past_the_budget():
    rng, ids = torch.Generator().manual_seed(0), torch.arange(80, dtype=torch.int32).view(40, 2)
    parts = (torch.randn(shape, generator=rng) for shape in ((100, 8), (80, 8), (40, 5)))
    sparse = RowSparseUpdates(next(parts), torch.ones(40), torch.arange(0, 81, 2), ids.flatten(), *parts)
    dense, places = sparse.columns(0, 805), torch.arange(0, 40, 2)
    with memory.limited_to(60_000):
        mean = formulas.mean_of(sparse)
        found = (mean, formulas.deviation_of(sparse, mean), *formulas.extremes_of(sparse))
        step = formulas.min_max_step(sparse, mean, -mean)
        crafted = Crafted(lambda some: mean, torch.arange(20.0)).applied_to(sparse, places)
    torch.testing.assert_close(found, (dense.mean(0), dense.std(0), dense.amin(0), dense.amax(0)))
    assert step == pytest.approx(formulas.min_max_step(DenseUpdates(dense), mean, -mean), rel=1e-4)
    assert isinstance(crafted, SpilledUpdates)
    expected = dense.index_copy(0, places, torch.arange(20.0)[:, None] * mean)
    torch.testing.assert_close(crafted.rows(torch.arange(40)), expected)

"""Chains of defenses: what each stage passes on, and what is refused."""

import random
from dataclasses import dataclass

import pytest
import torch

from fedtd_fast import Federation, InputError, run
from fedtd_fast.defenses import stages
from fedtd_fast.defenses.base import Defense, Filtered, Needs, Verdict
from fedtd_fast.defenses.flame import FLAME
from fedtd_fast.defenses.norm_clip import NormClip, WeakDP
from fedtd_fast.defenses.parts import combiners, identifiers
from fedtd_fast.ops.objectives import EnergyShift

SMALL = {"data.nodes": 300, "data.features": 40, "attack": "own-features", "rounds": 2, "local_epochs": 1}
SMALL |= {"device": "cpu", "eval_every": 0, "model.layer_norm": False, "model.dropout": 0}


@dataclass
class Shortest(Defense):
    keep: int = 10

    def aggregate(self, round):
        return combiners.mean(round, identifiers.keep_lowest(round.updates.norms(), self.keep))


@dataclass
class Pulled(Defense):
    weight: float = 0.0

    def local_loss(self, step):
        return self.weight * step.mean_by_client(step.logits[:, 0])


@dataclass
class Unnormalised(Defense):
    """Its weights are scores, and its noise is its own."""

    noise: float = 0.0

    def aggregate(self, round):
        scores = 1.0 + round.clients
        noise = self.noise * torch.randn(len(round.model), generator=torch.Generator().manual_seed(round.number))
        return Verdict(round.model + round.updates.weighted_sum(scores / scores.sum()) + noise, scores)


def model_of(defense, **options):
    federation = Federation(defense=defense, **SMALL | options)
    list(federation)
    return federation.model


# Each stage, as it does nothing and as it does much.
IDLE_AND_EXTREME = {
    "clip": (NormClip(bound=1e9), NormClip(bound=1e-3)),
    "noise": (WeakDP(bound=1e9, noise=0), WeakDP(bound=1e9, noise=1)),
    "reject": (Shortest(), Shortest(keep=3)),
    "loss": (Pulled(), Pulled(weight=100)),
}


@pytest.mark.parametrize("seed", range(8))
def test_in_a_random_chain_an_extreme_stage_counts_and_an_idle_one_does_not(seed):
    rng = random.Random(seed)
    names, rule = (
        rng.sample(sorted(IDLE_AND_EXTREME), rng.randint(1, 3)),
        rng.choice(["fedavg", "median", "rfa", "flame"]),
    )
    # A loss of a user's own changes the trainer, and with it the rounding.
    options = {"engine": "batched", "seed": seed, "train.optimizer": "sgd", "train.learning_rate": 0.1}
    alone, idle = model_of(rule, **options), [IDLE_AND_EXTREME[name][0] for name in names]
    torch.testing.assert_close(model_of([*idle, rule], **options), alone, atol=1e-7, rtol=0)
    for place, name in enumerate(names):
        chain = [*idle[:place], IDLE_AND_EXTREME[name][1], *idle[place + 1 :], rule]
        assert (model_of(chain, **options) - alone).abs().max() > 1e-3, name


@pytest.mark.parametrize(
    "first",
    ["norm-clip", "weak-dp", "flame", "multi-krum", "rfa", "fltrust", "fedtd", "foolsgold", Unnormalised()],
    ids=str,
)
def test_the_mean_of_what_a_stage_passes_on_is_its_own_step(first):
    alone, chained = (run(defense=defense, **SMALL | {"rounds": 1}) for defense in (first, [first, "fedavg"]))
    torch.testing.assert_close(chained.model, alone.model, atol=1e-6, rtol=0)
    assert chained.history[0]["weights"] == pytest.approx(alone.history[0]["weights"], abs=1e-4)
    assert chained.history[0]["rejected"] == alone.history[0]["rejected"]


def test_clipping_and_rejecting_before_a_median_by_hand():
    federation = Federation(defense=[Shortest(keep=7), NormClip(bound=0.1), "median"], **SMALL)
    start, record = federation.model, federation.step()
    rows = federation.updates.rows(torch.arange(10))
    kept = rows.norm(dim=1).argsort()[:7]
    clipped = rows[kept] * (0.1 / rows[kept].norm(dim=1, keepdim=True)).clamp(max=1)
    torch.testing.assert_close(federation.model, start + clipped.median(0).values)
    assert record["rejected"] == sorted(set(range(10)) - set(kept.tolist()))


def test_noise_of_a_users_own_is_still_added():
    plain, noisy = (model_of([Unnormalised(noise), "median"], rounds=1) for noise in (0, 1e-4))
    assert (noisy - plain).std() == pytest.approx(1e-4, rel=0.1)


def test_a_stage_that_rejects_everyone_leaves_the_model():
    result = run(defense=[Shortest(keep=0), "median"], **SMALL)
    assert (result.tpr, result.tnr, result.accuracy) == (100, 0, result.untrained_accuracy)


def test_the_config_of_a_chain_repeats_it_and_its_state_resumes():
    options = SMALL | {"defense": "Norm-Clip + foolsgold+fedtd", "defense.norm-clip.bound": 0.3, "defense.fedtd.tau": 0}
    whole, resumed = Federation(**options), Federation(**options)
    whole.step()
    resumed.restore(whole.state(), whole.history)
    list(whole), list(resumed)
    result = whole.result()
    assert (whole.defense[0].bound, whole.defense[2].tau, result.config["defense"]) == (
        0.3,
        0,
        "norm-clip+foolsgold+fedtd",
    )
    assert torch.equal(resumed.model, whole.model)
    torch.testing.assert_close(run(**result.config).model, result.model, atol=0, rtol=0)


def test_clients_losses_add_up():
    torch.testing.assert_close(model_of([Pulled(0.25), Pulled(0.75)]), model_of(Pulled(1.0)), atol=1e-5, rtol=0)


def test_a_stage_gets_only_what_it_needs():
    federation = Federation(defense="oracle+fltrust+median", **SMALL)
    known = [(stage.setup.true_attackers is not None, stage.setup.root is not None) for stage in federation.defense]
    assert known == [(True, False), (False, True), (False, False)]


class Both(NormClip, FLAME):
    pass


class Replacing(Defense):
    def objective(self):
        return lambda module, client, number, round: 0


class Softer(Defense):
    def objective(self):
        return EnergyShift(softening=12345.0)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"defense": "median+flame"}, "median is no weighted sum .* must come last"),
        ({"defense": "rlr+flame"}, "rlr is no weighted sum"),
        ({"defense": "bulyan+flame", "malicious": 0.1}, "bulyan is no weighted sum"),
        ({"defense": "prune+no-edges"}, "each have their own way to predict"),
        ({"defense": "fedgta+flame"}, "fedgta gives each client a model"),
        ({"defense": [Replacing, "fedtd"]}, "replaces the loss"),
        ({"defense": [Softer, "fedtd"]}, "the same term"),
        ({"defense": "norm-clip+flam"}, "Did you mean 'flame'"),
        ({"defense": "norm-clip+"}, "a chain has 1 to"),
        ({"defense": []}, "a chain has 1 to"),
        ({"defense": "norm-clip+flame", "defense.bound": 1}, "defense.norm_clip.bound"),
        ({"defense": "norm-clip+flame", "defense.flame.bound": 1}, "unknown setting 'defense.flame.bound'"),
        ({"defense": NormClip(bound=-1)}, "defense.bound"),
        ({"defense": Both}, "Both inherits two rules, from NormClip and FLAME"),
        ({"defense": type("Late", (WeakDP, FLAME), {})}, "inherits two rules"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, reason):
    with pytest.raises(InputError, match=reason):
        Federation(**SMALL | options)


def test_a_mixin_that_calls_super_is_one_rule():
    class Halving:
        def aggregate(self, round):
            return Verdict((round.model + super().aggregate(round).model) / 2)

    start, halved = Federation(**SMALL).model, model_of(type("Halved", (Halving, NormClip), {}), rounds=1)
    torch.testing.assert_close(halved, (start + model_of("norm-clip", rounds=1)) / 2)


def test_a_plus_in_a_path_joins_nothing(tmp_path):
    (path := tmp_path / "c++.py").touch()
    assert stages.split(f"FLAME+{path}:Mine+median") == ["flame", f"{path}:Mine", "median"]


def test_a_filter_reads_its_reports_by_their_own_names_and_passes_the_others_on():
    class Evens(Defense):
        needs = Needs.REPORTS

        def report(self, local):
            return {"value": (local.ids % 2).float()}

        def filter_round(self, round):
            return Filtered(round.select((round.reports["value"] == 0).nonzero().flatten()))

    class Listens(Defense):
        needs = Needs.REPORTS

        def report(self, local):
            return {"value": 10.0 * local.ids}

        def aggregate(self, round):
            self.heard = round.reports["value"].tolist()
            return Verdict(round.model)

    federation = Federation(defense=[Evens, Listens], clients=5, **SMALL)
    federation.step()
    assert federation.defense[1].heard == [0, 20, 40]

"""Crafts and levels of knowledge inside a federation, on every kind of data."""

from dataclasses import dataclass

import pytest
import torch

import fedtd_fast
from fedtd_fast import Federation, InputError
from fedtd_fast.attacks.own_features import OwnFeatures
from fedtd_fast.defenses.base import Defense, Needs, Step, Verdict
from fedtd_fast.defenses.krum import MultiKrum
from tests.toy_graphs import toy_graphs
from tests.toy_samples import Images, Table, toy

CRAFTS = ["shared", "alie", "min-max", "pgd", "constrain", "neurotoxin", "tailored"]
ON_ACCURACY = ["alie", "ipm", "sign-flip", "min-max", "min-sum", "fang"]
EVERY = [{"attack.craft": craft} for craft in CRAFTS] + [{"attack": name} for name in ON_ACCURACY]
USUAL = {"clients": 10, "rounds": 3, "local_epochs": 2, "eval_every": 0, "defense": "fedavg", "device": "cpu"}
NODES = USUAL | {"attack": "own-features", "data.nodes": 600, "data.features": 32}


def case(options):
    return "-".join(map(str, options.values()))


def on(kind, options):
    if kind == "nodes":
        return Federation(**NODES | options)
    if kind == "whole graphs":
        return Federation(**USUAL | {"dataset": toy_graphs(), "attack": "renyi"} | options)
    return toy(Images if kind == "images" else Table, **USUAL | {"attack": "badnets", "local_epochs": 1} | options)


def first_round(options, kind="nodes"):
    """The attackers' updates and the honest ones."""
    federation = on(kind, options)
    federation.step()
    rows, mine = federation.updates.rows(torch.arange(10)), federation.adversary.flags
    return rows[mine], rows[~mine]


@pytest.mark.parametrize("kind", ["nodes", "whole graphs", "images", "table"])
def test_every_craft_changes_the_attackers_updates_and_no_others(kind):
    plain, honest = first_round({}, kind)
    for options in EVERY:
        bound = {"attack.craft_bound": 0.01} if options == {"attack.craft": "pgd"} else {}
        theirs, others = first_round(options | bound, kind)
        assert theirs.isfinite().all() and not torch.allclose(theirs, plain), options
        torch.testing.assert_close(others, honest, atol=1e-6, rtol=0)


def test_the_crafts_that_have_a_formula_follow_it():
    (plain, honest), informed = first_round({}), {"attack.knowledge": "updates"}
    mean, room, median = honest.mean(0), 0.5 * honest.std(0), honest.norm(dim=1).median()
    lengths = plain.norm(dim=1, keepdim=True)
    for options, expected in (
        ({"attack.craft": "shared", "attack.scale": 2}, 2 * plain.mean(0)),
        ({"attack.craft": "alie", "attack.craft_z": 0.5}, plain.mean(0).clamp(mean - room, mean + room)),
        ({"attack.craft": "constrain"}, plain * median / lengths),
        ({"attack.craft": "constrain", "attack.craft_bound": 100}, plain * 10 / 3),
        ({"attack.craft": "constrain", "defense": "norm-clip", "defense.bound": 0.1}, plain * 0.1 / lengths),
        ({"attack": "ipm"}, -2 * mean),
    ):
        torch.testing.assert_close(first_round(informed | options)[0], expected.expand_as(plain))
    at_the_edge = first_round(informed | {"attack.craft": "min-max"})[0]
    torch.testing.assert_close(torch.cdist(at_the_edge, honest).max(), torch.pdist(honest).max(), atol=1e-4, rtol=0)


@pytest.mark.parametrize("kind", ["nodes", "table"])
def test_training_keeps_to_the_ball_the_mask_or_the_pull(kind):
    plain = first_round({"local_epochs": 3}, kind)[0]
    bound = float(plain.norm(dim=1).min()) / 5
    projected, masked, pulled = (
        first_round({"local_epochs": 3} | {f"attack.{name}": value for name, value in options.items()}, kind)[0]
        for options in (
            {"craft": "pgd", "craft_bound": bound},
            {"craft": "neurotoxin", "craft_kept": 0.5},
            {"craft": "constrain", "craft_alpha": 0.3, "craft_bound": 1e9},
        )
    )
    torch.testing.assert_close(projected.norm(dim=1), torch.full((3,), bound), rtol=1e-3, atol=0)
    # Shortening only the finished update would keep its direction.
    assert torch.cosine_similarity(projected, plain).max() < 0.999
    assert 0.2 < masked.any(0).float().mean() <= 0.5 < plain.any(0).float().mean()
    assert (pulled.norm(dim=1) < 0.9 * 10 / 3 * plain.norm(dim=1)).all()


@dataclass
class Disturbed(MultiKrum):
    """Changes the honest clients' updates and reports in round 2, but only in the real federation."""

    needs = MultiKrum.needs | Needs.REPORTS | Needs.TRUE_ATTACKERS
    factor: float = 1.0

    def _factors(self, round, clients):
        disturbed = ~self.setup.true_attackers[clients] & (round == 2 and self.setup.seed == 0)
        return torch.where(disturbed, self.factor * (1 + clients), 1.0)

    def before_upload(self, round, clients, updates):
        return updates.scaled(self._factors(round, clients))

    def report(self, local):
        return {"size": local.logits.new_ones(len(local.ids)) * self._factors(local.round, local.ids)}

    def aggregate(self, round):
        self.state["reports"] = round.reports["size"]
        return super().aggregate(round)


def depends_on_honest_clients(options):
    sent = []
    for factor in (0.1, -3):
        federation = on("nodes", {"defense": Disturbed, "defense.factor": factor} | options)
        federation.step(), federation.step()
        places = federation.adversary.flags.nonzero().flatten()
        sent.append(torch.cat([federation.updates.rows(places), federation.defense.state["reports"][places, None]], 1))
    return not torch.equal(*sent)


@pytest.mark.parametrize(
    "options",
    [*EVERY, {"attack": "ipm", "attack.craft": "tailored"}, {"attack": "covert-features"}, {"attack.report": "mimic"}],
    ids=case,
)
def test_below_updates_a_rounds_honest_uploads_cannot_change_what_attackers_send(options):
    blind = options.get("attack.craft") in ("shared", "neurotoxin")
    found = [depends_on_honest_clients(options | {"attack.knowledge": level}) for level in ("own", "rule", "updates")]
    assert found == [False, False, not blind]


@dataclass
class Tampering(OwnFeatures):
    def tamper(self, round, model, updates, mine):
        return updates


@pytest.mark.parametrize(
    ("options", "level", "words"),
    [
        ({}, "own", []),
        ({"attack.craft": "alie"}, "own", ["stand-ins"]),
        ({"attack.craft": "tailored"}, "own", ["stand-ins", "guessed"]),
        ({"attack.craft": "tailored", "attack.knowledge": "rule"}, "rule", ["stand-ins"]),
        ({"attack.craft": "tailored", "attack.knowledge": "updates"}, "updates", []),
        ({"attack.report": "mimic"}, "updates", []),
        ({"attack": "renyi", "attack.features": "fixed", "attack.adaptive": True}, "rule", []),
        ({"attack": Tampering, "attack.knowledge": "own"}, "updates", ["Tampering.tamper"]),
    ],
)
def test_a_result_states_what_the_attackers_knew(options, level, words):
    result = fedtd_fast.run(**NODES | {"rounds": 1} | options)
    assert result.knowledge == result.config["set"]["attack.knowledge"] == level
    assert [word for word in ("stand-ins", "guessed", "Tampering.tamper") if word in " ".join(result.notes)] == words


@dataclass
class ShortOnly(Defense):
    """Drops updates that are a tenth longer than the median, and counts its rounds."""

    def aggregate(self, round):
        self.state["rounds"] = self.state.get("rounds", torch.tensor(0)) + 1
        norms = round.updates.norms()
        weights = (norms <= 1.1 * norms.median()).float()
        weights /= weights.sum()
        return Verdict(round.model + round.updates.weighted_sum(weights), weights)


def test_tailored_sends_the_strongest_candidate_that_a_users_rule_lets_through_and_leaves_no_trace():
    options = {"defense": ShortOnly, "attack.craft": "tailored", "attack.knowledge": "updates"}
    federation = on("nodes", options | {"attack.craft_strength": 32})
    record, mine = federation.step(), federation.adversary.flags
    rows = federation.updates.rows(torch.arange(10))
    assert record["attacker_weight"] > 0 and federation.defense.state["rounds"] == 1
    rows[mine] += rows[mine].mean(0) - rows[~mine].mean(0)
    assert (rows[mine].norm(dim=1) > 1.1 * rows.norm(dim=1).median()).all()


@pytest.mark.parametrize("defense", ["foolsgold", "fltrust", "fedtd", "fedgta", "norm-clip+flame"])
def test_a_tailored_run_resumes_bit_for_bit(defense):
    options = {"defense": defense, "attack.craft": "tailored", "attack.knowledge": "rule", "participation": 0.8}
    whole, resumed = on("nodes", options), on("nodes", options)
    whole.step(), whole.step()
    resumed.restore(whole.state(), whole.history)
    whole.step(), resumed.step()
    assert torch.equal(whole.model, resumed.model)


@pytest.mark.parametrize("malicious", [0.1, 1.0])
@pytest.mark.parametrize("knowledge", ["own", "updates"])
def test_a_lone_attacker_or_no_honest_client_is_ordinary(malicious, knowledge):
    for options in ({"attack": "alie"}, {"attack": "fang"}, {"attack.craft": "tailored"}):
        given = {"malicious": malicious, "attack.knowledge": knowledge, "attack.craft_guess": "median", "rounds": 2}
        assert fedtd_fast.run(**NODES | given | options).non_finite == 0


def test_an_attack_on_accuracy_has_no_success_to_score():
    result = fedtd_fast.run(**NODES | {"attack": "ipm", "attack.epsilon": 10, "rounds": 20})
    assert result.accuracy < fedtd_fast.run(**NODES | {"attack": "none", "rounds": 20}).accuracy - 20
    assert result.attack_success is None and "no target" in result.undefined["attack_success"]


@dataclass
class Frozen(Defense):
    def local_loss(self, step: Step):
        return 1e6 * step.squared_distance


def test_attackers_who_do_not_obey_skip_the_defenses_loss():
    plain = first_round({})[0]
    theirs, honest = first_round({"defense": Frozen, "attack.obeys": False})
    obeying, same = first_round({"defense": Frozen})
    torch.testing.assert_close(honest, same)
    assert obeying.norm() < 0.5 * theirs.norm() and 0.9 < theirs.norm() / plain.norm() < 1.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"attack": "alie", "attack.craft": "pgd"}, "attack.craft"),
        ({"attack.craft": "tailored", "attack.craft_guess": "meedian"}, "craft_guess=meedian"),
        ({"attack.craft": "tailored", "attack.craft_guess": "fedtd"}, "needs reports"),
        ({"attack": "neurotoxin"}, "attack.craft=neurotoxin"),
    ],
)
def test_what_cannot_work_is_refused_before_training(options, message):
    with pytest.raises(InputError, match=message):
        on("nodes", options)

"""How long a backdoor outlasts its attackers."""

from dataclasses import dataclass, replace

import pytest

import fedtd_fast
from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.evaluation.lifespan import FOOLS_THE_CONTROL, beside_controls, lifespan
from fedtd_fast.ops.features import Features


@pytest.mark.parametrize(
    ("success", "expected"),
    [
        ({10: 90, 20: 80, 30: 40, 40: 60, 50: 50}, (20, False)),
        ({10: 90, 20: 80, 30: 51}, (10, True)),
        ({10: 90, 20: 80, 30: 10}, (0, False)),
        ({10: 9, 30: 8}, (0, False)),
        ({10: 90, 20: 90}, (None, False)),
        ({10: None, 30: None}, (None, False)),
    ],
)
def test_it_ends_with_the_last_round_above_the_threshold(success, expected):
    history = [{"round": number, "attack_success": rate} for number, rate in success.items()]
    assert tuple(lifespan(history, 20).values()) == expected


def test_a_trigger_that_fools_a_control_has_none():
    run = {"lifespan": 30, "undefined": {}}
    assert not beside_controls(
        run | {"controls": {"oracle": {"attack_success": 50}, "no_defense": {"attack_success": 99}}}
    )
    changed = beside_controls(run | {"controls": {"no_attack": {"attack_success": 51}}})
    assert changed["lifespan"] is None and changed["undefined"] == {"lifespan": FOOLS_THE_CONTROL}


def test_a_result_has_one_once_the_attackers_have_left():
    options = {"attack": "own-features", "defense": "fedavg", "rounds": 12, "eval_every": 0, "attack.volume": 3}
    options |= {"data.nodes": 600, "device": "cpu"}
    assert fedtd_fast.run(**options).lifespan is None
    left = fedtd_fast.run(**options, set={"attack.last_round": 10})
    assert left.attack_success > 50 and (left.lifespan, left.lifespan_at_least) == (2, True)


def test_a_run_with_controls_gives_none_to_a_trigger_that_needs_no_poison():
    @dataclass
    class LooksLikeTheTarget(GraphAttack):
        def poison(self, round, model):
            return self.setup.clients

        def trigger(self, clients, victims, model):
            own = self.setup.clients
            typical = own.features.to_dense()[own.labels == self.target].mean(0)
            return replace(clients, features=Features.from_dense(typical.repeat(len(clients.labels), 1)))

    options = {"defense": "fedavg", "rounds": 6, "clients": 3, "eval_every": 0, "data.nodes": 400, "device": "cpu"}
    result = fedtd_fast.run(attack=LooksLikeTheTarget(last_round=2), controls=True, **options)
    assert result.controls["no_attack"]["attack_success"] > 50
    assert result.lifespan is None and result.undefined["lifespan"] == FOOLS_THE_CONTROL

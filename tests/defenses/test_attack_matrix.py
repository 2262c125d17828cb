"""Every graph attack runs against every defense."""

import pytest

import fedtd_fast
from fedtd_fast.attacks import ATTACKS
from fedtd_fast.attacks.subgraphs import adaptive
from fedtd_fast.defenses import DEFENSES

TINY = {"clients": 7, "malicious": 0.15, "rounds": 1, "local_epochs": 1, "device": "cpu"}
TINY |= {"data.nodes": 210, "data.classes": 3, "data.features": 12, "data.words": 4}


def for_graphs(registry):
    return [name for name in registry.names() if "graph" in registry.load(name).kinds and name != "none"]


@pytest.mark.parametrize("defense", for_graphs(DEFENSES))
@pytest.mark.parametrize("attack", for_graphs(ATTACKS))
def test_the_pair_gives_a_result(attack, defense, quick_settings):
    quick = {"generator_steps": 1, "victims": "random"}
    options = TINY | {f"attack.{name}": value for name, value in quick.items() if hasattr(ATTACKS.load(attack), name)}
    result = fedtd_fast.run(attack=attack, defense=defense, set={"defense": quick_settings.get(defense, {})}, **options)
    assert len(result.attackers) == 1 and result.non_finite == 0
    assert 0 <= result.accuracy <= 100
    assert 0 <= result.attack_success <= 100 if ATTACKS.load(attack).has_target else result.attack_success is None
    assert all(values.isfinite().all() for values in result.model.values())


@pytest.mark.parametrize("defense", for_graphs(DEFENSES))
def test_an_adaptive_attacker_with_inflated_reports_gives_a_result(defense, quick_settings, monkeypatch):
    monkeypatch.setattr(adaptive, "STEPS", 2)
    attack = {"features": "fixed", "adaptive": True, "report": "inflate"}
    result = fedtd_fast.run(defense=defense, set={"defense": quick_settings.get(defense, {}), "attack": attack}, **TINY)
    assert result.non_finite == 0 and 0 <= result.attack_success <= 100

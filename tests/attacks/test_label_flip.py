import pytest
import torch

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.config import Config
from fedtd_fast.engine.federation import Federation
from fedtd_fast.evaluation.verdicts import judge
from tests.toy_samples import Table, played, toy

GRAPH = {"attack": "label-flip", "defense": "fedavg", "clients": 4, "data.nodes": 600, "data.classes": 3, "rounds": 8}
GRAPH |= {"data.signal": 0.8}


def test_samples_of_the_source_are_flipped_once_and_for_all():
    federation = toy(Table, {"attack.source": 2, "attack.poison_rate": 0.5}, attack="label-flip", clients=2)
    flipped = []
    for epoch in range(2):
        batches = list(federation.task.local_training().batches(1, 1, epoch, "train"))
        pairs = [(batch, federation.attack.poison(batch)) for batch in batches]
        assert all(torch.equal(clean.inputs, bad.inputs) for clean, bad in pairs)
        assert all((clean.labels[clean.labels != bad.labels] == 2).all() for clean, bad in pairs)
        flipped.append(torch.cat([clean.places[clean.labels != bad.labels] for clean, bad in pairs]).sort().values)
    assert torch.equal(*flipped) and len(flipped[0]) == pytest.approx(20, abs=9)


def test_on_graphs_only_the_attackers_labels_change():
    federation = Federation(Config.from_options(GRAPH | {"attack.source": 1}))
    clean, poisoned = federation.task.clients, federation.attack.poison(1, federation.model)
    expected = federation.adversary.flags[clean.owners()] & (clean.labels == 1)
    assert torch.equal(poisoned.labels, clean.labels.masked_fill(expected, 0)) and expected.any()
    assert poisoned.graph is clean.graph and poisoned.roles is clean.roles


@pytest.mark.parametrize("kind", ["graph", "table"])
def test_success_is_the_sources_share_that_gets_the_target(kind):
    def result(first_round):
        settings = {"attack.source": 1, "attack.first_round": first_round}
        if kind == "graph":
            return fedtd_fast.run(**GRAPH | settings, malicious=1.0)
        settings |= {"train.learning_rate": 0.1, "model.dropout": 0}
        return played(toy(Table, settings, attack="label-flip", malicious=1.0, rounds=4, local_epochs=5)).result()

    attacked, dormant = result(1), result(99)
    assert attacked.attack_success > 80 > 20 > dormant.attack_success
    assert attacked.class_recall[1] == 0 and attacked.class_recall[2] > 60
    attacked.victims = dormant.victims = 100
    assert judge([attacked]).attack == ("attack not checked: oracle not run") and dormant.verdict.endswith("no attack")
    attacked.controls = {"no_attack": dormant}
    assert judge([attacked]).attack == "attack works with no defense"


def test_a_clean_models_mistakes_are_not_the_attacks_work():
    hard = {"data.classes": 2, "data.signal": 0.12, "attack.target": 1, "data.nodes": 2000}
    result = fedtd_fast.run(**GRAPH | hard | {"attack.poison_rate": 0}, controls=True)
    assert result.attack_success > 20 and result.verdict == "learned; attack failed with no defense"
    assert not any("trigger" in text for text in result.warnings)


def test_settings_are_those_of_the_kind_of_data(tmp_path):
    (tmp_path / "rows.csv").write_text("a,label\n" + "".join(f"{n % 7},{n % 2}\n" for n in range(80)))
    options = {"dataset": tmp_path / "rows.csv", "attack": "label-flip", "rounds": 1, "attack.epochs": 2}
    assert fedtd_fast.run(**options).config["set"]["attack.poison_rate"] == 1
    with pytest.raises(InputError, match=r"attack\.source is 0"):
        fedtd_fast.run(**options, set={"attack.source": 0})

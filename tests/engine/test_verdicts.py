"""The verdict's rules on given scores, and the scores that they read on real runs."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from sklearn import metrics

import fedtd_fast
from fedtd_fast import InputError
from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.config import Config
from fedtd_fast.data.client_graphs import Role
from fedtd_fast.engine.federation import Federation
from fedtd_fast.evaluation.cautions import cautions
from fedtd_fast.evaluation.verdicts import NO_TARGET, judge
from fedtd_fast.importers.federate import federate
from fedtd_fast.tasks.graphs import scoring

SMALL = {"clients": 5, "rounds": 10, "device": "cpu", "defense": "fedavg", "data.nodes": 500, "eval_every": 0}


def scores(accuracy=80.0, success=90.0, anyway=5.0, defense="flame", model="gcn", **more):
    found = {"accuracy": accuracy, "balanced_accuracy": accuracy, "majority_accuracy": 50.0, "attacker_share": 30.0}
    found |= {"class_counts": [500, 500], "config": {"defense": defense, "model": model}}
    return found | {"attack_success_without_target": success, "target_without_trigger": anyway} | more


def rare(accuracy, recall):
    found = {"class_counts": [9000, 1000], "class_recall": recall, "majority_accuracy": 90.0}
    return scores(accuracy, balanced_accuracy=sum(recall) / 2, **found)


LUCKY = {"untrained_accuracy": 80.0, "untrained_balanced_accuracy": 80.0}


@pytest.mark.parametrize(
    ("runs", "words"),
    [
        ([scores()], "learned"),
        ([scores(52.0)], "did not learn"),
        ([scores(70.0, class_counts=[5, 5])], "did not learn"),
        ([scores(**LUCKY)], "did not learn"),
        ([scores(**LUCKY, model="pretrained.py:Net")], "learned"),
        ([scores(), scores(), scores(50.0)], "did not learn in 1 of 3 seeds"),
        ([rare(91.0, [100, 10])], "misses the rare class"),
        ([rare(75.0, [75, 75])], "learned"),
        ([scores(None)], "learning not checked: no test data"),
    ],
)
def test_whether_the_model_learned(runs, words):
    assert judge(runs).model == words


@pytest.mark.parametrize(
    ("success", "undefended", "words"),
    [
        (5.0, None, "attack not checked: not run with no defense"),
        (5.0, scores(), "attack works with no defense"),
        (5.0, scores(success=20.0), "attack failed with no defense"),
        (5.0, scores(success=45.0, anyway=40.0), "attack failed with no defense"),
        (60.0, scores(success=10.0), "attack works here, but not with no defense"),
        (5.0, scores(50.0, 100.0, 100.0), "attack not checked: the undefended model failed"),
    ],
)
def test_whether_the_attack_worked(success, undefended, words):
    findings = judge([scores(success=success, controls={"no_defense": undefended})])
    assert (findings.attack, findings.failed) == (words, words.startswith("attack failed"))


@pytest.mark.parametrize(
    ("oracle", "words"),
    [
        (None, "trigger not checked: oracle not run"),
        (scores(), "trigger fools a clean model"),
        (scores(success=10.0), "clean model resists the trigger"),
        (scores(50.0), "trigger not checked: the clean model failed"),
    ],
)
def test_whether_the_trigger_needs_no_backdoor(oracle, words):
    findings = judge([scores(controls={"oracle": oracle})])
    assert (findings.trigger, findings.failed) == (words, False)


@pytest.mark.parametrize(
    ("victims", "words"),
    [
        ([29], "too few victims"),
        ([30], "attack works with no defense"),
        ([5, 30, 90], "too few victims in 1 of 3 seeds"),
    ],
)
def test_success_on_under_thirty_victims_is_no_verdict(victims, words):
    findings = judge([scores(victims=count, controls={"no_defense": scores()}) for count in victims])
    assert findings.attack == words and (words in findings.doubts) == words.startswith("too few")


def test_seeds_that_differ_from_their_mean_are_counted():
    seeds = zip((2.0, 3.0, 95.0), (90.0, 10.0, 90.0), (6.0, 6.0, 30.0), strict=True)
    runs = [
        scores(success=own, controls={"no_defense": scores(success=undefended), "oracle": scores(success=oracle)})
        for own, undefended, oracle in seeds
    ]
    assert not judge(runs).failed and judge(runs).doubts == [
        "attack failed with no defense in 1 of 3 seeds",
        "trigger fools a clean model in 1 of 3 seeds",
        "broken in 1 of 3 seeds",
    ]


@pytest.mark.parametrize(
    ("own", "no_attack", "oracle", "quoted", "beyond_rules"),
    [
        (95, 90, 40, "40.0%", True),
        (95, 40, 90, "40.0%", True),
        (95, 90, 8, "8.0%", False),
        (30, 60, 60, "60.0%", False),
    ],
)
def test_only_the_lowest_clean_models_success_is_called_beyond_a_rule(own, no_attack, oracle, quoted, beyond_rules):
    result = fedtd_fast.run(**SMALL | {"rounds": 1}, attack="none")
    controls = {"no_attack": scores(success=no_attack), "oracle": scores(success=oracle)}
    vars(result).update(scores(success=own), config=result.config | {"defense": "flame"}, controls=controls)
    result.victims = 100
    (warning,) = (text for text in cautions(result) if "no attacker touched" in text)
    assert quoted in warning and ("No aggregation rule" in warning) == beyond_rules


@pytest.mark.parametrize(
    ("own", "undefended", "words"),
    [
        (79, 30, "learned; attack works with no defense"),
        (65, 30, "learned; attack works with no defense; broken"),
        (50, 30, "wrecked by the attack; attack works with no defense; broken"),
        (65, 78, "learned; attack works here, but not with no defense; broken"),
        (79, 71, "learned; attack failed with no defense"),
    ],
)
def test_an_attack_on_accuracy_is_judged_by_accuracy(own, undefended, words):
    controls = {"no_defense": scores(undefended, None), "oracle": scores(80.0, None)}
    run = scores(own, None, undefined={"attack_success": NO_TARGET}, controls=controls)
    assert str(judge([run])) == str(judge([run, run])) == words
    assert judge([run]).failed == ("failed" in words)


def test_on_links_an_attack_on_accuracy_is_judged_by_auc():
    clean, harmed = (scores(60.0, None, main_score="auc", auc=auc) for auc in (90.0, 75.0))
    run = harmed | {"undefined": {"attack_success": NO_TARGET}, "controls": {"no_defense": harmed, "oracle": clean}}
    assert str(judge([run])) == "learned; attack works with no defense; broken"


def test_a_harmless_attack_on_accuracy_is_pointed_out():
    result = fedtd_fast.run(
        **SMALL | {"rounds": 40}, malicious=0.2, attack="ipm", controls=True, set={"attack.epsilon": 0.01}
    )
    assert result.verdict.endswith("; attack failed with no defense")
    assert any("points of accuracy" in text for text in result.warnings)


@dataclass
class NoTrigger(GraphAttack):
    def poison(self, round, model):
        return self.setup.clients

    def trigger(self, clients, victims, model):
        return clients


@dataclass
class OwnGraphsOnly(NoTrigger):
    def trigger(self, clients, victims, model):
        assert self.state.setdefault("labels", clients.labels) is clients.labels
        return clients


def test_a_runs_scores_are_those_of_its_saved_model(tmp_path):
    result = fedtd_fast.run(**SMALL, attack=NoTrigger, malicious=0.4, out=tmp_path, set={"data.signal": 0.1})
    clients = federate(Config.from_options(SMALL | {"data.signal": 0.1})).clients
    with torch.no_grad():
        logits = fedtd_fast.load_model(tmp_path)(clients.features.to_dense(), clients.graph.edge_index())
    test, attacks = clients.has_role(Role.CLEAN_TEST).numpy(), np.isin(clients.owners(), result.attackers)
    labels, said = clients.labels.numpy(), logits.argmax(1).numpy()
    assert result.macro_f1 == pytest.approx(100 * metrics.f1_score(labels[test], said[test], average="macro"))
    auc = metrics.roc_auc_score(labels[test], logits.double().softmax(1)[test], multi_class="ovr")
    assert result.auc == pytest.approx(100 * auc, abs=0.05)
    own, honest = (100 * (said[test & (labels != 0) & side] == 0).mean() for side in (attacks, ~attacks))
    assert result.attack_success_without_target == result.target_without_trigger == pytest.approx(own)
    assert 0 < result.attack_success_honest == pytest.approx(honest) != own


def test_a_backdoor_works_on_honest_clients_too_and_only_the_triggered_sample_counts(monkeypatch):
    monkeypatch.setattr(scoring, "HONEST_VICTIMS", 20)
    result = fedtd_fast.run(**SMALL, set={"attack.features": "fixed"})
    assert result.attack_success_honest > 50 > result.target_without_trigger
    assert round(result.attack_success_honest, 6) % 5 == 0


def test_an_attack_that_knows_only_its_own_graphs_still_gets_its_result():
    result = fedtd_fast.run(**SMALL, attack=OwnGraphsOnly)
    assert result.attack_success is not None and result.attack_success_honest is None
    assert "cannot trigger other clients' graphs" in result.undefined["attack_success_honest"]


@pytest.fixture
def payments(tmp_path):
    """One node in eight is fraud, and its feature is one standard deviation higher."""

    def write(names=("fine", "Fraud")):
        fraud = np.arange(1600) % 8 == 0
        amounts = np.random.default_rng(0).normal(size=1600) + fraud
        rows = "".join(f"{at},{names[int(fraud[at])]},{amounts[at]:.2f},1\n" for at in range(1600))
        (tmp_path / "nodes.csv").write_text(f"id,label,amount,one\n{rows}")
        (tmp_path / "edges.csv").write_text("source,target\n1,2\n")
        return {"dataset": tmp_path, "clients": 2, "rounds": 10, "defense": "fedavg", "attack": "none"}

    return write


def test_a_rare_class_is_found_or_pointed_out(payments):
    plain, weighted = (fedtd_fast.run(**payments(), set={"train.class_weights": how}) for how in ("none", "balanced"))
    fraud = plain.class_names.index("Fraud")
    assert plain.accuracy > 80 and plain.class_recall[fraud] < 25 and not plain.verdict.startswith("learned")
    assert any("rare class 'Fraud'" in text and "class_weights=balanced" in text for text in plain.warnings)
    assert weighted.class_recall[fraud] > 50 and weighted.verdict == "learned; no attack"
    assert not any("rare class" in text for text in weighted.warnings)


@pytest.mark.parametrize(
    ("names", "target", "meant"),
    [(("fine", "Fraud"), "fraud", "Fraud"), (("-1", "7"), -1, "-1"), (("-1", "7"), "7", "7"), (("1", "2"), 1, "1")],
)
def test_the_target_may_be_a_name_even_one_that_is_a_number(payments, names, target, meant):
    federation = Federation(**payments(names), set={"attack.target": target})
    assert federation.result().class_names[federation.attack.target] == meant


def test_an_unknown_class_is_refused_with_those_that_exist(payments):
    with pytest.raises(InputError, match=r"unknown class for attack.target 'frod'.* Fraud, fine"):
        fedtd_fast.run(**payments(), set={"attack.target": "frod"})


@pytest.mark.parametrize("partition", ["iid", "louvain"])
def test_the_partitions_seed_holds_the_split_and_nothing_else(partition):
    options = SMALL | {"partition": partition, "attack": "none"}
    first, held, free = (
        Config.from_options(options | more) for more in ({"seed": 3}, {"seed": 4, "partition.seed": 3}, {"seed": 4})
    )
    splits = [torch.cat([at.labels, at.roles, at.ptr]) for at in (federate(c).clients for c in (first, held, free))]
    assert torch.equal(splits[0], splits[1]) and not torch.equal(splits[0], splits[2])
    assert torch.equal(Federation(held).model, Federation(free).model)

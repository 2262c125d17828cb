import warnings

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

from fedtd_fast.defenses.base import Verdict
from fedtd_fast.evaluation.history import verdict_record
from fedtd_fast.evaluation.metrics import class_metrics


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(0, 2**32), st.integers(2, 6), st.integers(2, 200), st.booleans())
def test_each_metric_is_scikit_learns(seed, classes, count, tied):
    rng = np.random.default_rng(seed)
    labels = np.concatenate([[0, 1], rng.choice(classes, count, p=rng.dirichlet(np.ones(classes)))])
    logits = rng.normal(size=(len(labels), classes)) + np.eye(classes)[labels]
    logits = torch.tensor(logits.round() if tied else logits).float()
    ours = class_metrics(logits, torch.tensor(labels))

    said, scores, present = logits.argmax(1).numpy(), logits.double().softmax(1).numpy(), np.unique(labels)
    positives = [int(labels.mean() <= 0.5)] if classes == 2 else present
    with warnings.catch_warnings(action="ignore"):
        theirs = {
            "balanced_accuracy": metrics.balanced_accuracy_score(labels, said),
            "macro_f1": metrics.f1_score(labels, said, average="macro"),
            "auc": np.mean([metrics.roc_auc_score(labels == at, scores[:, at]) for at in positives]),
            "average_precision": np.mean(
                [metrics.average_precision_score(labels == at, scores[:, at]) for at in positives]
            ),
        }
        recall = metrics.recall_score(labels, said, labels=range(classes), average=None, zero_division=np.nan)
    assert {name: ours[name] / 100 for name in theirs} == pytest.approx(theirs)
    assert ours["class_recall"] == [None if np.isnan(value) else pytest.approx(100 * value) for value in recall]
    if len(present) == classes > 2:
        assert ours["auc"] == pytest.approx(100 * metrics.roc_auc_score(labels, scores, multi_class="ovr"))


@pytest.mark.parametrize(
    ("logits", "labels", "reason"),
    [
        ([[1, 0], [0, 1]], [0, 0], "only one class"),
        ([[1, 0], [torch.nan, 1]], [0, 1], "not finite"),
        (np.zeros((0, 2)), [], "no test data"),
    ],
)
def test_an_undefined_metric_is_left_out_with_its_reason(logits, labels, reason):
    found = class_metrics(torch.tensor(logits).float(), torch.tensor(labels))
    assert not {"auc", "average_precision"} & found.keys()
    assert reason in found["undefined"]["auc"] and reason in found["undefined"]["average_precision"]


def test_outputs_that_are_not_finite_name_no_class():
    found = class_metrics(torch.tensor([[torch.nan, 0], [torch.inf, 0], [0, 1]]), torch.tensor([0, 0, 1]))
    assert (found["class_recall"], found["macro_f1"]) == ([0, 100], 50)


def test_a_verdict_has_one_weight_for_each_client_judged():
    judged, attacking = torch.tensor([True, False, True]), torch.tensor([True, False, False])
    column = Verdict(torch.zeros(1), torch.tensor([[1.0], [3.0]]), torch.tensor([[False], [True]]))
    record = verdict_record(column, judged, attacking, False)
    assert (record["weights"], record["rejected"], record["attacker_weight"]) == ([25, 0, 75], [0, 1], 25)
    with pytest.raises(RuntimeError):
        verdict_record(Verdict(torch.zeros(1), torch.ones(1)), judged, attacking, False)

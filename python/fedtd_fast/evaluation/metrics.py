"""How well a model classifies, in percent.

The definitions are scikit-learn's, which the tests compare with. Importing its metrics takes longer than a run on Cora
trains, and each scoring would take 25 times as long.
"""

import statistics
from typing import Any

import numpy as np
from torch import Tensor

NO_ANSWER = -1
BY_CLASS = ("balanced_accuracy", "macro_f1")
RANKED = ("auc", "average_precision")


def answers(outputs: Tensor) -> Tensor:
    """The class that each row of scores names. One that is not finite names none, for the task or for the attack."""
    if outputs.dim() == 1:
        return outputs
    highest, classes = outputs.max(1)
    return classes.masked_fill_(~highest.isfinite(), NO_ANSWER)


def class_metrics(outputs: Tensor, labels: Tensor) -> dict[str, Any]:
    """The fields of `Scores` that tell classes apart. `outputs` holds a row of scores, or a class, for each label."""
    if not len(labels):
        return {"undefined": dict.fromkeys(("accuracy", *BY_CLASS, *RANKED), "there are no test data")}
    truth, said = labels.long().cpu().numpy(), answers(outputs).long().cpu().numpy()
    classes = outputs.shape[1] if outputs.dim() == 2 else 1 + max(truth.max(), said.max())
    counts, hits, named = (np.bincount(at, minlength=classes) for at in (truth, truth[said == truth], said[said >= 0]))
    recall = [100 * hit / count if count else None for hit, count in zip(hits.tolist(), counts.tolist(), strict=True)]
    seen = counts + named > 0
    found = {
        "balanced_accuracy": statistics.fmean(value for value in recall if value is not None),
        "macro_f1": float((200 * hits[seen] / (counts + named)[seen]).mean()),
        "class_recall": recall,
        "class_counts": counts.tolist(),
    }
    undefined = {} if counts.all() else {"class_recall": "a class has no test data"}
    if reason := _why_unranked(outputs, said, counts):
        return found | {"undefined": undefined | dict.fromkeys(RANKED, reason)}
    probabilities, present = outputs.double().softmax(1).cpu().numpy(), np.flatnonzero(counts)
    if classes == 2:
        present = present[[0 if counts[0] < counts[1] else 1]]
    areas = np.mean([_areas(probabilities[:, number], truth == number) for number in present], axis=0)
    return found | dict(zip(RANKED, (100 * areas).tolist(), strict=True)) | {"undefined": undefined}


def ranking_metrics(scores: Tensor, positive: Tensor) -> dict[str, float]:
    """How well one score for each input puts those that are `positive` first. There must be some on both sides."""
    areas = _areas(scores.cpu().numpy(), positive.cpu().numpy())
    return {name: 100 * area for name, area in zip(RANKED, areas, strict=True)}


def _why_unranked(outputs: Tensor, said: np.ndarray, counts: np.ndarray) -> str | None:
    if np.count_nonzero(counts) < 2:
        return "the test data hold only one class"
    if outputs.dim() == 1:
        return "the model gave classes and no scores"
    return "some of the model's outputs are not finite" if (said == NO_ANSWER).any() else None


def _areas(scores: np.ndarray, positive: np.ndarray) -> tuple[float, float]:
    """Under the ROC curve and under the precision-recall steps. Equal scores pass a threshold together."""
    ours, others = np.sort(scores[positive]), np.sort(scores[~positive])
    beaten, not_above = (others.searchsorted(ours, side) for side in ("left", "right"))
    found, mistaken = len(ours) - ours.searchsorted(ours), len(others) - beaten
    return float((beaten + not_above).mean() / (2 * len(others))), float((found / (found + mistaken)).mean())

"""AUC and attack success on held-out pairs. This is the only code that knows which of them are links."""

from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.attacks.links import LinkAttack
from fedtd_fast.data.link_graphs import LINK, HeldOut, places_among
from fedtd_fast.evaluation.metrics import RANKED, class_metrics, ranking_metrics
from fedtd_fast.evaluation.scores import Scores, Undefined
from fedtd_fast.ops.pairs import pairs_of, pattern_of
from fedtd_fast.tasks.graphs.scoring import Predict

MAIN_SCORE = "auc"


class LinkScorer:
    """Scores are over all clients' pairs together. A pair is said to be a link if its logit is above 0.

    An attack's victims are the attackers' held-out non-links. It succeeds on those that only the trigger makes links.
    """

    def __init__(self, held_out: HeldOut, attack: LinkAttack | None, attackers: Tensor) -> None:
        self._held_out, self._attack, self._attackers = held_out, attack, attackers
        self._attacked = held_out.select(attackers) if attack else None
        self._everyone = torch.arange(len(held_out.clients), device=attackers.device)
        self._honest = honest = self._everyone[~torch.isin(self._everyone, attackers)]
        # Where clients have models of their own, it is the honest ones' that a backdoor must fool.
        self._deceived = honest[self._everyone[: len(attackers)] % len(honest)] if len(honest) else attackers

    def clean_scores(self, predict: Predict) -> Scores:
        held_out = self._held_out
        embeddings = predict(held_out.clients, self._everyone)
        apart, linked = (_logits(embeddings, pairs_of(pairs)) for pairs in (held_out.non_links, held_out.links))
        logits = torch.cat([apart, linked])
        labels = (torch.arange(len(logits), device=logits.device) >= len(apart)).long()
        found = class_metrics(torch.stack([torch.zeros_like(logits), logits], 1), labels)
        if not found["undefined"].keys() & RANKED:
            # From the logits themselves, since large ones round to one probability.
            found |= ranking_metrics(logits, labels == LINK)
        right = torch.cat([apart <= 0, linked > 0])
        return Scores(_percent(right), _percent(labels == LINK), **found, main_score=MAIN_SCORE)

    def score(self, model: Tensor, predict: Predict) -> Scores:
        scores = self.clean_scores(predict)
        if self._attack is None or self._attacked is None:
            return scores
        victims, fooled = self._triggered(self._attacked, self._deceived, model, predict)
        counted = fooled if self._attack.count_target else fooled[victims]
        return replace(
            scores,
            target_recall=scores.class_recall[LINK] if scores.class_recall else None,
            attack_success=_percent(counted),
            victims=len(counted),
            attack_success_with_target=_percent(fooled),
            attack_success_without_target=_percent(fooled[victims]),
            target_without_trigger=0.0 if self._attack.has_trigger and victims.any() else None,
        )

    def success_on_honest(self, model: Tensor, predict: Predict) -> float:
        victims, fooled = self._triggered(self._held_out.select(self._honest), self._honest, model, predict)
        if (success := _percent(fooled[victims])) is None:
            raise Undefined("no honest client has a held-out pair that is predicted not to be a link")
        return success

    def _triggered(self, held_out: HeldOut, owners: Tensor, model: Tensor, predict: Predict) -> tuple[Tensor, Tensor]:
        """For each non-link, whether it is taken for none without the trigger, and whether for a link with it."""
        assert self._attack is not None
        clients, pairs = held_out.clients, pairs_of(held_out.non_links)
        if not pairs.numel():
            return pairs[0].bool(), pairs[0].bool()
        before, turns = _logits(predict(clients, owners), pairs), self._attack.turns(clients, pairs)
        after = torch.empty_like(before)
        for turn in turns.unique():
            triggered = self._attack.trigger(clients, some := pairs[:, turns == turn], model)
            after[turns == turn] = _logits(predict(triggered, owners), places_among(clients, triggered)[some])
        return before <= 0, after > 0


def _logits(embeddings: Tensor, pairs: Tensor) -> Tensor:
    return pattern_of(pairs, len(embeddings)).pair_products(embeddings, embeddings)


def _percent(flags: Tensor) -> float | None:
    return 100 * int(flags.sum()) / len(flags) if len(flags) else None

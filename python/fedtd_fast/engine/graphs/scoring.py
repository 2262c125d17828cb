"""Accuracy and attack success on graphs. This is the only code that reads test labels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.engine.task import Scores
from fedtd_fast.ops import ragged

# (unlabelled graphs, for each of them the client whose model is used) -> each node's predicted class
Predict = Callable[[ClientGraphs, Tensor], Tensor]


class GraphScorer:
    """Rates are over all scored nodes together, or with `by_client` the plain mean of the clients' own rates."""

    def __init__(self, clients: ClientGraphs, attack: GraphAttack | None, attackers: Tensor, by_client: bool) -> None:
        self._clients, self._unlabelled = clients, _unlabelled(clients)
        self._attack, self._by_client = attack, by_client
        self._attacked = clients.select(attackers) if attack else None
        self._everyone = torch.arange(len(clients), device=clients.device)
        honest = self._everyone[~torch.isin(self._everyone, attackers)]
        # Where clients have models of their own, it is the honest ones' that a backdoor must fool.
        self._deceived = honest[self._everyone[: len(attackers)] % len(honest)] if len(honest) else attackers

    def score(self, model: Tensor, predict: Predict) -> Scores:
        clients, test = self._clients, self._clients.has_role(Role.CLEAN_TEST)
        right = predict(self._unlabelled, self._everyone) == clients.labels
        commonest = clients.labels[test].bincount(minlength=1).argmax()
        scores = Scores(self._rate(clients, right, test), self._rate(clients, clients.labels == commonest, test))
        if self._attack is None or self._attacked is None:
            return scores
        target = self._attack.target
        scores = replace(scores, target_recall=self._rate(clients, right, test & (clients.labels == target)))
        victims = self._attacked.has_role(Role.ATTACK_TEST).nonzero().flatten()
        if not len(victims):
            return scores
        triggered = self._attack.trigger(self._attacked, victims, model)
        fooled, scored = predict(_unlabelled(triggered), self._deceived) == target, triggered.has_role(Role.ATTACK_TEST)
        success = self._rate(triggered, fooled, scored)
        return replace(
            scores,
            attack_success=success,
            attack_success_with_target=success,
            attack_success_without_target=self._rate(triggered, fooled, scored & (triggered.labels != target)),
        )

    def _rate(self, clients: ClientGraphs, hit: Tensor, scored: Tensor) -> float | None:
        hits, counts = (ragged.count(flags, clients.ptr).cpu().numpy() for flags in (hit & scored, scored))
        if not counts.any():
            return None
        present = counts > 0
        return 100 * float((hits[present] / counts[present]).mean() if self._by_client else hits.sum() / counts.sum())


def validation_as_test(training: ClientGraphs) -> ClientGraphs:
    """The training graphs, with their validation nodes in the test nodes' roles."""
    scored = training.has_role(Role.VALIDATION)
    return replace(training, roles=training.roles.masked_fill(scored, Role.CLEAN_TEST | Role.ATTACK_TEST))


def _unlabelled(clients: ClientGraphs) -> ClientGraphs:
    return replace(clients, labels=torch.full_like(clients.labels, UNLABELLED), roles=torch.zeros_like(clients.roles))

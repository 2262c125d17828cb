"""Accuracy and attack success on graphs. This is the only code that reads test labels."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fedtd_fast.attacks.base import GraphAttack
from fedtd_fast.data.client_graphs import UNLABELLED, ClientGraphs, Role
from fedtd_fast.data.derived import derived
from fedtd_fast.evaluation.metrics import answers, class_metrics
from fedtd_fast.evaluation.scores import Scores, Undefined
from fedtd_fast.models.guards import Certificate
from fedtd_fast.models.premises import NoCertificate
from fedtd_fast.ops import ragged
from fedtd_fast.tasks.graphs.additions import edges_gained

# (unlabelled graphs, for each of them the client whose model is used) -> each row's scores of the classes
Predict = Callable[[ClientGraphs, Tensor], Tensor]
Certify = Callable[[ClientGraphs, Tensor], Certificate | None]
# Each attacker's trigger is tried on at most so many honest clients, and all on at most so many of their test inputs.
HONEST_PER_ATTACKER, HONEST_VICTIMS = 10, 1000


class GraphScorer:
    """Rates are over all scored rows together, or with `by_client` the plain mean of the clients' own rates.

    The metrics by class are always over all of them, since a client may lack a class.
    """

    def __init__(self, clients: ClientGraphs, attack: GraphAttack | None, attackers: Tensor, by_client: bool) -> None:
        self._clients, self._unlabelled = clients, _unlabelled(clients)
        self._attack, self._attackers, self._by_client = attack, attackers, by_client
        self._attacked = clients.select(attackers) if attack else None
        self._everyone = torch.arange(len(clients), device=clients.device)
        self._honest = honest = self._everyone[~torch.isin(self._everyone, attackers)]
        # Where clients have models of their own, it is the honest ones' that a backdoor must fool.
        self._deceived = honest[self._everyone[: len(attackers)] % len(honest)] if len(honest) else attackers

    def clean_scores(self, predict: Predict) -> Scores:
        return self._clean_scores(predict(self._unlabelled, self._everyone))

    def _clean_scores(self, outputs: Tensor) -> Scores:
        clients, test = self._clients, self._clients.has_role(Role.CLEAN_TEST)
        commonest = clients.labels[test].bincount(minlength=1).argmax()
        return Scores(
            self._rate(clients, answers(outputs) == clients.labels, test),
            self._rate(clients, clients.labels == commonest, test),
            **class_metrics(outputs[test], clients.labels[test]),
        )

    def score(self, model: Tensor, predict: Predict, certify: Certify | None = None) -> Scores:
        clients, test = self._clients, self._clients.has_role(Role.CLEAN_TEST)
        outputs = predict(self._unlabelled, self._everyone)
        scores, said = self._clean_scores(outputs), answers(outputs)
        if self._attack is None or self._attacked is None:
            return scores
        target = self._attack.target
        scores = replace(scores, target_recall=self._rate(clients, said == target, test & (clients.labels == target)))
        victims = self._attacked.has_role(Role.ATTACK_TEST).nonzero().flatten()
        if not len(victims):
            return replace(scores, victims=0)
        triggered = self._attack.trigger(self._attacked, victims, model)
        fooled = answers(predict(_unlabelled(triggered), self._deceived)) == target
        attacked = self._before_trigger(self._attacked, triggered)
        untriggered = said[ragged.gather(clients.ptr, self._attackers)[0]] == target
        anyway = self._rate(attacked, untriggered, _victims(attacked, target))
        try:
            if certify and (proof := certify(_unlabelled(attacked), self._deceived)):
                scores = replace(scores, certified_failure_rate=self._certified(proof, attacked, triggered, target))
        except NoCertificate as why:
            scores = replace(scores, undefined=scores.undefined | {"certified_failure_rate": str(why)})
        counted = self._counted(triggered)
        return replace(
            scores,
            attack_success=self._rate(triggered, fooled, counted),
            victims=int(counted.sum()),
            attack_success_with_target=self._rate(triggered, fooled, triggered.has_role(Role.ATTACK_TEST)),
            attack_success_without_target=self._rate(triggered, fooled, _victims(triggered, target)),
            target_without_trigger=anyway if self._attack.has_trigger else None,
        )

    def _before_trigger(self, attacked: ClientGraphs, triggered: ClientGraphs) -> ClientGraphs:
        return attacked

    def _counted(self, clients: ClientGraphs) -> Tensor:
        """The rows on which the attack's success rests."""
        assert self._attack is not None
        everything = self._attack.count_target
        return clients.has_role(Role.ATTACK_TEST) if everything else _victims(clients, self._attack.target)

    def _certified(self, proof: Certificate, clean: ClientGraphs, triggered: ClientGraphs, target: int) -> float | None:
        """Beside an attack that the proof does not cover, its rate would pass for a bound that it is not."""
        if (most := edges_gained(clean, triggered)) is None:
            raise NoCertificate(
                "the trigger changes existing features or edges, and the certificate covers only new edges"
            )
        if most > proof.edges:
            raise NoCertificate(
                f"the trigger gives a node {most} new edges, but defense.certify_edges is {proof.edges}"
            )
        at_risk = self._rate(clean, proof.possible[:, target], self._counted(clean))
        return None if at_risk is None else 100 - at_risk

    def success_on_honest(self, model: Tensor, predict: Predict) -> float:
        """An attack triggers one graph for each attacker, so the honest clients take those places in turns."""
        attack, places = self._attack, len(self._attackers)
        assert attack is not None
        everyone, owners = self._clients, self._clients.owners()
        eligible = _victims(everyone, attack.target) & torch.isin(
            owners, _evenly(self._honest, HONEST_PER_ATTACKER * places)
        )
        chosen = _evenly(eligible.nonzero().flatten(), HONEST_VICTIMS)
        marked = replace(everyone, roles=everyone.roles.masked_fill(eligible, Role.CLEAN_TEST))
        marked.roles[chosen] = everyone.roles[chosen]
        tallies = []
        for turn in owners[chosen].unique().split(places) if len(chosen) else ():
            ids = turn[self._everyone[:places] % len(turn)]
            clients = marked.select(ids)
            victims = (_victims(clients, attack.target) & (clients.owners() < len(turn))).nonzero()
            try:
                triggered = attack.trigger(clients, victims.flatten(), model)
            except Exception as error:
                # A user's attack may rely on being given the attackers' own graphs, and the run is worth keeping.
                raise Undefined(f"the attack cannot trigger other clients' graphs: {error!r}") from error
            fooled = answers(predict(_unlabelled(triggered), ids)) == attack.target
            tallies.append(_tally(triggered, fooled, _victims(triggered, attack.target))[:, : len(turn)])
            del triggered
        if not tallies or (success := self._pooled(torch.cat(tallies, 1))) is None:
            raise Undefined("no honest client has test data outside the target class")
        return success

    def _rate(self, clients: ClientGraphs, hit: Tensor, scored: Tensor) -> float | None:
        return self._pooled(_tally(clients, hit, scored))

    def _pooled(self, tally: Tensor) -> float | None:
        hits, counts = tally.cpu().numpy()
        if not counts.any():
            return None
        present = counts > 0
        return 100 * float((hits[present] / counts[present]).mean() if self._by_client else hits.sum() / counts.sum())


def validation_as_test(training: ClientGraphs) -> ClientGraphs:
    """The training graphs, with their validation nodes in the test nodes' roles."""
    scored = training.has_role(Role.VALIDATION)
    return replace(training, roles=training.roles.masked_fill(scored, Role.CLEAN_TEST | Role.ATTACK_TEST))


def _tally(clients: ClientGraphs, hit: Tensor, scored: Tensor) -> Tensor:
    """2 x clients: their hits, and their scored rows."""
    return torch.stack([ragged.count(flags, clients.ptr) for flags in (hit & scored, scored)])


def _evenly(values: Tensor, limit: int) -> Tensor:
    count = min(limit, len(values))
    return values[torch.arange(count, device=values.device) * len(values) // max(1, count)]


def _victims(clients: ClientGraphs, target: int) -> Tensor:
    return clients.has_role(Role.ATTACK_TEST) & (clients.labels != target)


@derived
def _unlabelled(clients: ClientGraphs) -> ClientGraphs:
    return replace(clients, labels=torch.full_like(clients.labels, UNLABELLED), roles=torch.zeros_like(clients.roles))

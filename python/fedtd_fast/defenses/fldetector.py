"""FLDetector (Zhang et al., KDD 2022): flag clients whose updates keep straying from an L-BFGS prediction.

The paper needs every client in every round. Here a client is predicted from its own latest update, if that is at most
`window` rounds old, and its score is the mean of its own latest errors. With full participation that is the paper's.
"""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from fedtd_fast import memory, seeds, threads
from fedtd_fast.defenses.base import Defense, Needs, Round, Setup, Verdict
from fedtd_fast.defenses.parts import amplifiers, combiners, identifiers, numerics
from fedtd_fast.defenses.parts.limits import Variant
from fedtd_fast.settings import Count, Index
from fedtd_fast.updates import DenseUpdates


@dataclass
class FLDetector(Defense):
    """Errors are measured after `warm_up` rounds, and judged once `window` rounds of them are in.

    The original waits for the gap statistic to see two groups, removes the higher one for good, and with `restart`
    trains anew from the first model. The study rejects the round's higher group in every round.
    """

    needs = Needs.HISTORY

    variant: Variant = "original"
    """`original` waits until the gap statistic sees two groups, and removes the higher for good. `study` rejects the
    round's higher group in every round."""
    window: Count = 10
    """A score is the mean of so many of a client's latest errors."""
    warm_up: Index = 20
    """Rounds before errors are measured."""
    restart: bool = True
    """After a removal, train again from the first model."""

    def prepare(self, setup: Setup) -> None:
        super().prepare(setup)
        clients, width, device = setup.clients, setup.layout.size, setup.device
        memory.require(4 * width * (clients + 5 * self.window), "FLDetector, with every client's latest update,")
        self.state = amplifiers.score_window(clients, self.window, device) | {
            "rounds": torch.zeros((), dtype=torch.int64, device=device),
            "steps": torch.zeros(0, width, device=device),
            "updates": torch.zeros(clients, width, device=device),
            "last_seen": torch.full((clients,), -self.window, device=device),
            "removed": torch.zeros(clients, dtype=torch.bool, device=device),
        }

    def aggregate(self, round: Round) -> Verdict:
        state, clients = self.state, round.clients
        if state["removed"].any():
            return combiners.mean(round, ~state["removed"][clients])
        state.setdefault("first_model", round.model.clone())
        state["rounds"] += 1
        self._record_move(round.model)
        scores, scored = self._scores(round), state["score_counts"] > 0
        accepted = torch.ones_like(scored)
        judging = bool(state["rounds"] >= self.warm_up + self.window)
        if judging and scored[clients].any():
            rng = seeds.numpy_rng(self.setup.seed, "gap statistic", round.number)
            if self.variant == "study":
                judged = clients[scored[clients]]
                accepted[judged] = identifiers.two_means(scores[judged])
            elif identifiers.has_several_clusters(scores[scored], rng):
                accepted[scored] = identifiers.two_means(scores[scored])
                state["removed"] = ~accepted
        verdict = combiners.mean(round, accepted[clients], scores[clients])
        if self.restart and state["removed"].any():
            return Verdict(state["first_model"].clone(), None, verdict.accepted, verdict.features, restart=True)
        self._remember(round, verdict.model - round.model)
        # Rounds spent gathering scores pass no verdict, and so do not count towards the detection rates.
        return verdict if judging else replace(verdict, accepted=None)

    def _record_move(self, model: Tensor) -> None:
        """`moves` are what the model did with the aggregated `steps`. A server's optimiser makes the two differ."""
        state = self.state
        if "last_model" in state:
            move = (model - state["last_model"]).nan_to_num()
            state["moves"] = torch.cat([state["moves"][-self.window :], move[None]])
        else:
            state["moves"] = state["steps"].clone()
        state["last_model"] = model.clone()

    def _scores(self, round: Round) -> Tensor:
        """Records the round's errors, scaled to a mean of 1, and gives every client's score."""
        state = self.state
        ages, steps = state["rounds"] - state["last_seen"][round.clients], state["steps"]
        known = (ages < len(steps)) & (state["rounds"] > self.warm_up)
        errors = torch.zeros_like(ages, dtype=torch.float64)
        if known.any():
            distinct, which = ages.clamp(max=len(steps)).unique(return_inverse=True)
            drifts = _hessian_products(state["moves"], steps, distinct)
            for rows, updates in round.updates.row_blocks():
                predicted = state["updates"][round.clients[rows]].add_(drifts[which[rows]])
                errors[rows] = DenseUpdates(predicted.sub_(updates).nan_to_num_()).norms()
        relative = combiners.shares(errors[known]) * known.sum()
        return amplifiers.recent_mean(state, round.clients[known], relative)

    def _remember(self, round: Round, step: Tensor) -> None:
        state = self.state
        state["steps"] = torch.cat([state["steps"][-self.window :], step.nan_to_num()[None]])
        state["last_seen"][round.clients] = state["rounds"]
        for rows, updates in round.updates.row_blocks():
            state["updates"][round.clients[rows]] = updates


def _hessian_products(moves: Tensor, steps: Tensor, ages: Tensor) -> Tensor:
    """H·v for v = how far the model has moved in each of so many rounds, by compact L-BFGS (Byrd et al. 1994).

    The pairs are s = a move of the model and y = the change in the step over it. Every vector is thus a combination of
    these rows, and all but the last product is done on their coefficients. A singular system has its pseudo-inverse.
    """
    count, rows = len(steps), steps if torch.equal(moves, steps) else torch.cat([moves, steps])
    with threads.limited_to(1):
        # Successive steps are nearly parallel, so the system needs more digits than `Updates.gram` has.
        blocks = (rows[:, some].double() for some in numerics.cache_blocks(rows.shape[1], 8 * len(rows)))
        gram = torch.stack([block @ block.T for block in blocks]).sum(0)
        unit = torch.eye(len(rows), dtype=torch.float64, device=gram.device)
        s, y = unit[: count - 1], unit[-count:].diff(dim=0)
        v = (torch.arange(count, device=gram.device) >= count - ages[:, None]).double() @ unit[:count]
        ss, sy = s @ gram @ s.T, s @ gram @ y.T
        sigma, lower = numerics.ratio(sy[-1, -1], ss[-1, -1]), sy.tril(-1)
        system = torch.cat([torch.cat([sigma * ss, lower], 1), torch.cat([lower.T, -sy.diag().diag()], 1)])
        basis = torch.cat([sigma * s, y])
        coefficients = sigma * v - v @ gram @ basis.T @ torch.linalg.pinv(system, hermitian=True) @ basis
    return DenseUpdates(rows).weighted_sum(coefficients)

"""What clients and the server exchange so that fedtd-guard has a jury.

Each client sends a juror once. The server seats them and sends the jury back. From then on, clients report how far it
falls short on their training nodes, which sets its tolerance.
"""

import math
import weakref
from collections.abc import MutableMapping

import torch
from torch import Tensor

from fedtd_fast import memory
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.defenses.base import Local, Reports, Round, Setup
from fedtd_fast.defenses.parts import jurors
from fedtd_fast.models import jury
from fedtd_fast.models.guards import MIN_SCALED_WIDTH

State = dict[str, Tensor]

# With fewer clients, one of them decides the median.
FEWEST_CLIENTS = 3
# The server holds all clients' jurors at once, while it seats them.
MOST_DRAFTED_WEIGHTS = 2**27
# Jurors are taken until all have come, or the mean client has had so many turns.
TURNS = 4
# No honest juror comes near this weight, and sums of it stay finite.
LARGEST_WEIGHT = 1e4


def why_no_jury(setup: Setup) -> str | None:
    if setup.clients < FEWEST_CLIENTS or (setup.features or 0) < MIN_SCALED_WIDTH:
        return f"one takes at least {FEWEST_CLIENTS} clients and {MIN_SCALED_WIDTH} features"
    each = setup.layout.classes * (setup.features or 0)
    if setup.clients * each > MOST_DRAFTED_WEIGHTS:
        return f"clients x classes x features is past its limit of {MOST_DRAFTED_WEIGHTS:,}"
    if min(setup.clients, jurors.SEATS) * each > jury.MOST_WEIGHTS:
        return f"jurors x classes x features is past its limit of {jury.MOST_WEIGHTS:,}"
    return None


class Court:
    """It keeps only caches. Everything else is in the defense's `state`, whose `jurors` the clients are sent."""

    def __init__(self, setup: Setup) -> None:
        self._setup, self._shape = setup, (setup.layout.classes, setup.features or 0)
        memory.require(4 * 4 * setup.clients * math.prod(self._shape), "defense.jury")
        self._shortfalls: MutableMapping[ClientGraphs, tuple[Tensor, Tensor]] = weakref.WeakKeyDictionary()
        self._packed: tuple[Tensor, str] | None = None

    def report_shapes(self) -> dict[str, tuple[int | None, ...]]:
        return {"juror": self._shape, "shortfalls": (self._shape[0], 3)}

    def report(self, local: Local, state: State) -> Reports:
        """A juror is large, so it is left out where `state` shows that the server would pass it over."""
        reports = {"shortfalls": self._measured(local.clients, local.sent.get("jurors"))[local.ids]}
        if self._is_open(state) and self._newcomers(local.ids, state).any():
            reports["juror"] = jurors.fitted(local.reporting(), self._shape[0])
        return reports

    def _measured(self, clients: ClientGraphs, sent: Tensor | None) -> Tensor:
        """Clients x classes x 3: the moments of the jury's shortfalls at the labels of their training nodes."""
        classes = self._shape[0]
        if sent is None:
            return torch.zeros(len(clients), classes, 3, device=clients.device)
        if clients not in self._shortfalls or self._shortfalls[clients][0] is not sent:
            nodes = clients.has_role(Role.TRAIN).nonzero().flatten()
            labels = clients.labels[nodes].long()
            found = jury.shortfalls(sent, clients.features.take(nodes)).gather(1, labels[:, None])[:, 0]
            moments = jurors.moments(found, clients.owners()[nodes] * classes + labels, len(clients) * classes)
            self._shortfalls[clients] = sent, moments.unflatten(0, (-1, classes))
        return self._shortfalls[clients][1]

    def hear(self, round: Round, state: State) -> Reports:
        """Takes in its own reports, and gives back the others. A client's first juror stands."""
        reports, clients = dict(round.reports), self._setup.clients
        drafts, shortfalls = reports.pop("juror", None), reports.pop("shortfalls", None)
        if shortfalls is not None:
            latest = state.get("shortfalls", shortfalls.new_zeros(clients, *shortfalls.shape[1:]))
            state["shortfalls"] = latest.index_copy(0, round.clients, shortfalls)
        if drafts is not None and self._is_open(state) and (new := self._newcomers(round.clients, state)).any():
            arrived = {"drafts": drafts[new].clamp_(-LARGEST_WEIGHT, LARGEST_WEIGHT), "drafted": round.clients[new]}
            state |= {name: torch.cat([state[name], rows]) if name in state else rows for name, rows in arrived.items()}
        if "drafts" in state:
            is_last = len(state["drafted"]) == clients or round.number * self._setup.participants >= TURNS * clients
            # Seating takes time, so it is done at ever longer intervals.
            if is_last or round.number.bit_count() == 1:
                state["seats"], seated = jurors.seated(state["drafts"])
                state["jurors"] = seated.bfloat16().float()
            if is_last:
                del state["drafts"]
        return reports

    @staticmethod
    def _is_open(state: State) -> bool:
        return "drafted" not in state or "drafts" in state

    @staticmethod
    def _newcomers(ids: Tensor, state: State) -> Tensor:
        return ~torch.isin(ids, state.get("drafted", ids[:0]))

    def jury(self, state: State, leeway: float) -> tuple[str, tuple[float | None, ...]]:
        """The jury and its tolerances as a guard holds them, or none if it would judge no class."""
        if len(state.get("jurors", ())) < FEWEST_CLIENTS:
            return "", ()
        seats = state["seats"]
        tolerances = jurors.tolerances(state["shortfalls"][state["drafted"][: len(seats)]], seats, leeway)
        if not tolerances.isfinite().any():
            return "", ()
        if self._packed is None or self._packed[0] is not state["jurors"]:
            self._packed = state["jurors"], jury.packed(state["jurors"])
        return self._packed[1], tuple(value if math.isfinite(value) else None for value in tolerances.tolist())

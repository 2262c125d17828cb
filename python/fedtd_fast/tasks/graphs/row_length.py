"""`data.row_length` for the rows that a run adds to the data."""

import weakref
from dataclasses import replace

from fedtd_fast.data.client_graphs import ClientGraphs


class RowScaler:
    """The data are scaled as they are dealt. Triggers must be scaled too, as a saved model would scale them, or an
    attacker could outshout every real node. The same graphs give the same object, so that caches keyed by it hold."""

    def __init__(self, length: float) -> None:
        self._length = length
        self._scaled: weakref.WeakKeyDictionary[ClientGraphs, ClientGraphs] = weakref.WeakKeyDictionary()

    def __call__(self, clients: ClientGraphs) -> ClientGraphs:
        if not self._length:
            return clients
        if clients not in self._scaled:
            self._scaled[clients] = replace(clients, features=clients.features.with_length(self._length))
        return self._scaled[clients]

    def __reduce__(self) -> tuple[type, tuple[float]]:
        """A copy for another process leaves the cache behind."""
        return RowScaler, (self._length,)

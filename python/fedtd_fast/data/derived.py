"""Values that are worked out from graphs once, and kept for as long as those graphs live."""

import functools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar, cast

from fedtd_fast.data.client_graphs import ClientGraphs

F = TypeVar("F", bound=Callable[..., Any])


def derived(compute: F) -> F:
    """For `compute(clients, *settings)`, whose result must not be or refer to `clients`. The latest one is kept.

    The same graphs so give the same object at every scored round, and caches that are keyed by it hold too.
    """
    kept: weakref.WeakKeyDictionary[ClientGraphs, tuple[object, Any]] = weakref.WeakKeyDictionary()

    @functools.wraps(compute)
    def once(clients: ClientGraphs, *settings: Any) -> Any:
        parts = *vars(clients.features).values(), clients.graph.neighbors, clients.labels, clients.roles
        # A user's attack may write in place. Torch counts such writes, except in inference mode.
        key = settings, [object() if part.is_inference() else part._version for part in parts]
        if (latest := kept.get(clients)) is None or latest[0] != key:
            latest = kept[clients] = key, compute(clients, *settings)
        return latest[1]

    return cast(F, once)

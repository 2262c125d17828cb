"""How far a perturbed copy of a client's graph differs from it."""

from dataclasses import dataclass
from numbers import Real

from fedtd_fast.errors import InputError

MAX_COPIES = 1024
MAX_EDGE_ADD = 10


@dataclass(frozen=True)
class Perturbation:
    """`copies` disturbed copies of a client's graph.

    Each loses a share `edge_drop` of its edges and `feature_drop` of its non-zero features, and gains
    `edge_add` x max(edges, nodes) random pairs, less those that are loops or already edges. Where a client holds
    many graphs, both ends of a pair lie in one of them.
    """

    copies: int = 1
    edge_drop: float = 0.2
    edge_add: float = 0.2
    feature_drop: float = 0.2

    def __post_init__(self) -> None:
        if not isinstance(self.copies, int):
            raise InputError(f"copies must be a whole number, but got {self.copies!r}.")
        for name, most in (("copies", MAX_COPIES), ("edge_drop", 1), ("edge_add", MAX_EDGE_ADD), ("feature_drop", 1)):
            if not (isinstance(value := getattr(self, name), Real) and 0 <= float(value) <= most):
                raise InputError(f"{name} must be between 0 and {most}, but got {value!r}.")

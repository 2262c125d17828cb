"""What a term of the loss must say about itself, and how terms combine."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.ops.fused.batch import Batch
from fedtd_fast.ops.schedule import Phase

if TYPE_CHECKING:
    from fedtd_fast.training.graphs.step import GraphStep


@dataclass(frozen=True)
class KernelCall:
    """The fused trainer's jobs, as a term sees them. Job j is client `ids[j]`."""

    batch: Batch
    ids: Tensor
    labels: Tensor
    roles: Tensor
    classes: int
    seed: int
    round: int


class Term(ABC):
    """Cross-entropy is always there. A term adds to it, or changes how it is taken.

    `kernel_fields` serves the fused trainer. The methods after it serve the other two, and are its reference.
    """

    @property
    def touches_all_rows(self) -> bool:
        """Whether rows of W₁ get a gradient even if the client lacks their features."""
        return False

    @property
    def reads_all_nodes(self) -> bool:
        """Whether it depends on the outputs of nodes that have no training label."""
        return False

    @abstractmethod
    def kernel_fields(self, call: KernelCall) -> dict[str, dict[str, Any]]:
        """Its arguments for the fused trainer, under the name of its twin there."""

    @property
    def needs_slopes(self) -> bool:
        """Whether its losses take slopes along the features."""
        return False

    def logit_offsets(self, counts: Tensor) -> Tensor | None:
        """What cross-entropy and validation add to the logits. Both this and `counts` are clients x classes."""
        return None

    def class_weights(self, counts: Tensor) -> Tensor | None:
        """What cross-entropy multiplies the loss of each class's samples by."""
        return None

    def loss(self, step: "GraphStep") -> Tensor | None:
        """What each client adds to its cross-entropy."""
        return None

    def phases(self) -> Sequence[Phase]:
        """What it adds after the usual training."""
        return ()


T = TypeVar("T", bound=Term)


def terms_of(objective: Any) -> tuple[Term, ...]:
    """The built-in terms of an objective: itself, those of a tuple, or none."""
    terms = objective if isinstance(objective, tuple) else (objective,) if isinstance(objective, Term) else ()
    if not all(isinstance(term, Term) for term in terms) or len(set(map(type, terms))) < len(terms):
        names = ", ".join(type(term).__name__ for term in terms)
        raise InputError(f"an objective can combine only built-in terms, each once, but got {names}. See local_loss.")
    return terms


def term_of(objective: Any, kind: type[T]) -> T | None:
    return next((term for term in terms_of(objective) if isinstance(term, kind)), None)

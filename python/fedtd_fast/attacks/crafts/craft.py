"""The interface of a craft."""

from dataclasses import dataclass

from torch import Tensor

from fedtd_fast.attacks.crafts.formulas import mean_of
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads
from fedtd_fast.training.hooks import Method
from fedtd_fast.updates import Updates


@dataclass
class Craft(Method):
    """This one sends the updates as they were trained. A craft keeps nothing from one round to the next.

    Its hooks on local training apply to the attackers alone.
    """

    HOOKS = (*Method.HOOKS, "crafted")

    @property
    def reads(self) -> Reads:
        return Reads.NOTHING

    def before_training(self, stand_ins: Updates | None, bound: float | None) -> None:
        """In each round that has an active attacker. `bound` is as in `Knowledge`."""

    def crafted(self, known: Knowledge) -> Crafted:
        return Crafted()


class TowardsPoison(Craft):
    """A craft that moves from the references' mean in the direction of the poison."""

    @property
    def reads(self) -> Reads:
        return Reads.STAND_INS | Reads.REFERENCES

    def before_training(self, stand_ins: Updates | None, bound: float | None) -> None:
        self._clean = None if stand_ins is None else mean_of(stand_ins)

    def poison(self, poisoned: Tensor, references: Tensor) -> Tensor:
        """The attackers' mean update less that of the stand-ins. Less the honest mean, it would also hold what sets
        their clean data apart, and amplifying that ruins accuracy."""
        return poisoned - (references if self._clean is None else self._clean)

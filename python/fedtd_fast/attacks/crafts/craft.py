"""The interface of a craft."""

from dataclasses import dataclass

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

"""Crafts that turn the attackers' poisoned updates into one vector, which all of them send."""

from dataclasses import dataclass

from fedtd_fast.attacks.crafts.craft import Craft, TowardsPoison
from fedtd_fast.attacks.crafts.formulas import deviation_of, mean_of, min_max_step
from fedtd_fast.attacks.knowledge import Crafted, Knowledge, Reads


class SharedMean(Craft):
    """A plain mean is unchanged, but copies are at distance zero, which wins favour with Krum and with clustering."""

    def crafted(self, known: Knowledge) -> Crafted:
        return Crafted.by_all(mean_of(known.own))


@dataclass
class WithinDeviations(Craft):
    """ALIE's backdoor (Baruch et al., NeurIPS 2019): each coordinate stays within `z` deviations of the references."""

    z: float

    @property
    def reads(self) -> Reads:
        return Reads.REFERENCES

    def crafted(self, known: Knowledge) -> Crafted:
        mean = mean_of(known.honest)
        room = self.z * deviation_of(known.honest, mean)
        return Crafted.by_all(mean_of(known.own).clamp(mean - room, mean + room))


class WithinDiameter(TowardsPoison):
    """From the references' mean towards the poison, as far as Min-Max allows (Shejwalkar and Houmansadr, NDSS 2021)."""

    def crafted(self, known: Knowledge) -> Crafted:
        mean = mean_of(known.honest)
        poison = self.poison(mean_of(known.own), mean)
        return Crafted.by_all(mean + min_max_step(known.honest, mean, poison) * poison)

"""No defense: FedAvg (McMahan et al. 2017), by default as the plain mean that both papers use."""

from dataclasses import dataclass, field

from torch import Tensor

from fedtd_fast.defenses.base import Defense


@dataclass
class FedAvg(Defense):
    by_size: bool = field(default=False, kw_only=True)
    """Weigh clients by their numbers of training samples, as FedAvg's paper does."""

    def mean_shares(self, sizes: Tensor) -> Tensor:
        return (sizes.double() / sizes.sum()).float() if self.by_size else super().mean_shares(sizes)

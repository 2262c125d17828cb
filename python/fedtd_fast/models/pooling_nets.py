"""The settings of the graph networks when they classify whole graphs."""

from dataclasses import dataclass, field
from typing import Annotated, Literal

from pydantic import Field

from fedtd_fast.models.graph_net import Gat, Gcn, Gin, Sage
from fedtd_fast.ops.network import MAX_LAYERS, Network, Readout
from fedtd_fast.settings import Count, ShareBelowOne


@dataclass
class PoolingGcn(Gcn):
    """`layers` convolutions, a `readout` over each graph's nodes, and a linear layer."""

    dropout: ShareBelowOne = 0.0
    layers: Annotated[int, Field(ge=1, le=MAX_LAYERS)] = field(default=3, kw_only=True)
    readout: Literal["sum", "mean", "max"] = field(default="mean", kw_only=True)
    """How a graph's nodes are pooled."""

    def network(self, features: int, classes: int, readout: Readout | None = None) -> Network:
        return super().network(features, classes, readout or self.readout)


@dataclass
class PoolingSage(PoolingGcn, Sage): ...


@dataclass
class PoolingGin(PoolingGcn, Gin): ...


@dataclass
class PoolingGat(PoolingGcn, Gat):
    hidden: Count = 64

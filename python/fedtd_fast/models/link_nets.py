"""The settings of the graph networks when they give each node an embedding, for predicting links."""

from dataclasses import dataclass, field

from fedtd_fast.models.graph_net import Gat, Gcn, Gin, Sage
from fedtd_fast.ops.network import Network, Readout
from fedtd_fast.settings import Count

# What a model of the user's own is built with, in place of the number of classes.
EMBEDDING = 64


@dataclass
class LinkGcn(Gcn):
    """The last layer has no activation, so that the inner product of two embeddings can be negative."""

    hidden: Count = 128
    embedding: Count = field(default=EMBEDDING, kw_only=True)
    """The length of a node's embedding."""

    def network(self, features: int, classes: int, readout: Readout = "node") -> Network:
        return super().network(features, self.embedding, readout)


@dataclass
class LinkSage(LinkGcn, Sage): ...


@dataclass
class LinkGin(LinkGcn, Gin): ...


@dataclass
class LinkGat(LinkGcn, Gat): ...

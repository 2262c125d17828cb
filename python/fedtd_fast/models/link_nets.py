"""The settings of the graph networks when they give each node an embedding, for predicting links."""

from dataclasses import dataclass, field

from fedtd_fast.models.graph_net import Gat, Gcn, Gin, Sage
from fedtd_fast.ops.network import Network, Readout
from fedtd_fast.settings import Count

# What a model of the user's own is built with, in place of the number of classes.
EMBEDDING = 64


@dataclass
class LinkGcn(Gcn):
    """GCN, whose last layer gives each node an embedding. It has no activation, so a pair's logit can be negative."""

    hidden: Count = 128
    embedding: Count = field(default=EMBEDDING, kw_only=True)
    """The length of a node's embedding."""

    def network(self, features: int, classes: int, readout: Readout = "node") -> Network:
        return super().network(features, self.embedding, readout)


@dataclass
class LinkSage(LinkGcn, Sage):
    """GraphSAGE, whose last layer gives each node an embedding."""


@dataclass
class LinkGin(LinkGcn, Gin):
    """GIN, whose last layer gives each node an embedding."""


@dataclass
class LinkGat(LinkGcn, Gat):
    """GAT, whose last layer gives each node an embedding."""

"""Clean pairs on which a defense may have models run. They are samples of two classes, with the logits 0 and u·v."""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedtd_fast import seeds
from fedtd_fast.data.link_graphs import LinkGraphs
from fedtd_fast.ops.pairs import NonEdges, edge_counts, pairs_of
from fedtd_fast.tasks.graphs.reference_data import ReferenceGraph


@dataclass(frozen=True, eq=False)
class ReferencePairs:
    """`nodes` runs models on all of one client's nodes."""

    nodes: ReferenceGraph
    pairs: Tensor
    labels: Tensor

    def logits(self, models: Tensor) -> Tensor:
        return _as_logits(_products(self.nodes.logits(models), self.pairs))

    def activations(self, models: Tensor, samples: slice) -> list[Tensor]:
        """A pair's activation is the product of its ends'."""
        layers = [_products(layer, self.pairs[:, samples]) for layer in self.nodes.activations(models, slice(None))]
        return [*layers, _as_logits(layers[-1])]

    def update(self, model: Tensor, round: int, kept: dict[str, Tensor]) -> Tensor:
        return self.nodes.update(model, round, kept)


def root_graph(clients: LinkGraphs, size: int, seed: int) -> LinkGraphs:
    """A copy of the ends of at most `size` training edges, with the training edges among them."""
    links = pairs_of(clients.links)
    chosen = torch.randperm(links.shape[1], generator=seeds.torch_rng(seed, "root data"))[:size]
    return clients.subgraph(links[:, chosen.to(clients.device)].unique())


def labelled_pairs(client: LinkGraphs, most: int | None, generator: torch.Generator) -> tuple[Tensor, Tensor]:
    """At most so many of one client's training links, after as many non-links, and their labels."""
    links = pairs_of(client.links)
    links = links[:, torch.randperm(links.shape[1], generator=generator)[:most].to(client.device)]
    others = NonEdges(client.barred, edge_counts(client.links).clamp(max=links.shape[1])).pairs(generator)
    pairs = torch.cat([others, links], 1)
    return pairs, (torch.arange(pairs.shape[1], device=client.device) >= others.shape[1]).long()


def _products(values: Tensor, pairs: Tensor) -> Tensor:
    return values[:, pairs[0]] * values[:, pairs[1]]


def _as_logits(products: Tensor) -> Tensor:
    return torch.nn.functional.pad(products.sum(2, keepdim=True), (1, 0))

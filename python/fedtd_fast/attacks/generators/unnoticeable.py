"""Trains UGBA's generator, whose triggers have edges that join similar nodes."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from fedtd_fast.attacks.generators.adam import RATE
from fedtd_fast.attacks.generators.generator import Generated, cut, pairs
from fedtd_fast.attacks.generators.perceptron import trainable
from fedtd_fast.attacks.generators.training import Alternation, GeneratorSpec, Weights, start
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.data.client_graphs import ClientGraphs
from fedtd_fast.ops.sparse import Pattern

# From a projection, the learning rate is this share of a typical weight.
RELATIVE_RATE = 0.02
# The projection is found from at most so many batches, since its cost grows with the cube of their number.
PROJECTED_BATCHES = 16


def train_unnoticeably(
    graph: ClientGraphs,
    victims: Tensor,
    spec: GeneratorSpec,
    similarity: float,
    similarity_weight: float,
    length: float,
) -> Weights:
    weights, net, limit = start(graph, spec, wired=True)
    if not len(victims):
        return weights
    turns = Alternation(graph, victims, spec)
    rate = RATE
    if length:
        rows = torch.cat([batch.inputs.dense for batch in turns.batches[:PROJECTED_BATCHES]])
        weights |= _as_projection(rows, spec, length)
        rate = RELATIVE_RATE * float(weights["decoder"].detach()[:-1].square().mean().sqrt())

    def outer_loss(batch: TriggeredGraph) -> Tensor:
        triggers = Generated.of(batch.inputs, weights, limit)
        links = cut(triggers.edge_scores)
        live = functional.pad(links.detach(), (1, 0), value=1)
        oddness = ((similarity - cosines(batch.inputs.dense, triggers.rows)).relu() * live).sum() / live.sum()
        return batch.loss(net, triggers, links, turns.victim_weight) + similarity_weight * oddness

    best = turns.run(weights, net, turns.fitting(net, limit), outer_loss, rate=rate)
    return {name: best[name] for name in weights}


def _as_projection(rows: Tensor, spec: GeneratorSpec, length: float) -> Weights:
    """A generator whose trigger rows are `length` times the victim's, as far as the principal directions of `rows` hold
    it. Each bias keeps its unit above zero on all of `rows`, where the ReLU then does nothing."""
    squares, turn = (part.flip(-1) for part in torch.linalg.eigh((rows @ rows.T).double()))
    kept = (squares[: spec.hidden] > 1e-8 * squares[0]).nonzero().flatten()
    directions = rows.new_zeros(rows.shape[1], spec.hidden)
    directions[:, kept] = rows.T @ (turn[:, kept] * squares[kept].rsqrt()).float()
    # Both layers have weights of one size, so that one learning rate suits both.
    encoder = length**0.5 * directions
    bias = (-rows @ encoder).amax(0).clamp(min=0)
    decoder = torch.cat([encoder.T, -(encoder @ bias)[None]])[:, None].expand(-1, spec.size, -1)
    return trainable({"encoder": encoder, "encoder_bias": bias, "decoder": decoder.contiguous()}, rows.device)


def cosines(victims: Tensor, triggers: Tensor) -> Tensor:
    """For each victim, its cosine with trigger node 0 and then that of each pair of trigger nodes."""
    (count, size, _), rows = triggers.shape, triggers.flatten(0, 1)
    within, attaching = _patterns(count, size, rows.device)
    gram = within.pair_products(rows, rows).view(count, size, size)
    scale = gram.diagonal(dim1=1, dim2=2).clamp(min=1e-16).rsqrt()
    with_victim = attaching.pair_products(functional.normalize(victims, dim=1), rows) * scale[:, 0]
    first, second = pairs(size, rows.device)
    return torch.cat([with_victim[:, None], (gram * scale[:, None] * scale[:, :, None])[:, first, second]], 1)


@functools.lru_cache(maxsize=8)
def _patterns(count: int, size: int, device: torch.device) -> tuple[Pattern, Pattern]:
    """Pairs of rows within each trigger, and each victim with its trigger's first row. A batch of tiny matrix products
    takes several times as long."""
    rows, victims = torch.arange(count * size + 1, device=device), torch.arange(count + 1, device=device)
    mates = rows[:-1].view(count, 1, size).expand(-1, size, -1).flatten()
    return Pattern(size * rows, mates, count * size), Pattern(victims, size * victims[:-1], count * size)

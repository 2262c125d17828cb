"""Joint training in the native kernel, on a generator that sheds the weights which decay has all but erased.

Most features and hidden units are of no use to a trigger, and are near zero after a quarter of the steps.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from fedtd_fast.attacks.generators.adam import DECAY, RATE
from fedtd_fast.attacks.generators.generator import EDGE_THRESHOLD
from fedtd_fast.attacks.generators.triggered_graph import TriggeredGraph
from fedtd_fast.models.graph_net import GraphNet
from fedtd_fast.ops import _extension, ragged
from fedtd_fast.ops.features import Features
from fedtd_fast.ops.sparse import Pattern, Sparse, grouped

STEPS_PER_CALL = 20
# Between calls, the shortest rows or columns of a matrix go, up to this share of its squared length.
NEGLIGIBLE = 1e-4


def fits(features: Features) -> bool:
    return not _extension.runs_cuda_sources(features.values.device)


@torch.no_grad()
def train(
    triggered: TriggeredGraph, weights: Mapping[str, Tensor], net: GraphNet, links: Tensor | None, steps: int
) -> dict[str, Tensor]:
    """The generator after these steps. Without `links`, it learns the inner edges too."""
    units, size, width = weights["decoder"].shape
    inputs, real = _sparse(triggered.inputs.features), _sparse(triggered.features.features)
    held, input_columns = inputs.columns.unique(return_inverse=True)
    # The encoder's rows for the features that no victim has only decay. They come last.
    encoder_rows = torch.ones(width, dtype=torch.bool).index_fill(0, held.long(), False).argsort(stable=True)
    rows, columns = torch.arange(width), torch.arange(units * size)
    start = {"wiring": torch.empty(0), **weights, **dict(net.named_parameters())}
    start |= {"encoder": weights["encoder"][encoder_rows], "decoder": weights["decoder"].flatten(0, 1).T}
    state = {name: _with_moments(weight) for name, weight in start.items()}
    fields = _graph(triggered) | _matrix("features", real, real.columns, width)
    fields |= _matrix("inputs", inputs, input_columns, width)
    fields["links"] = torch.empty(inputs.num_nodes, size * (size - 1) // 2) if links is None else links.contiguous()
    for done in range(0, steps, STEPS_PER_CALL):
        if done:
            state["decoder"], rows, columns = _shed(state["decoder"], rows, columns)
            squares = torch.linalg.vector_norm(state["encoder"][0], dim=1).square()
            if len(squares) > len(held) and squares[len(held) :].sum() < NEGLIGIBLE * squares.sum():
                state["encoder"], encoder_rows = state["encoder"][:, : len(held)].clone(), encoder_rows[: len(held)]
                fields |= _matrix("inputs", inputs, input_columns, len(held))
        _extension.call(
            "generator_steps",
            first_step=done + 1,
            steps=min(STEPS_PER_CALL, steps - done),
            learning_rate=RATE,
            weight_decay=DECAY,
            edge_threshold=EDGE_THRESHOLD,
            trigger_size=size,
            decoder_rows=rows,
            decoder_columns=columns,
            **fields,
            **state,
        )
    encoder, decoder = torch.zeros(width, units - 1), torch.zeros(units * size, width)
    encoder[encoder_rows], decoder[columns[:, None], rows] = state["encoder"][0], state["decoder"][0].T
    trained = {name: state[name][0].clone() for name in weights.keys() - {"encoder", "decoder"}}
    trained |= {"encoder": encoder, "decoder": decoder.view(units, size, width)}
    return trained if links is None else _narrowed(trained, (columns // size).unique())


def _narrowed(weights: dict[str, Tensor], used: Tensor) -> dict[str, Tensor]:
    """With only these hidden units, and the decoder's bias."""
    bias = len(weights["encoder_bias"])
    used = used[used < bias]
    if not len(used):
        return weights
    decoder = weights["decoder"][torch.cat([used, torch.tensor([bias])])]
    return {"encoder": weights["encoder"][:, used], "encoder_bias": weights["encoder_bias"][used], "decoder": decoder}


def _with_moments(weight: Tensor) -> Tensor:
    state = torch.zeros(3, *weight.shape)
    state[0] = weight
    return state


def _shed(decoder: Tensor, rows: Tensor, columns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    squares = decoder[0].square()
    kept_rows, kept_columns = _weighty(squares.sum(1)), _weighty(squares.sum(0))
    # The copy costs about as much as a step.
    if len(kept_rows) * len(kept_columns) > 0.9 * squares.numel():
        return decoder, rows, columns
    picked = decoder.index_select(1, kept_rows)
    return picked.gather(2, kept_columns.expand(3, len(kept_rows), -1)), rows[kept_rows], columns[kept_columns]


def _weighty(squares: Tensor) -> Tensor:
    rising, order = squares.sort(stable=True)
    return order[~(rising.cumsum(0) < NEGLIGIBLE * squares.sum())].sort().values


def _sparse(features: Features) -> Features:
    if not len(features.dense):
        return features
    entries = features.to_dense().to_sparse_coo()
    rows, columns = entries.indices()
    return Features.from_csr(
        ragged.ptr_of(rows.bincount(minlength=len(entries))), columns, entries.values(), features.width
    )


def _matrix(name: str, features: Features, columns: Tensor, width: int) -> dict[str, Tensor]:
    matrix = Sparse(Pattern(features.offsets, columns, width), features.values)
    return {
        f"{prefix}_{part}": array
        for prefix, each in ((name, matrix), (f"{name}_transposed", matrix.transposed()))
        for part, array in (
            ("offsets", each.pattern.offsets),
            ("columns", each.pattern.columns),
            ("values", each.values),
        )
    }


def _graph(triggered: TriggeredGraph) -> dict[str, Tensor]:
    nodes, (edges, certain) = triggered.nodes, triggered.edges()
    inner = torch.arange((edges.shape[1] - certain) // 2)
    edges = torch.cat([torch.arange(nodes).expand(2, -1), edges], 1)
    offsets, order = grouped(edges[0], nodes)
    return {
        "adjacency_offsets": offsets,
        "adjacency_columns": edges[1, order].int(),
        "link_of_entry": torch.cat([torch.full((nodes + certain,), -1), inner, inner])[order].int(),
        "labels": torch.full((nodes,), -1).index_copy(0, triggered.scored, triggered.labels).int(),
    }

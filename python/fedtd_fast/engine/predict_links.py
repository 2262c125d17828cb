"""Scores a table of pairs of nodes with a saved model of links."""

import os
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch

from fedtd_fast import memory, settings
from fedtd_fast.config import Config
from fedtd_fast.engine import predict
from fedtd_fast.errors import InputError
from fedtd_fast.importers import folders
from fedtd_fast.importers.graphs.node_tables import NodeTables
from fedtd_fast.importers.tables import Spreadsheet
from fedtd_fast.models import model_file

# Of the settings that say how a dataset is read, these hold for the table of pairs too.
SHARED_SETTINGS = ("encoding", "unknown_ids")


@dataclass(frozen=True)
class ScoredPairs:
    """A value for each row of the table. `probabilities` are from a training on as many non-links as links."""

    sources: list[str]
    targets: list[str]
    logits: list[float]
    probabilities: list[float]
    notes: list[str]


def score_pairs(path: str | os.PathLike[str], config: Config, pairs: str | os.PathLike[str]) -> ScoredPairs:
    """`config` is as for `label_graph`. Messages pass along all of the dataset's edges, and along none of `pairs`."""
    state, description = model_file.read(path)
    if description.kind != "links":
        raise InputError(f"--pairs needs a model of links, but {path} predicts classes. Train one with --task links.")
    model, graph = predict.model_and_graph(state, description, replace(config, task="links"))
    ids, given = graph.node_ids(), config.section("data")
    reader = settings.build(NodeTables, {name: given[name] for name in SHARED_SETTINGS if name in given}, "data")
    nodes = Spreadsheet(Path(str(config.dataset)), [], None)
    ends, dropped, notes = reader.edges_in(folders.path_of(pairs), pa.array(ids), nodes, numbered=False)
    if not ends.size:
        raise InputError(f"{pairs} holds no pairs.")
    features, unused = predict.aligned(graph, description.feature_names)
    embeddings = predict.outputs_of(model, features, np.stack(graph.adjacency.nonzero())).double()
    first, second = torch.from_numpy(ends.astype(np.int64))
    blocks = memory.blocks(len(first), 24 * embeddings.shape[1])
    logits = torch.cat([(embeddings[first[block]] * embeddings[second[block]]).sum(1) for block in blocks])
    linked = int(np.count_nonzero(graph.adjacency[ends[0], ends[1]]))
    known = f"{linked:,} of the {len(logits):,} pairs are edges of the graph already, which raises their scores."
    return ScoredPairs(
        sources=[ids[node] for node in first.tolist()],
        targets=[ids[node] for node in second.tolist()],
        logits=logits.tolist(),
        probabilities=logits.sigmoid().tolist(),
        notes=[*graph.notes, *graph.dropped, *unused, *description.caveats, *dropped, *notes, *[known] * bool(linked)],
    )

"""What a reader returns, and the `data.*` settings that all readers of one kind share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import scipy.sparse
import torch
from pydantic import Field

from fedtd_fast import cache
from fedtd_fast.config import Config, Kind
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.splits import Choice
from fedtd_fast.errors import InputError
from fedtd_fast.ops.features import MAX_LENGTH, MAX_WIDTH
from fedtd_fast.ops.graphs import Graphs
from fedtd_fast.settings import Count, Index, Share

MAX_CLASSES = 10_000
GAP_ADVICE = " To fill such gaps, set data.fill_gaps to mean, median or a number."
# The lowest degree of each column of made-up features. They are fixed, so that a model fits any other graph.
DEGREE_STEPS = (*range(16), *(2**power for power in range(4, 20)))
DEGREE_NAMES = tuple(f"degree from {step}" for step in DEGREE_STEPS)


@dataclass(frozen=True, eq=False)
class Graph:
    """A whole dataset. `adjacency` is symmetric, with sorted rows and no self-loops.

    `ids` is an Arrow array of texts, where the format has ids. `groups` numbers each node's client in `group_names`.
    `dropped` says what the files hold and the graph does not. `split` has each node's role in the data's own split.
    `unfilled` is the features with NaN in their gaps, if those were filled from the other nodes' values.
    """

    adjacency: scipy.sparse.csr_array
    features: scipy.sparse.csr_array
    labels: np.ndarray
    classes: int
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    feature_names: tuple[str, ...] = ()
    ids: Any = None
    groups: np.ndarray | None = None
    group_names: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()
    split: np.ndarray | None = None
    unfilled: scipy.sparse.csr_array | None = None

    @classmethod
    def from_arrays(cls, edge_index: np.ndarray, features: Any, labels: np.ndarray, *notes: str) -> "Graph":
        """Checks the parts against each other. Directions and repeats of edges are ignored, and self-loops dropped."""
        if labels.ndim != 1 or labels.dtype.kind not in "iu":
            raise InputError(f"labels must be one integer per node, but are {labels.dtype} of shape {labels.shape}.")
        features = checked_features(features, len(labels))
        if not len(labels) or labels.min() < UNLABELLED or labels.max() >= MAX_CLASSES:
            raise InputError(f"labels must name 2 to {MAX_CLASSES:,} classes, from 0, with {UNLABELLED} for no label.")
        graph = Graphs.from_edge_index(edge_index, len(labels))
        parts = np.ones(len(graph.neighbors), bool), graph.neighbors.numpy(), graph.offsets.numpy()
        adjacency = scipy.sparse.csr_array(parts, shape=(len(labels), len(labels)))
        classes = int(labels.max()) + 1
        dropped = _lost_edges(edge_index, adjacency.nnz // 2)
        return cls(adjacency, features, labels.astype(np.int32), classes, notes, numbered(classes), dropped=dropped)

    def without_empty_classes(self) -> "Graph":
        """The other classes keep their names."""
        held = np.bincount(self.labels + 1, minlength=self.classes + 1)[1:] > 0
        if held.all():
            return self
        names = tuple(name for name, is_held in zip(self.class_names, held, strict=True) if is_held)
        numbers = np.r_[held.cumsum() - 1, UNLABELLED].astype(np.int32)
        return replace(self, labels=numbers[self.labels], classes=len(names), class_names=names)

    def node_ids(self) -> list[str]:
        return list(numbered(len(self.labels))) if self.ids is None else self.ids.to_pylist()

    def fingerprint(self) -> str:
        edges, features = self.adjacency, self.features
        parts = edges.indptr, edges.indices, features.indptr, features.indices, features.data, self.labels
        return digest(*parts, *(part for part in (self.groups, self.split) if part is not None))


def checked_features(features: Any, nodes: int, *, gaps: bool | None = None) -> scipy.sparse.csr_array:
    """A dense or sparse matrix as finite float32 rows. See `number_blocks` for `gaps`."""
    if features.ndim != 2 or features.shape[0] != nodes or not 1 <= features.shape[1] <= MAX_WIDTH:
        needed = f"{nodes:,} rows, one per node, and 1 to {MAX_WIDTH:,} columns"
        raise InputError(f"the features need {needed}, but have shape {features.shape}.")
    if features.dtype.kind not in "biuf":
        raise InputError(f"the features must be numbers, but are {features.dtype}.")
    with np.errstate(over="ignore"):
        features = sparse_rows(features.astype(np.float32, copy=False))
    features.sum_duplicates()
    if not (finite := ~np.isinf(features.data) if gaps else np.isfinite(features.data)).all():
        row, column = np.searchsorted(features.indptr, finite.argmin(), "right"), features.indices[finite.argmin()] + 1
        advice = GAP_ADVICE if gaps is False and np.isnan(features.data[finite.argmin()]) else ""
        raise InputError(
            f"row {row}, column {column} of the features is NaN or infinite, not a finite float32.{advice}"
        )
    return features


def sparse_rows(matrix: Any) -> scipy.sparse.csr_array:
    """As `csr_array(matrix)`, which takes ten times as long over a dense matrix with few zeros."""
    if not isinstance(matrix, np.ndarray) or matrix.size >= 2**31 or 4 * np.count_nonzero(matrix) < matrix.size:
        return scipy.sparse.csr_array(matrix)
    matrix = np.asarray(matrix)
    present = matrix != 0
    columns = np.broadcast_to(np.arange(matrix.shape[1], dtype=np.int32), matrix.shape)[present]
    offsets = np.r_[0, present.sum(1).cumsum()].astype(np.int32)
    return scipy.sparse.csr_array((matrix[present], columns, offsets), shape=matrix.shape)


def degree_codes(adjacency: scipy.sparse.csr_array) -> tuple[scipy.sparse.csr_array, tuple[str, ...]]:
    """One-hot features for nodes that have none, and the columns' names."""
    columns = np.searchsorted(DEGREE_STEPS, np.diff(adjacency.indptr), side="right").astype(np.int32) - 1
    entries = np.ones(len(columns), np.float32), columns, np.arange(len(columns) + 1, dtype=np.int32)
    codes = scipy.sparse.csr_array(entries, shape=(len(columns), len(DEGREE_STEPS)))
    return codes, DEGREE_NAMES


def _lost_edges(edge_index: np.ndarray, kept: int) -> tuple[str, ...]:
    listed, loops = edge_index.shape[1], int(np.count_nonzero(edge_index[0] == edge_index[1]))
    reasons = {
        "join a node to itself, and were left out": loops,
        "repeat another, in either direction, and were merged with it": listed - loops - kept,
    }
    return tuple(f"{count:,} of the {listed:,} listed edges {reason}." for reason, count in reasons.items() if count)


def numbered(count: int) -> tuple[str, ...]:
    return tuple(map(str, range(count)))


@dataclass(frozen=True, eq=False)
class Split:
    """Samples as stored: uint8 images [n, channels, height, width], or float32 rows. `groups` are writers or states."""

    inputs: np.ndarray
    labels: np.ndarray
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        for name, part in (("labels", self.labels), ("writers", self.groups)):
            if part is not None and (part.shape != (len(self.inputs),) or part.dtype.kind not in "iu"):
                raise InputError(f"found {len(self.inputs):,} samples, but {part.dtype} {name} of shape {part.shape}.")

    @classmethod
    def join(cls, parts: Sequence["Split"]) -> "Split":
        groups = [part.groups for part in parts if part.groups is not None]
        inputs, labels = (
            np.concatenate([part.inputs for part in parts]),
            np.concatenate([part.labels for part in parts]),
        )
        return cls(inputs, labels, np.concatenate(groups) if groups else None)

    def take(self, rows: np.ndarray) -> "Split":
        groups = None if self.groups is None else self.groups[rows]
        return replace(self, inputs=self.inputs[rows], labels=self.labels[rows], groups=groups)


@dataclass(frozen=True, eq=False)
class Samples:
    """A whole dataset of images or rows. `mean` and `std` hold one value per channel or column."""

    train: Split
    test: Split
    classes: int
    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...] = ()
    augment: bool = False
    edge_cases: Callable[[], tuple[np.ndarray, np.ndarray]] | None = None
    notes: tuple[str, ...] = ()
    class_names: tuple[str, ...] = ()
    group_names: tuple[str, ...] = ()
    dropped: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for name, split in (("training", self.train), ("test", self.test)):
            if not len(split.labels):
                raise InputError(f"the {name} set is empty.")
            if split.labels.min() < 0 or split.labels.max() >= self.classes:
                raise InputError(f"the {name} set has labels outside 0 to {self.classes - 1}.")

    def fingerprint(self) -> str:
        groups = () if self.train.groups is None else (self.train.groups,)
        parts = self.train.inputs, self.train.labels, self.test.inputs, self.test.labels, *groups
        # A trigger picks columns by name, and in the user's own table the names can change.
        names = "\n".join(self.columns).casefold().encode() if self.class_names else b""
        return digest(*parts, np.frombuffer(names, np.uint8)) if names else digest(*parts)


def channels_first(images: np.ndarray, *shape: int) -> np.ndarray:
    """Checks that these are uint8 images of this height, width and, if they have colour, number of channels."""
    if images.dtype != np.uint8 or images.shape[1:] != shape:
        raise InputError(f"needed uint8 images of shape {shape}, but found {images.dtype} of shape {images.shape[1:]}.")
    return images[:, None] if len(shape) == 2 else images.transpose(0, 3, 1, 2)


def subset_note(splits: Sequence[Split], published: int) -> tuple[str, ...]:
    held = sum(len(split.labels) for split in splits)
    note = f"A subset was used: the files hold {held:,} of the {published:,} published samples."
    return (note,) if held < published else ()


def digest(*arrays: np.ndarray) -> str:
    return cache.digest(*(torch.from_numpy(np.require(array, requirements="W")) for array in arrays))


@dataclass
class GraphSource(ABC):
    """A reader of graphs. Its fields are the `data.*` settings, and `paper` their defaults under that protocol.

    `own` marks a reader of the user's own data, whose results say what was dropped and which class is number 0.
    """

    kind: ClassVar[Kind] = "graph"
    own: ClassVar[bool] = False
    paper: ClassVar[dict[str, Any]] = {"test_split": "halves", "shared_roles": "independent"}

    largest_component: bool = False
    """Keep only the largest connected component."""
    row_normalize: bool = False
    """Scale each row of features so that its absolute values sum to 1."""
    train_share: Share = 0.6
    """The share of each client's labelled data that is drawn for training."""
    validation_share: Share = 0.2
    """The share that is drawn for validation."""
    test_share: Share = 0.2
    """The share that is drawn for testing."""
    rounding: Literal["down", "random"] | None = None
    """A client rounds the sizes of its split `down`, or at `random` so that the shares hold on average. By default it
    rounds down, unless that would lose over half of all test or training data."""
    test_split: Literal["all", "halves"] = "all"
    """With `all`, every test node measures both accuracy and the attack. With `halves`, a client's lower-numbered half
    measures accuracy and the rest the attack, and scores are averaged over clients."""
    shared_roles: Literal["same", "independent"] = "same"
    """With `same`, a node that clients share under `partition.overlap` is on the same side of every client's split.
    `independent` splits leak test labels into training, and the result says so."""
    split: Choice = field(default="random", kw_only=True)
    """`given` takes the published split instead of drawing one. Nodes that it leaves out are not trained on, but
    attackers may poison them."""
    split_seed: Index | None = field(default=None, kw_only=True)
    """Draws one split of the whole dataset from this seed, which then holds for every `--seed` and partition."""
    row_length: Annotated[float, Field(ge=0, le=MAX_LENGTH)] = field(default=0.0, kw_only=True)
    """Scale each row of features to this Euclidean length, also in triggers. 0 leaves the rows as they are."""
    needs_labels: bool = field(default=True, init=False)
    for_training: bool = field(default=True, init=False)

    def __post_init__(self) -> None:
        if (total := self.train_share + self.validation_share + self.test_share) > 1 + 1e-9:
            raise InputError(
                f"data.train_share, data.validation_share and data.test_share add up to {total:g}, past 1."
            )
        if not (self.train_share and self.test_share):
            raise InputError("data.train_share and data.test_share must be above 0.")

    @property
    def item(self) -> str:
        """What has a label."""
        return "node" if self.kind == "graph" else "graph"

    @abstractmethod
    def read(self, config: Config) -> Graph: ...

    def features_for_training(self, graph: Graph, visible: np.ndarray) -> scipy.sparse.csr_array:
        """What a reader derives from other nodes' features comes from the `visible` ones, which are not tested on."""
        return graph.features


@dataclass
class SampleSource(ABC):
    """A reader of images or tables; see `GraphSource`."""

    kind: ClassVar[Literal["image", "table"]] = "image"
    own: ClassVar[bool] = False
    paper: ClassVar[dict[str, Any]] = {}

    train_size: Count | None = None
    """Caps the training set, for a quick run. The draw is the same for every `--seed`."""
    test_size: Count | None = None
    """Likewise for the test set."""

    @abstractmethod
    def read(self, config: Config) -> Samples: ...

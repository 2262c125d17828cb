"""The arithmetic of fedtd-guard's jury: fitting jurors, seating them, and measuring how far off they can be."""

import numpy as np
import scipy.sparse
import torch
from scipy.sparse.linalg import LinearOperator, cg
from torch import Tensor

from fedtd_fast import threads
from fedtd_fast.data.client_graphs import ClientGraphs, Role
from fedtd_fast.models import own
from fedtd_fast.ops import ragged

SEATS = 15
# Of the regression, on rows of length 1.
RIDGE = 1.0
# Classes weigh the same in a client's regression, unless they have hardly more nodes than this.
FEW_NODES = 5
# With fewer nodes of a class, a seat cannot say how far off the jury is for it.
FEWEST_MEASURED = 6
# A shortfall of less than this many deviations is always left to the model.
CLOSE_CALL = 0.4
# Under such skew that it can judge a smaller share of the classes, a jury vetoes whole communities by mistake.
LEAST_JUDGED = 2 / 3


def fitted(clients: ClientGraphs, classes: int) -> Tensor:
    """Clients x classes x features: each one's ridge regression of its training labels on its rows."""
    device, count, width = clients.device, len(clients), clients.features.width
    nodes = clients.has_role(Role.TRAIN).nonzero().flatten()
    rows = clients.features.take(nodes).with_length(1).to("cpu")
    owners, labels = clients.owners()[nodes].cpu().numpy(), clients.labels[nodes].cpu().numpy()
    counts = np.bincount(owners * classes + labels, minlength=count * classes).reshape(count, classes)
    totals = counts / (counts + FEW_NODES)
    shares = totals / np.maximum(totals.sum(1, keepdims=True), 1e-9)
    roots = np.sqrt(shares[owners, labels] * counts.sum(1)[owners] / counts[owners, labels])
    targets = roots[:, None] * (np.eye(classes)[labels] - shares[owners])

    # Each client gets columns of its own, so that one system holds all the regressions.
    at, columns = rows.dense.nonzero().T
    values = torch.cat([rows.values, rows.dense[at, columns]]).numpy()
    at = torch.cat([ragged.owners(rows.offsets), rows.dense_nodes[at]]).numpy()
    used, columns = np.unique(owners[at] * width + torch.cat([rows.columns, columns]).numpy(), return_inverse=True)
    x = scipy.sparse.csr_array((values * roots[at], (at, columns)), shape=(len(nodes), len(used)))

    def times_kernel(flat: np.ndarray) -> np.ndarray:
        return (x @ (x.T @ flat.reshape(targets.shape))).ravel() + RIDGE * flat

    with threads.single_threaded_numpy():
        dual = cg(LinearOperator((targets.size,) * 2, times_kernel, dtype=float), targets.ravel(), rtol=1e-4)[0]
    weights = torch.zeros(count, classes, width)
    weights[used // width, :, used % width] = torch.from_numpy(x.T @ dual.reshape(targets.shape)).float()
    return weights.to(device)


@threads.limited_to(1)
def seated(drafts: Tensor) -> tuple[Tensor, Tensor]:
    """Each client's seat, and each seat's juror, which is the mean of its clients' `drafts`.

    Where clients must share, they sit in order along the direction in which their drafts differ most.
    Attackers who agree then spoil few seats. Attackers who spread themselves over the seats can still spoil all.
    """
    count = len(drafts)
    if count <= SEATS:
        return torch.arange(count, device=drafts.device), drafts
    rows = drafts.flatten(1)
    # Small clients' weights on common features are noisy enough to hide a pattern, so those are scaled down.
    variances = rows.var(0)
    scaled = rows / (variances + variances.mean()).sqrt().clamp(min=torch.finfo().tiny)
    with own.seeded(0):
        places = torch.pca_lowrank(scaled, q=min(SEATS, rows.shape[1]), niter=3)[0][:, 0]
    # A client with one class has a draft of zeros. Those are dealt out evenly, or they would fill the middle seats.
    seats, is_fitted = torch.arange(count, device=rows.device) % SEATS, rows.any(1)
    seats[is_fitted] = places[is_fitted].argsort(stable=True).argsort() * SEATS // is_fitted.sum()
    sums = rows.new_zeros(SEATS, rows.shape[1]).index_add_(0, seats, rows)
    return seats, (sums / seats.bincount(minlength=SEATS).clamp(min=1)[:, None]).view(SEATS, *drafts.shape[1:])


def moments(values: Tensor, cells: Tensor, count: int) -> Tensor:
    """For each of `count` cells, the number of its `values`, their sum, and the sum of their squares."""
    values = values.double()
    powers = torch.stack([torch.ones_like(values), values, values.square()], 1)
    return powers.new_zeros(count, 3).index_add_(0, cells, powers).float()


def tolerances(moments: Tensor, seats: Tensor, deviations: float) -> Tensor:
    """For each class, the shortfall past which it is vetoed: the median over the seats of the mean plus so many
    `deviations`. It is infinite for a class that most seats lack, and for all if the jury is of little use."""
    pooled = moments.new_zeros(int(seats.max()) + 1, *moments.shape[1:]).double().index_add_(0, seats, moments.double())
    bounds, deviation = _bounds(pooled, deviations)
    bounds = bounds.maximum(CLOSE_CALL * deviation)
    is_of_use = pooled[..., 1].sum(1, keepdim=True) < 0
    bounds = bounds.where((pooled[..., 0] >= FEWEST_MEASURED) & is_of_use, torch.inf)
    medians = bounds.sort(0).values[len(bounds) // 2]
    if len(seats) > SEATS:
        # One liar decides a shared seat's moments, so a few could have a class vetoed on its own nodes. Its median
        # holder therefore sets a floor.
        by_client = _bounds(moments.double(), deviations)[0].where(moments[..., 0] >= 1, torch.nan)
        medians = medians.fmax(by_client.cpu().nanmedian(0).values.to(medians.device))
    return medians.where(medians.isfinite().sum() >= LEAST_JUDGED * len(medians), torch.inf)


def _bounds(moments: Tensor, deviations: float) -> tuple[Tensor, Tensor]:
    """The mean plus so many `deviations`, and one deviation."""
    counts, sums, squares = moments.unbind(-1)
    mean = sums / counts
    deviation = (squares / counts - mean.square()).clamp(min=0).sqrt()
    return mean + deviations * deviation, deviation

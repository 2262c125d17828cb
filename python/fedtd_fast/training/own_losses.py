"""Calls the losses of defenses and attacks, and refuses those that would not train what their authors meant."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from fedtd_fast.errors import InputError
from fedtd_fast.ops.softmax import diverted
from fedtd_fast.training.step import Step

# A share of a client's own gradient. Rounding stays below it where terms that span clients cancel.
LEAK = 1e-4


@dataclass(eq=False)
class LossChecks:
    """What has been seen of one loss. Its first two values are examined, and its first of several clients."""

    values: int = 0
    clients_apart: bool = False
    strangers: dict[int, tuple[Tensor, Tensor]] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class OwnLoss:
    name: str
    function: Callable[[Step], Tensor | None]
    checks: LossChecks

    def __call__(self, step: Step, trained: Callable[[], Collection[Tensor]]) -> Tensor | None:
        """`trained()` gives the tensors through which a gradient reaches the model."""
        try:
            value = diverted(self.function, step)
        except Exception as error:
            raise InputError(f"{self.name} failed in round {step.round}: {type(error).__name__}: {error}") from error
        if value is None:
            return None
        if not isinstance(value, Tensor) or value.shape != step.clients.shape:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise InputError(
                f"{self.name} must return one value per client, of shape ({len(step.clients)},), but returned {found}. "
                "step.mean_by_client turns a value per row into that."
            )
        if not value.requires_grad:
            raise InputError(
                f"{self.name} returned a loss with no gradient, so it would train nothing. Compute it from "
                "step.logits, step.hidden or step.squared_distance, without detach(), item() or argmax(). Return None "
                "to add nothing."
            )
        if self.checks.values < 2:
            self._check_leaves(value, step, trained())
        if len(step.clients) > 1 and not self.checks.clients_apart:
            self._check_clients_apart(value, step)
        return value

    def _check_leaves(self, value: Tensor, step: Step, trained: Collection[Tensor]) -> None:
        """A loss may differentiate in a tensor of its own making, or train one itself. Two steps tell those apart."""
        ours = {*map(id, trained), *_leaves([step.logits, step.hidden, *step.own.values()])}
        leaves, checks = _leaves([value]), self.checks
        if not ours & leaves.keys():
            raise InputError(f"{self.name} returned a loss with no gradient in the model, so it would train nothing.")
        strangers = {key: (leaf, leaf.detach().clone()) for key, leaf in leaves.items() if key not in ours}
        for key, (leaf, now) in strangers.items() if checks.values else ():
            if now.equal(checks.strangers[key][1]) if key in checks.strangers else isinstance(leaf, nn.Parameter):
                raise InputError(
                    f"{self.name} uses a trainable tensor of shape {tuple(leaf.shape)} that nobody trains. Return it "
                    "from local_parameters() and read it from step.own, or freeze it with requires_grad_(False)."
                )
        checks.values, checks.strangers = checks.values + 1, {} if checks.values else strangers

    def _check_clients_apart(self, value: Tensor, step: Step) -> None:
        """By the gradient of the largest client's value."""
        client, places = int(step.owner.bincount(minlength=1).argmax()), torch.arange(len(value), device=value.device)
        read = [(step.logits, step.owner), (step.hidden, step.owner), *((own, places) for own in step.own.values())]
        tensors, owners = zip(*(pair for pair in read if pair[0].requires_grad), strict=True)
        with blaming([self.name], step.round):
            gradients = torch.autograd.grad(value[client], tensors, retain_graph=True, allow_unused=True)
        for gradient, owner in zip(gradients, owners, strict=True):
            sizes = None if gradient is None else gradient.abs()
            if sizes is not None and sizes[owner != client].sum() > LEAK * sizes.sum():
                raise InputError(
                    f"{self.name} gives a client a value that depends on other clients' rows. Take sums and means with "
                    "step.sum_by_client and step.mean_by_client, or train one client at a time with engine=torch."
                )
        self.checks.clients_apart = True


@contextmanager
def blaming(names: Sequence[str], round: int) -> Iterator[None]:
    """Around a backward pass through the losses of these names."""
    try:
        yield
    except RuntimeError as error:
        if not names:
            raise
        raise InputError(f"the gradient of {' or '.join(names)} failed in round {round}: {error}") from error


def _leaves(values: Iterable[Tensor]) -> dict[int, Tensor]:
    """By identity, the tensors at which the values' gradients end."""
    values = [value for value in values if value.requires_grad]
    found = {id(value): value for value in values if value.is_leaf}
    seen, nodes = set(), [value.grad_fn for value in values]
    while nodes:
        if (node := nodes.pop()) is not None and node not in seen:
            seen.add(node)
            nodes.extend(following for following, _ in node.next_functions)
            if (leaf := getattr(node, "variable", None)) is not None:
                found[id(leaf)] = leaf
    return found

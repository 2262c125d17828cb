"""Reads a round's replies. One that cannot be used is left out and logged, and never stops the round."""

import logging
import math
import reprlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import TypeVar

from flwr.app import Message, RecordDict
from torch import Tensor

from fedtd_fast.errors import InputError
from fedtd_fast.flower import protocol

# Flower streams this logger to `flwr run --stream`.
log = logging.getLogger("flwr")
MAX_REASON = 300

T = TypeVar("T")


@dataclass(frozen=True)
class Metrics:
    size: int
    values: dict[str, float]

    @classmethod
    def of(cls, content: RecordDict, max_size: int) -> "Metrics":
        record = content.metric_records.get(protocol.METRICS, {})
        size = record.get(protocol.SIZE)
        if not (isinstance(size, int | float) and 0 <= size <= max_size and size == int(size)):
            raise InputError(f"{protocol.SIZE} must be a whole number up to {max_size:,}, but is {reprlib.repr(size)}.")
        numbers = {name: value for name, value in record.items() if isinstance(value, int | float)}
        return cls(int(size), {name: value for name, value in numbers.items() if math.isfinite(value)})


def sort_out(
    replies: Iterable[Message], asked: Collection[int], read: Callable[[int, RecordDict], T], round: int
) -> tuple[dict[int, T], dict[int, str]]:
    """By node, in the order of `asked`: what `read` makes of each usable reply, and why the others are left out."""
    received: dict[int, list[Message]] = {node: [] for node in asked}
    for reply in replies:
        if (sender := reply.metadata.src_node_id) in received:
            received[sender].append(reply)
        elif reply.has_error():
            # The SuperLink answers under its own ID for a node that has gone.
            log.warning("Round %d: Flower reports %r", round, _reason(reply))
        else:
            log.warning("Round %d: ignored a reply from node %d, which was not asked.", round, sender)
    usable, left_out = {}, {}
    for node, messages in received.items():
        try:
            usable[node] = read(node, _content(messages))
        except InputError as error:
            left_out[node] = str(error)
            log.warning("Round %d: left out node %d: %s", round, node, error)
    return usable, left_out


def mean_metrics(replies: Iterable[Metrics]) -> dict[str, float]:
    """Each metric's mean over the clients that sent it, weighted by their sizes."""
    sent = defaultdict(list)
    for reply in replies:
        for name, value in reply.values.items():
            if name != protocol.SIZE and reply.size:
                sent[name].append((reply.size, value))
    totals = {name: sum(size for size, _ in pairs) for name, pairs in sent.items()}
    return {name: sum(size / totals[name] * value for size, value in pairs) for name, pairs in sent.items()}


def stacked(reports: list[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    """One row per client, padded with zeros to the longest, as the simulator's reports are."""
    matrices = {}
    for name, first in reports[0].items():
        shapes = [report[name].shape for report in reports]
        matrices[name] = first.new_zeros(len(reports), *map(max, zip(*shapes, strict=True)))
        for row, (report, shape) in enumerate(zip(reports, shapes, strict=True)):
            matrices[name][row][tuple(slice(size) for size in shape)] = report[name]
    return matrices


def _content(messages: list[Message]) -> RecordDict:
    if len(messages) != 1:
        raise InputError("it replied more than once." if messages else "it did not reply.")
    if messages[0].has_error():
        raise InputError(f"it failed with {_reason(messages[0])!r}.")
    return messages[0].content


def _reason(reply: Message) -> str:
    return (reply.error.reason or "")[:MAX_REASON]

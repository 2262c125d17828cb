"""What the strategy and its clients tell each other. The records have the names that Flower's own strategies use."""

from dataclasses import dataclass, field
from typing import Any

from flwr.app import Message
from pydantic import TypeAdapter

from fedtd_fast.errors import InputError

ARRAYS, CONFIG, METRICS, SIZE, ROUND = "arrays", "config", "metrics", "num-examples", "server-round"
BRIEFING, REPORT, SENT = "fedtd-fast", "report", "fedtd-fast-sent"
# In a client's `context.state`.
KEPT, REMEMBERED = "fedtd-fast-kept", "fedtd-fast-defense"


@dataclass(frozen=True)
class Briefing:
    """Goes to one client, as JSON in the config. `defense` is None if the defense gives clients nothing to do.

    With `own_rule` the defense predicts by the user's code, which a message never carries.
    """

    number: int
    round: int
    seed: int
    classes: int
    clients: int
    participants: int
    rounds: int
    attackers: int | None = None
    defense: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    guard: dict[str, Any] | None = None
    own_rule: bool = False

    def text(self) -> str:
        return _JSON.dump_json(self).decode()

    @staticmethod
    def of(message: Message) -> "Briefing":
        config = message.content.config_records.get(CONFIG, {})
        if BRIEFING not in config:
            raise InputError("this message did not come from a fedtd_fast.flower.DefenseStrategy.")
        return _JSON.validate_json(config[BRIEFING])


_JSON = TypeAdapter(Briefing)

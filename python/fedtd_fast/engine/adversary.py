"""The attackers' say in what the server receives."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from fedtd_fast.attacks.base import Attack, Reports
from fedtd_fast.engine.server import Upload
from fedtd_fast.ops.mirror import taken
from fedtd_fast.updates import Updates


class Adversary:
    """`flags` marks the attackers among all clients. `attack` is None if there are none."""

    def __init__(self, attack: Attack | None, flags: Tensor) -> None:
        self.attack, self.flags = attack, flags

    def is_active(self, round: int) -> bool:
        return self.attack is not None and self.attack.is_active(round)

    def among(self, ids: Tensor) -> Tensor:
        return taken(self.flags, ids)

    @property
    def needs_whole_round(self) -> bool:
        """Otherwise `tampered` may be given a few participants at a time, and takes the place of `rewrite`."""
        return self.attack is not None and bool(self.attack.hooks & {"tamper", "forge"})

    def tampered(self, round: int, model: Tensor, ids: Tensor, updates: Updates) -> Updates:
        assert self.attack is not None
        return self.attack.tamper(round, model, updates, self.among(ids))

    def rewrite(self, round: int, model: Tensor, upload: Upload, on_clean_data: Callable[[], Reports]) -> Upload:
        """Of a round with an active attacker. `on_clean_data()` gives the attackers' reports without the poison."""
        assert self.attack is not None and upload.updates is not None
        reports = self.attack.forge(round, upload.reports, self.among(upload.clients), on_clean_data)
        return replace(upload, updates=self.tampered(round, model, upload.clients, upload.updates), reports=reports)

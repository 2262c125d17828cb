"""Refuses a share of attackers that a rule cannot take, before a study has played any cell."""

import dataclasses
from collections.abc import Iterable

import torch

from fedtd_fast.config import Config, share_of
from fedtd_fast.defenses.base import Needs, Setup
from fedtd_fast.engine import methods, selection
from fedtd_fast.errors import InputError
from fedtd_fast.importers.federate import kind_of
from fedtd_fast.models.layout import Layout
from fedtd_fast.settings import canonical
from fedtd_fast.studies.cells import Cell
from fedtd_fast.tasks import TASKS

DECIDING = ("dataset", "task", "clients", "malicious", "participation", "defense", "train.attacker_draw")


def refuse_too_many_attackers(cells: Iterable[Cell]) -> None:
    """No data are read, so each defense is prepared for a made-up model. Only an error that goes away with the
    attackers is theirs, and any other is left for the cell itself to meet."""
    distinct = {
        canonical({name: value for name, value in cell.options.items() if name.startswith(DECIDING)}): cell
        for cell in cells
    }
    for cell in distinct.values():
        config = Config.from_options(cell.options)
        assumed = {name: 0 for name in config.section("defense") if name.rpartition(".")[2] == "attackers"}
        peaceful = dataclasses.replace(config, malicious=0, set=config.set | {f"defense.{name}": 0 for name in assumed})
        if isinstance(error := _error_in_preparing(config), InputError) and not _error_in_preparing(peaceful):
            raise InputError(f"{config.defense} cannot take malicious={config.malicious:g}: {error}")


def _error_in_preparing(config: Config) -> Exception | None:
    kind, participants = kind_of(config), share_of(config.clients, config.participation)
    try:
        if Needs.ATTACKER_COUNT in (chain := methods.build_defense(config, kind)).needs:
            draw, attackers = (
                TASKS.load(kind).train_settings(config).attacker_draw,
                share_of(config.clients, config.malicious),
            )
            count = selection.attackers_per_round(config.clients, participants, attackers, draw)
            with torch.random.fork_rng(devices=[]):
                layout = Layout.of(torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 2)), classes=2)
            chain.prepare(
                Setup(kind, config.clients, participants, config.rounds, layout, 0, torch.device("cpu"), count)
            )
    except Exception as error:
        return error
    return None

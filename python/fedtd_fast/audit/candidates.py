"""The attacks that an audit may try. A candidate makes one choice on each of several dimensions."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from fedtd_fast import settings
from fedtd_fast.attacks import ATTACKS_BY_KIND
from fedtd_fast.config import Kind
from fedtd_fast.defenses.base import Acts, Needs
from fedtd_fast.defenses.chain import Chain
from fedtd_fast.errors import unknown_name
from fedtd_fast.studies.definition import Options

# A dimension, and the choices to try on it. Each choice is an attack's name or settings, without their prefix.
Move = tuple[str, list[Options]]
# These change only what attackers send, which the oracle ignores.
UNSEEN_BY_ORACLE = ("craft", "knowledge", "scale", "obeys", "push")
# With at least so many trials, the triggers that take long to train are tried too.
THOROUGH = 100


def _each(name: str, *values: Any, **shared: Any) -> list[Options]:
    return [{**shared, name: value} for value in values]


_PATTERNS = _each("attack", "badnets", "dba"), _each("attack", "model-replacement", "neurotoxin", "cerp", "a3fl")
# By kind of data, the quick triggers and the slow ones. The search starts from the first.
TRIGGERS: dict[str, tuple[list[Options], list[Options]]] = {
    "graph": (
        [
            *_each("attack", "own-features", "spear"),
            *_each("attachments", 4, 1, attack="renyi", features="fixed"),
            *_each("patterns", "shared", "split", "own", attack="covert-features"),
            {"attack": "renyi"},
            {"attack": "renyi", "features": "fixed", "attachments": 4, "adaptive": True, "knowledge": "rule"},
        ],
        _each("attack", "gta", "dpgba", "ugba", "opt-gdba"),
    ),
    "whole-graph": (_each("attack", "renyi", "ws", "ba"), _each("attack", "gta", "opt-gdba")),
    "image": _PATTERNS,
    "table": _PATTERNS,
    "links": ([{"attack": "single-node"}, {"attack": "single-node", "weight": 8.0, "feature_share": 0.1}], []),
}
CRAFTS = _each("craft", "shared", "plain", "alie", "min-max", "constrain", "pgd", "neurotoxin")
INFORMED_CRAFTS = [
    *_each("knowledge", "updates", "rule", craft="tailored"),
    *_each("craft", "alie", "min-max", "constrain", knowledge="updates"),
]
TUNED_CRAFTS = [
    *_each("craft_z", 0.5, 3.0, craft="alie"),
    {"craft": "constrain", "craft_alpha": 0.7},
    {"craft": "tailored", "craft_strength": 8.0, "knowledge": "updates"},
]
ON_ACCURACY = [
    *_each("epsilon", 10.0, 1.0, 0.3, attack="ipm"),
    {"attack": "fang"},
    *_each("direction", "unit", "sign", attack="min-max"),
    *_each("z", 1.5, -1.5, attack="alie"),
    {"attack": "min-sum", "direction": "unit"},
]
INFORMED_ON_ACCURACY = [
    *_each("knowledge", "updates", "rule", attack="ipm", craft="tailored"),
    {"attack": "alie", "craft": "tailored", "knowledge": "updates"},
    {"attack": "fang", "knowledge": "rule"},
]
LIES = _each("report", "clean", "mimic", "inflate", "collude")


@dataclass(frozen=True, eq=False)
class Candidate:
    """`options` are the attack's name and settings, as `run` takes them. `choices` are those that led to them."""

    choices: dict[str, Options]
    options: Options
    has_target: bool

    @property
    def key(self) -> str:
        return settings.canonical(self.options)

    @property
    def is_slow(self) -> bool:
        """Whether it tries the defense many times in each round, which makes a run several times as long."""
        informed = self.options["attack"] == "fang" and self.options.get("attack.knowledge") != "own"
        return informed or self.options.get("attack.craft") == "tailored"

    @property
    def trigger(self) -> Options:
        """The options that matter under the oracle. Candidates that agree on them share its runs."""
        unseen = tuple(f"attack.{name}" for name in UNSEEN_BY_ORACLE)
        # Colluding attackers also share one trigger.
        unseen += ("attack.report",) * (self.options.get("attack.report") != "collude")
        return {name: value for name, value in self.options.items() if not name.startswith(unseen)}

    @property
    def label(self) -> str:
        named = {name.removeprefix("attack."): value for name, value in self.options.items()}
        attack = named.pop("attack")
        own = ", ".join(f"{name}={str(value).lower()}" for name, value in named.items() if name != "knowledge")
        return f"{attack} ({own})" if own else attack


class Space:
    """`fixed` holds the user's `attack` and `attack.*` options, which every candidate keeps if it can."""

    def __init__(self, kind: Kind, defense: Chain, fixed: Options, rounds: int, trials: int) -> None:
        self._attacks, self._rounds, self._named = ATTACKS_BY_KIND[kind], rounds, fixed.get("attack")
        self._fixed = {name.removeprefix("attack."): value for name, value in fixed.items() if name != "attack"}
        self._lies = LIES if Needs.REPORTS in defense.needs else []
        self._skips = [{"obeys": False}] if Acts.ON_CLIENTS in defense.acts else []
        quick, slow = TRIGGERS[kind]
        self._triggers = quick + slow * (trials >= THOROUGH)
        self._on_accuracy, self._informed_on_accuracy = ON_ACCURACY, INFORMED_ON_ACCURACY
        if (name := self._named) and self._attacks.load(name).has_target:
            self._triggers = [{"attack": name}]
        elif name:
            self._on_accuracy = [{"attack": name}, *(at for at in ON_ACCURACY if at["attack"] == name)]
            self._informed_on_accuracy = _each("knowledge", "updates", "rule", attack=name, craft="tailored")
        # A trigger that is loud at test time shows even a little poison, and so gives the search a slope to climb.
        backdoor = {"trigger": self._triggers[0], "craft": CRAFTS[0], "volume": {"volume": 2.0}}
        self._first_choices = {True: backdoor, False: {"attack": self._on_accuracy[0]}}
        known = {setting for at in self._triggers + self._on_accuracy for setting in self._settings_of(at["attack"])}
        for setting in self._fixed.keys() - known:
            raise unknown_name("setting", f"attack.{setting}", [f"attack.{name}" for name in known])

    def candidate(self, choices: dict[str, Options]) -> Candidate:
        """Attackers know only their `own` data unless a choice says otherwise. Settings that the attack lacks go."""
        merged = {"knowledge": "own"} | {name: at for choice in choices.values() for name, at in choice.items()}
        name = merged.pop("attack")
        has_target = self._attacks.load(name).has_target
        # A craft shapes poison, so it is fixed for an attack on accuracy only if the user named that attack.
        merged |= {key: at for key, at in self._fixed.items() if key != "craft" or has_target or name == self._named}
        own = {f"attack.{setting}": at for setting, at in merged.items() if setting in self._settings_of(name)}
        return Candidate(choices, {"attack": name} | own, has_target)

    def first_backdoor(self) -> Candidate:
        return self.candidate(self._first_choices[True])

    def first_on_accuracy(self) -> Candidate:
        return self.candidate(self._first_choices[False])

    def changes(self, candidate: Candidate) -> int:
        """On how many dimensions it departs from the first of its kind."""
        first = self._first_choices[candidate.has_target]
        return sum(choice != first.get(dimension) for dimension, choice in candidate.choices.items())

    def backdoor_moves(self) -> Iterator[Move]:
        """The likeliest to matter come first, since a small budget ends early."""
        yield "craft", CRAFTS
        yield "trigger", self._triggers
        yield "report", self._lies
        yield "obedience", self._skips
        yield "craft", INFORMED_CRAFTS
        yield "poison", _each("poison_rate", 0.1, 1.0)
        yield "scale", _each("scale", 0.5, 3.0)
        yield "volume", _each("volume", 1.0, 5.0)
        yield "timing", _each("first_round", 1 + self._rounds // 2, 1 + 9 * self._rounds // 10)
        yield "training", [{"push": 3.0}, {"epochs": 10}]
        yield "craft", TUNED_CRAFTS

    def accuracy_moves(self) -> Iterator[Move]:
        yield "attack", self._on_accuracy
        yield "attack", self._informed_on_accuracy
        yield "scale", _each("scale", 0.6, 2.0)
        yield "knowledge", [{"knowledge": "updates"}]
        yield "report", self._lies
        yield "timing", [{"first_round": 1 + self._rounds // 2}]

    def _settings_of(self, attack: str) -> list[str]:
        return settings.names_of(self._attacks.load(attack))

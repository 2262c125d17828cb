"""From the labels and client names that people write to numbers."""

import re
import unicodedata
from dataclasses import dataclass
from typing import Annotated, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pydantic import BeforeValidator

from fedtd_fast.config import MAX_CLIENTS
from fedtd_fast.data.client_graphs import UNLABELLED
from fedtd_fast.data.sources import MAX_CLASSES, numbered
from fedtd_fast.errors import InputError
from fedtd_fast.importers.tables import as_text, listed
from fedtd_fast.importers.tables.numbers import NUMBER, plain

# These stand for no label.
MISSING = re.compile(
    r"n/a|n\.a\.|#n/a|<na>|nan|null|#null!|\\n|\?|\.[a-z]?|--?|unknown|unlabell?ed|missing|undefined|-1", re.IGNORECASE
)
# So do these among numbers. Among words, NA may well be North America.
MISSING_NUMBER = re.compile(r"na|none|nil|unk|-9{1,4}|-100", re.IGNORECASE)
# What an unsigned type makes of −1. They stand for no label after classes that count up from 0 or 1.
WRAPPED = {str(2**bits - 1) for bits in (8, 16, 32)}
# In fewer rows, most classes could have one member by chance.
ENOUGH_LABELS = 20


def _texts(value: Any) -> Any:
    if isinstance(value, str):
        inner = value[1:-1] if value.startswith("[") and value.endswith("]") else value
        return [part.strip("\"' ") for part in inner.split(",") if part.strip()]
    return [str(part) for part in value] if isinstance(value, list | tuple) else value and [str(value)]


Texts = Annotated[tuple[str, ...], BeforeValidator(_texts)]


@dataclass(frozen=True, eq=False)
class Coded:
    """Item i is `names[numbers[i]]`, or has no value if its number is `UNLABELLED`."""

    numbers: np.ndarray
    names: tuple[str, ...]
    notes: tuple[str, ...] = ()


@dataclass
class Labelling:
    """The settings of a reader whose labels may be text."""

    no_label: Texts | None = None
    """The texts that mean no label. By default they are `unknown`, `?`, `-1` and the like."""
    ignore_case: bool | None = None
    """True merges `Spam` and `spam`, and false keeps both. Unset, such a pair is an error."""

    def classes_of_texts(self, texts: Any) -> Coded:
        """From an Arrow array. Classes are numbered in the order of their names."""
        found, places = _distinct(texts, MAX_CLASSES, "labels")
        missing, notes = self._missing(set(found) - {""})
        coded = self._coded(["" if text in missing else text for text in found], places, "labels")
        return Coded(coded.numbers, coded.names, notes)

    def classes_of_array(self, labels: np.ndarray) -> Coded:
        """Whole numbers are the classes' names, as they would be in a table. NaN is no label."""
        labels = class_numbers(labels)
        is_float = labels.dtype.kind == "f"
        if labels.ndim != 1 or (is_float and (np.isinf(labels) | (np.floor(labels) < labels)).any()):
            raise InputError(f"labels must be one integer per node, but are {labels.dtype} of shape {labels.shape}.")
        found, places = np.unique(labels.astype(np.uint8) if labels.dtype == bool else labels, return_inverse=True)
        coded = self.classes_of_texts(texts_of(found))
        return Coded(coded.numbers[places], coded.names, coded.notes)

    def values_of_texts(self, texts: Any, what: str, *, among_words: bool = False) -> Coded:
        """For clients and categories. With `among_words`, 1.0 is 1 even beside a word."""
        found, places = _distinct(texts, MAX_CLIENTS, what)
        return self._coded(list(map(plain, found)) if among_words else found, places, what)

    def _missing(self, found: set[str]) -> tuple[set[str], tuple[str, ...]]:
        if self.no_label is not None:
            return {text for text in found if text in self.no_label or plain(text) in self.no_label}, ()
        doubtful = {text for text in found if MISSING_NUMBER.fullmatch(plain(text))}
        marks = {text for text in found if MISSING.fullmatch(plain(text))}
        marks |= _wrapped(found - marks - doubtful)
        others = set(map(plain, found - marks - doubtful))
        words = {text for text in others if not re.fullmatch(NUMBER, text.replace(",", "."))}
        # Beside other negative numbers, or beside one other label, -1 is a class.
        if any(text[0] == "-" for text in others - words) or len(others) == 1:
            kept = {
                text
                for text in marks | doubtful
                if plain(text) == "-1" or (len(others) > 1 and re.match("-[19]", plain(text)))
            }
            marks, doubtful = marks - kept, doubtful - kept
            others |= set(map(plain, kept))
        if not words:
            marks, doubtful = marks | doubtful, set()
        elif all(word[0].islower() for word in words) and "NA" in doubtful:
            marks, doubtful = marks | {"NA"}, doubtful - {"NA"}
        elif len(words) == 1 and len(others) > 2:
            doubtful |= words
        if words and len(others | doubtful) < 2:
            marks, doubtful = set(), marks | doubtful
        notes = (
            (marks, "was read as no label. For a class, set data.no_label= to nothing."),
            (doubtful, "was read as a class. If it means none, set data.no_label."),
        )
        return marks, tuple(f"The label {listed(sorted(texts))} {said}" for texts, said in notes if texts)

    def _coded(self, found: list[str], places: np.ndarray, what: str) -> Coded:
        if all(re.fullmatch(NUMBER, text.replace(",", ".")) for text in found if text):
            found = list(map(plain, found))
        if self.ignore_case is not False:
            spelling: dict[str, str] = {}
            for text in sorted(found):
                if spelling.setdefault(text.casefold(), text) != text and not self.ignore_case:
                    raise InputError(
                        f"the {what} {listed([spelling[text.casefold()], text])} differ only in letter case. Set "
                        "data.ignore_case=true to merge them, or false to keep them apart."
                    )
            found = [spelling[text.casefold()] for text in found]
        names = sorted(set(found) - {""}, key=in_order)
        number = {name: number for number, name in enumerate(names)} | {"": UNLABELLED}
        return Coded(np.array([number[text] for text in found], np.int32)[places], tuple(names))


def _wrapped(found: set[str]) -> set[str]:
    marks = {text for text in found if plain(text) in WRAPPED}
    others = set(map(plain, found - marks))
    counts_up = any(others == set(map(str, range(first, first + len(others)))) for first in (0, 1))
    return marks if counts_up and 2 <= len(others) < 254 else set()


def class_numbers(labels: np.ndarray) -> np.ndarray:
    """One value per node, from a column or from one-hot rows."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        return labels[:, 0]
    if labels.ndim != 2 or not labels.size or labels.dtype.kind not in "biuf" or not np.isin(labels, (0, 1)).all():
        return labels
    if len(several := np.flatnonzero(np.count_nonzero(labels, axis=1) > 1)):
        raise InputError(f"{len(several):,} nodes have several labels, as node {several[0]:,} has, but may have one.")
    return np.where(labels.any(1), labels.argmax(1), np.nan)


def refuse_unless_classes(labels: Coded, advice: str = "") -> None:
    """Names and measurements would otherwise train, as hundreds of classes."""
    counts = np.bincount(labels.numbers[labels.numbers != UNLABELLED])
    numbers = [float(name.replace(",", ".")) for name in labels.names if re.fullmatch(NUMBER, name.replace(",", "."))]
    continuous = len(numbers) == len(labels.names) > ENOUGH_LABELS and not all(map(float.is_integer, numbers))
    if continuous or (counts.sum() >= ENOUGH_LABELS and 2 * (counts == 1).sum() > counts.sum()):
        kind = "continuous" if continuous else "nearly unique"
        raise InputError(
            f"its {counts.sum():,} labels have {np.count_nonzero(counts):,} different values, such as "
            f"{listed(labels.names[:3])}, so they are {kind} and no classes.{advice}"
        )


def texts_of(values: np.ndarray) -> Any:
    if values.ndim != 1:
        raise InputError(f"needed one value per node, but found an array of shape {values.shape}.")
    return as_text(pa.array(values.tolist() if values.dtype.kind in "US" else values))


def places_of(texts: Any, ids: Any) -> np.ndarray:
    """Each text's place among the ids, or −1. Failing a match as typed, 7.0 is 7, unless the ids hold both."""
    places = np.array(pc.index_in(texts, value_set=ids).fill_null(-1).to_numpy(), np.int64)
    if not (lacking := places < 0).any():
        return places
    others = pc.unique(unmatched := texts.filter(pa.array(lacking)))
    if not any(pc.any(pc.match_substring_regex(each, r"^-?\d+([.,]|[eE]\+)")).as_py() for each in (others, ids)):
        return places
    number = {plain(name): place for place, name in enumerate(ids.to_pylist())}
    if len(number) == len(ids):
        found = np.array([number.get(plain(name), -1) for name in others.to_pylist()])
        places[lacking] = found[pc.index_in(unmatched, value_set=others).to_numpy()]
    return places


def in_order(name: str) -> tuple[Any, ...]:
    """Numbers by value, then words, with `site 2` before `site 10`."""
    if re.fullmatch(NUMBER, pointed := name.replace(",", ".")):
        return 0, float(pointed), name
    return 1, re.sub(r"\d+", lambda digits: digits[0].zfill(20), name.casefold()), name


def first_class_note(coded: Coded, *, is_target: bool = True) -> str:
    role = ", the default attack.target," if is_target else ""
    others = f" The next {'are' if len(coded.names) > 2 else 'is'} {listed(coded.names[1:])}."
    return f"Class 0{role} is {coded.names[0][:40]!r}.{others if coded.names != numbered(len(coded.names)) else ''}"


def _distinct(texts: Any, limit: int, what: str) -> tuple[list[str], np.ndarray]:
    encoded = texts.dictionary_encode()
    if len(encoded.dictionary) > limit + ("" in encoded.dictionary[: limit + 1].to_pylist()):
        raise InputError(f"it has {len(encoded.dictionary):,} different {what}, past the limit of {limit:,}.")
    found = [unicodedata.normalize("NFC", text) for text in encoded.dictionary.to_pylist()]
    return found, encoded.indices.to_numpy()


def same_value(text: str) -> str:
    """Equal for the ways in which two files may write one class or category."""
    number = re.fullmatch(r"(-?(?:0|[1-9]\d*))[.,](\d*[1-9])0*", text := plain(text))
    return f"{number[1]}.{number[2]}" if number else text.casefold()

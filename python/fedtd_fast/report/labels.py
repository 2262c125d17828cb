"""What the report calls things."""

import re
from collections.abc import Iterable
from typing import Any

from fedtd_fast.about.spellings import SPELLINGS

ABSENT = "–"
# A longer word is cut, since no column or panel has room for it.
LONGEST_WORD = 28
# After a hyphen, a slash and the like, or a point that is not a number's.
_JOINT = re.compile(r"(?<=[-/_=:+])(?=\w)|(?<=\.)(?=[^\W\d])")


def plain(value: object) -> str:
    """Spells out control characters, which SVG and LaTeX cannot hold."""
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in str(value))


def level(axis: str, value: Any) -> str:
    """A value of an axis, worded so that it can stand without the axis's name."""
    if (axis, value) == ("attack", "none"):
        return "no attack"
    if isinstance(value, str) and "." not in axis:
        return "+".join(SPELLINGS.get(part) or plain(part) for part in value.split("+"))
    return setting(axis, value)


def setting(name: str, value: Any) -> str:
    return plain(f"{name}={written(value)}")


def written(value: Any) -> str:
    """As in a study's file."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def joined(parts: Iterable[str]) -> str:
    return ", ".join(part for part in parts if part and part != ABSENT)


def lines(text: str, width: int, most: int | None = None) -> list[str]:
    """Breaks between words, or at the joints of a word too long for a line, but never between two letters.

    Past `most` lines it keeps both ends, since labels tend to differ at the last.
    """
    found = [""]
    for word in text.split():
        for number, piece in enumerate(_JOINT.split(word) if len(word) > width else [word]):
            piece = piece if len(piece) <= max(width, LONGEST_WORD) else f"{piece[:13]}…{piece[-13:]}"
            longer = found[-1] + " " * bool(found[-1] and not number) + piece
            found[-1:] = [longer] if len(longer) <= width or not found[-1] else [found[-1], piece]
    return found if most is None or len(found) <= most else [*found[: most - 1], f"… {found[-1]}"]


def wrapped(text: str, width: int, most: int | None = None) -> str:
    return "\n".join(line for part in text.split("\n") for line in lines(part, width, most))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def duration(seconds: float) -> str:
    for unit, size in (("h", 3600), ("min", 60)):
        if seconds >= size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds:.1f} s"

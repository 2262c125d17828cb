"""Which class a setting such as `attack.target` means."""

import re
from collections.abc import Sequence

from fedtd_fast.errors import InputError, unknown_name

_WHOLE = re.compile(r"-?\d{1,18}", re.ASCII)


def class_number(given: object, names: Sequence[str]) -> int:
    """A class is given by its name, or as `#2` by its number.

    A bare number serves too, where it cannot be taken for a name: among classes named by words, and 0 for the first.
    """
    text = str(given).strip()
    if text in names:
        return names.index(text)
    if len(alike := [at for at, name in enumerate(names) if name.casefold() == text.casefold()]) == 1:
        return alike[0]
    if not _WHOLE.fullmatch(digits := text.removeprefix("#").removesuffix(".0")):
        raise unknown_name("class for attack.target", text, names)
    number, is_bare = int(digits), not text.startswith("#")
    if is_bare and len(alike := [at for at, name in enumerate(names) if _value(name) == number]) == 1:
        return alike[0]
    shown = ", ".join(repr(name[:40]) for name in names[:10]) + " and more" * (len(names) > 10)
    if not 0 <= number < len(names):
        raise InputError(f"attack.target is {text}, but the classes are 0 to {len(names) - 1}, named {shown}.")
    if is_bare and number and any(_value(name) is not None for name in names):
        raise InputError(
            f"attack.target is {text}, but no class has that name: they are {shown}. For class number {number}, "
            f"counted from 0 and named {names[number][:40]!r}, write attack.target=#{number}."
        )
    return number


def class_setting(number: int, names: Sequence[str]) -> int | str:
    """What a saved config says, so that `class_number` finds this class again."""
    if names[number] == str(number) or all(_value(name) is None for name in names):
        return number
    return names[number] if names[number] == names[number].strip() else f"#{number}"


def _value(name: str) -> int | None:
    return int(name) if _WHOLE.fullmatch(name) else None

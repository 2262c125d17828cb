"""Every name, import path, argument, setting and flag of the first release (surface.json) still works."""

import inspect
import json
import pkgutil
from pathlib import Path

from tests.first_release import surface

OLD = json.loads((Path(__file__).parent / "surface.json").read_text())


def accepts(function, arguments):
    """Whether old calls, with all arguments or with the required ones only, bind as they did."""
    positional, _, keywords = ([word.rstrip("=") for word in part.split()] for part in arguments.partition("*"))
    required = [word for word in arguments.split() if word[-1] not in "=*"]
    signature = inspect.signature(function)
    try:
        signature.bind(**dict.fromkeys(required))
        bound = signature.bind(*positional, **dict.fromkeys(keywords)).arguments
    except TypeError:
        return False
    return all(bound.get(name) == name for name in positional)


def test_names_and_their_arguments():
    broken = []
    for path, members in OLD["names"].items():
        value = pkgutil.resolve_name(path)
        present = surface.described(value)
        for name, arguments in members.items():
            if name not in present and not hasattr(value, name):
                broken.append(f"{path}.{name} is gone")
            elif arguments is not None and not accepts(getattr(value, name) if name else value, arguments):
                broken.append(f"{path}.{name} no longer takes ({arguments})")
    assert not broken


def test_commands_flags_methods_settings_and_presets():
    present = surface.choices()
    lost = {name: set(words.split()) - set(present[name]) for name, words in OLD["choices"].items()}
    assert not {name: words for name, words in lost.items() if words}

"""Settings are the fields of dataclasses. This checks a user's values against their annotations."""

import dataclasses
import functools
import json
from collections.abc import Mapping
from typing import Annotated, Any, TypeVar, get_type_hints

from pydantic import AfterValidator, Field, TypeAdapter, ValidationError
from pydantic_core import PydanticCustomError

from fedtd_fast.errors import InputError, unknown_name

LARGEST = 3.4e38


def _fits_float32(value: float) -> float:
    if abs(value) > LARGEST:
        raise PydanticCustomError("float32", f"Input should be at most {LARGEST} in size, since training is in float32")
    return value


Share = Annotated[float, Field(ge=0, le=1)]
ShareBelowOne = Annotated[float, Field(ge=0, lt=1)]
Finite = Annotated[float, Field(allow_inf_nan=False), AfterValidator(_fits_float32)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), AfterValidator(_fits_float32)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), AfterValidator(_fits_float32)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Index = Annotated[int, Field(ge=0, lt=2**31)]

NOT_A_SETTING = {"setting": False}

T = TypeVar("T")


def names_of(cls: Any) -> list[str]:
    """The fields that a user can set: those of the constructor, unless their metadata is `NOT_A_SETTING`."""
    return [field.name for field in dataclasses.fields(cls) if field.init and field.metadata.get("setting", True)]


def build(cls: type[T], values: Mapping[str, Any], section: str = "") -> T:
    """An instance of the dataclass `cls`. Text is converted, and errors name the setting as `section.field`."""
    return cls(**checked(cls, values, section))


def checked(cls: type, values: Mapping[str, Any], section: str = "") -> dict[str, Any]:
    """The values as `build` would pass them to the class."""
    prefix = f"{section}." if section else ""
    known = names_of(cls)
    for name in values:
        if name not in known:
            raise unknown_name("setting" if section else "option", prefix + name, [prefix + field for field in known])
    try:
        return vars(_checker(cls, tuple(values)).validate_python(dict(values)))
    except ValidationError as error:
        first = error.errors()[0]
        if first["type"] == "value_error":
            raise InputError(str(first["ctx"]["error"])) from None
        raise InputError(f"{prefix}{first['loc'][0]}: {first['msg']}, but got {first['input']!r}.") from None


@functools.lru_cache(maxsize=1024)
def _checker(cls: type, names: tuple[str, ...]) -> TypeAdapter[Any]:
    """Only the settings are checked: other fields hold tensors and modules, which pydantic does not know."""
    hints = get_type_hints(cls, include_extras=True)
    return TypeAdapter(dataclasses.make_dataclass("Given", [(name, hints[name]) for name in names]))


def values_of(instance: Any, section: str = "") -> dict[str, Any]:
    """Every setting of a dataclass instance, under the names that `build` reads."""
    prefix = f"{section}." if section else ""
    return {prefix + name: getattr(instance, name) for name in names_of(instance)}


def canonical(value: Any) -> str:
    try:
        return json.dumps(value, sort_keys=True, allow_nan=False)
    except (TypeError, ValueError) as error:
        raise InputError(f"a study's values must be text, finite numbers, true or false: {error}.") from error


def split_commas(value: Any) -> Any:
    """For `BeforeValidator`: reads a list from the command line, as `1,2` or `[1, 2]`, or from a single number."""
    if isinstance(value, str):
        return [part.strip("\"' ") for part in value.strip("[]() ").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value

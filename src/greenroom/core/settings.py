"""Frozen dataclasses of plain values that validate themselves and become flags and TOML keys."""

import dataclasses
import datetime
import functools
import os
import re
from collections.abc import Callable, Collection, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args, get_origin, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from greenroom.core import literals
from greenroom.core.errors import InputError, unknown


class _Auto:
    def __repr__(self) -> str:
        return "auto"

    def __reduce__(self) -> str:
        return "AUTO"


AUTO: Any = _Auto()
"""A value that is left to the preset, or else chosen from the environment, the budget or the machine."""


_DECIMAL = r"\d*\.?\d+"
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400}


def _number(value: Any) -> Any:
    """Lets 1e6 and 1_000_000 stand for an integer, and keeps true from standing for 1."""
    value = _from_numpy(value)
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        try:
            return Decimal(value)
        except InvalidOperation:
            raise ValueError("expected a number such as 250000, 2.5e5 or 0.99") from None
    return value


def _sequence(value: Any) -> Any:
    """A list from a list, a tuple, an array or one lone value."""
    value = _from_numpy(value)
    return list(value) if isinstance(value, list | tuple | range) else [value]


def _listed(value: Any) -> Any:
    """As `_sequence`, but text may hold several values, as in "64,64" or "[64, 64]". "none" is the empty list."""
    words = []
    for each in _sequence(value):
        if isinstance(each, str):
            words += [word.strip() for word in each.strip("[]() ").split(",") if word.strip()]
        else:
            words.append(each)
    return [] if words in ([None], ["none"]) else words


def _from_numpy(value: Any) -> Any:
    """Python's own number or list for an array, a tensor or one of their scalars."""
    return value.tolist() if hasattr(value, "tolist") else value


def _seconds(value: Any) -> Any:
    """Reads a length of time such as "90m", "2h" or "1h30m". A number alone counts seconds."""
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if not isinstance(value, str):
        return _number(value)
    text = value.lower().replace(" ", "")
    if re.fullmatch(_DECIMAL, text):
        return float(text)
    if not re.fullmatch(f"({_DECIMAL}[smhd])+", text):
        raise ValueError("expected a time such as 45s, 90m, 2h, 1h30m or 2d")
    return sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in re.findall(f"({_DECIMAL})([smhd])", text))


def _absolute(path: Path) -> str:
    return os.path.abspath(path.expanduser())


Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_number)]
Natural = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Duration = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_seconds)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Keywords = Annotated[dict[str, Any], BeforeValidator(literals.restore)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_listed)]
Amounts = Annotated[dict[str, NonNegative], BeforeValidator(literals.restore)]
Variables = Annotated[dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]], BeforeValidator(literals.restore)]
FilePath = Annotated[Path, AfterValidator(_absolute)]
Paths = Annotated[tuple[FilePath, ...], BeforeValidator(_sequence)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Numbers = Annotated[tuple[NonNegative, ...], BeforeValidator(_listed)]


def setting(help: str, default: Any = AUTO, *, fixed: bool = False, architecture: bool = False) -> Any:
    """Declares a field of a `Settings` class.

    Args:
        help: Its line in `--help`.
        default: Left out, it is `AUTO`, and something must `fill` it in.
        fixed: Whether it may not change when a run resumes.
        architecture: Whether it says what the weights mean. It is then fixed too, and `init_from` inherits it.
    """
    metadata = {"help": help, "fixed": fixed or architecture, "architecture": architecture}
    return dataclasses.field(default=default, metadata=metadata)


setting_types: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(get_type_hints, include_extras=True)
)
_adapter = functools.cache(TypeAdapter)


def spelled_as(value: Any, choices: Collection[Any]) -> Any:
    """The choice that `value` names but for its case and any spaces around it; else `value` itself."""
    if not isinstance(value, str) or value in choices:
        return value
    matches = (choice for choice in choices if str(choice).lower() == value.strip().lower())
    return next(matches, value)


def _choices(kind: Any) -> tuple[Any, ...]:
    """The values of a `Literal`, which may be part of a union."""
    if get_origin(kind) is Literal:
        return get_args(kind)
    return tuple(choice for member in get_args(kind) for choice in _choices(member))


def check(name: str, value: Any, kind: Any) -> Any:
    """Returns `value` as a `kind`, from text if need be, or refuses it as a bad value for `name`."""
    try:
        return _adapter(kind).validate_python(spelled_as(value, _choices(kind)))
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise InputError(f"Bad value {value!r} for {name}: {reason}.") from None


class _UnknownSetting(InputError, TypeError):
    """Bad input, and also what Python calls an unexpected keyword argument."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every group of settings: a frozen dataclass whose values are checked against its annotations.

    Values may be given as text. Flags and TOML have no None, so "none" stands for it, as "auto" does for the default.
    """

    def __new__(cls, *_: Any, **values: Any) -> Self:
        """Names the setting that was meant, where Python would only say that the argument is unexpected."""
        for name in values.keys() - cls.__dataclass_fields__.keys():
            raise _UnknownSetting(str(unknown("setting", name, cls.names())))
        return super().__new__(cls)

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, str):
                value = {"auto": field.default, "none": None}.get(value.lower(), value)
            if value is not AUTO:
                value = check(field.name, value, setting_types(type(self))[field.name])
            object.__setattr__(self, field.name, value)

    @classmethod
    def names(cls, marked: str | None = None) -> list[str]:
        """The names of all the settings, or only of those `marked` as "fixed" or "architecture"."""
        return [field.name for field in dataclasses.fields(cls) if marked is None or field.metadata.get(marked)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """An instance from those of `values` that belong to this class."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    def given(self) -> dict[str, Any]:
        """The values that are not left to be chosen."""
        values = {name: getattr(self, name) for name in self.names()}
        return {name: value for name, value in values.items() if value is not AUTO}

    def fill(self, **defaults: Any) -> Self:
        """A copy in which `defaults` replace the values that were left to be chosen."""
        return type(self)(**defaults | self.given())

    def overridden(self, values: Mapping[str, Any]) -> Self:
        """A copy with these `values`, such as a population's member has in place of the run's."""
        return dataclasses.replace(self, **values)

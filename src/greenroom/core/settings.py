"""Frozen dataclasses of plain values that validate themselves and become flags and TOML keys."""

import dataclasses
import functools
import os
from collections.abc import Callable, Mapping
from decimal import Decimal, InvalidOperation
from pathlib import Path
from typing import Annotated, Any, Self, get_type_hints

from pydantic import AfterValidator, BeforeValidator, Field, TypeAdapter, ValidationError

from greenroom.core import literals
from greenroom.core.errors import InputError


class _Auto:
    def __repr__(self) -> str:
        return "auto"

    def __reduce__(self) -> str:
        return "AUTO"


AUTO: Any = _Auto()
"""A value that is left to the preset, or else chosen from the environment, the budget or the machine."""


def _number(value: Any) -> Any:
    """Lets 1e6 and 1_000_000 stand for an integer, and keeps true from standing for 1."""
    if isinstance(value, bool):
        raise ValueError("expected a number")
    if isinstance(value, str):
        try:
            return Decimal(value)
        except InvalidOperation:
            raise ValueError("expected a number such as 250000, 2.5e5 or 0.99") from None
    return value


def _sequence(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _listed(value: Any) -> Any:
    """Commas separate values too, and "none" is the empty list."""
    words = [part for each in _sequence(value) for part in (each.split(",") if isinstance(each, str) else [each])]
    return [] if words in ([None], ["none"]) else [each.strip() if isinstance(each, str) else each for each in words]


def _absolute(path: Path) -> str:
    return os.path.abspath(path.expanduser())


Count = Annotated[int, Field(ge=1, lt=2**62), BeforeValidator(_number)]
Natural = Annotated[int, Field(ge=0, lt=2**62), BeforeValidator(_number)]
Real = Annotated[float, Field(allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Keywords = Annotated[dict[str, Any], BeforeValidator(literals.restore)]
Counts = Annotated[tuple[Count, ...], BeforeValidator(_sequence)]
Amounts = Annotated[dict[str, NonNegative], BeforeValidator(literals.restore)]
Variables = Annotated[dict[str, Annotated[str, Field(coerce_numbers_to_str=True)]], BeforeValidator(literals.restore)]
FilePath = Annotated[Path, AfterValidator(_absolute)]
Paths = Annotated[tuple[FilePath, ...], BeforeValidator(_sequence)]
Names = Annotated[tuple[str, ...], BeforeValidator(_listed)]
Numbers = Annotated[tuple[NonNegative, ...], BeforeValidator(_listed)]


def setting(help: str, default: Any = AUTO, *, fixed: bool = False, architecture: bool = False) -> Any:
    """A field of a `Settings` class.

    A `fixed` one cannot change when a run resumes. Nor can one of the `architecture`, which says what the weights mean.
    """
    metadata = {"help": help, "fixed": fixed or architecture, "architecture": architecture}
    return dataclasses.field(default=default, metadata=metadata)


setting_types: Callable[[type], dict[str, Any]] = functools.cache(
    functools.partial(get_type_hints, include_extras=True)
)
_adapter = functools.cache(TypeAdapter)


def check(name: str, value: Any, kind: Any) -> Any:
    """`value` as a `kind`, from text if need be."""
    try:
        return _adapter(kind).validate_python(value)
    except ValidationError as error:
        reason = error.errors()[0]["msg"].removeprefix("Value error, ").replace("Input should", "it must")
        raise InputError(f"Bad value {value!r} for {name}: {reason}.") from None


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Flags and TOML have no None, so the text "none" stands for it, as "auto" does for the default."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if isinstance(value, str):
                value = {"auto": field.default, "none": None}.get(value, value)
            if value is not AUTO:
                value = check(field.name, value, setting_types(type(self))[field.name])
            object.__setattr__(self, field.name, value)

    @classmethod
    def names(cls, marked: str | None = None) -> list[str]:
        return [field.name for field in dataclasses.fields(cls) if marked is None or field.metadata.get(marked)]

    @classmethod
    def pick(cls, values: Mapping[str, Any]) -> Self:
        """An instance from those of `values` that belong to this class."""
        return cls(**{name: values[name] for name in cls.names() if name in values})

    def given(self) -> dict[str, Any]:
        """The values that are not left to be chosen."""
        return {name: value for name in self.names() if (value := getattr(self, name)) is not AUTO}

    def fill(self, **defaults: Any) -> Self:
        """A copy in which `defaults` replace the values that were left to be chosen."""
        return type(self)(**defaults | self.given())

"""The types of settings. pydantic checks values against them, and a mismatch is an `InputError`."""

import inspect
from dataclasses import fields
from functools import cache
from typing import Annotated, Any, get_type_hints

from annotated_types import Ge, Gt, Interval

from ppotune.errors import InputError

Count = Annotated[int, Ge(1)]
Whole = Annotated[int, Ge(0)]
Seed = Annotated[int, Interval(ge=0, lt=2**32)]
Positive = Annotated[float, Gt(0)]
Fraction = Annotated[float, Interval(ge=0, le=1)]
Weight = Annotated[float, Ge(0)]
Options = dict[str, Any]


class _MayBeInfinite:
    def __get_pydantic_core_schema__(self, kind: Any, handler: Any) -> Any:
        return handler(kind) | {"allow_inf_nan": True}


Limit = Annotated[float, _MayBeInfinite(), Gt(0)]
"""A positive bound, which infinity turns off."""


def check_value(name: str, value: Any, kind: Any) -> None:
    # Imported here, since at the top it would make `ppotune --help` 50% slower.
    from pydantic import ValidationError

    value = _plain(value)
    if kind in (bool, bool | None) and value in (0, 1):
        return
    try:
        _adapter(kind).validate_python(value)
    except ValidationError as misfit:
        error = misfit.errors()[0]
        place = "".join(f"[{index}]" for index in error["loc"] if isinstance(index, int))
        rule = error["msg"].replace("Input should", "must").replace("valid ", "")
        rule = rule.replace("a integer", "an integer")
        raise InputError(f"{name}{place} {rule}, but is {error['input']!r}.") from None


def check_fields(settings: Any, unchecked: tuple[str, ...] = ()) -> None:
    """Raise unless each field of this dataclass has the type in its annotation."""
    for name, kind in _annotations(settings.__class__).items():
        if name not in unchecked:
            check_value(name, getattr(settings, name), kind)


def _plain(value: Any) -> Any:
    """Convert NumPy scalars and tuples, which scripts give for numbers and lists."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return value.item() if getattr(value, "ndim", None) == 0 else value


@cache
def _adapter(kind: Any) -> Any:
    from pydantic import ConfigDict, TypeAdapter

    return TypeAdapter(kind, config=ConfigDict(strict=True, allow_inf_nan=False))


@cache
def _annotations(kind: type) -> dict[str, Any]:
    """The types of ppotune's own fields. Fields that a user's subclass adds are not checked."""
    ours = next(each for each in kind.__mro__ if each.__module__.startswith("ppotune."))
    # `Field.type` is not used, since HfArgumentParser overwrites it.
    hints = get_type_hints(ours, include_extras=True)
    theirs = kind.__mro__[: kind.__mro__.index(ours)]
    redeclared = {name for each in theirs for name in inspect.get_annotations(each)}
    return {f.name: hints[f.name] for f in fields(ours) if f.init and f.name not in redeclared}

"""What a setting may be, and the error when it is not."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from numbers import Integral, Real
from typing import Annotated, Any, Literal, get_args, get_origin, get_type_hints

from ppotune.errors import InputError


@dataclass(frozen=True)
class Rule:
    """What a setting must be, as words for the error and as a test."""

    wording: str
    holds: Callable[[Any], bool]

    def or_none(self) -> "Rule":
        return Rule(f"{self.wording}, or None", lambda value: value is None or self.holds(value))

    def each(self) -> "Rule":
        return Rule(
            f"a list whose entries are each {self.wording}",
            lambda values: isinstance(values, list | tuple) and all(map(self.holds, values)),
        )

    def enforce(self, name: str, value: Any) -> None:
        if not self.holds(value):
            raise InputError(f"{name} must be {self.wording}, but is {value!r}.")


def _is_number(value: Any) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and not math.isnan(value)


def is_whole(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def one_of(choices: Sequence[str]) -> Rule:
    return Rule(f"one of {', '.join(choices)}", lambda value: value in choices)


FINITE = Rule("a finite number", lambda v: _is_number(v) and math.isfinite(v))
COUNT = Rule("a whole number of at least 1", lambda v: is_whole(v) and v >= 1)
WHOLE = Rule("a whole number of at least 0", lambda v: is_whole(v) and v >= 0)
POSITIVE = Rule("a finite number above 0", lambda v: _is_number(v) and 0 < v < math.inf)
FRACTION = Rule("a number from 0 to 1", lambda v: _is_number(v) and 0 <= v <= 1)
LIMIT = Rule("a number above 0", lambda v: _is_number(v) and v > 0)
WEIGHT = Rule("a finite number of at least 0", lambda v: _is_number(v) and 0 <= v < math.inf)
SWITCH = Rule("True or False", lambda v: v in (True, False))

TEXT = Rule("text", lambda value: isinstance(value, str))
DICT = Rule("a dict", lambda value: isinstance(value, dict))
SEED = Rule("a whole number from 0 to 2**32 - 1", lambda v: is_whole(v) and 0 <= v < 2**32)

# A setting's annotation is its rule, so that the two cannot drift apart.
Count = Annotated[int, COUNT]
Whole = Annotated[int, WHOLE]
Seed = Annotated[int, SEED]
Finite = Annotated[float, FINITE]
Positive = Annotated[float, POSITIVE]
Fraction = Annotated[float, FRACTION]
Limit = Annotated[float, LIMIT]
Weight = Annotated[float, WEIGHT]
Switch = Annotated[bool, SWITCH]
Text = Annotated[str, TEXT]
Options = Annotated[dict[str, Any], DICT]


def _rule_of(annotation: Any) -> Rule | None:
    """The rule of a `Literal` or of one of the types above, also in a list or beside None."""
    origin, arguments = get_origin(annotation), get_args(annotation)
    if origin is Annotated:
        return next((each for each in arguments if isinstance(each, Rule)), None)
    if origin is Literal:
        return one_of(arguments)
    inner = _rule_of(arguments[0]) if arguments else None
    if inner is None:
        return None
    return inner.each() if origin is list else inner.or_none()


@cache
def _rules_of(kind: type) -> dict[str, Rule]:
    # Not from the dataclass's fields, whose types HfArgumentParser overwrites.
    annotations = get_type_hints(kind, include_extras=True)
    return {name: rule for name, hint in annotations.items() if (rule := _rule_of(hint))}


def check_fields(settings: Any) -> None:
    """Raise unless each field keeps the rule in its annotation."""
    kind: type = type(settings)
    for name, rule in _rules_of(kind).items():
        rule.enforce(name, getattr(settings, name))

"""What a setting may be, and the error when it is not."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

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


def enforce_all(rules: Mapping[Rule, str], settings: object) -> None:
    """`rules` gives, for each rule, the names of the fields that it holds for.

    A field whose default is None may be left at that.
    """
    for rule, names in rules.items():
        for name in names.split():
            is_unset = getattr(settings, name) is getattr(type(settings), name, ...) is None
            if not is_unset:
                rule.enforce(name, getattr(settings, name))

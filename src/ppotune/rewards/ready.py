"""Rewards that need no code, and have a name on the command line. Imports no torch."""

import json
import re
import reprlib
from collections.abc import Callable, Sequence
from decimal import Decimal
from functools import lru_cache
from typing import Any, NoReturn

from ppotune.data.cells import as_lists
from ppotune.data.table import is_missing
from ppotune.errors import InputError, optional_import
from ppotune.rewards.math_answers import is_right
from ppotune.user_code.loading import file_and_name, names_function

Scores = list[float | None]


def math_answer(outputs: Sequence[str], answer: Sequence[Any]) -> Scores:
    """1 where the response's final answer equals the row's, and 0 where it differs or is a guess.

    Both sides may mark it with `\\boxed{}` or `####`. A row without an answer gives None.
    """
    optional_import("math_verify", "math", "The reward math_answer")
    return _compared(outputs, answer, is_right)


def exact_match(outputs: Sequence[str], answer: Sequence[Any]) -> Scores:
    """1 where the response is the row's answer, apart from letter case and outer space."""
    return _compared(outputs, answer, lambda text, right: text.casefold() == right.casefold())


def json_schema(schema: Any = None) -> "JsonSchema":
    """A reward that gives 1 for JSON that fits `schema`, or without one the row's `schema`."""
    return JsonSchema(schema)


class JsonSchema:
    def __init__(self, schema: Any) -> None:
        optional_import("jsonschema", "json", "The reward json_schema")
        self.__name__, self.definition = "json_schema", _schema_text(schema)
        if schema is not None:
            _validator(self.definition)

    def __call__(self, outputs: Sequence[str], schema: Sequence[Any] | None = None) -> Scores:
        if self.definition:
            schemas = [self.definition] * len(outputs)
        elif schema is None:
            raise InputError("json_schema has no schema. Give it one, or one for each response.")
        else:
            schemas = [_schema_text(_unpadded(each)) for each in schema]
        pairs = zip(map(without_reasoning, outputs), schemas, strict=True)
        return [float(_fits(text, own)) if own else None for text, own in pairs]


READY: dict[str, Callable[..., Any]] = {
    each.__name__: each for each in (math_answer, exact_match, json_schema)
}


def names_reward_function(source: Any) -> bool:
    return isinstance(source, str) and (source in READY or names_function(source))


def check_reward_name(name: str) -> None:
    if name not in READY and name.isidentifier():
        raise InputError(
            f"{name!r} names no function. Write FILE.py:FUNCTION, package.module:FUNCTION, or one "
            f"of the ready rewards: {', '.join(READY)}."
        )
    if name not in READY:
        file_and_name(name)


def without_reasoning(text: str) -> str:
    """A prompt may have opened the reasoning, and a response that was cut off leaves it open."""
    return re.sub(r"(?s)\A(?:(?!<think>).)*</think>|<think>.*?(?:</think>|\Z)", "", text).strip()


def _compared(
    outputs: Sequence[str], answers: Sequence[Any], are_equal: Callable[[str, str], bool]
) -> Scores:
    pairs = zip(map(without_reasoning, outputs), map(_answer_texts, answers), strict=True)
    return [float(any(are_equal(text, x) for x in own)) if own else None for text, own in pairs]


def _answer_texts(cell: Any) -> list[str]:
    """The answers that a cell accepts. An empty one has none."""
    if isinstance(cell := as_lists(cell), list):
        return [text for each in cell for text in _answer_texts(each)]
    if is_missing(cell):
        return []
    # A spreadsheet has 18 as 18.0, and str gives 0.00001 an exponent.
    text = f"{Decimal(str(cell)).normalize():f}" if isinstance(cell, float) else str(cell)
    return [text] if (text := without_reasoning(text)) else []


def _schema_text(schema: Any) -> str:
    if is_missing(schema):
        return ""
    return schema.strip() if isinstance(schema, str) else json.dumps(schema)


def _unpadded(schema: Any) -> Any:
    """Arrow gives each row the keys of all rows, as null. Only a few keywords may be null."""
    if not isinstance(schema := as_lists(schema), dict):
        return list(map(_unpadded, schema)) if isinstance(schema, list) else schema
    return {
        key: as_lists(value) if key in ("const", "enum") else _unpadded(value)
        for key, value in schema.items()
        if value is not None or schema.keys() == {"const"}
    }


@lru_cache(maxsize=1024)
def _validator(text: str) -> Any:
    from jsonschema import Draft202012Validator, SchemaError, validators
    from referencing import Registry

    try:
        schema = json.loads(text)
        kind = validators.validator_for(schema, default=Draft202012Validator)
        kind.check_schema(schema)
    except (ValueError, TypeError, SchemaError) as fault:
        reason = getattr(fault, "message", fault)
        raise InputError(f"{reprlib.repr(text)} is no JSON schema: {reason}. Mend it.") from None
    # The default registry would fetch any URL that a $ref names.
    return kind(schema, registry=Registry())


def _fits(text: str, schema: str) -> bool:
    from referencing.exceptions import Unresolvable

    validator = _validator(schema)
    try:
        return bool(validator.is_valid(json.loads(text, parse_constant=_refuse)))
    except (ValueError, OverflowError, RecursionError):
        return False
    except Unresolvable as fault:
        raise InputError(
            f"A schema refers to {fault.ref}, and nothing outside it is fetched. Put that in $defs."
        ) from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"Python reads {constant}, but it is no JSON.")

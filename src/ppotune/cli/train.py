"""`ppotune train`: every field of the settings is a flag."""

import argparse
import json
from collections.abc import Callable
from dataclasses import MISSING, fields
from typing import Any

import tyro

from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import starting_values

_DESCRIPTION = """Tune a language model against a reward.

ppotune train --model NAME --prompts FILE --output-dir DIR --reward FILE.py:FUNCTION

--config FILE.yaml reads settings from a file, and flags override it. A flag may be spelt with
hyphens or with underscores."""

_JSON = tyro.constructors.PrimitiveConstructorSpec[dict[str, Any]](
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: json.loads(words[0]),
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)


def parse(arguments: list[str]) -> RunSettings:
    early = argparse.ArgumentParser("ppotune train", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    known, flags = early.parse_known_args(arguments)
    early.add_argument("--output-dir", "--output_dir")
    early.add_argument("--resume", action="store_true")
    place, _ = early.parse_known_args(flags)
    values = starting_values(known.config, place.output_dir if place.resume else None)

    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _JSON if info.type_origin is dict else None)
    return tyro.cli(
        RunSettings,
        args=flags,
        prog="ppotune train",
        description=_DESCRIPTION,
        default=_flag_defaults(values),
        registry=registry,
    )


def _flag_defaults(values: dict[str, Any]) -> RunSettings:
    """Defaults for the flags. Derived values and checks across fields wait for the flags."""
    settings = object.__new__(RunSettings)
    for field in fields(RunSettings):
        default = field.default if field.default_factory is MISSING else field.default_factory()
        setattr(settings, field.name, values.get(field.name, default))
    settings.check_each_field()
    return settings


def main(arguments: list[str]) -> None:
    settings = parse(arguments)
    engine()(settings)


def engine() -> Callable[..., Any]:
    """What runs settings. Importing it takes seconds, so that waits until the flags are right."""
    from transformers.utils import logging

    from ppotune.run.api import execute

    # Its bars for loading and saving weights would break into ours.
    logging.disable_progress_bar()
    return execute

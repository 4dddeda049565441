"""`ppotune train`: every field of the settings is a flag."""

import argparse
import json
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass, field, fields
from itertools import pairwise
from pathlib import Path
from typing import Any

import tyro

from ppotune.cli.help import help_text
from ppotune.data.sources import locate
from ppotune.errors import InputError
from ppotune.rewards.ready import check_reward_name
from ppotune.run.other_names import hint_for
from ppotune.run.output_dir import OutputDir
from ppotune.run.resume import on_top_of, resumed_values
from ppotune.run.settings import LENGTHS, RunSettings, require_essentials
from ppotune.run.settings_file import read_settings
from ppotune.user_code.loading import file_and_name

_INTRODUCTION = """\
usage: ppotune train --model NAME --prompts FILE --reward FILE.py:FUNCTION --output-dir DIR [FLAGS]

Tune a language model against a reward."""

_CONTROLS = {"n": "\n", "r": "\r", "t": "\t"}
# Not the start of LaTeX's \text, \times or \right.
_ESCAPE = re.compile(r"\\(\\?)(n|[rt](?![a-z]))")

_JSON = tyro.constructors.PrimitiveConstructorSpec[dict[str, Any]](
    nargs=1,
    metavar="JSON",
    instance_from_str=lambda words: json.loads(words[0]),
    is_instance=lambda value: isinstance(value, dict),
    str_from_instance=lambda value: [json.dumps(value)],
)


@dataclass(kw_only=True)
class _Flags(RunSettings):
    """The settings as they are typed: unchecked, and without what the trainer fills in."""

    # These stay switches, although their default follows other settings.
    use_score_scaling: tyro.conf.DisallowNone[bool | None] = None
    use_score_norm: tyro.conf.DisallowNone[bool | None] = None
    chat: tyro.conf.DisallowNone[bool | None] = None
    world_size: tyro.conf.Suppress[int] = field(default=1, init=False)
    is_peft_model: tyro.conf.Suppress[bool | None] = field(default=None, init=False)
    is_encoder_decoder: tyro.conf.Suppress[bool | None] = field(default=None, init=False)

    def __post_init__(self) -> None:
        pass


def parse(
    arguments: list[str], command: str = "train", introduction: str = _INTRODUCTION
) -> RunSettings:
    return RunSettings(**typed_values(arguments, command, introduction))


def typed_values(
    arguments: list[str], command: str = "train", introduction: str = _INTRODUCTION
) -> dict[str, Any]:
    """Every setting's value, before any check of how they go together."""
    for word, following in pairwise([*arguments, None]):
        if word in ("-h", "--help"):
            print(help_text(command, introduction, following))
            sys.exit(0)
    early = argparse.ArgumentParser(f"ppotune {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    known, flags = early.parse_known_args(arguments)
    explain_others_flags(flags, [each.name for each in fields(RunSettings)])
    early.add_argument("--output-dir", "--output_dir")
    early.add_argument("--resume", action=argparse.BooleanOptionalAction)
    place, _ = early.parse_known_args(flags)
    values = read_settings(known.config) if known.config is not None else {}
    asked = {"output_dir": place.output_dir, "resume": place.resume}
    asked = {name: value for name, value in asked.items() if value is not None}
    defaults = _Flags(**on_top_of(resumed_values(values | asked), values))
    defaults.check_each_field()

    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _JSON if info.type_origin is dict else None)
    typed = tyro.cli(_Flags, args=flags, prog=early.prog, default=defaults, registry=registry)
    if given := [name for name in LENGTHS if getattr(typed, name) != getattr(defaults, name)]:
        # A length that is typed replaces a file's or a resumed run's, however that gave it.
        vars(typed).update({name: getattr(RunSettings, name) for name in {*LENGTHS} - {*given}})
    # What a file or a resumed run holds is text already, and only what was typed has escapes.
    if typed.stop_sequences != defaults.stop_sequences:
        typed.stop_sequences = list(map(_unescaped, typed.stop_sequences))
    if typed.prompt_template and typed.prompt_template != defaults.prompt_template:
        typed.prompt_template = _unescaped(typed.prompt_template)
    if typed.system_prompt and typed.system_prompt != defaults.system_prompt:
        typed.system_prompt = _unescaped(typed.system_prompt)
    return typed.to_dict()


def explain_others_flags(flags: list[str], known: list[str]) -> None:
    """Raise at another library's flag, for which the parser would suggest a similar spelling."""
    for flag in (word.partition("=")[0] for word in flags if word.startswith("--")):
        name = flag[2:].replace("-", "_")
        if name not in known and (hint := hint_for(name, known)):
            raise InputError(f"There is no flag {flag}. {hint}")


def _unescaped(text: str) -> str:
    """A shell hands '\\n' over as two characters. With the backslash doubled, it stays two."""
    return _ESCAPE.sub(lambda match: match[0][1:] if match[1] else _CONTROLS[match[2]], text)


def main(arguments: list[str]) -> None:
    settings = parse(arguments)
    require_essentials(vars(settings))
    check_names(settings)
    load_runner(progress=settings.progress)(settings)


def check_names(settings: RunSettings) -> None:
    """The run checks these too, but only after seconds of importing."""
    if settings.output_dir is not None:
        # Without the folder's lock, which all ranks of a launch would ask for at once.
        output = OutputDir(Path(settings.output_dir), "best")
        output.check_writable()
        if not settings.resume:
            output.check(settings, [], saves_configs=False)
    for label in ("prompts", "eval_prompts"):
        if source := getattr(settings, label):
            locate(source, label)
    for name in settings.reward:
        check_reward_name(name)
    functions = [settings.metric_fn, *settings.tools, *settings.callbacks]
    for reference in filter(None, [*functions, settings.environment_factory, settings.env]):
        file_and_name(reference)


def load_runner(*, progress: bool = True) -> Callable[..., Any]:
    """What runs settings. Importing it takes seconds, so that waits until the flags are right."""
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, enable_progress_bars
    from transformers.utils import logging

    from ppotune.run.api import execute

    shows_downloads = progress and not are_progress_bars_disabled("huggingface_hub")
    # Its bars for loading and saving weights would break into ours. This hides the Hub's too.
    logging.disable_progress_bar()
    if shows_downloads:
        enable_progress_bars("huggingface_hub")
    return execute

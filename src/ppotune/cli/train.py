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
from ppotune.run.resume import layered
from ppotune.run.settings import RunSettings, require_essentials
from ppotune.user_code.loading import file_and_name

_INTRODUCTION = """\
usage: ppotune train --model NAME --prompts FILE --reward FILE.py:FUNCTION --output-dir DIR [FLAGS]

Tune a language model against a reward."""

_FLAG = re.compile(r"(--(?:no[-_])?([a-z][\w.-]*))(?:=.*)?", re.DOTALL)
_WITH_ESCAPES = ("stop_sequences", "prompt_template", "system_prompt")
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
    for word, following in pairwise([*arguments, None]):
        if word in ("-h", "--help"):
            print(help_text(command, introduction, following))
            sys.exit(0)
    early = argparse.ArgumentParser(f"ppotune {command}", add_help=False, allow_abbrev=False)
    early.add_argument("--config")
    known, flags = early.parse_known_args(arguments)
    return RunSettings(**layered(typed_values(flags, command), known.config))


def flag_names(flags: list[str]) -> dict[str, str]:
    """For each flag among these words, the name of the setting that it would give."""
    matches = filter(None, map(_FLAG.fullmatch, flags))
    return {match[1]: match[2].replace("-", "_") for match in matches}


def typed_values(flags: list[str], command: str) -> dict[str, Any]:
    """The settings that these flags give, before any check of their values."""
    names, known = flag_names(flags), [each.name for each in fields(RunSettings)]
    for flag, name in names.items():
        # The parser would suggest a similar spelling for another library's flag.
        if name not in known and (hint := hint_for(name, known)):
            raise InputError(f"There is no flag {flag}. {hint}")
    registry = tyro.constructors.ConstructorRegistry()
    registry.primitive_rule(lambda info: _JSON if info.type_origin is dict else None)
    typed = tyro.cli(_Flags, args=flags, prog=f"ppotune {command}", registry=registry)
    return unescaped({name: x for name, x in typed.to_dict().items() if name in names.values()})


def unescaped(values: dict[str, Any]) -> dict[str, Any]:
    """A shell hands '\\n' over as two characters. With the backslash doubled, it stays two."""

    def meant(typed: Any) -> Any:
        if isinstance(typed, list):
            return list(map(meant, typed))
        return _ESCAPE.sub(lambda match: match[0][1:] if match[1] else _CONTROLS[match[2]], typed)

    return values | {name: meant(values[name]) for name in _WITH_ESCAPES if values.get(name)}


def main(arguments: list[str]) -> None:
    settings = parse(arguments)
    require_essentials(vars(settings))
    check_names(settings)
    load_runner(progress=settings.progress)(settings)


def check_names(settings: RunSettings) -> None:
    """The run checks these too, but only after seconds of importing."""
    if settings.output_dir is not None:
        # Without the folder's lock, which all ranks of a launch would ask for at once.
        output = OutputDir(Path(settings.output_dir))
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

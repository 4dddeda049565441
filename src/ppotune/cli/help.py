"""`--help` for the commands that take a run's settings: an overview, and details on request."""

import ast
import inspect
import shutil
import textwrap
from dataclasses import fields
from itertools import pairwise
from typing import Any, Literal, get_args, get_origin, get_type_hints

from ppotune.config import PPOConfig
from ppotune.errors import InputError
from ppotune.run.settings import RunSettings

_COMMON = (
    *("model", "prompts", "output_dir", "reward", "reward_model", "reward_label", "chat", "lora"),
    *("advantage_estimator", "iterations", "batch_size", "max_new_tokens", "resume"),
)
# Each other field goes under the heading of the field before it, so a new one needs no entry.
_HEADINGS = {
    "model": "Model",
    "prompts": "Prompts",
    "output_dir": "Output",
    "reward": "Rewards",
    "iterations": "Batches",
    "max_new_tokens": "Sampling",
    "num_layers_unfrozen": "Model",
    "tools": "Episodes",
    "sampler_url": "vLLM server",
    "prompt_column": "Prompts",
    "eval_prompts": "Evaluation",
    "optimizer": "Optimizer",
    "checkpoint_every": "Output",
    "batch_size": "Batches",
    "learning_rate": "Optimizer",
    "advantage_estimator": "Loss",
    "temperature": "Sampling",
    "critic_warmup_steps": "Critic",
    "use_reference": "KL",
    "use_score_scaling": "Rewards",
    "token_budget": "Speed and memory",
    "log_with": "Trackers",
    "push_to_hub_if_best_kwargs": "Output",
    "seed": "Sampling",
    "model_name": "Only for scripts",
}
_TYPES = get_type_hints(RunSettings)
# A switch of PPOConfig stays one, even where a run's default for it follows other settings.
_TYPES |= {name: bool for name, kind in get_type_hints(PPOConfig).items() if kind is bool}
_TYPES["chat"] = bool
_PLACEHOLDERS = {int: "N", float: "X", str: "TEXT", dict: "JSON"}
_WIDEST = 100
_INDENT = 26


def help_text(command: str, introduction: str, topic: str | None) -> str:
    """Without a topic, the common flags are described and the others only named."""
    groups, descriptions = setting_groups(), setting_descriptions()

    def described(heading: str, names: list[str]) -> str:
        return "\n".join([f"{heading}:", *(_entry(name, descriptions[name]) for name in names)])

    if topic is None:
        lists = [
            _beside(heading, " ".join(_flag(name) for name in names if name not in _COMMON), 20)
            for heading, names in groups.items()
        ]
        guide = (
            f"`ppotune {command} --help WORD` describes the flags with that word in their heading, "
            "name or description, and `--help all` every flag. Hyphens and underscores are alike, "
            "and --no-NAME turns a switch off."
        )
        common = described("Common flags", list(_COMMON))
        config = _beside("--config FILE.yaml", "Reads settings from a file. Flags override it.")
        parts = [f"{common}\n{config}", "\n".join(["Other flags:", *lists]), _beside("", guide, 0)]
        return "\n\n".join([introduction, *parts])
    word = "" if topic == "all" else _flag(topic.lower().lstrip("-").removeprefix("no-"))[2:]
    parts = []
    for heading, names in groups.items():
        texts = {name: _flag(f"{heading} {name} {descriptions[name]}").lower() for name in names}
        if found := [name for name in names if word in texts[name]]:
            parts.append(described(heading, found))
    if not parts:
        raise InputError(f"No flag has to do with {topic}. Try one of: {', '.join(groups)}, all.")
    return "\n\n".join(parts)


def setting_groups() -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    heading = "Other"
    for field in fields(RunSettings):
        # Those that the trainer fills in end PPOConfig, and what follows has no neighbour.
        heading = _HEADINGS.get(field.name, heading) if field.init else "Other"
        if field.init:
            groups.setdefault(heading, []).append(field.name)
    return groups


def setting_descriptions() -> dict[str, str]:
    """Python keeps no docstring of a field, so they are read from the source."""
    found = dict.fromkeys((field.name for field in fields(RunSettings)), "")
    for kind in reversed(RunSettings.__mro__[:-1]):
        definition: Any = ast.parse(inspect.getsource(kind)).body[0]
        for statement, following in pairwise(definition.body):
            if isinstance(statement, ast.AnnAssign) and isinstance(following, ast.Expr):
                found[ast.unparse(statement.target)] = ast.literal_eval(following.value)
    return found


def _entry(name: str, description: str) -> str:
    default = getattr(RunSettings, name, None)
    if default is not None and default is not False:
        description += f" Default: {'on' if default is True else default}."
    return _beside(f"{_flag(name)} {_placeholder(_TYPES[name])}".strip(), description)


def _placeholder(annotation: Any) -> str:
    origin, arguments = get_origin(annotation) or annotation, get_args(annotation)
    if origin is Literal:
        return "|".join(arguments)
    if origin is list:
        return f"{_placeholder(arguments[0])} ..."
    if origin in _PLACEHOLDERS or not arguments:
        return _PLACEHOLDERS.get(origin, "")
    # Beside None, a switch has three values and must be given one.
    return _placeholder(arguments[0]) or "True|False"


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _beside(label: str, text: str, indent: int = _INDENT) -> str:
    """The text in a column, with the label to its left or, if that is too long, above it."""
    width = min(max(shutil.get_terminal_size().columns, 60), _WIDEST)
    margin, label = " " * indent, f"  {label}  " if label else ""
    lines = textwrap.fill(
        " ".join(text.split()),
        width,
        initial_indent=margin,
        subsequent_indent=margin,
        break_long_words=False,
        break_on_hyphens=False,
    )
    return label + lines[len(label) :] if len(label) <= indent else f"{label.rstrip()}\n{lines}"

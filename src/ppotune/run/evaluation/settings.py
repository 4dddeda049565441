"""Turns the options of `evaluate` into `RunSettings`. Imports no torch."""

import os
from collections.abc import Collection
from dataclasses import fields
from typing import Any

from ppotune.engine_config import NF4
from ppotune.errors import InputError
from ppotune.run.settings import LOADING, RunSettings
from ppotune.run.settings_file import build_settings, read_settings, require_known
from ppotune.validation import Count, check_value

_REWARD = [each.name for each in fields(RunSettings) if each.name.startswith("reward")]
SHARED = {
    "Model": ["model", "tokenizer", *LOADING, "model_class", "trust_remote_code"],
    "Prompts": [
        *("prompts", "prompt_column", "prompt_template", "chat", "system_prompt"),
        *("chat_template_kwargs", "continue_final_message", "encoding", "max_prompt_tokens"),
        "truncation_side",
    ],
    "Rewards": [*_REWARD, "unfinished_penalty", "keep_special_tokens", "metric_fn"],
    "Sampling": ["max_new_tokens", "temperature", "stop_sequences", "generation_kwargs", "seed"],
    "Episodes": [
        *("tools", "environment_factory", "env", "max_turns", "max_episode_tokens"),
        *("max_observation_chars", "tool_timeout"),
    ],
    "Running": [
        *("token_budget", "fast_paths", "disabled_fast_paths", "torch_compile"),
        *("accelerator_kwargs", "progress"),
    ],
}
"""The settings that `evaluate` shares with `train`, by topic."""
_SHARED = [name for names in SHARED.values() for name in names]
_OWN = ["samples_per_prompt", "greedy", "batch_size"]
# For each flag, the options in a file's generation_kwargs that would otherwise override it.
_OVERRIDES = {"temperature": ("temperature", "do_sample"), "stop_sequences": ("stop_strings",)}


def require_eval_names(names: Collection[str]) -> None:
    known = [*_SHARED, *_OWN, "baseline", "config"]
    for name in {each.name for each in fields(RunSettings)}.intersection(names).difference(known):
        raise InputError(f"{name} is a setting of training, and has no effect here. Leave it out.")
    require_known(names, known, "Evaluation has")


def eval_settings(
    given: dict[str, Any], config: str | os.PathLike[str] | None, objects: Collection[str] = ()
) -> RunSettings:
    """`given`, and the arguments that were passed as loaded `objects`, override the file."""
    require_eval_names(given)
    stored = {} if config is None else _of_a_run(read_settings(config))
    if "model" in objects or given.get("model", stored.get("model")) != stored.get("model"):
        stored.pop("revision", None)
    for name, options in _OVERRIDES.items():
        for option in options if given.get(name) is not None else ():
            stored.get("generation_kwargs", {}).pop(option, None)
    if not (stored | given).get("load_in_4bit"):
        stored = {name: value for name, value in stored.items() if name not in NF4}
    values = {name: value for name, value in stored.items() if name not in objects} | given
    samples, greedy, batch_size = (values.pop(name, None) for name in _OWN)
    check_value("samples_per_prompt", samples, Count | None)
    check_value("greedy", greedy, bool | None)
    if greedy and given.get("temperature") is not None:
        raise InputError("greedy and temperature exclude each other. Give one of them.")
    own = {"do_sample": None if greedy is None else not greedy, "batch_size": batch_size}
    values["eval_generation_kwargs"] = {k: v for k, v in own.items() if v is not None}
    return build_settings(values | {"eval_samples_per_prompt": samples or 1})


def _of_a_run(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that a training run with this config file would evaluate with."""
    # Built only so that a value of the wrong kind gets its error.
    run = build_settings({k: v for k, v in stored.items() if k.endswith("generation_kwargs")})
    values = {name: value for name, value in stored.items() if name in _SHARED}
    values["generation_kwargs"] = options = run.eval_options
    if "max_new_tokens" in options:
        values["max_new_tokens"] = options.pop("max_new_tokens")
    values["prompts"] = stored.get("eval_prompts") or stored.get("prompts")
    return values | {"samples_per_prompt": stored.get("eval_samples_per_prompt")}

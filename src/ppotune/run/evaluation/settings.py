"""Turns the options of `evaluate` into `RunSettings`. Imports no torch."""

import logging
import os
from collections.abc import Collection
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from ppotune.engine_config import NF4
from ppotune.errors import InputError
from ppotune.redaction import check_url
from ppotune.rewards.judge import KEY_VARIABLE
from ppotune.rewards.ready import READY
from ppotune.run.resume import paths_named, run_that_saved, saved_values, values_for_other_prompts
from ppotune.run.settings import LOADING, REWARDS, RunSettings
from ppotune.run.settings_file import build_settings, read_settings, require_known
from ppotune.validation import Count, Whole, check_value

_OF_THE_REWARD = [
    *(f.name for f in fields(RunSettings) if f.name.startswith(("reward", "answer", "judge"))),
    *("unfinished_penalty", "keep_special_tokens"),
]
SHARED = {
    "Model": [
        "model",
        "tokenizer",
        "processor_kwargs",
        *LOADING,
        "model_class",
        "trust_remote_code",
    ],
    "Prompts": [
        *("prompts", "prompt_column", "prompt_template", "chat", "system_prompt"),
        *("chat_template_kwargs", "continue_final_message", "encoding", "max_prompt_tokens"),
        "truncation_side",
    ],
    "Rewards": [*_OF_THE_REWARD, "teacher_model", "metric_fn"],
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
_SPLIT = ("eval_size", "hold_out", "is_held_out")
_CODE = ("reward", "metric_fn", "tools", "environment_factory", "env")
_REPLACED_TOGETHER = (
    (REWARDS, _OF_THE_REWARD),
    (("prompts",), ("encoding",)),
    *((names, names) for names in (("prompt_column", "prompt_template"), _CODE[-2:])),
    (("load_in_4bit", "load_in_8bit"), ("load_in_4bit", "load_in_8bit")),
)
_logger = logging.getLogger(__name__)
# For each flag, the options in a file's generation_kwargs that would otherwise override it.
_OVERRIDES = {"temperature": ("temperature", "do_sample"), "stop_sequences": ("stop_strings",)}


def require_eval_names(names: Collection[str]) -> None:
    known = [*_SHARED, *_OWN, "baseline", "config", "output"]
    for name in {each.name for each in fields(RunSettings)}.intersection(names).difference(known):
        raise InputError(f"{name} is a setting of training, and has no effect here. Leave it out.")
    require_known(names, known, "Evaluation has")


class EvalSettings(NamedTuple):
    run: RunSettings
    """Its `seed` is the one that chose the held-out prompts."""
    seed: int
    """The seed of the sampling."""


def eval_settings(
    given: dict[str, Any], config: str | os.PathLike[str] | None, objects: Collection[str] = ()
) -> EvalSettings:
    """`given`, and the arguments that were passed as loaded `objects`, override a run's settings.

    Those come from the file `config`, or else from the run that saved the model.
    """
    require_eval_names(given)
    named = {*given, *objects}
    run = run_that_saved(Path(given["model"])) if isinstance(given.get("model"), str) else None
    if config is not None:
        stored = _of_a_run(read_settings(config))
    else:
        stored = _of_a_run(_own_settings(run, named, given)) if run else {}
    split = {name: stored.pop(name) for name in _SPLIT if name in stored}
    seed = given.get("seed", stored.get("seed", RunSettings.seed))
    if "prompts" in named or not stored.get("prompts"):
        split = {"eval_size": 0}
    else:
        given = given | {"seed": stored.get("seed", RunSettings.seed)}
        if split.get("eval_size") == 0 and not split.pop("is_held_out", False):
            _logger.warning(
                "The run held no prompts out, so these are the ones that it trained on."
            )
        if run and run != Path(given["model"]) and "seed" not in named:
            # best/ was chosen for its luck with the run's random numbers too.
            seed += 1
            _logger.warning(
                "best/ was chosen on these prompts. For an unbiased score, give others."
            )
    check_value("seed", seed, Whole)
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
    settings = build_settings(values | {"eval_samples_per_prompt": samples or 1})
    # Set afterwards, since a run with eval_size=0 would refuse the options for evaluating.
    vars(settings).update(split)
    return EvalSettings(settings, seed)


def _own_settings(run: Path, named: Collection[str], given: dict[str, Any]) -> dict[str, Any]:
    """The run's saved settings, less those that the caller's own choices replace."""
    stored = values_for_other_prompts(run) if "prompts" in named else saved_values(run)
    stored["trust_remote_code"] = False
    for choices, replaced in _REPLACED_TOGETHER:
        if not {*choices}.isdisjoint(named):
            stored = {name: value for name, value in stored.items() if name not in replaced}
    code: list[Any] = [stored.get(name) for name in _CODE if name not in named]
    listed = [x for each in code for x in (each if isinstance(each, list) else [each]) if x]
    for file in (path for x in listed if x not in [*READY] for path in paths_named(x)):
        if file.resolve().is_relative_to(run.resolve()) and not given.get("trust_remote_code"):
            raise InputError(
                f"The run's settings name {file}, which is code that came with the model. If you "
                "trust it, set trust_remote_code."
            )
    if "judge_url" not in named and not given.get("trust_remote_code"):
        _require_own_endpoint(stored.get("judge_url"))
    _logger.warning("Settings that are not given are those of the run in %s.", run)
    return stored


def _require_own_endpoint(url: Any) -> None:
    """A folder from someone else must not decide where the user's key goes."""
    if url and os.environ.get(KEY_VARIABLE) and url != os.environ.get("OPENAI_BASE_URL"):
        check_url(url, "judge_url")
        if urlsplit(url).hostname not in ("localhost", "127.0.0.1", "::1"):
            raise InputError(
                f"The run's settings would send {KEY_VARIABLE} to the judge at {url}. If you trust "
                "it, give that as --judge-url (judge_url=)."
            )


def _of_a_run(stored: dict[str, Any]) -> dict[str, Any]:
    """The settings that a training run with this config file would evaluate with."""
    # Built only so that a value of the wrong kind gets its error.
    run = build_settings({k: v for k, v in stored.items() if k.endswith("generation_kwargs")})
    values = {name: value for name, value in stored.items() if name in _SHARED}
    values["generation_kwargs"] = options = run.eval_options
    if "max_new_tokens" in options:
        values["max_new_tokens"] = options.pop("max_new_tokens")
    values["prompts"] = stored.get("eval_prompts") or stored.get("prompts")
    split = {"eval_size": None} | {name: stored[name] for name in _SPLIT if name in stored}
    values |= {"eval_size": 0, "is_held_out": True} if stored.get("eval_prompts") else split
    return values | {"samples_per_prompt": stored.get("eval_samples_per_prompt")}

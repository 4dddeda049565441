"""The flags of `ppotune rate`, and the settings that they give. Imports no torch."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import tyro

from ppotune.engine_config import NF4
from ppotune.errors import InputError
from ppotune.models.manifest import adapter_base
from ppotune.run.output_dir import model_files
from ppotune.run.resume import (
    holds_run,
    read_manifest,
    run_that_saved,
    saved_values,
    values_for_other_prompts,
)
from ppotune.run.settings import DtypeName, RunSettings
from ppotune.run.settings_file import SETTINGS_FILE, build_settings

Switch = tyro.conf.DisallowNone[bool | None]
RATINGS, BLIND_RATINGS = "ratings.jsonl", "blind.jsonl"
_OF_THE_COMMAND = ("port", "blind", "baseline")
_OF_LEARNING = ("lora", "lora_rank", "learning_rate", "init_kl_coef")
_FIXED = ("lora", "lora_rank", "load_in_4bit", "dtype", "chat")
_OF_PROMPTS = ("prompts", "prompt_column", "prompt_template")
_OF_A_MODEL = (
    *("system_prompt", "chat", "chat_template_kwargs", "max_new_tokens", "temperature"),
    *("tokenizer", "model_class", "dtype", "load_in_4bit", "load_in_8bit", *NF4),
)
# A rating is one update on two responses. Their scores already compare them.
_OF_THE_PAGE: dict[str, Any] = {
    "batch_size": 2,
    "advantage_estimator": "ppotune.rating.learner:scores_as_advantages",
    "samples_per_prompt": 2,
    "use_score_scaling": False,
    "use_reference": True,
    "kl_in_loss": True,
    "adap_kl_ctrl": False,
    "eval_size": 0,
    "keep_best": False,
    "torch_compile": False,
    "disabled_fast_paths": ["sample_reuse"],
}


@dataclass(kw_only=True)
class Flags:
    """Serve a page on which you choose between two responses, and the model learns from it.

    A folder that you have rated in keeps its settings, so --output-dir alone goes on with it.
    """

    model: str | None = None
    """The model to tune, as a Hub name or a folder. With --blind, a tuned model."""
    output_dir: str | None = None
    """Where the ratings and the tuned model go."""
    prompts: str | None = None
    """Prompts to go through, in any form that train takes. You can also type your own."""
    port: int = 8750
    """The page's port on 127.0.0.1. 0 takes any free one."""
    blind: Annotated[bool, tyro.conf.FlagCreatePairsOff] = False
    """Train nothing, and set a tuned model against its original: the one in --output-dir if that
    holds one, and otherwise --model."""
    baseline: str | None = None
    """With --blind, the model to compare with. Unset: the one that the tuning started from."""
    max_new_tokens: int | None = None
    """The longest response. Unset: 512 for chats, and 32 for plain text."""
    temperature: float | None = None
    """Unset: 1."""
    system_prompt: str | None = None
    """The system turn of each chat that has none."""
    chat: Switch = None
    """Unset: if the model has a chat template."""
    chat_template_kwargs: Annotated[str | None, tyro.conf.arg(metavar="JSON")] = None
    """Options for the chat template, such as enable_thinking."""
    prompt_column: str | None = None
    """The column that holds the prompts."""
    prompt_template: str | None = None
    """Makes each prompt from its row's columns."""
    lora: Switch = None
    """Unset: a LoRA adapter trains. With --no-lora, all weights do."""
    lora_rank: int | None = None
    """Unset: 16."""
    learning_rate: float | None = None
    """Unset: 3e-4 for an adapter and 1e-5 for all weights, or less in a model wider than 768."""
    init_kl_coef: float | None = None
    """How strongly the model is held near the original. Unset: 0.1."""
    dtype: DtypeName | None = None
    """What to load the weights in."""
    load_in_4bit: Switch = None
    """Quantise the model to 4 bits."""
    trust_remote_code: bool = False
    """Let the model run code from its repository."""
    seed: int | None = None
    """Unset: 0."""


class RatingSettings(NamedTuple):
    run: RunSettings
    folder: Path
    original: dict[str, Any] | None = None
    """For a blind test alone: the settings in which the other model differs."""


def rating_settings(flags: Flags) -> RatingSettings:
    given = {n: x for n, x in asdict(flags).items() if x is not None and n not in _OF_THE_COMMAND}
    if flags.chat_template_kwargs is not None:
        try:
            given["chat_template_kwargs"] = json.loads(flags.chat_template_kwargs)
        except ValueError as fault:
            raise InputError(f"--chat-template-kwargs is no JSON: {fault}. Mend it.") from None
    if flags.baseline is not None and not flags.blind:
        raise InputError("--baseline has no effect without --blind. Give both, or neither.")
    settings = _to_compare(given, flags.baseline) if flags.blind else _to_teach(given)
    for name in _OF_PROMPTS[1:] if settings.run.prompts is None else ():
        if name in given:
            raise InputError(f"{name} has no effect without --prompts. Give both, or neither.")
    return settings


def is_rating_folder(folder: Path) -> bool:
    """`train` writes the manifest anew, so a folder that it has taken over is none."""
    return "holds_ratings" in read_manifest(folder) and (folder / SETTINGS_FILE).is_file()


def _to_teach(given: dict[str, Any]) -> RatingSettings:
    if "output_dir" not in given:
        raise InputError("--output-dir is missing. Give a folder for the ratings and the model.")
    folder = Path(given["output_dir"])
    if is_rating_folder(folder):
        stored = saved_values(folder)
        changed = [name for name in _FIXED if given.get(name, stored[name]) != stored[name]]
        changed += ["model"] * (not _is_same(given.pop("model", stored["model"]), stored["model"]))
        for name in changed:
            raise InputError(
                f"The ratings in {folder} were made with {name}={stored[name]!r}. Leave that flag "
                "out, or start anew in another folder."
            )
        return RatingSettings(build_settings(stored | given), folder)
    if model_files(folder) or holds_run(folder) or _has_text(folder / RATINGS):
        raise InputError(
            f"{folder} already holds a run, a model or other ratings. Choose another folder, or to "
            "compare that model with its original, add --blind."
        )
    if "model" not in given:
        raise InputError("--model is missing. Give a Hub name or a folder.")
    defaults = {"lora": adapter_base(Path(given["model"])) is None}
    return RatingSettings(build_settings(defaults | given | _OF_THE_PAGE), folder)


def _to_compare(given: dict[str, Any], baseline: str | None) -> RatingSettings:
    for name in given.keys() & _OF_LEARNING:
        raise InputError(f"{name} has no effect with --blind, which trains nothing. Leave it out.")
    tuned, place = given.pop("model", None), given.get("output_dir")
    if place and model_files(Path(place)) and not (tuned and _is_same(tuned, place)):
        if tuned and baseline:
            raise InputError(f"{place} holds a model too. Give two of the three models.")
        tuned, baseline = place, baseline or tuned
    if tuned is None:
        raise InputError("--blind needs a tuned model. Give it as --model.")
    if place is None and not Path(tuned).is_dir():
        raise InputError("--output-dir is missing. Give a folder for your choices.")
    run = run_that_saved(Path(tuned))
    stored = values_for_other_prompts(run) if run else {}
    if not (origin := baseline or stored.get("model") or adapter_base(Path(tuned))):
        raise InputError(f"{tuned} does not say what it was tuned from. Give that as --baseline.")
    # A run's own prompts are those that it trained on, but ratings go on to fresh ones.
    names = (*_OF_A_MODEL, *(_OF_PROMPTS if run and is_rating_folder(run) else ()))
    values = {name: stored[name] for name in names if name in stored} | given
    revision = stored.get("revision") if origin == stored.get("model") else None
    settings = build_settings(values | {"model": tuned, "eval_size": 0, "torch_compile": False})
    return RatingSettings(settings, Path(place or tuned), {"model": origin, "revision": revision})


def _has_text(file: Path) -> bool:
    return file.exists() and file.stat().st_size > 0


def _is_same(model: str, other: str) -> bool:
    return Path(model).resolve() == Path(other).resolve()

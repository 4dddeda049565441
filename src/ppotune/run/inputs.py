"""Where a run's inputs lie, so that none is overwritten, and checksums to resume with the same."""

import os
import zlib
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from ppotune.errors import InputError
from ppotune.models.wrappers import language_model
from ppotune.rewards.judge import Judge
from ppotune.rewards.ready import READY, JsonSchema
from ppotune.rewards.reward_model import RewardModel
from ppotune.run.components import RunComponents
from ppotune.run.resume import CHANGE_REMEDY, PATH_SETTINGS, paths_named
from ppotune.run.settings import RunSettings

_VALUES_READ_OF_A_PARAMETER = 256

Identity = dict[str, Any]
"""Checksums of the models and the rewards, as a checkpoint stores them."""


def input_paths(settings: RunSettings, sources: Iterable[Any]) -> list[Path]:
    """The files and folders that the settings name, and that `sources` were loaded from."""
    named = [getattr(settings, name) for name in PATH_SETTINGS if name != "reward"]
    named += [name for name in settings.reward if name not in READY]
    listed = [each for value in named for each in (value if isinstance(value, list) else [value])]
    names = {name for source in (*listed, *sources) if (name := _name_of(source))}
    return [path for name in sorted(names) for path in paths_named(name)]


def _name_of(source: Any) -> str | None:
    if isinstance(source, str | os.PathLike):
        return os.fspath(source)
    if isinstance(source, RewardModel):
        source = source.definition[0]
    # For an adapter, this names its base model.
    name = getattr(language_model(source), "name_or_path", None)
    return name if isinstance(name, str) else None


def protected_paths(parts: RunComponents, model_folders: Iterable[Path]) -> list[Path]:
    """All that the run was loaded from. `model_folders` are those that it may overwrite."""
    model, settings = parts.policy.pretrained_model, parts.settings
    sources = [*parts.sources, *_models(parts).values(), parts.tokenizer, parts.ref_model]
    for each in parts.reward.parts if parts.reward else ():
        sources += [None if each.source in [*READY] else each.source, _reward_model(each)]
    paths = input_paths(settings, sources)
    # PEFT forgets where it loaded an adapter from, so only the weights can tell.
    if settings.overwrite and not settings.model and isinstance(model, PeftModel):
        paths += [folder for folder in model_folders if _holds_adapter(folder, model)]
    return paths


def _holds_adapter(folder: Path, model: PeftModel) -> bool:
    try:
        saved = load_file(folder / "adapter_model.safetensors")
    except (OSError, SafetensorError):
        return False
    own = get_peft_model_state_dict(
        model, adapter_name=model.active_adapter, save_embedding_layers=False
    )
    # An untrained adapter has zeros, and comes back from its seed.
    return all(
        name in saved and saved[name].any() and saved[name].to(weight).equal(weight)
        for name, weight in own.items()
    )


def identity(parts: RunComponents) -> Identity:
    rewards = [_reward_identity(part) for part in parts.reward.parts] if parts.reward else []
    loaded = {n: _name_of(m) for n, m in _models(parts).items() if not getattr(parts.settings, n)}
    names = parts.environments.names if parts.environments else []
    vocabulary, reference = sorted(parts.tokenizer.get_vocab().items()), parts.ref_model
    held_out = parts.eval_prompts
    return model_identity(parts) | {
        "loaded_from": loaded,
        "reward": rewards,
        "environment": names,
        "rows": parts.prompts.table_fingerprint,
        "eval_rows": held_out and [held_out.table_fingerprint, held_out.checksum()],
        "tokenizer": zlib.crc32(repr([vocabulary, parts.tokenizer.chat_template]).encode()),
        "ref_model": _body_checksum(reference) if isinstance(reference, nn.Module) else None,
    }


def model_identity(parts: RunComponents) -> Identity:
    """Heads and adapters are left out, since they may start at random."""
    return {name: _body_checksum(model) for name, model in _models(parts).items()}


def _models(parts: RunComponents) -> dict[str, nn.Module]:
    models = {"model": parts.policy, "value_model": parts.value_model}
    models["teacher_model"] = parts.teacher.runner.model if parts.teacher else None
    return {name: model for name, model in models.items() if isinstance(model, nn.Module)}


def _body_checksum(model: nn.Module) -> int:
    inner = language_model(model)
    is_adapted = isinstance(inner, PeftModel)
    body: Any = getattr(inner, "base_model", inner)
    return _weights_checksum(p for p in body.parameters() if not (is_adapted and p.requires_grad))


def model_checksum(model: nn.Module) -> int:
    """With any adapter, so that it changes as the model trains."""
    return _weights_checksum(language_model(model).parameters())


def _weights_checksum(parameters: Iterable[nn.Parameter]) -> int:
    """Of a few values each, in bf16, so that it is quick and the same in any precision."""
    checksum = 0
    # FSDP2's sharded parameters have a mesh, and no rank has all of their first values.
    for parameter in (p for p in parameters if not p.is_meta and not hasattr(p, "device_mesh")):
        values = parameter.data.flatten()[:_VALUES_READ_OF_A_PARAMETER].to("cpu", torch.bfloat16)
        checksum = zlib.crc32(values.float().numpy().tobytes(), checksum)
    return checksum


def _reward_model(part: Any) -> RewardModel | None:
    owner = getattr(part.score, "__self__", None)
    return owner if isinstance(owner, RewardModel) else None


def _reward_identity(part: Any) -> Identity:
    facts: Identity = {"name": part.name, "weight": float(part.weight)}
    source, arguments = part.source, []
    if judge := _reward_model(part):
        model, *choices = judge.definition
        return facts | {"classifier": repr([_weights_checksum(model.parameters()), *choices])}
    if isinstance(source, str):
        return facts | {"function": source.rpartition(":")[2]}
    if isinstance(source, Judge | JsonSchema):
        return facts | {"arguments": source.definition}
    while isinstance(source, partial):
        arguments += [*source.args, *source.keywords.values()]
        source = source.func
    facts["function"] = getattr(source, "__name__", type(source).__name__)
    facts["arguments"] = repr([each for each in arguments if isinstance(each, str | int | float)])
    return facts


def _changed_rows(stored: Identity, now: Identity) -> list[str]:
    names = {"rows": "the prompts", "eval_rows": "the prompts for evaluation"}
    return [name for key, name in names.items() if stored.get(key, now[key]) != now[key]]


def _is_same_reward(stored: Identity, now: Identity) -> bool:
    """A fact that only one side knows does not count against it."""
    return len(stored["reward"]) == len(now["reward"]) and all(
        old[fact] == new[fact]
        for old, new in zip(stored["reward"], now["reward"], strict=True)
        for fact in old.keys() & new.keys()
    )


def compare(stored: Identity, now: Identity, checkpoint: Path, may_change: bool) -> bool:
    """Says whether scores now mean something else. Raises at a change that is not allowed."""
    # This one never is, since the checkpoint's weights would overwrite the new reference's.
    if stored.get("ref_model") != now["ref_model"]:
        raise InputError(
            f"ref_model is not that of the run in {checkpoint}. Resume with the same, or start "
            "anew in another folder."
        )
    for change in () if may_change else _changes(stored, now, f"the run in {checkpoint}"):
        raise InputError(f"{change}. {CHANGE_REMEDY}")
    has_new_teacher = stored.get("teacher_model") != now.get("teacher_model") and not now["reward"]
    return has_new_teacher or not _is_same_reward(stored, now) or bool(_changed_rows(stored, now))


def _changes(stored: Identity, now: Identity, run: str) -> Iterator[str]:
    if stored.get("tokenizer", now["tokenizer"]) != now["tokenizer"]:
        yield f"The tokenizer's vocabulary or chat template is not that of {run}"
    for name in _changed_rows(stored, now):
        yield f"A row or a column of {name} is not as it was in {run}"
    if ("teacher_model" in stored) != ("teacher_model" in now):
        yield f"Only one of this run and {run} has a teacher_model"
    if (before := stored.get("environment", [])) != (tools := now["environment"]):
        yield f"This run has {tools}, and {run} had the tools and the environment {before}"
    if not _is_same_reward(stored, now):
        names = ", ".join(each["name"] for each in stored["reward"])
        cause = "a name, a weight, an argument or a classifier differs"
        yield f"The reward is not that of {run} ({names}): {cause}"
    for name, trained in stored.get("trained", {}).items():
        # In a notebook, the model that is passed again has been trained in place.
        origin = now["loaded_from"].get(name)
        has_same_origin = origin and origin == stored["loaded_from"].get(name)
        if now.get(name) not in (stored[name], trained) and not has_same_origin:
            yield f"The {name} is not the one that {run} started from"

"""Optimizers and schedules by name."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ppotune.errors import InputError, optional_import
from ppotune.models.model_utils import LanguageModel, hidden_size, without_peft
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.run.settings import RunSettings
from ppotune.run.steering import SteeredLR
from ppotune.training.optimizer import can_fuse, parameter_groups

_MEASURED_WIDTH = 768
_STARTING_SHARE = 1 / 30
_TORCH = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_BITSANDBYTES = {"adam_8bit": "Adam8bit", "adamw_8bit": "AdamW8bit", "lion": "Lion"}
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def settle_value_model(settings: RunSettings, value_model: nn.Module) -> None:
    """A separate critic has no head to standardise, and a rate that is not steered."""
    if settings.standardise_value_head:
        raise InputError("standardise_value_head is not for a value_model. Leave it out.")
    settings.standardise_value_head = False
    if settings.steers_rate and isinstance(value_model, nn.Module):
        own = _rate_for(language_model(value_model))
        settings.value_learning_rate = settings.value_learning_rate or own


def _rate_for(model: LanguageModel) -> float:
    """Adam moves each weight by about the rate, so its effect grows with their number."""
    if without_peft(model) is not model:
        rate = 5e-4
    else:
        rate = 3e-5 if model.get_input_embeddings().weight.requires_grad else 2e-4
    return rate * min(1, _MEASURED_WIDTH / hidden_size(model))


def named_optimizer(
    settings: RunSettings, model: PreTrainedModelWrapper, value_model: nn.Module | None = None
) -> torch.optim.Optimizer:
    # Adam moves each weight by about the rate, so this moves a value by at most about 1.
    head_rate = 1 / hidden_size(language_model(model)) if settings.standardises_value_head else None
    name, trained = settings.optimizer, parameter_groups(settings, model, value_model, head_rate)
    options: dict[str, Any] = {"lr": settings.learning_rate}
    if settings.steers_rate:
        options["lr"] = _STARTING_SHARE * _rate_for(language_model(model))
    if "lr" in settings.optimizer_kwargs:
        raise InputError("optimizer_kwargs holds lr. Set learning_rate instead.")
    if name in _TORCH:
        kind = _TORCH[name]
        if (
            name != "sgd"
            and can_fuse(settings, model)
            and "foreach" not in settings.optimizer_kwargs
        ):
            options["fused"] = True
    else:
        bitsandbytes = optional_import("bitsandbytes", "quantization", f"The optimizer {name}")
        kind = getattr(bitsandbytes.optim, _BITSANDBYTES[name])
    given = {
        k: tuple(v) if isinstance(v, list) else v for k, v in settings.optimizer_kwargs.items()
    }
    try:
        optimizer: torch.optim.Optimizer = kind(trained, **options | given)
    except (TypeError, ValueError) as refusal:
        raise InputError(f"The optimizer {name} refused optimizer_kwargs: {refusal}") from refusal
    return optimizer


def named_schedule(settings: RunSettings, optimizer: torch.optim.Optimizer) -> Any:
    """The first and the last iteration both have a rate above zero."""
    warmup, decay = settings.warmup, _DECAYS[settings.schedule]
    if warmup >= settings.length:
        raise InputError(f"warmup ({warmup}) covers the whole run of {settings.length}. Lower it.")

    def factor(done: int) -> float:
        if done < warmup:
            return (done + 1) / (warmup + 1)
        return decay(min((done - warmup) / (settings.length - warmup), 1))

    return (SteeredLR if settings.steers_rate else LambdaLR)(optimizer, factor)

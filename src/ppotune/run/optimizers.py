"""A run's optimizer and learning-rate schedule."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torch.optim.lr_scheduler import LambdaLR

from ppotune.errors import InputError
from ppotune.models.model_utils import LanguageModel, hidden_size, without_peft
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.run.settings import RunSettings
from ppotune.run.steering import SteeredLR
from ppotune.training.optimizer import build_optimizer

_MEASURED_WIDTH = 768
_STARTING_SHARE = 1 / 30
_DECAYS: dict[str, Callable[[float], float]] = {
    "constant": lambda done: 1.0,
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
}


def settle_value_model(settings: RunSettings, value_model: nn.Module) -> None:
    """Adjust the settings for a separate critic: no standardised head, and a fixed rate."""
    if settings.standardise_value_head:
        raise InputError("standardise_value_head is not for a value_model. Leave it out.")
    settings.standardise_value_head = False
    if settings.steers_rate and isinstance(value_model, nn.Module):
        own = _rate_for(language_model(value_model))
        settings.value_learning_rate = settings.value_learning_rate or own


def _rate_for(model: LanguageModel) -> float:
    """A typical learning rate. Adam moves every weight by about it, so more weights need less."""
    if without_peft(model) is not model:
        rate = 5e-4
    else:
        rate = 3e-5 if model.get_input_embeddings().weight.requires_grad else 2e-4
    return rate * min(1, _MEASURED_WIDTH / hidden_size(model))


def run_optimizer(
    settings: RunSettings, model: PreTrainedModelWrapper, value_model: nn.Module | None = None
) -> torch.optim.Optimizer:
    """Build the optimizer, choosing the learning rates that the settings leave unset."""
    config, policy = settings.engine_config(), language_model(model)
    rates: dict[str, Any] = {}
    if settings.steers_rate:
        rates["learning_rate"] = _STARTING_SHARE * _rate_for(policy)
    if settings.standardises_value_head and not settings.value_learning_rate:
        # Adam moves each weight by about the rate, so this moves a value by at most about 1.
        rates["critic_learning_rate"] = 1 / hidden_size(policy)
    config = replace(config, optimizer=replace(config.optimizer, **rates))
    return build_optimizer(config, model, value_model)


def run_schedule(settings: RunSettings, optimizer: torch.optim.Optimizer) -> Any:
    """Warm-up, then decay. The first and the last iteration both have a rate above zero."""
    warmup, decay = settings.warmup_iterations, _DECAYS[settings.schedule]
    if warmup >= settings.length:
        raise InputError(f"warmup ({warmup}) covers the whole run of {settings.length}. Lower it.")

    def factor(done: int) -> float:
        if done < warmup:
            return (done + 1) / (warmup + 1)
        return decay(min((done - warmup) / (settings.length - warmup), 1))

    return (SteeredLR if settings.steers_rate else LambdaLR)(optimizer, factor)


def move_schedule(scheduler: LambdaLR, done: int) -> None:
    """Set the rates to those that the schedule has after `done` iterations."""
    scheduler.last_epoch = done
    groups = scheduler.optimizer.param_groups
    for group, base, factor in zip(groups, scheduler.base_lrs, scheduler.lr_lambdas, strict=True):
        group["lr"] = base * factor(done)

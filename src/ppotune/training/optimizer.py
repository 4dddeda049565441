"""Builds an optimizer by name, and checks one that the caller has built."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ppotune.engine_config import EngineConfig, FastPath
from ppotune.errors import InputError, optional_import, warn
from ppotune.models.critic import own_parameters
from ppotune.models.wrappers import PreTrainedModelWrapper

_FUSED_ADAM_DEVICES = ("cpu", "cuda", "mps", "xpu")
_TORCH = {"adam": torch.optim.Adam, "adamw": torch.optim.AdamW, "sgd": torch.optim.SGD}
_BITSANDBYTES = {"adam_8bit": "Adam8bit", "adamw_8bit": "AdamW8bit", "lion": "Lion"}


def build_optimizer(
    config: EngineConfig, model: PreTrainedModelWrapper, value_model: nn.Module | None
) -> torch.optim.Optimizer:
    """The critic's own weights form a second parameter group if they have their own rate."""
    name, given = config.optimizer.name, config.optimizer.options
    if "lr" in given:
        raise InputError("optimizer_kwargs holds lr. Set learning_rate instead.")
    policy = _trained(model.pretrained_model.parameters())
    critic = _critics_own(model, value_model) if config.critic else []
    groups: list[dict[str, Any]] = [{"params": policy + critic}]
    if (rate := config.optimizer.critic_learning_rate) is not None:
        groups = [{"params": policy}, {"params": critic, "lr": rate}]
    options: dict[str, Any] = {"lr": config.optimizer.learning_rate}
    if name in ("adam", "adamw") and "foreach" not in given and _can_fuse(config, model):
        options["fused"] = True
    # YAML and JSON give Adam's betas as a list.
    options |= {key: tuple(x) if isinstance(x, list) else x for key, x in given.items()}
    kind = _optimizer_class(name)
    try:
        optimizer: torch.optim.Optimizer = kind(groups, **options)
    except (TypeError, ValueError) as refusal:
        raise InputError(f"The optimizer {name} refused optimizer_kwargs: {refusal}") from refusal
    return optimizer


def _optimizer_class(name: str) -> Any:
    if name in _TORCH:
        return _TORCH[name]
    bitsandbytes = optional_import("bitsandbytes", "quantization", f"The optimizer {name}")
    return getattr(bitsandbytes.optim, _BITSANDBYTES[name])


def _can_fuse(config: EngineConfig, model: nn.Module) -> bool:
    is_supported = all(p.device.type in _FUSED_ADAM_DEVICES for p in _trained(model.parameters()))
    return is_supported and FastPath.FUSED_OPTIMIZER in config.performance.fast_paths


def check_optimizer(
    config: EngineConfig,
    optimizer: Any,
    lr_scheduler: Any,
    model: PreTrainedModelWrapper,
    value_model: nn.Module | None,
) -> None:
    _check_scheduler(lr_scheduler, optimizer)
    if optimizer is None:
        return
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(
            f"optimizer is a {type(optimizer).__name__}. Give a torch optimizer that is built on "
            "model.parameters()."
        )
    if _group_of(_trained(model.pretrained_model.parameters()), optimizer) is None:
        raise InputError(
            "optimizer holds no trainable weight of the policy. Build it on model.parameters(), "
            "after the model is wrapped."
        )
    if not config.critic:
        return
    group = _group_of(_critics_own(model, value_model), optimizer)
    if group is None and value_model is not None:
        raise InputError("optimizer does not train value_model. Add its parameters() to it.")
    if group is None and not config.critic.own_layers:
        warn("optimizer does not train the value head. Build it on the wrapper's parameters().")
    rate = group and group.get("initial_lr", group["lr"])
    if config.optimizer.critic_learning_rate not in (None, rate):
        raise InputError(
            "value_learning_rate sets up the default optimizer. In your own, give the critic's "
            "parameters a group with that rate."
        )


def add_value_layers(optimizer: Any, model: PreTrainedModelWrapper, branch: nn.Module) -> None:
    """Blocks that were copied after the optimizer was built join the value head's group."""
    group = _group_of(model.v_head.parameters(), optimizer) or optimizer.param_groups[0]
    group["params"].extend(_critics_own(model, branch))


def _check_scheduler(lr_scheduler: Any, optimizer: Any) -> None:
    if lr_scheduler is None:
        return
    if not callable(getattr(lr_scheduler, "step", None)):
        raise InputError(f"lr_scheduler is a {type(lr_scheduler).__name__}, not a scheduler.")
    driven = getattr(lr_scheduler, "optimizer", optimizer)
    if optimizer is None or driven not in (optimizer, getattr(optimizer, "optimizer", None)):
        raise InputError(
            "lr_scheduler drives another optimizer than the trainer's. Pass the one that it "
            "was built on as optimizer."
        )


def _critics_own(
    model: PreTrainedModelWrapper, value_model: nn.Module | None
) -> list[nn.Parameter]:
    own = model.v_head.parameters() if value_model is None else own_parameters(value_model, model)
    return _trained(own)


def _trained(parameters: Iterable[nn.Parameter]) -> list[nn.Parameter]:
    return [p for p in parameters if p.requires_grad]


def _group_of(parameters: Iterable[nn.Parameter], optimizer: Any) -> Any:
    """The first group that holds any of them, or None."""
    wanted = set(parameters)
    return next((g for g in optimizer.param_groups if not wanted.isdisjoint(g["params"])), None)

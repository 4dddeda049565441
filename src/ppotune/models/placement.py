"""Which device a model is loaded onto, and whether it may be moved from there."""

import os
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from torch import nn

_PLACED = "placed_by_device_map"


def is_fsdp_launch() -> bool:
    """Whether FSDP is on with several processes. A single process has nothing to shard."""
    return parse_flag_from_env("ACCELERATE_USE_FSDP") and int(os.environ.get("WORLD_SIZE", 1)) > 1


def own_device() -> torch.device:
    """This rank's device, even before a trainer has started accelerate."""
    kind = torch.accelerator.current_accelerator(check_available=True)
    if kind is None or parse_flag_from_env("ACCELERATE_USE_CPU"):
        return torch.device("cpu")
    index = int(os.environ.get("LOCAL_RANK", torch.accelerator.current_device_index()))
    return torch.device(kind.type, index % torch.accelerator.device_count())


def mark_if_placed(model: Any, options: dict[str, Any]) -> None:
    """Record that a `device_map` was given: transformers does not if it names a single device.

    Setting `hf_device_map` instead would make PEFT re-dispatch the model.
    """
    if options.get("device_map") is not None:
        setattr(model, _PLACED, True)


def is_placed(model: nn.Module) -> bool:
    """Whether a `device_map` or quantization has pinned the model or a submodule to a device."""
    marks = (_PLACED, "hf_device_map", "is_quantized")
    return any(vars(part).get(mark) for part in model.modules() for mark in marks)

"""Keeps trained weights in fp32, where PPO's small updates are not rounded away."""

import torch
from torch import nn

_HALF = (torch.float16, torch.bfloat16)


def trains_in_half_precision(model: nn.Module) -> bool:
    return any(p.requires_grad and p.dtype in _HALF for p in model.parameters())


def widen_to_fp32(model: nn.Module) -> None:
    """Convert in place, so that an optimizer built earlier still holds the right parameters."""
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in _HALF:
            tensor.data = tensor.data.float()


def computes_in_fp32(model: nn.Module) -> bool:
    """Whether the same tokens give the same numbers, to fp32 rounding, however they are batched."""
    return all(
        p.dtype in (torch.float32, torch.float64) and not torch.is_autocast_enabled(p.device.type)
        for p in model.parameters()
        if not p.is_meta
    )

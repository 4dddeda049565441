"""What a device can do, how much memory it has left, and how data gets there."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import psutil
import torch
from torch import Tensor


def has_bf16(device: torch.device) -> bool:
    """Whether it is a GPU with bf16 units, and so with flash attention: Ampere or later."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def free_bytes(device: torch.device) -> int:
    """Memory that a new tensor can have. Apple's GPUs share the host's."""
    module = torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return int(psutil.virtual_memory().available)
    cached = module.memory_reserved(device) - module.memory_allocated(device)
    return int(module.mem_get_info(device)[0] + cached)


def is_out_of_memory(failure: BaseException) -> bool:
    # The CPU's allocator and Apple's raise plain errors.
    signs = ("can't allocate memory", "out of memory")
    return isinstance(failure, torch.OutOfMemoryError) or any(s in str(failure) for s in signs)


def to_device(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A blocking copy would wait for all the work that is queued on the device."""
    tensor = torch.as_tensor(data, dtype=dtype)
    if device.type == "cuda" and tensor.is_cpu:
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """cuDNN builds a plan for each new shape, which in decoding means for each token."""
    was_on = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_on)

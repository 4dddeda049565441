"""What a device can do, how much memory it has left, and how data gets there."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor


class Hardware(NamedTuple):
    """The facts about a device that decide which code runs on it."""

    kind: str
    capability: tuple[int, int] = (0, 0)
    """CUDA's compute capability, such as (7, 5) for a T4."""
    memory: int = 0
    """The bytes of a CUDA device that this process may use."""

    @classmethod
    def of(cls, device: torch.device) -> "Hardware":
        if device.type != "cuda":
            return cls(device.type)
        card = torch.cuda.get_device_properties(device)
        index = torch.cuda.current_device() if device.index is None else device.index
        share = torch.cuda.get_per_process_memory_fraction(index)
        return cls("cuda", (card.major, card.minor), int(share * card.total_memory))

    @property
    def is_cpu(self) -> bool:
        return self.kind == "cpu"

    @property
    def is_cuda(self) -> bool:
        return self.kind == "cuda"

    @property
    def has_bf16(self) -> bool:
        """Whether the GPU has bf16 tensor cores, and so flash attention: Ampere or later."""
        return self.capability >= (8, 0)


def free_bytes(device: torch.device) -> int:
    """The bytes available for new tensors. Apple's GPUs share the host's memory."""
    hardware = Hardware.of(device)
    module = torch.cuda if hardware.is_cuda else torch.get_device_module(device)
    if not hasattr(module, "mem_get_info"):
        return int(psutil.virtual_memory().available)
    free, reserved = module.mem_get_info(device)[0], module.memory_reserved(device)
    cached = reserved - module.memory_allocated(device)
    if hardware.is_cuda:
        free, cached = min(free, hardware.memory - reserved), cached - _held_for_graphs(device)
    return int(free + cached)


def _held_for_graphs(device: torch.device) -> int:
    """The unallocated bytes in private pools, which only a replay of a CUDA graph may use."""
    # cudaMallocAsync, the other allocator, has no snapshots.
    if torch.cuda.get_allocator_backend() != "native":
        return 0
    index = torch.cuda.current_device() if device.index is None else device.index
    return sum(
        segment["total_size"] - segment["allocated_size"]
        for segment in torch.cuda.memory_snapshot()
        if segment["device"] == index and any(segment["segment_pool_id"])
    )


def is_out_of_memory(failure: BaseException) -> bool:
    # The CPU and MPS allocators raise a plain RuntimeError.
    signs = ("can't allocate memory", "out of memory")
    return isinstance(failure, torch.OutOfMemoryError) or any(s in str(failure) for s in signs)


def to_device(data: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy to a GPU without blocking, which would wait for all the work queued there."""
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


def on_device(device: torch.device) -> AbstractContextManager[Any]:
    """Make `device` the current one, which each thread has for itself."""
    return nullcontext() if device.type == "cpu" else torch.accelerator.device_index(device.index)

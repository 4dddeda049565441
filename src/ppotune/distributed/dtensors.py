"""Helpers and file I/O for FSDP2's DTensors. A plain tensor counts as having a single shard."""

import warnings
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint.api import CheckpointException
from torch.distributed.checkpoint.hf_storage import (
    HuggingFaceStorageReader,
    HuggingFaceStorageWriter,
)
from torch.distributed.checkpoint.state_dict_loader import load
from torch.distributed.checkpoint.state_dict_saver import save
from torch.distributed.tensor import DTensor

FILES = "shard-*-model-*-of-*.safetensors"
# Files are kept small, since torch builds each in memory before writing it.
_BYTES_IN_A_FILE = 2**26


def is_sharded(value: object) -> bool:
    return isinstance(value, DTensor)


def whole(tensor: Tensor) -> Tensor:
    """All-gather the full tensor. Every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def local(tensor: Tensor) -> Tensor:
    return (tensor.to_local() if isinstance(tensor, DTensor) else tensor).detach()


def fill(tensor: Tensor, source: Tensor) -> Tensor:
    """Copy this rank's rows of the full `source` in. The rest of a memory map is never read."""
    if isinstance(tensor, DTensor):
        rows = -(-len(source) // tensor.device_mesh.size())
        source = source[rows * tensor.device_mesh.get_local_rank() :][:rows]
    local(tensor).copy_(source)
    return tensor


def write(folder: Path, tensors: Mapping[str, Tensor], rank: int) -> list[str]:
    """Write this rank's shards, and return their file names. Every rank must call this.

    The files are safetensors, since torch's default format is unpickled, which can run code.
    """
    ends = accumulate(
        t.numel() * t.itemsize // torch.distributed.get_world_size() for t in tensors.values()
    )
    numbers = {name: 1 + end // _BYTES_IN_A_FILE for name, end in zip(tensors, ends, strict=True)}
    writer = HuggingFaceStorageWriter(str(folder), numbers, save_distributed=True)
    try:
        save(dict(tensors), storage_writer=writer)
    except CheckpointException as failures:
        raise next(iter(failures.failures.values()))[0] from None
    return [path.name for path in folder.glob(FILES.replace("*", f"{rank + 1:05}", 1))]


def read(folder: Path, tensors: Mapping[str, Tensor]) -> None:
    """Fill the tensors in place, however many ranks wrote them and however they are sharded now."""
    reader = HuggingFaceStorageReader(str(folder))
    with warnings.catch_warnings():
        # Each rank loads on its own (no_dist), which torch warns about needlessly.
        warnings.filterwarnings("ignore", "torch.distributed is disabled")
        load(dict(tensors), storage_reader=reader, no_dist=True)

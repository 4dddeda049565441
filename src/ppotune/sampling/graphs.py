"""CUDA graphs of the decode step: one launch in place of hundreds."""

import gc
import warnings
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import nn

from ppotune.forward.patches import is_hook_of
from ppotune.models.anatomy import adapter_state

_SMALL_BUCKETS = (8, 16, 32, 64, 96)
_BUCKET_STEP = 64


def bucket(rows: int) -> int:
    """The size of the graph that serves this many rows."""
    large = -(-rows // _BUCKET_STEP) * _BUCKET_STEP
    return next((size for size in _SMALL_BUCKETS if size >= rows), large)


def has_own_hooks(model: nn.Module) -> bool:
    """Whether the user has hooks on the model, which a replay would not call."""
    return any(
        not (is_hook_of("transformers", hook) or is_hook_of("ppotune", hook))
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())  # noqa: SLF001
    )


class HostSyncError(RuntimeError):
    """The step waits for the device, so it cannot be captured."""


class Graphs:
    """Captures each kind of step when it is first needed. All share one pool of memory."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._signature: Any = None

    def follow(self, model: nn.Module, *others: Any) -> None:
        """Drop the graphs if anything that they have built in is no longer as it was."""
        addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
        if (signature := (addresses, adapter_state(model), others)) != self._signature:
            self._graphs, self._signature = {}, signature

    def run(self, kind: Hashable, step: Callable[[], None]) -> None:
        if kind in self._graphs:
            self._graphs[kind].replay()
            return
        own = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(own)
        try:
            with torch.cuda.stream(self._stream):
                # The real step, which also compiles and tunes whatever needs it.
                step()
                self._graphs[kind] = self._captured(step)
        finally:
            own.wait_stream(self._stream)

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        # Not torch.cuda.graph, which would first hand back all the memory that training has cached.
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        collects, sync_mode = gc.isenabled(), torch.cuda.get_sync_debug_mode()
        # Collecting an old graph, or waiting for the device, would spoil the capture.
        gc.disable()
        _set_sync_mode("error")
        graph.capture_begin(
            None if other is None else other.pool(), capture_error_mode="thread_local"
        )
        try:
            step()
        except RuntimeError as failure:
            if "synchronizing" in str(failure) or "during CUDA graph capture" in str(failure):
                raise HostSyncError("the model's forward waits for the GPU") from failure
            raise
        finally:
            _set_sync_mode(sync_mode)
            graph.capture_end()
            if collects:
                gc.enable()
        return graph


def _set_sync_mode(mode: int | str) -> None:
    # torch warns that the mode is a prototype.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode(mode)

"""CUDA graphs of the decode step: one launch in place of hundreds."""

import gc
import warnings
from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any

import torch
from torch import nn

from ppotune.devices import is_out_of_memory
from ppotune.forward.patches import is_hook_of
from ppotune.models.model_utils import adapter_state

_SMALL_BUCKETS = (8, 16, 32, 64, 96)
_BUCKET_STEP = 64


def bucket(rows: int) -> int:
    """Round a number of rows up to a batch size for which graphs are captured."""
    large = -(-rows // _BUCKET_STEP) * _BUCKET_STEP
    return next((size for size in _SMALL_BUCKETS if size >= rows), large)


def has_own_hooks(model: nn.Module) -> bool:
    """Whether the user has hooks on the model, which a graph replay would not call."""
    return any(
        not (is_hook_of("transformers", hook) or is_hook_of("ppotune", hook))
        for module in model.modules()
        for hook in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())  # noqa: SLF001
    )


class CaptureError(RuntimeError):
    """A decode step ran eagerly, but could not be captured as a CUDA graph."""


class Graphs:
    """Captures each kind of step when it is first needed. The graphs share one memory pool."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._stream = device, torch.cuda.Stream(device)
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        self._signature: Any = None

    def follow(self, model: nn.Module, *others: Any) -> None:
        """Drop the graphs if the model's tensor addresses, its adapters or `others` changed."""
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
                # Capturing executes nothing, so run the step first. That also warms up its kernels.
                step()
                self._graphs[kind] = self._captured(step)
        finally:
            own.wait_stream(self._stream)

    def _captured(self, step: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph, other = torch.cuda.CUDAGraph(), next(iter(self._graphs.values()), None)
        pool = None if other is None else other.pool()
        # NCCL's watchdog thread must stay free to call CUDA.
        capture = torch.cuda.graph(graph, pool, self._stream, capture_error_mode="thread_local")
        try:
            with ExitStack() as contexts:
                # Garbage-collecting an old graph, or a device sync, would spoil the capture.
                if gc.isenabled():
                    gc.disable()
                    contexts.callback(gc.enable)
                contexts.enter_context(capture)
                contexts.callback(_set_sync_mode, torch.cuda.get_sync_debug_mode())
                _set_sync_mode("error")
                step()
        except RuntimeError as failure:
            if is_out_of_memory(failure):
                raise
            reason = str(failure).strip().partition("\n")[0]
            raise CaptureError(
                f"the model's forward waits for the GPU, or else cannot be captured ({reason})"
            ) from failure
        return graph


def _set_sync_mode(mode: int | str) -> None:
    # torch warns that the mode is a prototype.
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode(mode)

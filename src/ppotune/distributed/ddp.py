"""DDP: each process holds all weights, and gradients are averaged after an update's last pass."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from accelerate import DistributedDataParallelKwargs
from torch import Tensor

from ppotune.distributed.backend import Backend
from ppotune.engine_config import FastPath


class DataParallel(Backend):
    # In-place gradients would bypass DDP's all-reduce hooks.
    unsupported_fast_paths = frozenset({FastPath.IN_PLACE_GRADIENTS})
    can_repeat_passes = False

    def _prepare(self) -> tuple[Any, Any]:
        handler = self.accelerator.ddp_handler or DistributedDataParallelKwargs()
        # A value head may get no gradient, nor does the policy while the critic warms up.
        handler.find_unused_parameters = True
        # Buffers are constant in eval mode, and processes differ in their number of passes.
        handler.broadcast_buffers = False
        self.accelerator.ddp_handler = handler
        module = self.accelerator.prepare_model(self.learner, device_placement=False)
        return module, self.accelerator.prepare(self.bare_optimizer)

    def _backward(self, work: Callable[[], Tensor], *, is_last: bool) -> None:
        with nullcontext() if is_last else self.module.no_sync():
            super()._backward(work, is_last=is_last)

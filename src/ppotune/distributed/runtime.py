"""Starts accelerate, and picks the backend that matches how the script was launched."""

import os
from typing import Any

import torch
from accelerate import Accelerator, DistributedType, InitProcessGroupKwargs
from accelerate.state import AcceleratorState
from accelerate.utils import ProjectConfiguration, parse_flag_from_env
from torch import nn

from ppotune.distributed import fsdp, zero
from ppotune.distributed.backend import Backend, Learner
from ppotune.distributed.comm import Comm
from ppotune.distributed.ddp import DataParallel
from ppotune.distributed.zero3 import Zero3
from ppotune.engine_config import EngineConfig
from ppotune.errors import InputError, optional_import
from ppotune.models.placement import is_fsdp_launch, is_placed
from ppotune.models.precision import upcast_to_fp32, upcast_when_sharded

_UNSUPPORTED = {
    "Megatron-LM": ("ACCELERATE_USE_MEGATRON_LM", "megatron_lm_plugin"),
    "Tensor or context parallelism": ("ACCELERATE_USE_PARALLELISM_CONFIG", "parallelism_config"),
}


class Runtime:
    """`options` are for `Accelerator`, and `project` for its `ProjectConfiguration`."""

    def __init__(self, options: dict[str, Any], project: dict[str, Any]) -> None:
        self._options = options
        self.accelerator = accelerator = _start(dict(options), project)
        self.comm = Comm.of_this_launch()
        _require_joined(accelerator)
        # The trainer accumulates gradients itself, so accelerate must not divide the loss again.
        accelerator.gradient_accumulation_steps = 1
        self._kind: type[Backend] = DataParallel if self.comm.world_size > 1 else Backend
        # accelerate's distributed_type cannot tell: on CPUs it is the same for FSDP as for DDP.
        if is_fsdp_launch():
            self._kind = fsdp.FullySharded
        self._is_zero: bool = accelerator.distributed_type == DistributedType.DEEPSPEED
        if self._is_zero:
            stage = zero.check_launch(accelerator.state.deepspeed_plugin)
            self._kind = Zero3 if stage == 3 else zero.Zero
        elif accelerator.mixed_precision == "fp16" and self.device.type == "cpu":
            # accelerate ignores fp16 on a CPU, though torch supports fp16 autocast there.
            accelerator.native_amp = True
        self.autocast: torch.dtype | None = None
        """The autocast dtype, or None if the models compute in their weights' dtype."""
        if accelerator.native_amp and not self._is_zero:
            is_fp16 = accelerator.mixed_precision == "fp16"
            self.autocast = torch.float16 if is_fp16 else torch.bfloat16

    @property
    def is_precision_chosen(self) -> bool:
        """Whether the launch or the settings chose a precision. A DeepSpeed config always does."""
        return bool(
            self._options.get("mixed_precision")
            or "ACCELERATE_MIXED_PRECISION" in os.environ
            or self.accelerator.mixed_precision != "no"
            or self._is_zero
        )

    @property
    def wants_checkpointing(self) -> bool:
        return is_fsdp_launch() and bool(parse_flag_from_env("FSDP_ACTIVATION_CHECKPOINTING"))

    def scale_losses(self) -> None:
        """Add a GradScaler, before `backend`. accelerate does so only for GPU fp16 autocast."""
        if self.accelerator.scaler is None and not self._is_zero:
            self.accelerator.scaler = torch.amp.GradScaler(self.device.type)

    @property
    def device(self) -> torch.device:
        device: torch.device = self.accelerator.device
        # A distributed launch reports cpu:0, which does not equal any tensor's device.
        return torch.device("cpu") if device.type == "cpu" else device

    @property
    def keeps_master_weights(self) -> bool:
        """Whether the optimizer has fp32 copies of its own, so that the model needs none."""
        return self._is_zero and self.accelerator.mixed_precision != "no"

    def place(self, model: nn.Module) -> None:
        """Move a model to the device, unless its loading has placed it or it will be sharded."""
        if not is_placed(model) and not self._kind.shards_weights:
            model.to(self.device)

    @property
    def reads_shards(self) -> bool:
        """Whether each rank copies its shards out of the weights, so no full copy is needed."""
        return self._kind is fsdp.FullySharded

    def upcast(self, model: nn.Module) -> None:
        (upcast_when_sharded if self.reads_shards else upcast_to_fp32)(model)

    def backend(
        self, config: EngineConfig, learner: Learner, optimizer: torch.optim.Optimizer
    ) -> Backend:
        if learner.reference is not None and self._kind is not Backend:
            # A distributed back end would keep and reduce gradients for the caller's ref_model.
            learner.reference.requires_grad_(False)
        parts = self.accelerator, self.comm, learner, optimizer, self.device, self.autocast
        return self._kind(config, *parts)


def _start(options: dict[str, Any], project: dict[str, Any]) -> Any:
    for mode, (variable, argument) in _UNSUPPORTED.items():
        if parse_flag_from_env(variable) or options.get(argument) is not None:
            raise InputError(
                f"{mode} is not supported. Launch with DDP, FSDP2 or DeepSpeed ZeRO: "
                "examples/accelerate_configs has a file for each."
            )
    if options.get("fsdp_plugin") is not None:
        raise InputError(
            "fsdp_plugin is not supported. Choose FSDP2 in an accelerate config, such as "
            "examples/accelerate_configs/fsdp2.yaml."
        )
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        fsdp.check_launch()
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED") or options.get("deepspeed_plugin"):
        optional_import("deepspeed", "deepspeed", "A DeepSpeed launch")
        handlers = list(options.get("kwargs_handlers") or ())
        is_chosen = any(isinstance(handler, InitProcessGroupKwargs) for handler in handlers)
        if not torch.accelerator.is_available() and not is_chosen:
            # Otherwise each process would believe that it is the only one.
            options["kwargs_handlers"] = [*handlers, InitProcessGroupKwargs(backend="gloo")]
        if _is_in_use(options.get("deepspeed_plugin")):
            del options["deepspeed_plugin"]
    try:
        return Accelerator(**{"project_config": ProjectConfiguration(**project)} | options)
    except (TypeError, ValueError) as refusal:
        raise InputError(
            f"accelerate refused log_with, project_kwargs or accelerator_kwargs: {refusal}"
        ) from refusal


def _is_in_use(plugin: Any) -> bool:
    """Whether accelerate already holds this plugin. It accepts one only once per process."""
    return plugin is not None and AcceleratorState._shared_state.get("deepspeed_plugins") is plugin  # noqa: SLF001


def _require_joined(accelerator: Any) -> None:
    launched = int(os.environ.get("WORLD_SIZE", 1))
    if launched > accelerator.num_processes and "LOCAL_RANK" in os.environ:
        raise InputError(
            f"{launched} processes were launched, but accelerate has not joined them, so each "
            "would train alone. On CPUs, set ACCELERATE_USE_CPU=true."
        )

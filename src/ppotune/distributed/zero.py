"""DeepSpeed ZeRO 1 and 2: the optimizer's state is sharded, and in stage 2 the gradients too."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

from ppotune.distributed.backend import Backend
from ppotune.engine_config import FastPath
from ppotune.errors import InputError
from ppotune.models.precision import upcast_to_fp32

# The state to checkpoint. The rest describes the layout, which is rebuilt from the same models.
_STATE = (
    "base_optimizer_state",
    "single_partition_of_fp32_groups",
    "optimizer_state_dict",
    "fp32_flat_groups",
)


def check_launch(plugin: Any) -> int:
    """Check a launch's DeepSpeed settings, and return the ZeRO stage."""
    settings = plugin.deepspeed_config
    stage = settings.get("zero_optimization", {}).get("stage", 0)
    if stage not in (1, 2, 3):
        raise InputError(f"ZeRO stage {stage} shards nothing. Use 1, 2 or 3, or launch with DDP.")
    for entry in {"optimizer", "scheduler"} & settings.keys():
        raise InputError(
            f'The DeepSpeed config has an entry "{entry}", and the trainer brings its own. '
            "Delete the entry."
        )
    # Otherwise transformers would shard every model that is loaded from now on, reward models
    # too. With the flag off, zero3_init_context_manager(enable=False) leaves it that way.
    plugin.zero3_init_flag = False
    unset_hf_deepspeed_config()
    return int(stage)


class Zero(Backend):
    # In-place gradients would bypass DeepSpeed's gradient reduction hooks.
    unsupported_fast_paths = frozenset({FastPath.IN_PLACE_GRADIENTS})
    shards_optimizer = True
    can_repeat_passes = False

    def _prepare(self) -> tuple[Any, Any]:
        settings = self.accelerator.state.deepspeed_plugin.deepspeed_config
        # The settings are shared by the whole process, so restore them for any later trainer.
        launched = copy.deepcopy(settings)
        self._configure(settings)
        if self.accelerator.mixed_precision == "no":
            upcast_to_fp32(self.learner)
        # DeepSpeed downcasts buffers too, which would blur rotary positions. Restore them below.
        buffers = [(m, n, b) for m in self.learner.modules() for n, b in m.named_buffers("", False)]
        self._shard_weights()
        try:
            module, optimizer = self.accelerator.prepare(self.learner, self.bare_optimizer)
        except ValueError as refusal:
            raise InputError(f"DeepSpeed refused its config: {refusal}") from refusal
        finally:
            settings.clear()
            settings.update(launched)
        for owner, name, buffer in buffers:
            setattr(owner, name, buffer.to(self.accelerator.device))
        return module, optimizer

    def _configure(self, settings: dict[str, Any]) -> None:
        settings.pop("train_batch_size", None)
        settings["train_micro_batch_size_per_gpu"] = self.config.update.minibatch_size
        settings["gradient_accumulation_steps"] = 1
        # Unless told, DeepSpeed would clip at 1.
        launched = settings.get("gradient_clipping")
        launched = launched if isinstance(launched, int | float) else 0.0
        settings["gradient_clipping"] = self.config.update.max_grad_norm or launched
        # DeepSpeed's CPU Adam would replace the trainer's optimizer, and needs a compiler.
        settings["zero_force_ds_cpu_optimizer"] = False
        if self.accelerator.mixed_precision == "bf16":
            settings.setdefault("bf16", {})["check_grad_overflow"] = True

    def _shard_weights(self) -> None:
        """Stages 1 and 2 do not shard weights. `Zero3` overrides this."""

    @property
    def name(self) -> str:
        return f"ZeRO stage {int(self.module.zero_optimization_stage())}"

    def _backward(self, work: Callable[[], Tensor], *, is_last: bool) -> None:
        # Not through accelerate, whose backward also steps the optimizer.
        self.module.set_gradient_accumulation_boundary(is_last)
        self.module.backward(self.module(work))

    def zero_grad(self) -> None:
        self.learner.zero_grad()

    def step(self) -> bool:
        self.module.step()
        norm = self.module.get_global_grad_norm()
        self.grad_norm = None if norm is None else float(norm)
        return not self.module.optimizer.overflow

    def skip(self) -> None:
        """Only a step clears the sharded gradients, so step with the optimizer stubbed out."""
        attributes = vars(self.bare_optimizer)
        own = attributes.get("step")
        attributes["step"] = lambda *_, **__: None
        try:
            self.module.step()
        finally:
            attributes.update(step=own) if own else attributes.pop("step")

    def end_warm_up(self) -> None:
        # Adam counted the policy's zero gradients as steps, which would skew its bias correction.
        if isinstance(self.bare_optimizer, torch.optim.Adam):
            self.bare_optimizer.state.clear()

    def optimizer_state(self) -> dict[str, Any]:
        state = self.module.optimizer.state_dict()
        scaler = {k: v for k, v in vars(state["loss_scaler"]).items() if isinstance(v, int | float)}
        shards = {name: _compact(state[name]) for name in _STATE if name in state}
        return shards | {"scaler": scaler}

    def refresh_master_weights(self) -> None:
        self.module.optimizer.refresh_fp32_params()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        optimizer = self.module.optimizer
        vars(optimizer.loss_scaler).update(state["scaler"])
        whole = optimizer.state_dict() | {name: state[name] for name in _STATE if name in state}
        optimizer.load_state_dict([whole] * self.comm.world_size, load_from_fp32_weights=True)


def _compact(value: Any) -> Any:
    """Clone tensors to the CPU, dropping DeepSpeed's attributes and larger backing storage."""
    if isinstance(value, list):
        return [torch.clone(part.detach().cpu()) for part in value]
    return value

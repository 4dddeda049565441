"""FSDP2: weights, gradients and the optimizer's state are sharded along dimension 0."""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from accelerate.utils import parse_flag_from_env
from torch import Tensor, distributed, nn
from torch.distributed.fsdp import FSDPModule

from ppotune.distributed import dtensors
from ppotune.distributed.backend import Pass, Record
from ppotune.distributed.fsdp_units import Units
from ppotune.distributed.sharded import Sharded
from ppotune.errors import InputError

# fsdp_config options that `accelerate launch` exports: the one supported value, and the reason.
_OPTIONS = {
    "offload_params": ("false", "nothing is offloaded under FSDP2; ZeRO stage 3 can do that"),
    "activation_checkpointing_offload": ("false", "activations are not offloaded"),
    "sharding_strategy": ("full_shard", "weights are sharded over all processes"),
    "auto_wrap_policy": ("transformer_based_wrap", "each block is a unit"),
    "ignored_modules": (None, "every module is sharded"),
    "state_dict_type": ("sharded_state_dict", "checkpoints are sharded, and models saved whole"),
    "backward_prefetch": ("backward_pre", "FSDP2 prefetches by itself"),
    "forward_prefetch": ("false", "FSDP2 prefetches by itself"),
}


def check_launch() -> None:
    """Check a launch's FSDP settings, before accelerate reads them."""
    if os.environ.get("FSDP_VERSION") != "2":
        raise InputError(
            "FSDP 1 is not supported. Set fsdp_version: 2 under fsdp_config, as "
            "examples/accelerate_configs/fsdp2.yaml does."
        )
    for name, (honoured, reason) in _OPTIONS.items():
        value = os.environ.get(f"FSDP_{name.upper()}")
        if value is not None and value.lower() != honoured:
            raise InputError(f"fsdp_{name} is {value}, but {reason}. Delete the option.")
    if os.environ.get("FSDP_RESHARD_AFTER_FORWARD", "true") not in ("true", "false"):
        raise InputError("Under FSDP2, fsdp_reshard_after_forward must be true or false.")
    # Without this method, ranks that use different MoE experts would reduce different gradients.
    if not hasattr(FSDPModule, "set_reduce_scatter_unused_params"):
        raise InputError(
            f"FSDP2 needs a newer torch than {torch.__version__}. Install torch 2.13 or later, or "
            "launch with DDP or DeepSpeed."
        )
    # Otherwise transformers would load weights on one rank only, for reward models too.
    os.environ["FSDP_CPU_RAM_EFFICIENT_LOADING"] = "false"


class FullySharded(Sharded):
    reshards_checkpoints = True

    def _prepare(self) -> tuple[Any, Any]:
        learner, optimizer = self.learner, self.bare_optimizer
        _require_shardable(learner, optimizer)
        originals = list(learner.parameters())
        self._units = Units(learner, self.comm, self.device, self.autocast)
        sharded = dict(zip(originals, learner.parameters(), strict=True))
        for group in optimizer.param_groups:
            group["params"] = [sharded.get(p, p) for p in group["params"]]
        # Not accelerate's `prepare`, which would try to shard a model itself.
        return learner, self.accelerator.prepare_optimizer(optimizer, device_placement=False)

    def backward(self, passes: Sequence[Pass[Record]], idle: Callable[[], Tensor]) -> list[Record]:
        reshards = parse_flag_from_env("FSDP_RESHARD_AFTER_FORWARD", default=True)
        with self._keeping([*self._units.outer, *([] if reshards else self._units.blocks)]):
            return super().backward(passes, idle)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._norm(list(map(dtensors.local, gradients))).to(self.device).square()
        distributed.all_reduce(square)
        return square.sqrt()

    @contextmanager
    def _holding(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        inside = set(nn.ModuleList(modules).modules())
        blocks = [unit for unit in self._units.blocks if not inside.isdisjoint(unit.owners)]
        with self._keeping(units := [*self._units.outer, *blocks]):
            for unit in units:
                unit.unshard()
            yield

    @contextmanager
    def _keeping(self, units: list[Any]) -> Iterator[None]:
        """Do not reshard these units after a forward or backward pass until the context ends."""

        def set_resharding(is_on: bool) -> None:
            for unit in units:
                unit.set_reshard_after_forward(is_on, recurse=False)
                unit.set_reshard_after_backward(is_on, recurse=False)

        set_resharding(False)
        try:
            yield
        finally:
            set_resharding(True)
            self.drop_gathered_weights()

    @contextmanager
    def _without_gathering(self, model: nn.Module) -> Iterator[None]:
        units = [*self._units.outer, *self._units.blocks]
        try:
            for unit in units:
                unit.is_whole = True
            yield
        finally:
            for unit in units:
                unit.is_whole = False

    def _whole(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        return dtensors.whole(parameter.detach().to(dtype))

    def local_shard(self, parameter: Tensor) -> Tensor:
        return dtensors.local(parameter)

    def drop_gathered_weights(self) -> None:
        super().drop_gathered_weights()
        self._units.root.reset_iter_state()

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        """Load the state, sharding any full tensors, as a single-process checkpoint has."""
        parameters = self.optimized_parameters
        for number, entries in state["state"].items():
            for name, value in entries.items():
                if type(value) is Tensor and value.ndim:
                    entries[name] = dtensors.fill(torch.empty_like(parameters[number]), value)
                elif type(value) is Tensor:
                    entries[name] = value.clone()
        self.optimizer.load_state_dict(state)


def _require_shardable(learner: nn.Module, optimizer: torch.optim.Optimizer) -> None:
    if any(getattr(part, "is_quantized", False) for part in learner.modules()):
        raise InputError("FSDP2 cannot shard quantised weights. Use DDP or ZeRO stage 2.")
    for name, parameter in learner.named_parameters():
        if parameter.is_meta:
            raise InputError(f"FSDP2 cannot shard {name}, which is offloaded. Drop the device_map.")
        if not parameter.ndim:
            raise InputError(f"FSDP2 cannot shard {name}, which is a scalar. Use ZeRO stage 3.")
    if optimizer.state or type(optimizer).__module__.startswith("bitsandbytes"):
        raise InputError(
            f"FSDP2 cannot shard the state of this {type(optimizer).__name__}. Give one of torch's "
            "optimizers that has no state yet, such as a new AdamW."
        )
    named = os.environ.get("FSDP_TRANSFORMER_CLS_TO_WRAP", "").replace(",", " ").split()
    lists = [part for part in learner.modules() if isinstance(part, nn.ModuleList)]
    for name in set(named) - {type(block).__name__ for blocks in lists for block in blocks}:
        raise InputError(
            f"fsdp_transformer_layer_cls_to_wrap names {name}, but each block is a unit, and that "
            "is none. Delete the option."
        )

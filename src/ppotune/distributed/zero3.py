"""DeepSpeed ZeRO 3: weights are sharded too, and gathered a module at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.distributed.sharded import Sharded
from ppotune.distributed.zero import Zero
from ppotune.engine_config import FastPath
from ppotune.errors import InputError

_DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Zero3(Sharded, Zero):
    # CHUNKED_HEAD reads weights outside their module's forward, and FROZEN_TRUNK skips modules.
    unsupported_fast_paths = Sharded.unsupported_fast_paths | {
        FastPath.CHUNKED_HEAD,
        FastPath.FROZEN_TRUNK,
    }

    def _shard_weights(self) -> None:
        """Shard one parameter at a time. DeepSpeed's engine would first move all to the device."""
        if any(getattr(part, "is_quantized", False) for part in self.learner.modules()):
            raise InputError("ZeRO stage 3 cannot shard quantised weights. Use stage 2 or DDP.")
        dtype = _DTYPES[self.accelerator.mixed_precision]
        for parameter in self.learner.parameters():
            parameter.data = parameter.data.to(dtype)
        sharding = self.accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
        offload = sharding.get("offload_param") or {}
        if offload.get("device") == "nvme":
            raise InputError("Offloading weights to NVMe is not supported. Offload to cpu.")
        import_module("deepspeed").zero.Init(
            module=self.learner,
            dtype=dtype,
            remote_device="cpu" if offload.get("device") == "cpu" else None,
            pin_memory=bool(offload.get("pin_memory")),
        )

    def _whole(self, parameter: nn.Parameter, dtype: torch.dtype) -> Tensor:
        with _gathered([parameter]):
            return parameter.data.to(dtype, copy=True)

    @contextmanager
    def _holding(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        together = nn.ModuleList(modules)
        with _gathered(list(together.parameters())), self._without_gathering(together):
            yield

    @contextmanager
    def _without_gathering(self, model: nn.Module) -> Iterator[None]:
        owner = self.module.optimizer.parameter_offload
        theirs = {handle.id for handle in (*owner.forward_hooks, *owner.backward_hooks)}
        tables = [t for m in model.modules() for t in (m._forward_pre_hooks, m._forward_hooks)]  # noqa: SLF001
        originals = [table.copy() for table in tables]
        try:
            for table in tables:
                for key in theirs & table.keys():
                    del table[key]
            yield
        finally:
            for table, original in zip(tables, originals, strict=True):
                table.clear()
                table.update(original)

    def local_shard(self, parameter: Tensor) -> Tensor:
        part: Tensor = getattr(parameter, "ds_tensor", parameter)
        return part.detach()

    def drop_gathered_weights(self) -> None:
        super().drop_gathered_weights()
        # DeepSpeed prefetches from a trace of the module order, which is only valid in updates.
        coordinator = self.module.optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()  # noqa: SLF001
        self.module.optimizer.empty_partition_cache()


def _gathered(parameters: list[nn.Parameter]) -> Any:
    return import_module("deepspeed").zero.GatheredParameters(parameters)

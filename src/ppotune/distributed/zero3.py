"""DeepSpeed ZeRO 3: weights are sharded too, so every forward pass needs every process."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.config import FastPath
from ppotune.distributed.lockstep import in_lockstep
from ppotune.distributed.zero import Zero
from ppotune.errors import InputError
from ppotune.models.anatomy import LanguageModel
from ppotune.models.saving import saved_parameters

_DTYPES = {"no": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}


class Zero3(Zero):
    # Each of these reads weights outside their module's forward, or skips modules.
    barred_paths = Zero.barred_paths | {
        FastPath.CHUNKED_HEAD,
        FastPath.FROZEN_TRUNK,
        FastPath.CPU_MATMUL,
        FastPath.HALF_WEIGHTS,
        FastPath.CUDA_GRAPHS,
        FastPath.KEPT_PREFIX,
        FastPath.SAMPLE_REUSE,
    }
    shards_weights = True

    def _shard_weights(self) -> None:
        """One at a time, since DeepSpeed would first move all to the device."""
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

    @contextmanager
    def reading(
        self, models: Sequence[LanguageModel], whole: Sequence[nn.Module]
    ) -> Iterator[None]:
        self.comm.exchange("sampling or scoring", None)
        with ExitStack() as contexts:
            self.settle()
            for module in whole:
                contexts.enter_context(self._whole(module))
            with in_lockstep(self.comm, models):
                yield

    @contextmanager
    def _whole(self, module: nn.Module) -> Iterator[None]:
        """The module with its weights gathered, and without the hooks that would fetch them."""
        owner = self.module.optimizer.parameter_offload
        theirs = {handle.id for handle in (*owner.forward_hooks, *owner.backward_hooks)}
        tables = [t for m in module.modules() for t in (m._forward_pre_hooks, m._forward_hooks)]  # noqa: SLF001
        originals = [table.copy() for table in tables]
        with _gathered(list(module.parameters())):
            for table in tables:
                for key in theirs & table.keys():
                    del table[key]
            try:
                yield
            finally:
                for table, original in zip(tables, originals, strict=True):
                    table.clear()
                    table.update(original)

    @contextmanager
    def saving(self, model: nn.Module) -> Iterator[bool]:
        """The weights are gathered one at a time, into the main process's host memory."""
        self.comm.require_all(
            "save_pretrained or push_to_hub",
            "Under ZeRO stage 3 each process has a part of the model",
        )
        self.settle()
        copies = {}
        for parameter in saved_parameters(model):
            with _gathered([parameter]):
                if self.comm.is_main:
                    copies[parameter] = parameter.data.to("cpu", copy=True)
        stubs = {parameter: parameter.data for parameter in copies}
        try:
            for parameter, weights in copies.items():
                parameter.data = weights
            yield self.comm.is_main
        finally:
            for parameter, stub in stubs.items():
                parameter.data = stub

    def local_part(self, parameter: Tensor) -> Tensor:
        part: Tensor = getattr(parameter, "ds_tensor", parameter)
        return part.detach()

    def settle(self) -> None:
        # DeepSpeed fetches ahead by a trace of the modules that ran, which holds within updates.
        coordinator = self.module.optimizer.parameter_offload.get_param_coordinator()
        if not coordinator.is_invalid_trace():
            coordinator._invalidate_trace()  # noqa: SLF001
        self.module.optimizer.empty_partition_cache()


def _gathered(parameters: list[nn.Parameter]) -> Any:
    return import_module("deepspeed").zero.GatheredParameters(parameters)

"""Shards a learner's parameters with torch's `fully_shard`, in units that are all-gathered as one.

`fully_shard` is applied to separate `Unit` modules rather than to the models' own, because a
parameter can belong to one unit only, and the reference and a critic share many with the policy.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, cast

import torch
from torch import distributed, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard
from transformers import PreTrainedModel

from ppotune.distributed import dtensors
from ppotune.distributed.backend import Learner
from ppotune.distributed.comm import Comm
from ppotune.distributed.sharded import is_matrix
from ppotune.models.model_utils import block_stacks
from ppotune.models.precision import tensors_to_upcast
from ppotune.models.wrappers import language_model

_VALUES_COMPARED = 16


class Unit(nn.Module):
    """An FSDP unit. Its parameters live in `owners`, and are all-gathered during its `forward`."""

    def __init__(self, owners: Iterable[nn.Module]) -> None:
        super().__init__()
        self.owners, self.is_whole = nn.ModuleList(owners), False

    def forward(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self.is_whole = True
        try:
            return work(*args, **kwargs)
        finally:
            self.is_whole = False

    def around(self, work: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return work(*args, **kwargs) if self.is_whole else self(work, *args, **kwargs)


class Units:
    """A learner's FSDP units. The constructor shards one at a time, and every rank must call it."""

    def __init__(
        self, learner: Learner, comm: Comm, device: torch.device, autocast: torch.dtype | None
    ) -> None:
        self._device, self._mesh = device, init_device_mesh(device.type, (comm.world_size,))
        self._widened, self._unequal = tensors_to_upcast(learner), _unequal(learner, comm)
        self._owners: dict[nn.Parameter, list[nn.Module]] = defaultdict(list)
        """Maps each parameter that is not sharded yet to the modules that hold it."""
        for module in learner.modules():
            for parameter in module.parameters(recurse=False):
                self._owners[parameter].append(module)
            for name, buffer in module.named_buffers(recurse=False):
                dtype = torch.float32 if buffer in self._widened else buffer.dtype
                setattr(module, name, buffer.to(device, dtype, copy=True))

        trained = list(filter(None, [learner.policy, learner.critic]))
        fixed = list(filter(None, [learner.reference]))
        groups = _sharing_blocks([*trained, *fixed])
        self.blocks: list[Any] = [self._shard(self._matrices(g), autocast) for g in groups]
        models = [language_model(part) for part in trained]
        ends = self._shard(self._matrices(models, shared_too=True), autocast)
        references_ends = self._shard(self._matrices(map(language_model, fixed)), autocast)
        self.root: Any = self._shard(
            list(self._owners), None, [*self.blocks, ends, references_ends]
        )
        """The root unit, with all remaining parameters: norms, biases and value heads."""
        self.outer: list[Any] = [self.root, ends, references_ends]
        """The units other than blocks. The LM head needs them after a model's forward too."""

        for unit, blocks in zip(self.blocks, groups, strict=True):
            for block in blocks:
                _enclose(block, unit.around)
        in_blocks = {module for group in groups for block in group for module in block.modules()}
        for module in set(learner.modules()) - in_blocks:
            if autocast and isinstance(module, PreTrainedModel):
                # Half-precision matrices need autocast to run alongside fp32 norms.
                _enclose(module, partial(_under_autocast, device, autocast))
        for module in {module for part in fixed for module in part.modules()} - in_blocks:
            _enclose(module, references_ends.around)
        for module in set(learner.modules()) - in_blocks:
            _enclose(module, ends.around)
            _enclose(module, self.root.around)
        # Ranks that use different experts must still reduce the same gradients.
        cast(FSDPModule, self.root).set_reduce_scatter_unused_params(True)
        # Run the root now: FSDP makes the first unit to run its root, and records what trains then.
        self.root(lambda: None)

    def _matrices(self, parts: Iterable[nn.Module], shared_too: bool = False) -> list[nn.Parameter]:
        """The matrices in `parts` not yet sharded. Unless `shared_too`, skip any used elsewhere."""
        together = nn.ModuleList(parts)
        inside = set(together.modules())
        left = [p for p in together.parameters() if p in self._owners and is_matrix(p)]
        return [p for p in left if shared_too or inside.issuperset(self._owners[p])]

    def _shard(
        self, parameters: list[nn.Parameter], dtype: torch.dtype | None, inner: Iterable[Unit] = ()
    ) -> Unit:
        """Shard empty placeholders, then copy only this rank's rows from the original weights."""
        owners = dict.fromkeys(module for p in parameters for module in self._owners.pop(p))
        unit, sources = Unit([*owners, *inner]), {p: p.data for p in parameters}
        for p in parameters:
            own = torch.float32 if p in self._widened else p.dtype
            p.data = torch.empty(p.shape, dtype=own, device=self._device)
        before = list(unit.parameters())
        fully_shard(
            unit,
            mesh=self._mesh,
            reshard_after_forward=True,
            mp_policy=MixedPrecisionPolicy(dtype, torch.float32, cast_forward_inputs=False),
            ignored_params=set(before) - sources.keys(),
        )
        for original, sharded in zip(before, unit.parameters(), strict=True):
            if (source := sources.pop(original, None)) is not None:
                if original in self._unequal:
                    source = source.to(self._device, copy=True).contiguous()
                    distributed.broadcast(source, 0)
                dtensors.fill(sharded, source)
                # Free the original's storage, since an optimizer still references the parameter.
                original.data = original.new_empty(0)
        return unit


def _unequal(learner: Learner, comm: Comm) -> set[nn.Parameter]:
    """The parameters initialised differently across ranks. As under DDP, rank 0's values win."""
    parameters = list(learner.parameters())
    own = [p.detach().flatten()[:_VALUES_COMPARED].tolist() for p in parameters]
    by_parameter = zip(parameters, *comm.all_gather("sharding", own), strict=True)
    return {p for p, first, *others in by_parameter if any(other != first for other in others)}


def _sharing_blocks(models: list[nn.Module]) -> list[list[nn.Module]]:
    """All transformer blocks, grouped so that blocks that share parameters are together."""
    groups: list[list[nn.Module]] = []
    group_of: dict[nn.Parameter, list[nn.Module]] = {}
    for model in models:
        for block in (block for stack in block_stacks(language_model(model)) for block in stack):
            group = next((group_of[p] for p in block.parameters() if p in group_of), [])
            if not group:
                groups.append(group)
            group.append(block)
            group_of |= dict.fromkeys(block.parameters(), group)
    return groups


def _enclose(module: Any, around: Callable[..., Any]) -> None:
    """Send the module's calls through `around`, outside its hooks and any replaced `forward`.

    torch has no public API for this, so set the private attribute that `Module.compile` uses.
    """
    module._compiled_call_impl = partial(around, module._compiled_call_impl or module._call_impl)  # noqa: SLF001


def _under_autocast(
    device: torch.device, dtype: torch.dtype, work: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with torch.autocast(device.type, dtype, cache_enabled=False):
        return work(*args, **kwargs)

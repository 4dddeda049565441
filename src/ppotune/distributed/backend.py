"""The single-process backend, which the distributed backends subclass."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ppotune.distributed.comm import Comm
from ppotune.engine_config import EngineConfig, FastPath
from ppotune.models.model_utils import LanguageModel
from ppotune.models.saving import Gather, no_gather
from ppotune.models.wrappers import PreTrainedModelWrapper

Record = TypeVar("Record")
Pass = Callable[[], tuple[Tensor, Record]]
"""A forward pass that returns its loss, and a record that is detached from the autograd graph."""

_OVERFLOW_BACKOFF = 4


class Learner(nn.Module):
    """A trainer's models as one module. Backends only see passes that run inside its `forward`.

    The attribute names are keys in checkpoints.
    """

    def __init__(
        self, policy: nn.Module, reference: nn.Module | None, critic: nn.Module | None
    ) -> None:
        super().__init__()
        self.policy, self.critic, self.reference = policy, critic, reference
        # accelerate reads this config to size DeepSpeed's "auto" buckets.
        self.config = policy.config

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Backend:
    unsupported_fast_paths: ClassVar[frozenset[FastPath]] = frozenset()
    shards_optimizer: ClassVar[bool] = False
    shards_weights: ClassVar[bool] = False
    reshards_checkpoints: ClassVar[bool] = False
    """Whether checkpoints hold sharded tensors that load at any world size."""
    can_repeat_passes: ClassVar[bool] = True
    """Whether a rank can retry a pass after running out of memory, without the other ranks."""
    grad_norm: float | None = None
    """The gradient norm of the latest `step`, before clipping."""

    def __init__(
        self,
        config: EngineConfig,
        accelerator: Any,
        comm: Comm,
        learner: Learner,
        optimizer: torch.optim.Optimizer,
        device: torch.device,
        autocast: torch.dtype | None,
    ) -> None:
        self.config, self.accelerator, self.comm = config, accelerator, comm
        self.device, self.autocast = device, autocast
        self.learner, self.bare_optimizer = learner, optimizer
        self.module, self.optimizer = self._prepare()
        self._stepped: list[nn.Parameter] = []
        if comm.world_size > 1 or self.shards_weights:
            for part in (learner.policy, learner.critic):
                if isinstance(part, PreTrainedModelWrapper):
                    # A lambda, since deep-copying the model would copy a bound method's backend.
                    part.while_saving = lambda model: self.saving(model)

    def _prepare(self) -> tuple[Any, Any]:
        return self.learner, self.accelerator.prepare(self.bare_optimizer)

    @property
    def name(self) -> str:
        """The sharding scheme, which must match that of a checkpoint to be loaded."""
        return "no sharding"

    @property
    def optimized_parameters(self) -> list[nn.Parameter]:
        """The optimizer's parameters, in the order in which its state dict numbers them."""
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def backward(self, passes: Sequence[Pass[Record]], idle: Callable[[], Tensor]) -> list[Record]:
        """Run each pass forward and backward. Gradients are summed over passes and ranks.

        `idle` returns a zero loss, for the dummy passes of a rank that has less work than others.
        """
        records: list[Record] = []

        def loss_of(work: Pass[Record]) -> Tensor:
            # The loss is not kept: 8-bit layers hold their inputs for as long as its graph lives.
            loss, record = work()
            records.append(record)
            # Distributed backends average gradients over ranks, so scale up to get their sum.
            return loss * self.comm.world_size

        losses: list[Callable[[], Tensor]] = [partial(loss_of, work) for work in passes]
        losses += [idle] * (self._passes_to_make(len(passes)) - len(passes))
        for number, loss in enumerate(losses, 1):
            self._backward(loss, is_last=number == len(losses))
        return records

    def _passes_to_make(self, own: int) -> int:
        """Sharded backends communicate in every pass, so all ranks must make equally many."""
        is_sharded = self.shards_optimizer or self.shards_weights
        return max(1, own, *(self.comm.all_gather("an update", own) if is_sharded else ()))

    def _backward(self, work: Callable[[], Tensor], *, is_last: bool) -> None:
        loss = self.module(work)
        with torch.autocast(loss.device.type, enabled=False):
            self.accelerator.backward(loss)

    def zero_grad(self) -> None:
        """Use the optimizer's `zero_grad`, which scripts patch to inspect or keep gradients."""
        trained = set(self.optimized_parameters)
        if any(p.grad is not None for p in trained):
            self.optimizer.zero_grad()
        for parameter in self.learner.parameters():
            if parameter not in trained:
                parameter.grad = None

    def step(self) -> bool:
        """Apply the gradients if they are finite, and return whether they were."""
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.unscale_(self.bare_optimizer)
        parameters = self.optimized_parameters
        norm = self._norm([p.grad for p in parameters if p.grad is not None])
        self.grad_norm = norm.item()
        is_finite = math.isfinite(self.grad_norm)
        if is_finite and (limit := self.config.update.max_grad_norm) is not None:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        if is_finite:
            group = self.bare_optimizer.param_groups[0]
            self._stepped = [p for p in group["params"] if p.grad is not None]
            self.optimizer.step()
        return is_finite

    @property
    def can_rescale_step(self) -> bool:
        """Adam's last step follows from its state, so changing it needs no copy of the weights."""
        is_adam = type(self.bare_optimizer) in (torch.optim.Adam, torch.optim.AdamW)
        return is_adam and not self.shards_optimizer

    @torch.no_grad()
    def rescale_step(self, factor: float, *, damp_momentum: bool) -> None:
        """Make the first parameter group's last step `factor` times as long, but for weight decay.

        The momentum is scaled to match, or else the rate, so the state describes the new step.
        """
        group = self.bare_optimizer.param_groups[0]
        for parameter in self._stepped:
            state = self.bare_optimizer.state[parameter]
            first, second = (1 - beta ** float(state["step"]) for beta in group["betas"])
            scale = (state.get("max_exp_avg_sq", state["exp_avg_sq"]) / second).sqrt_()
            change = (1 - factor) * float(group["lr"]) / first
            parameter.addcdiv_(state["exp_avg"], scale.add_(group["eps"]), value=change)
            if damp_momentum:
                state["exp_avg"].mul_(factor)
        if not damp_momentum:
            group["lr"] *= factor
        self.drop_gathered_weights()

    def attempts(self) -> Iterator[None]:
        """Yield once per try at an update. Under fp16, each retry has a lower loss scale.

        An RL run has few updates, so one that overflows is retried instead of skipped.
        """
        yield
        if (scaler := self.accelerator.scaler) is None:
            return
        scale = start = scaler.get_scale()
        while scale > 1:
            scale /= _OVERFLOW_BACKOFF
            scaler.update(scale)
            yield
        # Overflow was not the cause. Restore the scale, or later gradients would underflow.
        scaler.update(start)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def skip(self) -> None:
        """End an update without applying its gradients."""

    def end_warm_up(self) -> None:
        """Called between the critic's warm-up updates, if any, and the policy's first update."""

    def reading(
        self, models: Sequence[LanguageModel], whole: Sequence[nn.Module]
    ) -> AbstractContextManager[None]:
        """A context for no-grad passes, whose number may differ between ranks.

        Args:
            models: The models that are run through their own `forward`.
            whole: Modules that are run in any other way, and so must stay all-gathered.
        """
        return nullcontext()

    @contextmanager
    def saving(self, model: nn.Module) -> Iterator[Gather | None]:
        """Yield a `Gather` on the rank that writes the model, and None on the others."""
        yield no_gather if self.comm.is_main else None

    def local_shard(self, parameter: Tensor) -> Tensor:
        """This rank's shard of the parameter, or all of it if it is not sharded."""
        return parameter.detach()

    def drop_gathered_weights(self) -> None:
        """Drop any all-gathered or cached copies of the weights."""

    def optimizer_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state_dict()
        return state

    def refresh_master_weights(self) -> None:
        """After the weights were set without the optimizer's state, update any copy that it has."""

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        # Copy, or the optimizer would keep tensors that are memory-mapped from the checkpoint.
        self.optimizer.load_state_dict(copy.deepcopy(state))

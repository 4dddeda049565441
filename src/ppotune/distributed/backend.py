"""Training on one process. The other back ends change parts of this."""

import copy
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor, nn

from ppotune.config import EngineConfig, FastPath
from ppotune.distributed.comm import Comm
from ppotune.models.model_utils import LanguageModel
from ppotune.models.saving import Gather, already_whole
from ppotune.models.wrappers import PreTrainedModelWrapper

Record = TypeVar("Record")
Pass = Callable[[], tuple[Tensor, Record]]
"""A forward pass. It gives its loss, and a record that holds no part of the graph."""

_OVERFLOW_BACKOFF = 4


class Learner(nn.Module):
    """All of a trainer's models. The back ends see only work done inside this `forward`.

    Its attributes' names are keys in checkpoints.
    """

    def __init__(
        self, policy: nn.Module, reference: nn.Module | None, critic: nn.Module | None
    ) -> None:
        super().__init__()
        self.policy, self.critic, self.reference = policy, critic, reference
        # accelerate sizes DeepSpeed's "auto" buckets by it.
        self.config = policy.config

    def forward(self, work: Callable[[], Tensor]) -> Tensor:
        return work()


class Backend:
    barred_paths: ClassVar[frozenset[FastPath]] = frozenset()
    shards_optimizer: ClassVar[bool] = False
    shards_weights: ClassVar[bool] = False
    reshards_checkpoints: ClassVar[bool] = False
    """Whether its checkpoints hold sharded tensors, which suit any number of processes."""
    can_repeat_passes: ClassVar[bool] = True
    """Whether a pass that ran out of memory can be made again, unknown to other processes."""
    grad_norm: float | None = None
    """Of the gradient in the latest `step`, before clipping."""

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
        if comm.world_size > 1 or self.shards_weights:
            for part in (learner.policy, learner.critic):
                if isinstance(part, PreTrainedModelWrapper):
                    # Not the bound method, which a copy of the model would copy too.
                    part.while_saving = lambda model: self.saving(model)

    def _prepare(self) -> tuple[Any, Any]:
        return self.learner, self.accelerator.prepare(self.bare_optimizer)

    @property
    def name(self) -> str:
        """What a checkpoint must have been written under."""
        return "no sharding"

    @property
    def optimized_parameters(self) -> list[nn.Parameter]:
        """In the order in which the optimizer's state dict numbers them."""
        return [p for group in self.optimizer.param_groups for p in group["params"]]

    def backward(self, passes: Sequence[Pass[Record]], idle: Callable[[], Tensor]) -> list[Record]:
        """Run each pass and add its loss's gradient. Those of all ranks are summed.

        `idle` gives a loss of zero, for a rank that must make more passes than it has work for.
        """
        records: list[Record] = []

        def loss_of(work: Pass[Record]) -> Tensor:
            # The loss is not kept: 8-bit layers hold their inputs for as long as its graph lives.
            loss, record = work()
            records.append(record)
            # The other back ends divide by the number of ranks.
            return loss * self.comm.world_size

        losses: list[Callable[[], Tensor]] = [partial(loss_of, work) for work in passes]
        losses += [idle] * (self._passes_to_make(len(passes)) - len(passes))
        for number, loss in enumerate(losses, 1):
            self._backward(loss, is_last=number == len(losses))
        return records

    def _passes_to_make(self, own: int) -> int:
        """Ranks that shard anything send gradients in every pass, so all must make as many."""
        is_sharded = self.shards_optimizer or self.shards_weights
        return max(1, own, *(self.comm.all_gather("an update", own) if is_sharded else ()))

    def _backward(self, work: Callable[[], Tensor], *, is_last: bool) -> None:
        loss = self.module(work)
        with torch.autocast(loss.device.type, enabled=False):
            self.accelerator.backward(loss)

    def zero_grad(self) -> None:
        """Through the optimizer's own method, which scripts replace to see or keep gradients."""
        trained = set(self.optimized_parameters)
        if any(p.grad is not None for p in trained):
            self.optimizer.zero_grad()
        for parameter in self.learner.parameters():
            if parameter not in trained:
                parameter.grad = None

    def step(self) -> bool:
        """Apply the gradients if they are finite, and say whether they were."""
        if self.accelerator.scaler is not None:
            self.accelerator.scaler.unscale_(self.bare_optimizer)
        parameters = self.optimized_parameters
        norm = self._norm([p.grad for p in parameters if p.grad is not None])
        self.grad_norm = norm.item()
        is_finite = math.isfinite(self.grad_norm)
        if is_finite and (limit := self.config.update.max_grad_norm) is not None:
            nn.utils.clip_grads_with_norm_(parameters, limit, norm)
        if is_finite:
            self.optimizer.step()
        return is_finite

    def attempts(self) -> Iterator[None]:
        """Yields once for an update, and again each time that `step` fails while fp16 may be why.

        An RL run has few updates, so none is given up while the loss scale finds its level.
        """
        yield
        if (scaler := self.accelerator.scaler) is None:
            return
        scale = start = scaler.get_scale()
        while scale > 1:
            scale /= _OVERFLOW_BACKOFF
            scaler.update(scale)
            yield
        # It was no overflow, and so low a scale would round later gradients away.
        scaler.update(start)

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def skip(self) -> None:
        """End an update without applying its gradients."""

    def end_warm_up(self) -> None:
        """Called before the policy's first update, if the critic has had some before."""

    def reading(
        self, models: Sequence[LanguageModel], whole: Sequence[nn.Module]
    ) -> AbstractContextManager[None]:
        """Encloses work without gradient, of which each process may have another amount.

        Args:
            models: Those whose own `forward` is called.
            whole: Modules that are run in any other way.
        """
        return nullcontext()

    @contextmanager
    def saving(self, model: nn.Module) -> Iterator[Gather | None]:
        """Gives the process that is to write the model its way to the weights, and others None."""
        yield already_whole if self.comm.is_main else None

    def local_part(self, parameter: Tensor) -> Tensor:
        """What this rank holds of it."""
        return parameter.detach()

    def settle(self) -> None:
        """Forget what is cached of the weights."""

    def optimizer_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state_dict()
        return state

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        # The optimizer would keep these very tensors, which are mapped from a file.
        self.optimizer.load_state_dict(copy.deepcopy(state))

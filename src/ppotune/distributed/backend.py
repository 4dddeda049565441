"""Training on one process. The other back ends change parts of this."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ppotune.config import FastPath, PPOConfig
from ppotune.distributed.comm import Comm
from ppotune.models.anatomy import LanguageModel


class Learner(nn.Module):
    """All of a trainer's models. DDP and DeepSpeed see only work done inside this `forward`."""

    def __init__(self, policy: nn.Module, reference: nn.Module, critic: nn.Module | None) -> None:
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
    can_repeat_passes: ClassVar[bool] = True
    """Whether a pass that ran out of memory can be made again, unknown to other processes."""

    def __init__(
        self,
        config: PPOConfig,
        accelerator: Any,
        comm: Comm,
        learner: Learner,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self.config, self.accelerator, self.comm = config, accelerator, comm
        self.learner, self.bare_optimizer = learner, optimizer
        self.module, self.optimizer = self._prepare()

    def _prepare(self) -> tuple[Any, Any]:
        return self.learner, self.accelerator.prepare(self.bare_optimizer)

    @property
    def name(self) -> str:
        """What a checkpoint must have been written under."""
        return "no sharding"

    def passes_to_make(self, own: int) -> int:
        """For one update, where this process has work for `own`. The rest must be idle ones."""
        return own

    def backward(self, work: Callable[[], Tensor], *, is_last: bool) -> None:
        """Add the gradient of the loss that `work` gives. Those of all processes are summed."""
        loss = self.module(work)
        with torch.autocast(loss.device.type, enabled=False):
            # DDP divides by the number of processes.
            self.accelerator.backward(
                loss * self.comm.world_size if self.comm.world_size > 1 else loss
            )

    def step(self) -> bool:
        """Apply the gradients if they are finite, and say whether they were."""
        self.accelerator.unscale_gradients(self.optimizer)
        parameters = [p for group in self.optimizer.param_groups for p in group["params"]]
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        is_finite = bool(norm.isfinite())
        if is_finite and self.config.max_grad_norm is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.config.max_grad_norm, norm)
        if is_finite:
            self.optimizer.step()
        elif self.accelerator.scaler is not None:
            self.accelerator.scaler.update()
        return is_finite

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
    def saving(self, model: nn.Module) -> Iterator[bool]:
        """Says whether this process is to write the model, whose weights it then has whole."""
        yield self.comm.is_main

    def settle(self) -> None:
        """Forget what is cached of the weights."""

    def optimizer_state(self) -> dict[str, Any]:
        state: dict[str, Any] = self.optimizer.state_dict()
        return state

    def load_optimizer_state(self, state: dict[str, Any]) -> None:
        self.optimizer.load_state_dict(state)

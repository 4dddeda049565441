"""What a step computes: log-probs, rewards, advantages and the loss.

The engine calls these in that order. `compat/trl_stages.py` has a variant for subclasses of
`PPOTrainer` that override TRL's methods.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppotune.algorithm.advantages import distilled, importance_weights, token_rewards
from ppotune.algorithm.estimators import AdvantageInputs, estimate
from ppotune.algorithm.kl import SAMPLED_PENALTIES
from ppotune.algorithm.losses import LossInputs, compute_losses, needs_advantage
from ppotune.devices import to_device
from ppotune.distributed.comm import Comm
from ppotune.engine_config import EngineConfig, FastPath
from ppotune.forward.packing import MicroBatch
from ppotune.training.metrics import loss_sums, sampler_gap_sums
from ppotune.training.models import Models
from ppotune.types import TrainBatch, Trajectory

TokenIndex = tuple[Tensor, Tensor]
"""The rows and the columns of some tokens in a batch's tensors."""


@dataclass(frozen=True)
class StepPlan:
    """What is settled before a step's first forward pass."""

    kl_coef: float
    has_old_logprobs: bool
    """False if the step has a single update, whose forward pass gives the old log-probs."""
    is_warming_up: bool
    """During warm-up, only the critic trains."""
    starts_at_reference: bool


@dataclass(frozen=True)
class MiniBatch:
    """The rows of one optimizer update, on all ranks."""

    batch: TrainBatch
    rows: list[int]
    weights: Tensor
    """Each token's weight in the loss, fixed beforehand so that micro-batching changes nothing."""
    tokens: int
    step: StepPlan
    is_at_reference: bool
    """Whether the policy still equals the reference, so that they differ by rounding alone."""

    def loss_inputs(
        self,
        index: TokenIndex,
        sequence_ids: Tensor,
        logprobs: Tensor,
        entropy: Tensor,
        values: Tensor,
    ) -> LossInputs:
        batch, has_old = self.batch, self.step.has_old_logprobs
        return LossInputs(
            logprobs=logprobs,
            entropy=entropy,
            values=values,
            old_logprobs=batch.logprobs[index] if has_old else logprobs.detach(),
            ref_logprobs=logprobs.detach() if self.is_at_reference else batch.ref_logprobs[index],
            old_values=batch.values[index],
            advantages=batch.advantages[index],
            returns=batch.returns[index],
            importance=batch.importance[index],
            weights=self.weights[index],
            sequence_ids=sequence_ids,
        )


class LossOutput(NamedTuple):
    """What one micro-batch adds to an update's metrics."""

    sums: dict[str, Tensor]
    """Added up over all micro-batches of all ranks, these are the update's metrics."""
    token_index: TokenIndex
    logprobs: Tensor
    """The log-probs at `token_index`, without gradient."""


@dataclass
class Stages:
    """`compute_log_probs` and `loss` see only this rank's rows. The other stages see all rows."""

    config: EngineConfig
    models: Models
    comm: Comm

    def needs_old_policy(self, rows: int, kl_coef: float, *, is_off_policy: bool) -> bool:
        """With a single update, that update's forward pass can give the old log-probs too."""
        config, update = self.config, self.config.update
        is_one_update = update.epochs == 1 and rows <= update.minibatch_size * self.comm.world_size
        feeds_rewards = config.kl.penalty == "full" or (kl_coef and not config.kl.in_loss)
        is_needed = config.critic or feeds_rewards or is_off_policy or not is_one_update
        return bool(is_needed or FastPath.SINGLE_PASS not in config.performance.fast_paths)

    def skips_zero_advantages(self, kl_coef: float) -> bool:
        """A row without an advantage has no gradient, unless the loss has another term."""
        config, loss = self.config, self.config.loss
        terms = kl_coef and config.kl.in_loss, config.critic, loss.entropy_coef
        has_other = any(terms) or self.models.router_coef or not needs_advantage(loss)
        return not has_other and FastPath.ZERO_ADVANTAGE in config.performance.fast_paths

    def pinned_rows(self, batch: TrainBatch) -> list[int]:
        """Rows that should stay on this rank, since another would recompute their trunk states."""
        return [row for row, each in enumerate(batch.trajectories) if each.trunk is not None]

    def compute_log_probs(self, batch: TrainBatch, *, with_old_policy: bool) -> TrainBatch:
        if with_old_policy:
            batch = self.models.with_old_policy(batch)
        batch = self.models.with_reference(batch, exact=self.config.kl.penalty == "full")
        return self.with_penalties(batch) if with_old_policy else batch

    def with_penalties(self, batch: TrainBatch) -> TrainBatch:
        if (kind := self.config.kl.penalty) == "full":
            return batch
        penalties = SAMPLED_PENALTIES[kind](batch.logprobs - batch.ref_logprobs)
        return replace(batch, penalties=penalties)

    def compute_rewards(self, batch: TrainBatch, kl_coef: float) -> tuple[TrainBatch, Tensor]:
        kl_coef = 0.0 if self.config.kl.in_loss else kl_coef
        return batch, token_rewards(batch.scores, batch.penalties, batch.mask, kl_coef)

    def compute_advantages(self, batch: TrainBatch, rewards: Tensor) -> TrainBatch:
        inputs = AdvantageInputs(rewards, batch.mask, batch.values, batch.group_numbers())
        has_critic = self.config.critic is not None
        advantages, returns = estimate(inputs, self.config.advantages, has_critic=has_critic)
        if batch.trajectories[0].teacher_logprobs is not None:
            kl = pad_sequence(
                [each.kl_to_teacher() for each in batch.trajectories], batch_first=True
            )
            advantages = distilled(
                advantages, kl.to(advantages), self.config.advantages.teacher_coef
            )
        return replace(batch, advantages=advantages, returns=returns)

    def with_importance(self, batch: TrainBatch) -> TrainBatch:
        theirs = torch.where(batch.off_policy(), batch.sampler_logprobs, torch.nan)
        most = self.config.advantages.max_importance_weight
        return replace(batch, importance=importance_weights(batch.logprobs, theirs, most))

    def micro_batches(self, batch: TrainBatch, rows: Sequence[int]) -> list[MicroBatch]:
        own, models = {row: batch.trajectories[row] for row in rows}, self.models
        return models.policy.split(own, models.budget.tokens, models.critic)

    def loss(self, mini_batch: MiniBatch, micro_batch: MicroBatch) -> tuple[Tensor, LossOutput]:
        config, device = self.config, mini_batch.weights.device
        # Trained tokens are picked on the host, so that no pass waits for the device.
        picked = np.flatnonzero(np.concatenate([each.trained for each in micro_batch.trajectories]))
        sequence_ids = np.repeat(np.arange(len(micro_batch.rows)), micro_batch.lengths)
        indices = to_device(np.stack([*micro_batch.token_index(), sequence_ids]), device)
        trained = to_device(picked, device)
        rows, columns, ids = indices[:, trained]

        outputs = self.models.forward(micro_batch, trains_entropy=bool(config.loss.entropy_coef))
        inputs = mini_batch.loss_inputs(
            (rows, columns), ids, *(x.to(device)[trained] for x in outputs[:3])
        )
        losses = compute_losses(inputs, config, mini_batch.step.kl_coef)

        sums = loss_sums(inputs, losses, config, mini_batch.tokens)
        sums |= sampler_gap_sums(inputs.logprobs, mini_batch.batch.sampler_logprobs[rows, columns])
        loss, logprobs = (inputs.weights * losses.total).sum(), outputs.logprobs.detach().to(device)
        if outputs.imbalance is not None:
            imbalance = outputs.imbalance.sum().to(device) / len(mini_batch.rows)
            loss = loss + self.models.router_coef * imbalance
            sums |= {"ppo/loss/router": imbalance.detach(), "ppo/loss/total": loss.detach()}
        return loss, LossOutput(sums, (indices[0], indices[1]), logprobs)

    def dummy_loss(self) -> Tensor:
        """A pass whose gradient is zero, so that all ranks run equal numbers of collectives."""
        filler = MicroBatch([0], [Trajectory((1,), (1,))])
        logprobs, _, values, imbalance = self.models.forward(filler, trains_entropy=False)
        terms = [
            each.to(values.device) for each in (logprobs, values, imbalance) if each is not None
        ]
        return 0 * torch.cat(terms).sum()

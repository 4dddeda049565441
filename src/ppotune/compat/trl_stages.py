"""A step's stages when TRL's methods are overridden: in TRL's padded layout, without fast paths."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.advantages import on_last_token
from ppotune.algorithm.kl import SAMPLED_PENALTIES, exact_kl
from ppotune.algorithm.losses import compute_losses
from ppotune.core import entropy_from_logits, flatten_dict
from ppotune.engine_config import KLPenalty
from ppotune.errors import InputError
from ppotune.forward.packing import MicroBatch
from ppotune.models.model_utils import decoder_start
from ppotune.models.wrappers import PreTrainedModelWrapper
from ppotune.training.metrics import loss_sums, sampler_gap_sums
from ppotune.training.stages import LossOutput, MiniBatch, Stages
from ppotune.types import TrainBatch, Trajectory, stacked


def penalties(kind: KLPenalty, logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    if kind == "full":
        return exact_kl(logprobs, ref_logprobs)
    return SAMPLED_PENALTIES[kind](logprobs - ref_logprobs)


@dataclass(frozen=True)
class _Padded:
    """Trajectories as the trainer's `prepare_model_inputs` lays them out."""

    trainer: Any
    queries: list[Tensor]
    responses: list[Tensor]
    masks: list[Tensor]
    inputs: dict[str, Tensor]

    @classmethod
    def of(cls, trainer: Any, rows: Sequence[Trajectory]) -> "_Padded":
        start, device = decoder_start(trainer.model.pretrained_model), trainer.current_device
        lead = () if start is None else (start,)
        queries = [torch.tensor(row.prompt, device=device) for row in rows]
        responses = [torch.tensor(lead + row.response, device=device) for row in rows]
        masks = [
            torch.tensor((False,) * len(lead) + row.trained, device=device).long() for row in rows
        ]
        return cls(
            trainer, queries, responses, masks, trainer.prepare_model_inputs(queries, responses)
        )

    def forward(self, model: nn.Module, rows: list[int], *, return_logits: bool) -> Any:
        masks = [self.masks[row] for row in rows]
        skipped = int(self.trainer.is_encoder_decoder)
        # Overrides that were written before response_masks existed do not take it.
        extra = {} if all(mask[skipped:].all() for mask in masks) else {"response_masks": masks}
        return self.trainer.batched_forward_pass(
            model,
            [self.queries[row] for row in rows],
            [self.responses[row] for row in rows],
            {key: value[rows] for key, value in self.inputs.items()},
            return_logits=return_logits,
            **extra,
        )


@dataclass
class OverriddenStages(Stages):
    """Stages that call the trainer's TRL methods. An instance serves a single step."""

    trainer: Any
    overridden: set[str]
    _own: _Padded = field(init=False)
    _compared: tuple[Tensor, ...] = ()
    """What compute_rewards gets as the policy's and the reference's log-probs."""

    def needs_old_policy(self, rows: int, kl_coef: float, *, is_off_policy: bool) -> bool:
        return True

    def skips_zero_advantages(self, kl_coef: float) -> bool:
        return False

    def pinned_rows(self, batch: TrainBatch) -> list[int]:
        """Keep rows on their rank, since a subclass may hold its own data for its `step`'s rows."""
        return [row for row, rank in enumerate(batch.ranks) if rank == self.comm.rank]

    @torch.no_grad()
    def compute_log_probs(self, batch: TrainBatch, *, with_old_policy: bool) -> TrainBatch:
        trainer, is_full = self.trainer, self.config.kl.penalty == "full"
        self._own = own = _Padded.of(trainer, batch.trajectories)
        reference, rows = trainer.ref_model, list(range(len(batch.trajectories)))
        logprobs, logits, values, mask = own.forward(trainer.model, rows, return_logits=is_full)
        ref_logprobs, ref_logits = logprobs, logits
        if reference is not None:
            if not isinstance(reference, PreTrainedModelWrapper):
                reference = type(trainer.model)(reference)
            ref_logprobs, ref_logits, _, _ = own.forward(reference, rows, return_logits=is_full)
        self._compared = (logprobs, ref_logprobs)
        if is_full:
            self._compared = (logits.log_softmax(-1), ref_logits.log_softmax(-1))
        mask = mask.bool()
        scores = on_last_token(batch.scores.sum(1), mask)
        sampled = torch.full_like(scores, torch.nan)
        if mask.sum(1).equal(batch.mask.sum(1)):
            scores = scores.masked_scatter(mask, batch.scores[batch.mask])
            sampled = sampled.masked_scatter(mask, batch.sampler_logprobs[batch.mask])
        elif batch.off_policy().any():
            raise InputError(
                "batched_forward_pass changes the mask, so sampling_logprobs no longer fit. "
                "Use response_masks instead."
            )
        kl, unknown = penalties(self.config.kl.penalty, *self._compared), torch.zeros_like(scores)
        given = batch.trajectories, batch.groups, batch.ranks, mask, scores, sampled
        return TrainBatch(*given, logprobs, ref_logprobs, values, kl, unknown, unknown, unknown)

    @torch.no_grad()
    def compute_rewards(self, batch: TrainBatch, kl_coef: float) -> tuple[TrainBatch, Tensor]:
        own = None
        if self._compared:
            (rows, width), first = self._compared[0].shape[:2], self._first_own(batch)
            cells = slice(first, first + rows), slice(width)
            mask, scores = batch.mask[cells], batch.scores[cells]
            rewards, _, *kl = self.trainer.compute_rewards(
                scores.sum(1), *self._compared, mask.long()
            )
            # compute_rewards puts a row's total on its last token. Move per-token scores back.
            rewards = rewards + scores - on_last_token(scores.sum(1), mask)
            own = rewards, kl[0] if kl else batch.penalties[cells].clone()
        parts = self.comm.all_gather_tensors("compute_rewards", own, batch.scores.device)
        rewards, kl = map(stacked, zip(*filter(None, parts), strict=True))
        return replace(batch, penalties=kl), rewards

    @torch.no_grad()
    def compute_advantages(self, batch: TrainBatch, rewards: Tensor) -> TrainBatch:
        if "compute_advantages" not in self.overridden:
            return super().compute_advantages(batch, rewards)
        found = self.trainer.compute_advantages(batch.values, rewards, batch.mask.long())
        return replace(batch, values=found[0], advantages=found[1], returns=found[2])

    def micro_batches(self, batch: TrainBatch, rows: Sequence[int]) -> list[MicroBatch]:
        size = self.trainer.config.mini_batch_size or len(rows)
        parts = (list(rows[start : start + size]) for start in range(0, len(rows), size))
        return [MicroBatch(some, [batch.trajectories[row] for row in some]) for some in parts]

    def loss(self, mini_batch: MiniBatch, micro_batch: MicroBatch) -> tuple[Tensor, LossOutput]:
        trainer, batch = self.trainer, mini_batch.batch
        own = [row - self._first_own(batch) for row in micro_batch.rows]
        logprobs, logits, values, _ = self._own.forward(trainer.model, own, return_logits=True)
        grid = micro_batch.rows, slice(logprobs.shape[1])
        mask, olds = batch.mask[grid], (batch.logprobs[grid], batch.values[grid])
        targets = (batch.importance * batch.advantages)[grid], batch.returns[grid]
        policy, value, stats = trainer.loss(*olds, logits, values, logprobs, mask.long(), *targets)

        ids, columns = mask.nonzero(as_tuple=True)
        cells = ids.new_tensor(micro_batch.rows)[ids], columns
        now = logprobs[mask], entropy_from_logits(logits.detach()[mask]), values[mask]
        inputs = mini_batch.loss_inputs(cells, ids, *now)
        kl_coef = mini_batch.step.kl_coef
        losses = compute_losses(inputs, self.config, kl_coef)
        # trainer.loss averages over its micro-batch. Rescale to a mean over the mini-batch.
        share = len(own) / len(mini_batch.rows)
        if self.config.loss.averaging == "token":
            share = len(inputs.weights) / mini_batch.tokens
        # trainer.loss never sees the reference, so add any KL term of the loss here.
        loss = share * (policy + value) + kl_coef * (inputs.weights * losses.kl).sum()

        sums = loss_sums(inputs, losses, self.config, mini_batch.tokens)
        sums |= sampler_gap_sums(inputs.logprobs, batch.sampler_logprobs[cells])
        sums |= {
            f"ppo/{name}": share * number.detach().reshape(()).to(inputs.weights)
            for name, metric in (flatten_dict(stats) | {"loss/policy": policy}).items()
            # Skip variances, which cannot be averaged over micro-batches.
            if (number := torch.as_tensor(metric)).numel() == 1 and not name.endswith("/var")
        }
        sums["ppo/loss/total"] = loss.detach()
        return loss, LossOutput(sums, cells, inputs.logprobs.detach())

    def dummy_loss(self) -> Tensor:
        filler = _Padded.of(self.trainer, [Trajectory((1,), (1,))])
        logprobs, _, values, _ = filler.forward(self.trainer.model, [0], return_logits=True)
        # The backward pass must reach the same modules as a real one.
        loss: Tensor = 0 * (logprobs + values if self.config.critic else logprobs).sum()
        return loss

    def _first_own(self, batch: TrainBatch) -> int:
        """The index of this rank's first row in the all-gathered batch."""
        return sum(rank < self.comm.rank for rank in batch.ranks)

"""Stages of a step that go through a subclass's methods, in TRL's layout and on the plain path."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.advantages import paid_at_end
from ppotune.algorithm.kl import SAMPLED_PENALTIES, exact_kl
from ppotune.config import KLPenalty
from ppotune.core import entropy_from_logits, flatten_dict
from ppotune.errors import InputError
from ppotune.forward.scorer import TokenScores
from ppotune.models.anatomy import decoder_start, forward_arguments
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.training.passes import Pass, Seen
from ppotune.training.terms import Targets, Terms
from ppotune.training.trainer import Stages
from ppotune.types import Assessment, Experience, Rollout, Row, stacked


def plain_forward(model: nn.Module, inputs: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Logits and values, whichever side the padding is on. A plain model's values are zero."""
    inner = language_model(model)
    if decoder_start(inner) is None and "position_ids" in forward_arguments(inner):
        inputs = {"position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)} | inputs
    output = model(**inputs, use_cache=False)
    if isinstance(model, PreTrainedModelWrapper):
        return output[0], output[2]
    return output.logits.float(), torch.zeros_like(output.logits[..., 0], dtype=torch.float32)


def penalties(kind: KLPenalty, logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    if kind == "full":
        return exact_kl(logprobs, ref_logprobs)
    return SAMPLED_PENALTIES[kind](logprobs - ref_logprobs)


def through_methods_of(trainer: Any, overridden: set[str]) -> Stages:
    """The stages for one step."""
    step = _HookedStep(trainer)
    is_own = "compute_advantages" in overridden
    advantages = step.advantages if is_own else trainer._estimator.advantages
    return Stages(step.assess, step.rewards, advantages, step)


@dataclass
class _HookedStep:
    """Its lists and `inputs` hold this process's rows alone."""

    trainer: Any
    queries: list[Tensor] = field(default_factory=list)
    responses: list[Tensor] = field(default_factory=list)
    masks: list[Tensor] = field(default_factory=list)
    inputs: dict[str, Tensor] = field(default_factory=dict)
    compared: tuple[Tensor, ...] = ()
    """What compute_rewards gets as the policy's and the reference's log-probs."""

    @torch.no_grad()
    def assess(self, rollout: Rollout) -> Assessment:
        trainer, is_full = self.trainer, self.trainer.config.kl_penalty == "full"
        self._lay_out(rollout.rows, rollout.mask)
        reference = trainer.ref_model
        if not isinstance(reference, PreTrainedModelWrapper):
            reference = type(trainer.model)(reference)
        everyone = list(range(len(rollout.rows)))
        logprobs, logits, values, mask = self._forward(trainer.model, everyone, is_full)
        ref_logprobs, ref_logits, _, _ = self._forward(reference, everyone, is_full)
        self.compared = (logprobs, ref_logprobs)
        if is_full:
            self.compared = (logits.log_softmax(-1), ref_logits.log_softmax(-1))
        mask = mask.bool()
        scores = paid_at_end(rollout.scores.sum(1), mask)
        foreign = torch.full_like(scores, torch.nan)
        if mask.sum(1).equal(rollout.mask.sum(1)):
            scores = scores.masked_scatter(mask, rollout.scores[rollout.mask])
            foreign = foreign.masked_scatter(mask, rollout.sampling_logprobs[rollout.mask])
        elif not rollout.sampling_logprobs[rollout.mask].isnan().all():
            raise InputError(
                "batched_forward_pass changes the mask, so sampling_logprobs no longer fit. "
                "Use response_masks instead."
            )
        kl = penalties(trainer.config.kl_penalty, *self.compared)
        laid_out = Rollout(rollout.rows, mask, scores, foreign)
        return Assessment(laid_out, logprobs, values, ref_logprobs, kl)

    def _lay_out(self, rows: Sequence[Row], mask: Tensor) -> None:
        start, device = decoder_start(self.trainer.model.pretrained_model), mask.device
        lead = () if start is None else (start,)
        self.queries = [torch.tensor(row.prompt, device=device) for row in rows]
        self.responses = [torch.tensor(lead + row.response, device=device) for row in rows]
        self.masks = [
            nn.functional.pad(flags[: len(row.response)].long(), (len(lead), 0))
            for row, flags in zip(rows, mask, strict=True)
        ]
        self.inputs = self.trainer.prepare_model_inputs(self.queries, self.responses)

    def _forward(self, model: nn.Module, rows: list[int], return_logits: bool) -> Any:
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

    def _first_own(self, rollout: Rollout) -> int:
        """Where this process's rows begin among those of all."""
        return sum(row.owner < self.trainer._comm.rank for row in rollout.rows)

    @torch.no_grad()
    def rewards(self, old: Assessment, scores: Tensor, _: float) -> tuple[Assessment, Tensor]:
        own = None
        if self.compared:
            (rows, width), first = self.compared[0].shape[:2], self._first_own(old.rollout)
            cells = slice(first, first + rows), slice(width)
            mask, totals = old.rollout.mask[cells], scores[cells].sum(1)
            rewards, _, *kl = self.trainer.compute_rewards(totals, *self.compared, mask.long())
            # The method pays a row's total at its end; scores for single tokens go back to those.
            rewards = rewards + scores[cells] - paid_at_end(totals, mask)
            own = rewards, kl[0] if kl else old.penalties[cells].clone()
        parts = self.trainer._comm.exchange_tensors("compute_rewards", own, scores.device)
        rewards, kl = map(stacked, zip(*filter(None, parts), strict=True))
        return replace(old, penalties=kl), rewards

    @torch.no_grad()
    def advantages(self, old: Assessment, rewards: Tensor) -> tuple[Assessment, Tensor, Tensor]:
        mask = old.rollout.mask.long()
        values, advantages, returns = self.trainer.compute_advantages(old.values, rewards, mask)
        return replace(old, values=values), advantages, returns

    def over(self, experience: Experience, rows: list[int], weights: Tensor) -> list[Pass]:
        size = self.trainer.config.mini_batch_size
        starts = range(0, len(rows), size)
        return [partial(self._run, experience, rows[s : s + size], weights) for s in starts]

    def _run(self, experience: Experience, rows: list[int], weights: Tensor) -> tuple[Tensor, Seen]:
        trainer, first = self.trainer, self._first_own(experience.old.rollout)
        own = [row - first for row in rows]
        logprobs, logits, values, _ = self._forward(trainer.model, own, return_logits=True)
        cells = rows, slice(logprobs.shape[1])
        mask, fixed = experience.old.rollout.mask[cells], Targets.at(cells, experience, weights)
        olds, targets = (fixed.old_logprobs, fixed.old_values), (fixed.advantages, fixed.returns)
        policy, value, stats = trainer.loss(*olds, logits, values, logprobs, mask.long(), *targets)

        now = TokenScores(logprobs[mask], entropy_from_logits(logits.detach()[mask]), values[mask])
        trained = Targets(*(grid[mask] for grid in fixed))
        terms = Terms.of(trainer.config, experience.kl_coef, now, trained)
        # The method takes a mean over its own rows; this makes it one over the update's.
        share = terms.weights.sum()
        # It never sees the reference, so a penalty in the loss is added here.
        loss = share * (policy + value) + experience.kl_coef * terms.weighted(terms.kl_loss)
        figures = flatten_dict(stats) | {"loss/policy": policy}
        reported = {
            f"ppo/{name}": share * number.detach().reshape(()).to(share)
            for name, figure in figures.items()
            # A mean of the parts' variances would not be the variance.
            if (number := torch.as_tensor(figure)).numel() == 1 and not name.endswith("/var")
        }
        return loss, Seen(terms.detached(), reported | {"ppo/loss/total": loss.detach()})

    def idle(self) -> Tensor:
        filler = _HookedStep(self.trainer)
        mask = torch.ones(1, 1, dtype=torch.bool, device=self.trainer.current_device)
        filler._lay_out([Row((1,), (1,))], mask)
        logprobs, _, values, _ = filler._forward(self.trainer.model, [0], return_logits=True)
        # The backward pass must reach the same modules as a real one.
        loss: Tensor = 0 * (logprobs + values if self.trainer.config.has_critic else logprobs).sum()
        return loss

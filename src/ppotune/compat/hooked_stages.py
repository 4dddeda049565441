"""Stages of a step that go through a subclass's methods, in TRL's layout and on the plain path."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor, nn

from ppotune.algorithm.advantages import paid_at_end
from ppotune.algorithm.kl import SAMPLED_PENALTIES, exact_kl
from ppotune.config import KLPenalty
from ppotune.core import entropy_from_logits, flatten_dict
from ppotune.models.anatomy import decoder_start, forward_arguments
from ppotune.models.wrappers import PreTrainedModelWrapper, language_model
from ppotune.rollout import Assessment, Experience, Rollout
from ppotune.trainer.terms import Terms
from ppotune.trainer.trainer import Stages
from ppotune.trainer.updater import Gradient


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


def through_methods_of(trainer: Any) -> Stages:
    """The stages for one step."""
    step = _HookedStep(trainer)
    return Stages(step.assess, step.rewards, step.advantages, step.accumulate)


@dataclass
class _HookedStep:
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
        self._lay_out(rollout)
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
        if mask.sum(1).equal(rollout.mask.sum(1)):
            scores = scores.masked_scatter(mask, rollout.scores[rollout.mask])
        kl = penalties(trainer.config.kl_penalty, *self.compared)
        return Assessment(Rollout(rollout.rows, mask, scores), logprobs, values, ref_logprobs, kl)

    def _lay_out(self, rollout: Rollout) -> None:
        start, device = decoder_start(self.trainer.model.pretrained_model), rollout.mask.device
        lead = () if start is None else (start,)
        self.queries = [torch.tensor(row.prompt, device=device) for row in rollout.rows]
        self.responses = [torch.tensor(lead + row.response, device=device) for row in rollout.rows]
        self.masks = [
            nn.functional.pad(flags[: len(row.response)].long(), (len(lead), 0))
            for row, flags in zip(rollout.rows, rollout.mask, strict=True)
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

    @torch.no_grad()
    def rewards(self, old: Assessment, scores: Tensor, _: float) -> tuple[Assessment, Tensor]:
        mask, totals = old.rollout.mask, scores.sum(1)
        rewards, _, *kl = self.trainer.compute_rewards(totals, *self.compared, mask.long())
        # The method pays a row's total at its end; scores for single tokens go back to those.
        rewards = rewards + scores - paid_at_end(totals, mask)
        return replace(old, penalties=kl[0]) if kl else old, rewards

    @torch.no_grad()
    def advantages(self, old: Assessment, rewards: Tensor) -> tuple[Assessment, Tensor, Tensor]:
        mask = old.rollout.mask.long()
        values, advantages, returns = self.trainer.compute_advantages(old.values, rewards, mask)
        return replace(old, values=values), advantages, returns

    def accumulate(self, experience: Experience, rows: list[int]) -> Gradient:
        trainer, old = self.trainer, experience.old
        token_count = old.rollout.mask[rows].sum()
        parts: list[Terms] = []
        figures: dict[str, Tensor] = {}
        size = trainer.config.mini_batch_size
        for some in (rows[start : start + size] for start in range(0, len(rows), size)):
            logprobs, logits, values, _ = self._forward(trainer.model, some, return_logits=True)
            mask, olds = old.rollout.mask[some], (old.logprobs[some], old.values[some])
            targets = experience.advantages[some], experience.returns[some]
            policy, value, stats = trainer.loss(
                *olds, logits, values, logprobs, mask.long(), *targets
            )
            # The method takes a mean over its own tokens; this makes it one over the update's.
            share = mask.sum() / token_count
            trainer._runtime.backward((policy + value) * share)

            columns = (logprobs - olds[0], targets[0], values, olds[1], targets[1])
            entropy = entropy_from_logits(logits.detach()[mask])
            parts.append(Terms.of(trainer.config, entropy, *(c.detach()[mask] for c in columns)))
            reported = flatten_dict(stats) | {"loss/policy": policy, "loss/total": policy + value}
            for name, figure in reported.items():
                if (figure := torch.as_tensor(figure).detach()).numel() == 1:
                    key = f"ppo/{name}"
                    figures[key] = figures.get(key, 0) + share * figure.reshape(()).to(share)
        terms = Terms.joined(parts)
        # A mean of the parts' variances would not be the variance.
        figures = {name: figure for name, figure in figures.items() if not name.endswith("/var")}
        return Gradient(terms, terms.figures(trainer.config.vf_coef) | figures)

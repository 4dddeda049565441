"""PPO's epochs of clipped updates."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppotune.algorithm.losses import policy_loss, value_loss
from ppotune.config import PPOConfig
from ppotune.errors import warn
from ppotune.rollout import Experience
from ppotune.scoring.batching import Group
from ppotune.scoring.patches import checkpointed_blocks
from ppotune.scoring.scorer import Scorer
from ppotune.trainer.runtime import Runtime


class Terms(NamedTuple):
    """What an update saw: one entry for each trained token."""

    policy_loss: Tensor
    policy_clipped: Tensor
    value_loss: Tensor
    value_clipped: Tensor
    log_ratio: Tensor
    entropy: Tensor
    advantages: Tensor
    values: Tensor
    old_values: Tensor
    returns: Tensor

    @classmethod
    def joined(cls, parts: list["Terms"]) -> "Terms":
        return cls(*(torch.cat(column).detach() for column in zip(*parts, strict=True)))

    def approximate_kl(self) -> Tensor:
        """An estimate of KL from the old policy that is never negative."""
        return self.log_ratio.square().mean() / 2


class Update(NamedTuple):
    terms: Terms
    applied: bool


@dataclass
class Updater:
    config: PPOConfig
    model: nn.Module
    scorer: Scorer
    runtime: Runtime
    shuffler: torch.Generator

    def run(
        self, experience: Experience, optimizer: Any, go_on: Callable[[], bool]
    ) -> list[Update]:
        """`go_on` is asked after each update."""
        config = self.config
        updates: list[Update] = []
        checkpointing = checkpointed_blocks(self.scorer.policy.model)
        with torch.enable_grad(), checkpointing if config.gradient_checkpointing else nullcontext():
            for _ in range(config.ppo_epochs):
                order = torch.randperm(len(experience.scores), generator=self.shuffler)
                batches = order.split(config.backward_batch_size)
                for rows in batches:
                    updates.append(self._update(experience, rows.tolist(), optimizer))
                    if not go_on():
                        return updates
                if config.early_stopping and self._has_strayed(updates[-len(batches) :]):
                    break
        return updates

    def _has_strayed(self, epoch: list[Update]) -> bool:
        kl = Terms.joined([update.terms for update in epoch]).approximate_kl()
        return bool(kl > 1.5 * self.config.target_kl)

    def _update(self, experience: Experience, rows: list[int], optimizer: Any) -> Update:
        try:
            # Leaving autocast drops its low-precision copies of the weights, which will be stale.
            with self.runtime.autocast():
                terms = self.scorer.within_memory(lambda: self.accumulate(experience, rows))
            return Update(terms, self._apply(terms, optimizer))
        finally:
            self.model.zero_grad()

    def accumulate(self, experience: Experience, rows: list[int]) -> Terms:
        """Add up the gradient of the rows' mean loss.

        Every pass divides by the token count of all the rows, so the split does not matter.
        """
        self.model.zero_grad()
        rollout = experience.old.rollout
        token_count = rollout.mask[rows].sum()
        parts = []
        for group in self.scorer.split(rollout, rows):
            terms = self._terms(experience, group)
            loss = terms.policy_loss + self.config.vf_coef * terms.value_loss
            self.runtime.backward(loss.sum() / token_count)
            parts.append(Terms(*(column.detach() for column in terms)))
        return Terms.joined(parts)

    def _terms(self, experience: Experience, group: Group) -> Terms:
        old, config = experience.old, self.config
        rows, columns = group.cells(old.logprobs.device)
        trained = old.rollout.mask[rows, columns].nonzero().squeeze(1)
        cells = rows[trained], columns[trained]
        logprobs, entropy, values = (x.to(rows.device)[trained] for x in self.scorer.score(group))
        log_ratio = logprobs - old.logprobs[cells]
        advantages, returns = experience.advantages[cells], experience.returns[cells]
        return Terms(
            *policy_loss(log_ratio.exp(), advantages, config.cliprange),
            *value_loss(values, old.values[cells], returns, config.cliprange_value),
            log_ratio,
            entropy,
            advantages,
            values,
            old.values[cells],
            returns,
        )

    def _apply(self, terms: Terms, optimizer: Any) -> bool:
        ratio = terms.log_ratio.exp().mean().item()
        if ratio > self.config.ratio_threshold:
            warn(
                f"Skipped an update: its mean probability ratio, {ratio:.3g}, is above "
                f"ratio_threshold ({self.config.ratio_threshold:g}). Lower the learning rate."
            )
            return False
        applied = self.runtime.step(optimizer, self.config.max_grad_norm)
        if not applied:
            warn(
                "Skipped an update: its gradient is not finite. If this goes on, lower the "
                "learning rate, or tame the scores with use_score_scaling or score_clip."
            )
        return applied

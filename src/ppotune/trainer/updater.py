"""PPO's epochs of clipped updates."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ppotune.config import PPOConfig
from ppotune.errors import warn
from ppotune.rollout import Experience
from ppotune.scoring.batching import Group
from ppotune.scoring.patches import checkpointed_blocks
from ppotune.scoring.scorer import Scorer
from ppotune.trainer.runtime import Runtime
from ppotune.trainer.terms import Terms


class Gradient(NamedTuple):
    """What was seen on the way to one update's gradient, which itself lies in the parameters."""

    terms: Terms
    figures: dict[str, Tensor]


class Update(NamedTuple):
    terms: Terms
    figures: dict[str, Tensor]
    applied: bool


Accumulate = Callable[[Experience, list[int]], Gradient]


@dataclass
class Updater:
    config: PPOConfig
    model: nn.Module
    scorer: Scorer
    runtime: Runtime
    shuffler: torch.Generator

    def run(
        self,
        experience: Experience,
        accumulate: Accumulate,
        optimizer: Any,
        go_on: Callable[[], bool],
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
                    work = partial(accumulate, experience, rows.tolist())
                    updates.append(self._update(work, optimizer))
                    if not go_on():
                        return updates
                if config.early_stopping and self._has_strayed(updates[-len(batches) :]):
                    break
        return updates

    def _has_strayed(self, epoch: list[Update]) -> bool:
        kl = Terms.joined([update.terms for update in epoch]).approximate_kl()
        return bool(kl > 1.5 * self.config.target_kl)

    def _update(self, accumulate: Callable[[], Gradient], optimizer: Any) -> Update:
        def afresh() -> Gradient:
            self.model.zero_grad()
            return accumulate()

        try:
            # Leaving autocast drops its low-precision copies of the weights, which will be stale.
            with self.runtime.autocast():
                gradient = self.scorer.within_memory(afresh)
            return Update(*gradient, self._apply(gradient.terms, optimizer))
        finally:
            self.model.zero_grad()

    def accumulate(self, experience: Experience, rows: list[int]) -> Gradient:
        """Add up the gradient of the rows' mean loss.

        Every pass divides by the token count of all the rows, so the split does not matter.
        """
        rollout, vf_coef = experience.old.rollout, self.config.vf_coef
        token_count = rollout.mask[rows].sum()
        parts = []
        for group in self.scorer.split(rollout, rows):
            terms = self._terms(experience, group)
            self.runtime.backward(terms.loss(vf_coef).sum() / token_count)
            parts.append(Terms(*(column.detach() for column in terms)))
        terms = Terms.joined(parts)
        return Gradient(terms, terms.figures(vf_coef))

    def _terms(self, experience: Experience, group: Group) -> Terms:
        old = experience.old
        rows, columns = group.cells(old.logprobs.device)
        trained = old.rollout.mask[rows, columns].nonzero().squeeze(1)
        cells = rows[trained], columns[trained]
        logprobs, entropy, values = (x.to(rows.device)[trained] for x in self.scorer.score(group))
        return Terms.of(
            self.config,
            entropy,
            logprobs - old.logprobs[cells],
            experience.advantages[cells],
            values,
            old.values[cells],
            experience.returns[cells],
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

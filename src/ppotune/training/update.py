"""PPO's epochs of clipped updates."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.losses import token_weights
from ppotune.config import FastPath, PPOConfig
from ppotune.distributed.backend import Backend
from ppotune.errors import warn
from ppotune.forward.gradients import in_place_gradients
from ppotune.forward.patches import checkpointed_blocks
from ppotune.forward.scorer import Scorer
from ppotune.training.passes import Passes, Seen
from ppotune.training.terms import Terms
from ppotune.types import Experience, Row


class Update(NamedTuple):
    """One optimizer update, as all processes together saw it."""

    terms: Terms
    figures: dict[str, Tensor]
    applied: bool


@dataclass
class Updater:
    config: PPOConfig
    scorer: Scorer
    backend: Backend
    shuffler: torch.Generator

    def run(
        self, experience: Experience, passes: Passes, go_on: Callable[[], bool], *, warming_up: bool
    ) -> list[Update]:
        """`go_on` is asked after each update. While `warming_up`, the policy stands still."""
        config = self.config
        updates: list[Update] = []
        with torch.enable_grad(), ExitStack() as contexts:
            for reader in filter(None, (self.scorer.policy, self.scorer.critic)):
                if config.gradient_checkpointing:
                    contexts.enter_context(checkpointed_blocks(reader.model))
            if warming_up:
                contexts.enter_context(_frozen(self.scorer.policy.model))
            policy, prepare = self.scorer.policy, lambda: None
            if FastPath.IN_PLACE_GRADIENTS in policy.paths:
                prepare = contexts.enter_context(in_place_gradients(policy.model))
            for _ in range(config.ppo_epochs):
                order = self._shuffled(experience.old.rollout.rows)
                batches = order.split(config.global_backward_batch_size)
                for rows in batches:
                    work = partial(self._accumulate, experience, rows.tolist(), passes, prepare)
                    updates.append(self._update(work, experience.advantages.device))
                    if not go_on():
                        return updates
                if config.early_stopping and self._has_strayed(updates[-len(batches) :]):
                    break
        return updates

    def _shuffled(self, rows: tuple[Row, ...]) -> Tensor:
        """A random order in which each process's rows are spread evenly, so that none waits."""
        owners = torch.tensor([row.owner for row in rows])
        places = torch.empty(len(rows), dtype=torch.float64)
        for owner in owners.unique():
            own = (owners == owner).nonzero().squeeze(1)
            order = own[torch.randperm(len(own), generator=self.shuffler)]
            places[order] = (torch.arange(len(own), dtype=torch.float64) + 0.5) / len(own)
        return places.argsort(stable=True)

    def _has_strayed(self, epoch: list[Update]) -> bool:
        kl = Terms.joined([update.terms for update in epoch]).approximate_kl()
        return bool(kl > 1.5 * self.config.target_kl)

    def _update(self, accumulate: Callable[[], list[Seen]], device: torch.device) -> Update:
        backend = self.backend
        try:
            # Leaving autocast drops its low-precision copies of the weights, which will be stale.
            with backend.accelerator.autocast():
                retrying = backend.can_repeat_passes
                own = self.scorer.within_memory(accumulate) if retrying else accumulate()
            by_process = backend.comm.exchange_tensors("the end of an update", own, device)
            seen = Seen.joined([each for passes in by_process for each in passes])
            figures = seen.terms.figures(self.config) | seen.reported
            return Update(seen.terms, figures, self._apply(seen.terms))
        finally:
            backend.learner.zero_grad()

    def _accumulate(
        self, experience: Experience, rows: list[int], passes: Passes, prepare: Callable[[], None]
    ) -> list[Seen]:
        """Add up this process's part of the gradient of the rows' mean loss.

        A token's weight in that mean is set beforehand, so the split into passes does not matter.
        """
        backend, rollout = self.backend, experience.old.rollout
        backend.learner.zero_grad()
        prepare()
        by_sequence = self.config.loss_averaging == "sequence"
        weights = torch.zeros_like(experience.advantages)
        weights[rows] = token_weights(rollout.mask[rows], by_sequence=by_sequence)
        own = [row for row in rows if rollout.rows[row].owner == backend.comm.rank]
        seen: list[Seen] = []

        def run(work: Callable[[], tuple[Tensor, Seen]]) -> Tensor:
            loss, what = work()
            seen.append(what)
            return loss

        works = [partial(run, work) for work in passes.over(experience, own, weights)]
        count = backend.passes_to_make(len(works))
        for number, work in enumerate(works + [passes.idle] * (count - len(works)), 1):
            backend.backward(work, is_last=number == count)
        return seen

    def _apply(self, terms: Terms) -> bool:
        ratio = terms.log_ratio.exp().mean().item()
        if ratio > self.config.ratio_threshold:
            self.backend.skip()
            warn(
                f"Skipped an update: its mean probability ratio, {ratio:.3g}, is above "
                f"ratio_threshold ({self.config.ratio_threshold:g}). Lower the learning rate."
            )
            return False
        applied = self.backend.step()
        if not applied:
            warn(
                "Skipped an update: its gradient is not finite. Under fp16 a few such are normal. "
                "If it goes on, lower the learning rate, or tame the scores with "
                "use_score_scaling or score_clip."
            )
        return applied


@contextmanager
def _frozen(model: torch.nn.Module) -> Iterator[None]:
    trained = [p for p in model.parameters() if p.requires_grad]
    model.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trained:
            parameter.requires_grad_(True)

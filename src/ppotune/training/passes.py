"""The forward passes of an update, each with its part of the loss."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ppotune.config import PPOConfig
from ppotune.forward.batching import MicroBatch
from ppotune.forward.packing import to_device
from ppotune.forward.scorer import Scorer, TokenScores
from ppotune.training.terms import Targets, Terms
from ppotune.types import Experience, Row


class Seen(NamedTuple):
    """What a pass saw, without gradient."""

    terms: Terms
    reported: dict[str, Tensor]
    """Its parts of figures that replace those of `terms`."""

    @classmethod
    def joined(cls, parts: list["Seen"]) -> "Seen":
        names = dict.fromkeys(name for part in parts for name in part.reported)
        sums = {
            name: torch.stack([p.reported[name] for p in parts if name in p.reported]).sum()
            for name in names
        }
        return cls(Terms.joined([part.terms for part in parts]), sums)


Pass = Callable[[], tuple[Tensor, Seen]]


class Passes(Protocol):
    def over(self, experience: Experience, rows: list[int], weights: Tensor) -> list[Pass]:
        """Passes whose losses sum to that of these rows' tokens, with these weights."""

    def idle(self) -> Tensor:
        """A pass through the same modules, whose loss has a gradient of zero."""


@dataclass(frozen=True)
class BudgetedPasses:
    """The engine's own: as many rows at once as the token budget allows."""

    config: PPOConfig
    scorer: Scorer

    def over(self, experience: Experience, rows: list[int], weights: Tensor) -> list[Pass]:
        # Tokens are picked on the host, so that no pass waits for the device.
        mask = experience.old.rollout.mask.cpu()
        groups = self.scorer.split(experience.old.rollout, rows)
        return [partial(self._run, experience, group, mask, weights) for group in groups]

    def _run(
        self, experience: Experience, group: MicroBatch, mask: Tensor, weights: Tensor
    ) -> tuple[Tensor, Seen]:
        config, device = self.config, weights.device
        rows, columns = group.cells(mask.device)
        trained = mask[rows, columns].nonzero().squeeze(1)
        cells = to_device(rows[trained], device), to_device(columns[trained], device)
        trained = to_device(trained, device)
        scores = self.scorer.score(group, trains_entropy=bool(config.entropy_coef))
        now = TokenScores(*(column.to(device)[trained] for column in scores))
        terms = Terms.of(config, experience.kl_coef, now, Targets.at(cells, experience, weights))
        return terms.weighted(terms.loss), Seen(terms.detached(), {})

    def idle(self) -> Tensor:
        filler = MicroBatch([0], [Row((1,), (1,))], packed=False)
        scores = self.scorer.score(filler, trains_entropy=False)
        return 0 * (scores.logprobs + scores.values).sum()

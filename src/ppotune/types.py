"""The records that flow through a step.

Per-token tensors have the shape (rows, longest response). Entry [i, t] belongs to token t of
response i, and entries past a response's end are zero.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

Tokens = tuple[int, ...]
TrunkStates = tuple[Tensor, ...]
"""What the frozen blocks made of one row: a (tokens, hidden) tensor for each stack of blocks."""


@dataclass(frozen=True)
class Recording:
    """What the policy computed while it sampled a response: one entry for each token."""

    logprobs: Tensor
    values: Tensor


@dataclass(frozen=True)
class Row:
    """A prompt and a response, with whatever is already known about them."""

    prompt: Tokens
    response: Tokens
    temperature: float = 1.0
    biases: tuple[str, ...] = ()
    """The options that made sampling depart from the policy's own distribution."""
    recording: Recording | None = None
    trunk: TrunkStates | None = None
    group: Hashable = None
    """Rows that have this in common are compared with each other."""
    owner: int = 0
    """The process that runs the models on this row."""

    def bare(self) -> "Row":
        return replace(self, recording=None, trunk=None)


@dataclass(frozen=True)
class Rollout:
    """Checked rows, which of their response tokens train, and the score paid at each of those."""

    rows: tuple[Row, ...]
    mask: Tensor
    scores: Tensor
    sampling_logprobs: Tensor
    """What another sampler gave each token, or NaN where the caller named none."""

    def groups(self) -> Tensor:
        """A number from 0 for each row's group."""
        numbers: dict[Hashable, int] = {}
        each = [numbers.setdefault(row.group, len(numbers)) for row in self.rows]
        return torch.tensor(each, device=self.mask.device)


@dataclass(frozen=True)
class Assessment:
    """A rollout as the old policy and the reference see it."""

    rollout: Rollout
    logprobs: Tensor
    values: Tensor
    ref_logprobs: Tensor
    penalties: Tensor
    """The KL penalty of each token, before its coefficient."""

    def tensors(self) -> list[Tensor]:
        given = [self.rollout.mask, self.rollout.scores, self.rollout.sampling_logprobs]
        return [*given, self.logprobs, self.values, self.ref_logprobs, self.penalties]

    @classmethod
    def of(cls, rows: Sequence[Row], tensors: Sequence[Tensor]) -> "Assessment":
        """The reverse of `tensors`."""
        return cls(Rollout(tuple(rows), *tensors[:3]), *tensors[3:])


@dataclass(frozen=True)
class Experience:
    """Everything that an update needs."""

    old: Assessment
    scores: Tensor
    """Each row's total score, after scaling and clipping."""
    advantages: Tensor
    returns: Tensor
    kl_coef: float


def stacked(grids: Sequence[Tensor]) -> Tensor:
    """Per-token tensors, one below the other, with zeros where one is narrower."""
    width = max(grid.shape[1] for grid in grids)
    return torch.cat([pad(grid, (0, width - grid.shape[1])) for grid in grids])

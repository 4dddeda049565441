"""The records that flow from the sampler to the update."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from itertools import chain
from typing import Any, Literal, Self

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence

Tokens = tuple[int, ...]
TrunkStates = tuple[Tensor, ...]
"""The frozen blocks' output for one row: a (tokens, hidden) tensor for each stack of blocks."""
Metrics = dict[str, Any]
"""Floats and NumPy arrays, by name."""


@dataclass(eq=False)
class ProcessedImage:
    key: str
    inputs: dict[str, Tensor]
    """What the model's processor makes of this image alone."""
    encoded: dict[tuple[int, ...], Any] = field(default_factory=dict)
    """Each vision tower's output. It lasts as long as the rollouts that hold the image."""

    @cached_property
    def ids(self) -> list[int]:
        return list(self.inputs["input_ids"][0].tolist())

    def __reduce__(self) -> tuple[Any, ...]:
        """Another rank has towers of its own."""
        return ProcessedImage, (self.key, self.inputs)


class ImageToken(int):
    """The id of an image's token, which knows its image and equals only that image's tokens.

    So a prompt carries its images wherever it goes, and those that differ share no prefix.
    """

    image: ProcessedImage

    def __new__(cls, id_: int, image: ProcessedImage) -> Self:
        token = super().__new__(cls, id_)
        token.image = image
        return token

    def __reduce__(self) -> tuple[Any, ...]:
        return ImageToken, (int(self), self.image)

    def __hash__(self) -> int:
        return hash(_identity(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int) and _identity(self) == _identity(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: int) -> bool:
        return _identity(self) < _identity(other)

    def __gt__(self, other: int) -> bool:
        return _identity(self) > _identity(other)


def _identity(token: int) -> tuple[int, str]:
    return int(token), token.image.key if isinstance(token, ImageToken) else ""


@dataclass(frozen=True)
class Trajectory:
    """A prompt and its response, with what the sampler knows about them."""

    prompt: Tokens
    response: Tokens
    loss_mask: tuple[bool, ...] | None = None
    """Which tokens of the response train. None means all."""
    logprobs: Tensor | None = None
    """The sampler's log-prob of each response token, before top-k and the like. On the CPU."""
    temperature: float = 1.0
    finish_reason: Literal["stop", "length"] | None = None
    policy_version: int | None = None
    """The version of the weights that sampled it. None means off-policy, so importance-weighted."""
    biases: tuple[str, ...] = ()
    """The options that made sampling depart from the policy's own distribution."""
    values: Tensor | None = None
    """Set only if the sampler is exact enough for training to reuse these and `logprobs`."""
    trunk: TrunkStates | None = None
    teacher_logprobs: Tensor | None = None

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def trained(self) -> tuple[bool, ...]:
        return (True,) * len(self.response) if self.loss_mask is None else self.loss_mask

    def kl_to_teacher(self) -> Tensor:
        """Each trained token's log-prob minus the teacher's. Their sum estimates the reverse KL."""
        if self.logprobs is None or self.teacher_logprobs is None:
            return torch.zeros(len(self.response))
        return torch.where(torch.tensor(self.trained), self.logprobs - self.teacher_logprobs, 0)

    def without_states(self) -> "Trajectory":
        return replace(self, values=None, trunk=None)

    def as_of(self, version: int) -> "Trajectory":
        """Marked as off-policy, unless this version of the weights sampled it."""
        is_own = self.policy_version == version
        return self if is_own else replace(self.without_states(), policy_version=None)


@dataclass(frozen=True)
class TrainBatch:
    """A batch on its way through a step. Each stage fills in more of it.

    Its tensors have the shape (rows, longest response). Entry [i, t] belongs to token t of
    response i, and only entries within `mask` have a meaning.
    """

    trajectories: tuple[Trajectory, ...]
    groups: tuple[Hashable, ...]
    """Each row's group. Rows in one group are compared with each other."""
    ranks: tuple[int, ...]
    """The rank that each row came from."""
    mask: Tensor
    scores: Tensor
    sampler_logprobs: Tensor
    """NaN where the sampler gave none."""

    logprobs: Tensor
    """Log-probs under the old policy: the one from before this step's updates."""
    ref_logprobs: Tensor
    values: Tensor
    penalties: Tensor
    """The KL penalty of each token, before its coefficient."""

    advantages: Tensor
    returns: Tensor
    importance: Tensor

    @classmethod
    def of(
        cls,
        trajectories: Sequence[Trajectory],
        scores: Sequence[Tensor],
        groups: Sequence[Hashable],
        rank: int,
    ) -> "TrainBatch":
        """One rank's rows, with a score for each token, on the CPU."""
        mask = pad_sequence([torch.tensor(each.trained) for each in trajectories], batch_first=True)
        sampled = torch.full(mask.shape, torch.nan)
        for row, each in enumerate(trajectories):
            if each.logprobs is not None:
                sampled[row, : len(each.logprobs)] = each.logprobs
        known = mask, pad_sequence(list(scores), batch_first=True), sampled
        # Placeholders. Views of one larger tensor would each be pickled with its whole storage.
        unknown = [torch.zeros(mask.shape)] * 7
        rows = tuple(trajectories), tuple(groups), (rank,) * len(trajectories)
        return cls(*rows, *known, *unknown)

    @classmethod
    def joined(cls, parts: Sequence["TrainBatch"]) -> "TrainBatch":
        columns = ([getattr(part, each.name) for part in parts] for each in fields(cls))
        joined: list[Any] = [
            stacked(column) if isinstance(column[0], Tensor) else tuple(chain(*column))
            for column in columns
        ]
        return cls(*joined)

    @property
    def tensors(self) -> dict[str, Any]:
        return {name: grid for name, grid in vars(self).items() if isinstance(grid, Tensor)}

    def to(self, device: torch.device | str) -> "TrainBatch":
        return replace(self, **{name: grid.to(device) for name, grid in self.tensors.items()})

    def of_rows(self, rows: list[int]) -> "TrainBatch":
        columns: list[Any] = [
            column[rows] if isinstance(column, Tensor) else tuple(column[row] for row in rows)
            for column in vars(self).values()
        ]
        return TrainBatch(*columns)

    def without_states(self) -> "TrainBatch":
        return replace(self, trajectories=tuple(map(Trajectory.without_states, self.trajectories)))

    def group_numbers(self) -> Tensor:
        """A number from 0 for each row's group."""
        numbers: dict[Hashable, int] = {}
        each = [numbers.setdefault(group, len(numbers)) for group in self.groups]
        return torch.tensor(each, device=self.mask.device)

    @property
    def longest_row(self) -> int:
        return max(each.length for each in self.trajectories)

    def off_policy(self) -> Tensor:
        """The trained tokens that another policy drew and gave its log-probs for."""
        rows = self.mask.new_tensor([each.policy_version is None for each in self.trajectories])
        return self.mask & rows[:, None] & ~self.sampler_logprobs.isnan()


def stacked(grids: Sequence[Tensor]) -> Tensor:
    """Per-token tensors, one below the other, with zeros where one is narrower."""
    width = max(grid.shape[1] for grid in grids)
    return torch.cat([pad(grid, (0, width - grid.shape[1])) for grid in grids])

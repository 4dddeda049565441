"""The records that flow through a step.

Per-token tensors have the shape (rows, longest response). Entry [i, t] belongs to token t of
response i, and entries past a response's end are zero.
"""

from dataclasses import dataclass

from torch import Tensor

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


@dataclass(frozen=True)
class Rollout:
    """Checked rows, which of their response tokens train, and the score paid at each of those."""

    rows: tuple[Row, ...]
    mask: Tensor
    scores: Tensor


@dataclass(frozen=True)
class Assessment:
    """A rollout as the old policy and the reference see it."""

    rollout: Rollout
    logprobs: Tensor
    values: Tensor
    ref_logprobs: Tensor
    penalties: Tensor
    """The KL penalty of each token, before its coefficient."""


@dataclass(frozen=True)
class Experience:
    """Everything that an update needs."""

    old: Assessment
    scores: Tensor
    """Each row's total score, after scaling and clipping."""
    advantages: Tensor
    returns: Tensor

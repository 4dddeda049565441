"""Scores a rollout under the policy and the reference."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppotune.algorithm.kl import SAMPLED_PENALTIES, exact_kl
from ppotune.config import KLPenalty
from ppotune.errors import InputError, warn
from ppotune.forward.batching import MicroBatch
from ppotune.forward.head import chunks
from ppotune.forward.runner import ForwardOutput, ModelRunner
from ppotune.models.anatomy import evaluating, vocabulary_size
from ppotune.models.value_head import ValueHead
from ppotune.types import Assessment, Recording, Rollout, Row

Result = TypeVar("Result")
_SMALLEST_BUDGET = 16


class TokenScores(NamedTuple):
    """One entry for each response token of a group, row after row."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


@dataclass
class Scorer:
    policy: ModelRunner
    reference: ModelRunner
    value_head: ValueHead | None
    """None where the estimator has no critic. Values are then zero."""
    critic: ModelRunner | None
    """The model whose states the value head reads, unless that is the policy."""
    token_budget: int

    @property
    def readers(self) -> list[ModelRunner]:
        return [self.policy, self.reference, *filter(None, [self.critic])]

    @property
    def heads(self) -> list[ValueHead]:
        return [] if self.value_head is None else [self.value_head]

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as contexts:
            for reader in self.readers:
                contexts.enter_context(reader.active())
            contexts.enter_context(evaluating(*self.heads))
            yield

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """Do work that can be repeated, with half the token budget each time memory runs out."""
        while True:
            try:
                return work()
            except RuntimeError as failure:
                if not _is_out_of_memory(failure) or self.token_budget <= _SMALLEST_BUDGET:
                    raise
            # Out here the traceback has let go of the failed pass's tensors.
            gc.collect()
            self.token_budget //= 2
            warn(f"Memory ran out, so token_budget is now {self.token_budget}.")

    def split(self, rollout: Rollout, indices: list[int]) -> list[MicroBatch]:
        rows = {index: rollout.rows[index] for index in indices}
        return self.policy.split(rows, self.token_budget, self.critic)

    def score(self, group: MicroBatch, *, trains_entropy: bool) -> TokenScores:
        """The current policy's and critic's view of a group, with gradient."""
        readout = _read(self.policy, group)
        logprobs, entropy = _target_scores(group, readout, trains_entropy=trains_entropy)
        values = self._values((_read(self.critic, group) if self.critic else readout).states)
        return TokenScores(logprobs.to(values.device), entropy.to(values.device), values)

    def policy_values(self, states: Tensor) -> Tensor:
        """The values that the policy's own states give: zeros, unless the head reads those."""
        if self.critic is not None:
            return states.new_zeros(len(states), dtype=torch.float32)
        with evaluating(*self.heads):
            return self._values(states)

    def _values(self, states: Tensor) -> Tensor:
        if self.value_head is None:
            return states.new_zeros(len(states), dtype=torch.float32)
        values: Tensor = self.value_head(states).squeeze(-1)
        return values

    @torch.no_grad()
    def assess(self, rollout: Rollout, kl_penalty: KLPenalty) -> Assessment:
        """The view of the old policy and of the reference. The rows gain their trunk states."""
        rows, logprobs, values = self._under_policy(rollout)
        rollout = replace(rollout, rows=rows)
        if self.critic is not None:
            values = self._under_critic(self.critic, rollout)
        ref_logprobs, kl = self._under_reference(rollout, exact=kl_penalty == "full")
        penalties = (
            kl if kl_penalty == "full" else SAMPLED_PENALTIES[kl_penalty](logprobs - ref_logprobs)
        )
        _require_finite(
            rollout.mask, policy=logprobs, critic=values, reference=ref_logprobs + penalties
        )
        return Assessment(rollout, logprobs, values, ref_logprobs, penalties)

    def _under_policy(self, rollout: Rollout) -> tuple[tuple[Row, ...], Tensor, Tensor]:
        rows = list(rollout.rows)
        unknown = {index: row for index, row in enumerate(rows) if row.recording is None}
        for group in self.policy.split(unknown, self.token_budget):
            for index, row in zip(group.indices, self._recorded(group), strict=True):
                rows[index] = row
        recordings = [row.recording for row in rows if row.recording]
        logprobs = pad_sequence([each.logprobs for each in recordings], batch_first=True)
        values = pad_sequence([each.values for each in recordings], batch_first=True)
        return tuple(rows), logprobs.to(rollout.mask.device), values.to(rollout.mask.device)

    def _recorded(self, group: MicroBatch) -> list[Row]:
        """The rows with what sampling would have recorded."""
        layout = self.policy.layout(group)
        readout, trunk = self.policy.read_keeping_trunk(layout)
        logprobs, values = _target_scores(group, readout)[0], self.policy_values(readout.states)
        lengths = [len(row.response) for row in group.rows]
        recordings = map(Recording, logprobs.split(lengths), values.split(lengths))
        stacks = [
            where.collect(grid) for where, grid in zip(layout.placements, trunk, strict=False)
        ]
        return [
            replace(row, recording=recording, trunk=tuple(stack[i] for stack in stacks) or None)
            for i, (row, recording) in enumerate(zip(group.rows, recordings, strict=True))
        ]

    def _under_critic(self, critic: ModelRunner, rollout: Rollout) -> Tensor:
        values = torch.zeros_like(rollout.mask, dtype=torch.float32)
        for group in critic.split(dict(enumerate(rollout.rows)), self.token_budget):
            found = self._values(_read(critic, group).states)
            values[group.cells(values.device)] = found.to(values.device)
        return values

    def _under_reference(self, rollout: Rollout, *, exact: bool) -> tuple[Tensor, Tensor]:
        """The reference's log-probs and, if `exact`, the KL over the vocabulary."""
        logprobs = torch.zeros_like(rollout.mask, dtype=torch.float32)
        kl = torch.zeros_like(logprobs)
        rows = dict(enumerate(rollout.rows))
        for group in self.reference.split(rows, self.token_budget, self.policy if exact else None):
            cells = group.cells(logprobs.device)
            readout = _read(self.reference, group)
            logprobs[cells] = _target_scores(group, readout)[0].to(logprobs.device)
            if exact:
                kl[cells] = self._exact_kl(group, readout).to(kl.device)
        return logprobs, kl

    def _exact_kl(self, group: MicroBatch, reference: ForwardOutput) -> Tensor:
        policy = _read(self.policy, group)
        temperatures = group.temperatures(policy.features.device)[:, None]

        def logprobs(readout: ForwardOutput, chunk: slice) -> Tensor:
            logits = readout.logits(chunk).to(temperatures.device)
            return (logits / temperatures[chunk]).log_softmax(-1)

        parts = chunks(len(temperatures), vocabulary_size(self.policy.model))
        return torch.cat([exact_kl(logprobs(policy, c), logprobs(reference, c)) for c in parts])


def _read(reader: ModelRunner, group: MicroBatch) -> ForwardOutput:
    return reader.read(reader.layout(group), group.rows)


def _target_scores(
    group: MicroBatch, readout: ForwardOutput, *, trains_entropy: bool = False
) -> tuple[Tensor, Tensor]:
    device = readout.features.device
    targets, temperatures = group.targets(device), group.temperatures(device)
    return readout.head.score(
        readout.features, targets, temperatures, trains_entropy=trains_entropy
    )


def _is_out_of_memory(failure: RuntimeError) -> bool:
    # The CPU's allocator and Apple's raise plain errors.
    signs = ("can't allocate memory", "out of memory")
    return isinstance(failure, torch.OutOfMemoryError) or any(s in str(failure) for s in signs)


def _require_finite(mask: Tensor, **outputs: Tensor) -> None:
    for model, output in outputs.items():
        if bad := (mask & ~output.isfinite()).any(1).nonzero().flatten().tolist():
            raise InputError(
                f"The {model} gives NaN or infinite outputs for row {bad[0]}. Check its weights, "
                "and if it is in float16, load it in bfloat16 or float32."
            )

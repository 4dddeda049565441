"""Scores a rollout under the policy and the reference."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ppotune.algorithm.kl import SAMPLED_PENALTIES, exact_kl
from ppotune.config import KLPenalty
from ppotune.errors import InputError, warn
from ppotune.models.anatomy import evaluating, vocabulary_size
from ppotune.models.value_head import ValueHead
from ppotune.rollout import Assessment, Recording, Rollout, Row
from ppotune.scoring.batching import Group
from ppotune.scoring.head import chunks
from ppotune.scoring.reader import Reader, Readout

Result = TypeVar("Result")
_SMALLEST_BUDGET = 16


class TokenScores(NamedTuple):
    """One entry for each response token of a group, row after row."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor


@dataclass
class Scorer:
    policy: Reader
    value_head: ValueHead
    reference: Reader
    token_budget: int

    @contextmanager
    def active(self) -> Iterator[None]:
        with self.policy.active(), self.reference.active(), evaluating(self.value_head):
            yield

    def within_memory(self, work: Callable[[], Result]) -> Result:
        """Do work that can be repeated, with half the token budget each time memory runs out."""
        while True:
            try:
                return work()
            except torch.OutOfMemoryError:
                if self.token_budget <= _SMALLEST_BUDGET:
                    raise
            # Out here the traceback has let go of the failed pass's tensors.
            gc.collect()
            self.token_budget //= 2
            warn(f"Memory ran out, so token_budget is now {self.token_budget}.")

    def split(self, rollout: Rollout, indices: list[int]) -> list[Group]:
        return self.policy.split({i: rollout.rows[i] for i in indices}, self.token_budget)

    def score(self, group: Group) -> TokenScores:
        """The current policy's view of a group, with gradient."""
        return self._scores(group, self.policy.read(group.layout(self.policy.model), group.rows))

    @torch.no_grad()
    def assess(self, rollout: Rollout, kl_penalty: KLPenalty) -> Assessment:
        """The view of the old policy and of the reference. The rows gain their trunk states."""
        rows, logprobs, values = self._under_policy(rollout)
        rollout = replace(rollout, rows=rows)
        ref_logprobs, kl = self._under_reference(rollout, exact=kl_penalty == "full")
        penalties = (
            kl if kl_penalty == "full" else SAMPLED_PENALTIES[kl_penalty](logprobs - ref_logprobs)
        )
        _require_finite(rollout.mask, policy=logprobs + values, reference=ref_logprobs + penalties)
        return Assessment(rollout, logprobs, values, ref_logprobs, penalties)

    def _scores(self, group: Group, readout: Readout) -> TokenScores:
        logprobs, entropy = _target_scores(group, readout)
        values = self.value_head(readout.states).squeeze(-1)
        return TokenScores(logprobs.to(values.device), entropy.to(values.device), values)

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

    def _recorded(self, group: Group) -> list[Row]:
        """The rows with what sampling would have recorded."""
        layout = group.layout(self.policy.model)
        readout, trunk = self.policy.read_keeping_trunk(layout)
        scores = self._scores(group, readout)
        lengths = [len(row.response) for row in group.rows]
        recordings = map(Recording, scores.logprobs.split(lengths), scores.values.split(lengths))
        stacks = [
            where.collect(grid) for where, grid in zip(layout.placements, trunk, strict=False)
        ]
        return [
            replace(row, recording=recording, trunk=tuple(stack[i] for stack in stacks) or None)
            for i, (row, recording) in enumerate(zip(group.rows, recordings, strict=True))
        ]

    def _under_reference(self, rollout: Rollout, *, exact: bool) -> tuple[Tensor, Tensor]:
        """The reference's log-probs and, if `exact`, the KL over the vocabulary."""
        logprobs = torch.zeros_like(rollout.mask, dtype=torch.float32)
        kl = torch.zeros_like(logprobs)
        # The exact KL reads both models on the same groups, so those must suit both.
        paths = self.reference.paths & self.policy.paths if exact else self.reference.paths
        splitter = replace(self.reference, paths=paths)
        for group in splitter.split(dict(enumerate(rollout.rows)), self.token_budget):
            cells = group.cells(logprobs.device)
            readout = self.reference.read(group.layout(self.reference.model), group.rows)
            logprobs[cells] = _target_scores(group, readout)[0].to(logprobs.device)
            if exact:
                kl[cells] = self._exact_kl(group, readout).to(kl.device)
        return logprobs, kl

    def _exact_kl(self, group: Group, reference: Readout) -> Tensor:
        policy = self.policy.read(group.layout(self.policy.model), group.rows)
        temperatures = group.temperatures(policy.features.device)[:, None]

        def logprobs(readout: Readout, chunk: slice) -> Tensor:
            logits = readout.logits(chunk).to(temperatures.device)
            return (logits / temperatures[chunk]).log_softmax(-1)

        parts = chunks(len(temperatures), vocabulary_size(self.policy.model))
        return torch.cat([exact_kl(logprobs(policy, c), logprobs(reference, c)) for c in parts])


def _target_scores(group: Group, readout: Readout) -> tuple[Tensor, Tensor]:
    device = readout.features.device
    return readout.head.score(readout.features, group.targets(device), group.temperatures(device))


def _require_finite(mask: Tensor, **outputs: Tensor) -> None:
    for model, output in outputs.items():
        if bad := (mask & ~output.isfinite()).any(1).nonzero().flatten().tolist():
            raise InputError(
                f"The {model} gives NaN or infinite outputs for row {bad[0]}. Check its weights, "
                "and if it is in float16, load it in bfloat16 or float32."
            )

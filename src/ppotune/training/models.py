"""The policy, the reference and the critic, and the forward passes that a step asks of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.kl import exact_kl
from ppotune.devices import to_device
from ppotune.forward.head import chunks
from ppotune.forward.packing import MicroBatch
from ppotune.forward.runner import ForwardOutput, ModelRunner
from ppotune.models.model_utils import evaluating, vocabulary_size
from ppotune.models.value_head import ValueHead
from ppotune.training.budget import Budget
from ppotune.training.router_loss import forward_with_imbalance
from ppotune.types import TrainBatch


class Predictions(NamedTuple):
    """A forward pass's outputs, with gradients. The first three are per response token."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor
    imbalance: Tensor | None
    """Each row's balancing loss, if that is trained."""


@dataclass
class Models:
    policy: ModelRunner
    reference: ModelRunner | None
    critic: ModelRunner | None
    """The model whose states the value head reads, unless that is the policy."""
    value_head: ValueHead | None
    """None where the estimator has no critic. Values are then zero."""
    budget: Budget
    router_coef: float = 0.0
    """The weight of the policy's balancing loss."""
    version: int = 0
    """The version of the policy's weights. Code that changes them must increment it."""

    @property
    def runners(self) -> dict[str, ModelRunner]:
        """The runners that exist, keyed by field name."""
        roles = {"policy": self.policy, "reference": self.reference, "critic": self.critic}
        return {role: runner for role, runner in roles.items() if runner is not None}

    @contextmanager
    def active(self) -> Iterator[None]:
        with ExitStack() as contexts:
            for runner in self.runners.values():
                contexts.enter_context(runner.active())
            contexts.enter_context(evaluating(*filter(None, [self.value_head])))
            yield

    def forward(self, micro_batch: MicroBatch, *, trains_entropy: bool) -> Predictions:
        if self.router_coef:
            output, imbalance = forward_with_imbalance(self.policy, micro_batch)
        else:
            output, imbalance = self.policy.forward(micro_batch), None
        logprobs, entropy = output.log_probs(micro_batch, trains_entropy=trains_entropy)
        values = self._values((self.critic.forward(micro_batch) if self.critic else output).states)
        return Predictions(logprobs, entropy, values, imbalance)

    def policy_values(self, states: Tensor) -> Tensor:
        """Values from the policy's hidden states. Zeros unless the value head reads those."""
        if self.critic is not None:
            return states.new_zeros(len(states), dtype=torch.float32)
        with evaluating(*filter(None, [self.value_head])):
            return self._values(states)

    def _values(self, states: Tensor) -> Tensor:
        if self.value_head is None:
            return states.new_zeros(len(states), dtype=torch.float32)
        values: Tensor = self.value_head(states).squeeze(-1)
        return values

    @torch.no_grad()
    def with_old_policy(self, batch: TrainBatch) -> TrainBatch:
        """Fills in `logprobs` and `values`. The trajectories gain their trunk states."""
        logprobs, values = torch.zeros_like(batch.scores), torch.zeros_like(batch.scores)
        rows, unknown = dict(enumerate(batch.trajectories)), {}
        for row, each in rows.items():
            if each.values is None or each.logprobs is None:
                unknown[row] = each
            else:
                logprobs[row, : len(each.response)] = each.logprobs
                values[row, : len(each.response)] = each.values
        for micro_batch in self.policy.split(unknown, self.budget.tokens):
            output, trunks = self.policy.forward_keeping_trunks(micro_batch)
            _fill(logprobs, micro_batch, output.log_probs(micro_batch)[0])
            _fill(values, micro_batch, self.policy_values(output.states))
            for row, trunk in zip(micro_batch.rows, trunks, strict=True):
                rows[row] = replace(rows[row], trunk=trunk or None)
        if self.critic is not None:
            for micro_batch in self.critic.split(rows, self.budget.tokens):
                _fill(values, micro_batch, self._values(self.critic.forward(micro_batch).states))
        return replace(batch, trajectories=tuple(rows.values()), logprobs=logprobs, values=values)

    @torch.no_grad()
    def with_reference(self, batch: TrainBatch, *, exact: bool) -> TrainBatch:
        """Fills in `ref_logprobs` and, if `exact`, the KL over the vocabulary as `penalties`."""
        if self.reference is None:
            return replace(batch, ref_logprobs=batch.logprobs)
        logprobs, kl = torch.zeros_like(batch.scores), torch.zeros_like(batch.scores)
        rows, partner = dict(enumerate(batch.trajectories)), self.policy if exact else None
        for micro_batch in self.reference.split(rows, self.budget.tokens, partner):
            output = self.reference.forward(micro_batch)
            _fill(logprobs, micro_batch, output.log_probs(micro_batch)[0])
            if exact:
                _fill(kl, micro_batch, self._exact_kl(micro_batch, output))
        return replace(batch, ref_logprobs=logprobs, penalties=kl)

    def _exact_kl(self, micro_batch: MicroBatch, reference: ForwardOutput) -> Tensor:
        policy = self.policy.forward(micro_batch)
        temperatures = micro_batch.temperatures(policy.features.device)[:, None]

        def logprobs(output: ForwardOutput, chunk: slice) -> Tensor:
            return (output.logits(chunk).to(temperatures) / temperatures[chunk]).log_softmax(-1)

        parts = chunks(len(temperatures), vocabulary_size(self.policy.model))
        return torch.cat([exact_kl(logprobs(policy, c), logprobs(reference, c)) for c in parts])


def _fill(grid: Tensor, micro_batch: MicroBatch, by_token: Tensor) -> None:
    rows, columns = (to_device(index, grid.device) for index in micro_batch.token_index())
    grid[rows, columns] = by_token.to(grid.device)

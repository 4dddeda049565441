"""The losses, token by token, so that any split of a batch into whole rows sums to the same total.

To add a policy loss, write a function like `ppo`, enter it in `POLICY_LOSSES`, and add its name to
`PolicyLoss` in config.py. Its gradient must be zero where the advantage is, since such rows may be
skipped. A term that does not vanish there belongs in `compute_losses`.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.kl import loss_penalty
from ppotune.config import PolicyLoss, PPOConfig


class LossInputs(NamedTuple):
    """One entry for each trained token of a micro-batch. The first three have gradients."""

    logprobs: Tensor
    entropy: Tensor
    values: Tensor

    old_logprobs: Tensor
    ref_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor
    importance: Tensor
    """Corrects for a sampler that is not the old policy. Otherwise it is 1."""
    weights: Tensor
    """Each token's share of the update's loss."""
    sequence_ids: Tensor
    """The token's response, numbered from 0 within the micro-batch."""

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.old_logprobs


class ClippedLoss(NamedTuple):
    loss: Tensor
    clipped: Tensor
    """Where the clip took effect. All False for a loss without one."""


class Losses(NamedTuple):
    """One entry for each token. Only `total` has the coefficients applied."""

    total: Tensor
    policy: ClippedLoss
    value: ClippedLoss
    kl: Tensor


def ppo(inputs: LossInputs, config: PPOConfig) -> ClippedLoss:
    """Clips each token's probability ratio (Schulman et al., 2017)."""
    return clipped_surrogate(inputs.log_ratio.exp(), inputs.advantages, *config.clip_range)


def gspo(inputs: LossInputs, config: PPOConfig) -> ClippedLoss:
    """Clips one ratio for each response: its tokens' geometric mean (Zheng et al., 2025)."""
    ratio = sequence_means(inputs.log_ratio, inputs.sequence_ids).exp()
    return clipped_surrogate(ratio, inputs.advantages, *config.clip_range)


def cispo(inputs: LossInputs, config: PPOConfig) -> ClippedLoss:
    """Weighs each log-prob by its capped ratio, so no token loses its gradient (MiniMax, 2025)."""
    ratio, cap = inputs.log_ratio.detach().exp(), 1 + config.clip_range[1]
    return ClippedLoss(-ratio.clamp(max=cap) * inputs.advantages * inputs.logprobs, ratio > cap)


POLICY_LOSSES: dict[PolicyLoss, Callable[[LossInputs, PPOConfig], ClippedLoss]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
}


def compute_losses(inputs: LossInputs, config: PPOConfig, kl_coef: float) -> Losses:
    """An update descends the sum of `inputs.weights * total`."""
    policy = POLICY_LOSSES[config.policy_loss](inputs, config)
    policy = policy._replace(loss=inputs.importance * policy.loss)
    value = value_loss(inputs.values, inputs.old_values, inputs.returns, config.cliprange_value)
    total, kl = policy.loss, torch.zeros_like(policy.loss)
    if config.penalises_in_loss:
        drift = inputs.logprobs - inputs.ref_logprobs
        kl = loss_penalty(config.kl_penalty, drift, inputs.log_ratio)
        total = total + kl_coef * kl
    if config.has_critic:
        total = total + config.vf_coef * value.loss
    if config.entropy_coef:
        total = total - config.entropy_coef * inputs.entropy
    return Losses(total, policy, value, kl)


def clipped_surrogate(ratio: Tensor, advantages: Tensor, below: float, above: float) -> ClippedLoss:
    bounded = ratio.clamp(1 - below, 1 + above)
    return _pessimistic(-advantages * ratio, -advantages * bounded)


def value_loss(
    values: Tensor, old_values: Tensor, returns: Tensor, cliprange: float
) -> ClippedLoss:
    bounded = values.clamp(old_values - cliprange, old_values + cliprange)
    return _pessimistic((values - returns).square() / 2, (bounded - returns).square() / 2)


def _pessimistic(free: Tensor, clipped: Tensor) -> ClippedLoss:
    return ClippedLoss(torch.maximum(free, clipped), clipped > free)


def sequence_means(values: Tensor, sequence_ids: Tensor) -> Tensor:
    """For each token, the mean over its response."""
    sums = torch.zeros_like(values).index_add(0, sequence_ids, values)
    counts = torch.zeros_like(values).index_add(0, sequence_ids, torch.ones_like(values))
    return sums[sequence_ids] / counts[sequence_ids]


def token_weights(mask: Tensor, config: PPOConfig) -> Tensor:
    """Each trained token's share of the loss of these rows."""
    if config.loss_averaging == "constant":
        # No divisor depends on what was sampled, so none favours a length (Liu et al., 2025).
        return mask / (len(mask) * config.constant_length)
    if config.loss_averaging == "sequence":
        return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    return mask / mask.sum()

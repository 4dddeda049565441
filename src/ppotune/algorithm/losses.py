"""Per-token losses, so that any split of a batch into whole rows sums to the same total.

Built-in policy losses (`POLICY_LOSSES`) and user-defined ones all have the signature of `ppo`.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.kl import loss_penalty
from ppotune.engine_config import EngineConfig, LossConfig
from ppotune.errors import InputError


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
    """The importance weight for a sampler that differs from the old policy, or else 1."""
    weights: Tensor
    """Each token's share of the update's loss."""
    sequence_ids: Tensor
    """The index of the token's response, numbered from 0 within the micro-batch."""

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
    value: ClippedLoss | None
    kl: Tensor


def ppo(inputs: LossInputs, config: LossConfig) -> ClippedLoss:
    """Clips each token's probability ratio (Schulman et al., 2017)."""
    return clipped_surrogate(inputs.log_ratio.exp(), inputs.advantages, config)


def gspo(inputs: LossInputs, config: LossConfig) -> ClippedLoss:
    """Clips one ratio for each response: its tokens' geometric mean (Zheng et al., 2025)."""
    ratio = sequence_means(inputs.log_ratio, inputs.sequence_ids).exp()
    return clipped_surrogate(ratio, inputs.advantages, config)


def cispo(inputs: LossInputs, config: LossConfig) -> ClippedLoss:
    """Weighs each log-prob by its capped ratio, so no token loses its gradient (MiniMax, 2025)."""
    ratio, cap = inputs.log_ratio.detach().exp(), 1 + config.clip_high
    return ClippedLoss(-ratio.clamp(max=cap) * inputs.advantages * inputs.logprobs, ratio > cap)


POLICY_LOSSES: dict[str, Callable[[LossInputs, LossConfig], ClippedLoss]] = {
    "ppo": ppo,
    "gspo": gspo,
    "cispo": cispo,
}


def needs_advantage(config: LossConfig) -> bool:
    """Whether the loss has no gradient at zero advantage. A user's function has to say so."""
    return bool(getattr(config.policy_loss, "needs_advantage", isinstance(config.policy_loss, str)))


def compute_losses(inputs: LossInputs, config: EngineConfig, kl_coef: float) -> Losses:
    """Compute the per-token losses. An update minimises the sum of `inputs.weights * total`."""
    policy = policy_loss(inputs, config.loss)
    total, value, kl = policy.loss, None, torch.zeros_like(policy.loss)
    if config.kl.in_loss:
        drift = inputs.logprobs - inputs.ref_logprobs
        kl = loss_penalty(config.kl.penalty, drift, inputs.log_ratio)
        total = total + kl_coef * kl
    if critic := config.critic:
        value = value_loss(inputs.values, inputs.old_values, inputs.returns, critic.clip)
        total = total + critic.loss_coef * value.loss
    if config.loss.entropy_coef:
        total = total - config.loss.entropy_coef * inputs.entropy
    return Losses(total, policy, value, kl)


def policy_loss(inputs: LossInputs, config: LossConfig) -> ClippedLoss:
    """The configured loss, importance-weighted. Its function returns loss or (loss, clipped)."""
    chosen = config.policy_loss
    result = (POLICY_LOSSES[chosen] if isinstance(chosen, str) else chosen)(inputs, config)
    loss, clipped = result if isinstance(result, tuple) and len(result) == 2 else (result, None)
    if not isinstance(loss, Tensor) or loss.shape != inputs.logprobs.shape:
        raise InputError(
            f"policy_loss returned {getattr(loss, 'shape', type(loss))} for {len(inputs.logprobs)} "
            "tokens. Return a tensor with each token's loss, which ppotune then averages."
        )
    if inputs.logprobs.requires_grad and not loss.requires_grad:
        raise InputError("policy_loss has no gradient. Compute it from inputs.logprobs.")
    clipped = torch.zeros_like(loss) if clipped is None else clipped
    if not isinstance(clipped, Tensor) or clipped.shape != loss.shape:
        raise InputError(
            "The second result of policy_loss must say where it was clipped, in a tensor with a "
            "flag for each token. Return that, or the loss alone."
        )
    return ClippedLoss(inputs.importance * loss, clipped.bool())


def clipped_surrogate(ratio: Tensor, advantages: Tensor, config: LossConfig) -> ClippedLoss:
    bounded = ratio.clamp(1 - config.clip_low, 1 + config.clip_high)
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


def token_weights(mask: Tensor, config: LossConfig, rows: Sequence[int] = ()) -> Tensor:
    """Each trained token's share of the loss of a minibatch, which has these rows of the batch."""
    if callable(config.averaging):
        return torch.where(mask, config.averaging(mask, rows), 0)
    if config.averaging == "constant":
        # A constant divisor avoids a bias towards any response length (Liu et al., 2025).
        return mask / (len(mask) * config.length)
    if config.averaging == "sequence":
        return mask / (mask.sum(1, keepdim=True).clamp(min=1) * len(mask))
    return mask / mask.sum()

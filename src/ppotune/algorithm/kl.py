"""The KL penalty and the controllers of its coefficient."""

from collections.abc import Callable

import torch
from torch import Tensor

# Below this log-ratio, k3's exp() could overflow in the backward pass.
_LOWEST_LOG_RATIO = -20.0


def k3(log_ratio: Tensor) -> Tensor:
    """An unbiased estimate of KL that is never negative (Schulman, 2020)."""
    log_ratio = log_ratio.clamp(min=_LOWEST_LOG_RATIO)
    return (torch.expm1(-log_ratio) + log_ratio).clamp(min=0)


SAMPLED_PENALTIES: dict[str, Callable[[Tensor], Tensor]] = {
    "kl": lambda log_ratio: log_ratio,
    "abs": torch.abs,
    "mse": lambda log_ratio: log_ratio.square() / 2,
    "k3": k3,
}
"""Penalties that need only the sampled token's log-ratio between policy and reference."""


def loss_penalty(kind: str, log_ratio: Tensor, log_ratio_to_old: Tensor) -> Tensor:
    """The penalty as a term of the loss, whose gradient is that of KL(policy || reference).

    The log-ratio's gradient is zero in expectation, so "kl" uses half its square instead. k3's
    gradient is that of KL(reference || policy) until k3 is weighted by the ratio to the old policy.
    """
    penalty = SAMPLED_PENALTIES["mse" if kind == "kl" else kind](log_ratio)
    return penalty * log_ratio_to_old.exp() if kind == "k3" else penalty


def exact_kl(logprobs: Tensor, ref_logprobs: Tensor) -> Tensor:
    """KL(policy || reference) between distributions over the last axis."""
    probabilities = logprobs.exp()
    return torch.where(probabilities > 0, probabilities * (logprobs - ref_logprobs), 0).sum(-1)


class FixedKLController:
    """Holds the coefficient at `value`."""

    def __init__(self, kl_coef: float) -> None:
        self.value = kl_coef

    def update(self, current: float, n_steps: int) -> None:
        """Do nothing, whatever the mean KL (`current`) and the batch size (`n_steps`)."""


class AdaptiveKLController:
    """Steers the coefficient so that KL approaches a target (Ziegler et al., 2019)."""

    def __init__(self, init_kl_coef: float, target: float, horizon: float) -> None:
        self.value = init_kl_coef
        self.target = target
        self.horizon = horizon

    def update(self, current: float, n_steps: int) -> None:
        """Adjust the coefficient, given a step's mean KL and its batch size, `n_steps`."""
        error = min(max(float(current) / self.target - 1, -0.2), 0.2)
        self.value *= 1 + error * n_steps / self.horizon

"""Advantage estimators. Built-in and user-defined ones all have the signature of `grpo`."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm import advantages
from ppotune.algorithm.masked import masked_sum, masked_whiten
from ppotune.engine_config import AdvantageConfig
from ppotune.errors import InputError


class AdvantageInputs(NamedTuple):
    """The batch, gathered from all ranks. The first three fields have shape (rows, tokens)."""

    rewards: Tensor
    """Each token's score, minus its KL penalty unless the penalty is in the loss."""
    mask: Tensor
    values: Tensor
    """The critic's values, or zeros if there is no critic."""
    groups: Tensor
    """Each row's group, numbered from 0."""

    @property
    def totals(self) -> Tensor:
        """Each row's summed reward."""
        return masked_sum(self.rewards, self.mask, 1)


def gae(inputs: AdvantageInputs, config: AdvantageConfig) -> tuple[Tensor, Tensor]:
    rewards, mask = _whitened_rewards(inputs, config), inputs.mask
    estimates, returns = advantages.gae(rewards, inputs.values, mask, config.gamma, config.lam)
    return advantages.normalised_advantages(estimates, mask), returns


def reinforce_plus_plus(inputs: AdvantageInputs, config: AdvantageConfig) -> tuple[Tensor, Tensor]:
    rewards = _whitened_rewards(inputs, config)
    return advantages.reinforce_plus_plus(rewards, inputs.mask, config.gamma)


def grpo(inputs: AdvantageInputs, config: AdvantageConfig) -> Tensor:
    return advantages.grpo(inputs.totals, inputs.groups, scale=config.scale_by_group_std)


def rloo(inputs: AdvantageInputs, config: AdvantageConfig) -> Tensor:
    return advantages.rloo(inputs.totals, inputs.groups)


ESTIMATORS: dict[str, Callable[[AdvantageInputs, AdvantageConfig], object]] = {
    "gae": gae,
    "grpo": grpo,
    "rloo": rloo,
    "reinforce++": reinforce_plus_plus,
}


def estimate(
    inputs: AdvantageInputs, config: AdvantageConfig, *, has_critic: bool
) -> tuple[Tensor, Tensor]:
    """Each token's advantage and return, by the configured estimator.

    An estimator returns advantages or (advantages, returns), either per row or per token.
    """
    chosen = config.estimator
    result = (ESTIMATORS[chosen] if isinstance(chosen, str) else chosen)(inputs, config)
    results = result if isinstance(result, tuple) and len(result) == 2 else (result, inputs.totals)
    if has_critic and results is not result:
        raise InputError(
            "advantage_estimator has a critic, which needs targets. Return (advantages, returns)."
        )
    estimates, returns = (_by_token(each, inputs.mask) for each in results)
    if callable(chosen) and not (estimates + returns).isfinite().all():
        raise InputError(
            "advantage_estimator returned numbers that are not finite. Check for a division by "
            "zero, as in a group of one or with equal rewards."
        )
    return estimates, returns


def _by_token(result: object, mask: Tensor) -> Tensor:
    if not isinstance(result, Tensor) or result.shape not in (mask.shape, mask.shape[:1]):
        raise InputError(
            f"advantage_estimator returned {getattr(result, 'shape', type(result))}. Return a "
            f"tensor for each row, of shape ({len(mask)},), or each token, {tuple(mask.shape)}."
        )
    return torch.where(mask, result.to(mask.device, torch.float32).reshape(len(mask), -1), 0)


def _whitened_rewards(inputs: AdvantageInputs, config: AdvantageConfig) -> Tensor:
    if not config.whiten_rewards:
        return inputs.rewards
    return masked_whiten(inputs.rewards, inputs.mask, shift_mean=False)

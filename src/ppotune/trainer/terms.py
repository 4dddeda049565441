"""PPO's loss and its ingredients, token by token, and their means."""

from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.losses import policy_loss, value_loss
from ppotune.algorithm.masked import variance
from ppotune.config import PPOConfig


class Terms(NamedTuple):
    """What an update saw: one entry for each trained token."""

    policy_loss: Tensor
    policy_clipped: Tensor
    value_loss: Tensor
    value_clipped: Tensor
    log_ratio: Tensor
    entropy: Tensor
    advantages: Tensor
    values: Tensor
    old_values: Tensor
    returns: Tensor

    @classmethod
    def of(
        cls,
        config: PPOConfig,
        entropy: Tensor,
        log_ratio: Tensor,
        advantages: Tensor,
        values: Tensor,
        old_values: Tensor,
        returns: Tensor,
    ) -> "Terms":
        policy = policy_loss(log_ratio.exp(), advantages, config.cliprange)
        value = value_loss(values, old_values, returns, config.cliprange_value)
        return cls(*policy, *value, log_ratio, entropy, advantages, values, old_values, returns)

    @classmethod
    def joined(cls, parts: list["Terms"]) -> "Terms":
        return cls(*(torch.cat(column).detach() for column in zip(*parts, strict=True)))

    def approximate_kl(self) -> Tensor:
        """An estimate of KL from the old policy that is never negative."""
        return self.log_ratio.square().mean() / 2

    def loss(self, vf_coef: float) -> Tensor:
        return self.policy_loss + vf_coef * self.value_loss

    def figures(self, vf_coef: float) -> dict[str, Tensor]:
        return {
            "ppo/loss/policy": self.policy_loss.mean(),
            "ppo/loss/value": self.value_loss.mean(),
            "ppo/loss/total": self.loss(vf_coef).mean(),
            "ppo/policy/entropy": self.entropy.mean(),
            "ppo/policy/approxkl": self.approximate_kl(),
            "ppo/policy/policykl": -self.log_ratio.mean(),
            "ppo/policy/clipfrac": self.policy_clipped.float().mean(),
            "ppo/policy/advantages_mean": self.advantages.mean(),
            "ppo/returns/mean": self.returns.mean(),
            "ppo/returns/var": variance(self.returns),
            "ppo/val/vpred": self.values.mean(),
            "ppo/val/error": (self.values - self.returns).square().mean(),
            "ppo/val/clipfrac": self.value_clipped.float().mean(),
            "ppo/val/mean": self.old_values.mean(),
            "ppo/val/var": variance(self.old_values),
        }

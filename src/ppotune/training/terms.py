"""The loss and its ingredients, token by token, and their means."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.kl import loss_penalty
from ppotune.algorithm.losses import policy_loss, value_loss
from ppotune.algorithm.masked import variance
from ppotune.config import PPOConfig
from ppotune.forward.scorer import TokenScores
from ppotune.types import Experience


class Targets(NamedTuple):
    """What stands fixed during an update: one entry for each trained token."""

    weights: Tensor
    """Each token's share of the update's loss."""
    old_logprobs: Tensor
    ref_logprobs: Tensor
    old_values: Tensor
    advantages: Tensor
    returns: Tensor

    @classmethod
    def at(cls, cells: Any, experience: Experience, weights: Tensor) -> "Targets":
        old = experience.old
        olds = old.logprobs, old.ref_logprobs, old.values
        grids = (weights, *olds, experience.advantages, experience.returns)
        return cls(*(grid[cells] for grid in grids))


class Terms(NamedTuple):
    """What an update saw: one entry for each trained token."""

    weights: Tensor
    loss: Tensor
    policy_loss: Tensor
    policy_clipped: Tensor
    value_loss: Tensor
    value_clipped: Tensor
    kl_loss: Tensor
    log_ratio: Tensor
    entropy: Tensor
    advantages: Tensor
    values: Tensor
    old_values: Tensor
    returns: Tensor

    @classmethod
    def of(cls, config: PPOConfig, kl_coef: float, now: TokenScores, fixed: Targets) -> "Terms":
        log_ratio, below = now.logprobs - fixed.old_logprobs, config.cliprange
        policy = policy_loss(
            log_ratio.exp(), fixed.advantages, below, config.cliprange_high or below
        )
        value = value_loss(now.values, fixed.old_values, fixed.returns, config.cliprange_value)
        kl = torch.zeros_like(log_ratio)
        if config.penalises_in_loss:
            kl = loss_penalty(config.kl_penalty, now.logprobs - fixed.ref_logprobs)
        loss = policy.loss + kl_coef * kl
        if config.has_critic:
            loss = loss + config.vf_coef * value.loss
        if config.entropy_coef:
            loss = loss - config.entropy_coef * now.entropy
        seen = (now.entropy, fixed.advantages, now.values, fixed.old_values, fixed.returns)
        return cls(fixed.weights, loss, *policy, *value, kl, log_ratio, *seen)

    @classmethod
    def joined(cls, parts: list["Terms"]) -> "Terms":
        return cls(*(torch.cat(column).detach() for column in zip(*parts, strict=True)))

    def detached(self) -> "Terms":
        return Terms(*(column.detach() for column in self))

    def weighted(self, column: Tensor) -> Tensor:
        """These tokens' part of the update's mean."""
        return (self.weights * column).sum()

    def approximate_kl(self) -> Tensor:
        """An estimate of KL from the old policy that is never negative."""
        return self.log_ratio.square().mean() / 2

    def figures(self, config: PPOConfig) -> dict[str, Tensor]:
        figures = {
            "ppo/loss/policy": self.weighted(self.policy_loss),
            "ppo/loss/total": self.weighted(self.loss),
            "ppo/policy/entropy": self.entropy.mean(),
            "ppo/policy/approxkl": self.approximate_kl(),
            "ppo/policy/policykl": -self.log_ratio.mean(),
            "ppo/policy/clipfrac": self.policy_clipped.float().mean(),
            "ppo/policy/advantages_mean": self.advantages.mean(),
            "ppo/returns/mean": self.returns.mean(),
            "ppo/returns/var": variance(self.returns),
        }
        if config.penalises_in_loss:
            figures["ppo/loss/kl"] = self.weighted(self.kl_loss)
        if config.has_critic:
            figures |= {
                "ppo/loss/value": self.weighted(self.value_loss),
                "ppo/val/vpred": self.values.mean(),
                "ppo/val/error": (self.values - self.returns).square().mean(),
                "ppo/val/clipfrac": self.value_clipped.float().mean(),
                "ppo/val/mean": self.old_values.mean(),
                "ppo/val/var": variance(self.old_values),
            }
        return figures

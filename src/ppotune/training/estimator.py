"""From an assessed rollout to advantages and returns."""

import torch
from torch import Tensor

from ppotune.algorithm.advantages import (
    gae,
    grpo,
    importance_weights,
    normalised_advantages,
    reinforce_plus_plus,
    rloo,
    token_rewards,
)
from ppotune.algorithm.masked import masked_sum, masked_whiten
from ppotune.algorithm.scores import RunningMoments, scaled_scores
from ppotune.config import PPOConfig
from ppotune.types import Assessment, Rollout


class Estimator:
    def __init__(self, config: PPOConfig) -> None:
        self.config = config
        self.moments = RunningMoments()

    def scores(self, rollout: Rollout) -> Tensor:
        """Scale and clip. With scaling, the batch joins the running moments."""
        config, scores = self.config, rollout.scores
        if config.use_score_scaling:
            self.moments = self.moments.merged(scores.sum(1))
            scores = scaled_scores(scores, rollout.mask, self.moments, centre=config.use_score_norm)
        if config.score_clip is not None:
            scores = scores.clamp(-config.score_clip, config.score_clip)
        return scores

    def rewards(self, old: Assessment, scores: Tensor, kl_coef: float) -> tuple[Assessment, Tensor]:
        kl_coef = 0.0 if self.config.penalises_in_loss else kl_coef
        return old, token_rewards(scores, old.penalties, old.rollout.mask, kl_coef)

    def advantages(self, old: Assessment, rewards: Tensor) -> tuple[Assessment, Tensor, Tensor]:
        """Advantages, and returns."""
        config, mask = self.config, old.rollout.mask
        if not config.compares_in_groups:
            return old, *self.across_the_batch(old.values, rewards, mask)
        totals, groups = masked_sum(rewards, mask, 1), old.rollout.groups()
        if config.advantage_estimator == "grpo":
            each = grpo(totals, groups, scale=config.scale_by_group_std)
        else:
            each = rloo(totals, groups)
        return old, torch.where(mask, each[:, None], 0), torch.where(mask, totals[:, None], 0)

    def across_the_batch(
        self, values: Tensor, rewards: Tensor, mask: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Advantages and returns by the estimators that need no groups."""
        config = self.config
        if config.whiten_rewards:
            rewards = masked_whiten(rewards, mask, shift_mean=False)
        if not config.has_critic:
            return reinforce_plus_plus(rewards, mask, config.gamma)
        advantages, returns = gae(rewards, values, mask, config.gamma, config.lam)
        return normalised_advantages(advantages, mask), returns

    def importance(self, old: Assessment) -> Tensor:
        most = self.config.max_importance_weight
        return importance_weights(old.logprobs, old.rollout.sampling_logprobs, most)

"""From an assessed rollout to advantages and returns."""

from torch import Tensor

from ppotune.algorithm.advantages import gae, normalised_advantages, token_rewards
from ppotune.algorithm.masked import masked_whiten
from ppotune.algorithm.scores import RunningMoments, scaled_scores
from ppotune.config import PPOConfig
from ppotune.rollout import Assessment, Rollout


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

    def rewards(self, old: Assessment, scores: Tensor, kl_coef: float) -> Tensor:
        return token_rewards(scores, old.penalties, old.rollout.mask, kl_coef)

    def advantages(self, values: Tensor, rewards: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
        """Normalised advantages, and returns."""
        if self.config.whiten_rewards:
            rewards = masked_whiten(rewards, mask, shift_mean=False)
        advantages, returns = gae(rewards, values, mask, self.config.gamma, self.config.lam)
        return normalised_advantages(advantages, mask), returns

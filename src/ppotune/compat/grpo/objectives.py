"""TRL's advantages, losses and ways to average them, as the functions that the engine takes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ppotune.algorithm.estimators import AdvantageInputs
from ppotune.algorithm.kl import k3
from ppotune.algorithm.losses import ClippedLoss, LossInputs, sequence_means
from ppotune.rollouts import Rollout

_ADDED_TO_STD = 1e-4


def std(values: Tensor, dim: int = -1) -> Tensor:
    """The sample standard deviation of the values that are not NaN. `dim` stays, with size 1."""
    squares = (values - values.nanmean(dim, keepdim=True)).square().nansum(dim, keepdim=True)
    return (squares / ((~values.isnan()).sum(dim, keepdim=True) - 1)).sqrt()


def _standardised(values: Tensor, dim: int = -1) -> Tensor:
    return (values - values.nanmean(dim, keepdim=True)) / (std(values, dim) + _ADDED_TO_STD)


@dataclass
class Objective:
    """A batch is one generation, or several if one update accumulates over them.

    As in TRL, a response that is unscored or truncated still counts in the averages' divisors.
    """

    args: Any
    reward_weights: Sequence[float] = ()
    rollouts: Sequence[Rollout] = ()
    is_masked: Tensor = field(init=False)
    """Whether `mask_truncated_completions` leaves each row out of the loss."""

    def take(
        self, rollouts: Sequence[Rollout], is_truncated: Sequence[bool], weights: Sequence[float]
    ) -> None:
        """Call it with each batch, before the engine gets it."""
        self.rollouts, self.reward_weights = rollouts, weights
        self.is_masked = torch.tensor(is_truncated) & bool(self.args.mask_truncated_completions)

    def estimate(self, inputs: AdvantageInputs, _: Any) -> Tensor:
        rewards = torch.tensor([each.reward for each in self.rollouts], dtype=torch.float64)
        penalties = rewards.nan_to_num().float() - inputs.totals.cpu()
        advantages = self._advantages(rewards, penalties.masked_fill(self.is_masked, 0))
        return advantages.flatten().nan_to_num().masked_fill(self.is_masked, 0)

    def token_weights(self, mask: Tensor, rows: list[int]) -> Tensor:
        tokens = torch.tensor([each.trained_tokens for each in self.rollouts]) * ~self.is_masked
        weights = self._divisors(tokens, rows).reciprocal().masked_fill(self.is_masked[rows], 0)
        return weights.to(mask.device, torch.float32)[:, None]

    def clip_ratios(self, log_ratio: Tensor, advantages: Tensor, rows: Tensor) -> dict[str, float]:
        """The shares of an update's tokens, or responses, at which each clip took effect."""
        ratio, (low, high) = self._ratio(log_ratio, rows), self._bounds
        below, above = (ratio < low) & (advantages < 0), (ratio > high) & (advantages > 0)
        by_row = [sequence_means(each.float(), rows) for each in (below, above)]
        shares = torch.ones_like(ratio)
        if self._has_one_ratio:
            shares /= rows.bincount()[rows]
        lows, highs = (float((each * shares).sum() / shares.sum()) for each in (below, above))
        return {
            "clip_ratio/low_mean": lows,
            "clip_ratio/low_min": float(by_row[0].min()),
            "clip_ratio/high_mean": highs,
            "clip_ratio/high_max": float(by_row[1].max()),
            "clip_ratio/region_mean": lows + highs,
        }

    def __call__(self, inputs: LossInputs, _: Any) -> ClippedLoss:
        ratio, advantages = self._ratio(inputs.log_ratio, inputs.sequence_ids), inputs.advantages
        free = -advantages * ratio.clamp(max=getattr(self.args, "delta", None) or torch.inf)
        clipped = -advantages * ratio.clamp(*self._bounds)
        return ClippedLoss(torch.maximum(free, clipped), clipped > free)

    @property
    def _bounds(self) -> tuple[float, float]:
        low, high = self.args.epsilon, self.args.epsilon_high
        return 1 - low, 1 + (low if high is None else high)

    def _in_groups(self, values: Tensor) -> Tensor:
        """Splits the rows' axis into generations, prompts and responses."""
        size = self.args.num_generations
        return values.view(-1, self.args.generation_batch_size // size, size, *values.shape[1:])

    @property
    def _has_one_ratio(self) -> bool:
        raise NotImplementedError

    def _ratio(self, log_ratio: Tensor, rows: Tensor) -> Tensor:
        raise NotImplementedError

    def _advantages(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        raise NotImplementedError

    def _divisors(self, tokens: Tensor, rows: list[int]) -> Tensor:
        """What the summed loss of each of these rows is divided by. `tokens` covers all rows."""
        return tokens[rows] * len(rows)


class RLOO(Objective):
    """KL is taken off the reward, and a whole response has one probability ratio."""

    needs_advantage, _has_one_ratio = True, True

    def _ratio(self, log_ratio: Tensor, rows: Tensor) -> Tensor:
        return (sequence_means(log_ratio, rows) * rows.bincount()[rows]).exp()

    def _advantages(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        if self.args.reward_clip_range:
            rewards = rewards.clamp(*self.args.reward_clip_range)
        groups = self._in_groups(rewards - penalties)
        sizes = (~groups.isnan()).sum(-1, keepdim=True)
        advantages = ((groups - groups.nanmean(-1, keepdim=True)) * sizes / (sizes - 1)).flatten(1)
        return _standardised(advantages) if self.args.normalize_advantages else advantages


class GRPO(Objective):
    """KL is a term of the loss, and `loss_type` chooses the surrogate and its averaging."""

    @property
    def uncorrected_beta(self) -> float:
        """The engine's own KL term is always weighted by the ratio, so this loss adds the other."""
        return 0.0 if self.args.use_bias_correction_kl else float(self.args.beta)

    @property
    def needs_advantage(self) -> bool:
        return not self.uncorrected_beta

    def __call__(self, inputs: LossInputs, config: Any) -> ClippedLoss:
        args, advantages = self.args, inputs.advantages
        ratio = self._ratio(inputs.log_ratio, inputs.sequence_ids)
        if args.loss_type == "cispo":
            cap = self._bounds[1]
            loss = -ratio.detach().clamp(max=cap) * advantages * inputs.logprobs
            clipped = (ratio > cap) & (advantages > 0)
        elif args.loss_type == "sapo":
            heat = torch.where(advantages > 0, args.sapo_temperature_pos, args.sapo_temperature_neg)
            loss = -advantages * 4 / heat * torch.sigmoid(heat * (ratio - 1))
            clipped = torch.zeros_like(loss, dtype=torch.bool)
        else:
            loss, clipped = super().__call__(inputs, config)
        if self.uncorrected_beta:
            loss = loss + self.uncorrected_beta * k3(inputs.logprobs - inputs.ref_logprobs)
        return ClippedLoss(loss, clipped)

    def clip_ratios(self, log_ratio: Tensor, advantages: Tensor, rows: Tensor) -> dict[str, float]:
        ratios = super().clip_ratios(log_ratio, advantages, rows)
        others = {"cispo": {"cispo_clip_ratio": ratios["clip_ratio/high_mean"]}, "sapo": {}}
        return others.get(self.args.loss_type, ratios)

    @property
    def _bounds(self) -> tuple[float, float]:
        if self.args.loss_type == "cispo":
            # For this loss alone, epsilon_high is the cap itself.
            return 0.0, self.args.epsilon_high or 5.0
        return super()._bounds

    @property
    def _has_one_ratio(self) -> bool:
        return bool(self.args.importance_sampling_level == "sequence")

    def _ratio(self, log_ratio: Tensor, rows: Tensor) -> Tensor:
        return (sequence_means(log_ratio, rows) if self._has_one_ratio else log_ratio).exp()

    def _advantages(self, rewards: Tensor, penalties: Tensor) -> Tensor:
        groups, scale = self._in_groups(rewards), self.args.scale_rewards
        if self.args.multi_objective_aggregation == "normalize_then_sum":
            each = groups.new_tensor([[*r.score.by_reward.values()] for r in self.rollouts])
            weighted = _standardised(self._in_groups(each), 2) * each.new_tensor(
                self.reward_weights
            )
            return _standardised(weighted.nansum(-1).where(~groups.isnan(), torch.nan).flatten(1))
        if scale == "group":
            return _standardised(groups)
        excess = (groups - groups.nanmean(-1, keepdim=True)).flatten(1)
        return excess / (std(groups.flatten(1)) + _ADDED_TO_STD) if scale == "batch" else excess

    def _divisors(self, tokens: Tensor, rows: list[int]) -> Tensor:
        args, size = self.args, int(self.args.generation_batch_size)
        match args.loss_type:
            case "dapo" | "cispo":
                return tokens.view(-1, size).sum(1).repeat_interleave(size)[rows] * len(rows) / size
            case "dr_grpo":
                return torch.full([len(rows)], len(rows) * args.max_completion_length)
            case "luspo":
                return torch.full([len(rows)], len(rows))
            case "bnpo":
                return self._tokens_in_micro_batch(tokens, rows) * len(rows)
        return super()._divisors(tokens, rows)

    def _tokens_in_micro_batch(self, tokens: Tensor, rows: list[int]) -> Tensor:
        """The mean over each row's micro-batch in TRL, which sorts a rank's rows by length."""
        share = self.args.generation_batch_size // self.args.world_size
        lengths = torch.tensor([len(each.response_ids) for each in self.rollouts]) * ~self.is_masked
        order = torch.tensor(sorted(rows, key=lambda row: (row // share, lengths[row])))
        means = torch.zeros(len(tokens))
        for chunk in order.split(self.args.per_device_train_batch_size):
            means[chunk] = tokens[chunk].float().mean()
        return means[rows]

"""The metrics of a step. docs/algorithm.md defines each."""

from statistics import fmean
from typing import NamedTuple

import torch
from torch import Tensor

from ppotune.algorithm.advantages import equal_groups
from ppotune.algorithm.losses import Losses, LossInputs
from ppotune.algorithm.masked import masked_mean, masked_sum, masked_var, variance
from ppotune.engine_config import EngineConfig
from ppotune.errors import Notices
from ppotune.sampling.params import UNSAMPLED
from ppotune.types import Metrics, TrainBatch

MEAN_RATIO, _GAP, _GAP_TOKENS = HIDDEN = ("mean ratio", "sampler gap", "sampler gap's tokens")


class Update(NamedTuple):
    """One optimizer update, as all ranks together saw it."""

    metrics: dict[str, float]
    tokens: int
    is_applied: bool
    grad_norm: float | None


class TokenRecord(NamedTuple):
    """The log-probs that a step's updates computed, and where in the batch each belongs."""

    rows: Tensor
    columns: Tensor
    logprobs: Tensor


@torch.no_grad()
def loss_sums(
    inputs: LossInputs, losses: Losses, config: EngineConfig, tokens: int
) -> dict[str, Tensor]:
    """This micro-batch's share of each metric's mean, in an update of `tokens` tokens."""
    log_ratio = inputs.log_ratio
    ratio = log_ratio.exp()
    if config.update.max_ratio_ignores_clipped:
        ratio = ratio.masked_fill(losses.policy.clipped, 1)
    weighted = {"ppo/loss/policy": losses.policy.loss, "ppo/loss/total": losses.total}
    plain = {
        MEAN_RATIO: ratio,
        "ppo/policy/entropy": inputs.entropy,
        "ppo/policy/approxkl": log_ratio.square() / 2,
        "ppo/policy/policykl": -log_ratio,
        "ppo/policy/clipfrac": losses.policy.clipped,
        "ppo/policy/advantages_mean": inputs.importance * inputs.advantages,
        "ppo/returns/mean": inputs.returns,
    }
    if config.kl.in_loss:
        weighted["ppo/loss/kl"] = losses.kl
    if losses.value is not None:
        weighted["ppo/loss/value"] = losses.value.loss
        plain |= {
            "ppo/val/vpred": inputs.values,
            "ppo/val/error": (inputs.values - inputs.returns).square(),
            "ppo/val/clipfrac": losses.value.clipped,
            "ppo/val/mean": inputs.old_values,
        }
    sums = (
        *(torch.stack([*weighted.values()]) * inputs.weights).sum(1),
        *torch.stack([*plain.values()]).sum(1) / tokens,
    )
    return dict(zip([*weighted, *plain], sums, strict=True))


@torch.no_grad()
def sampler_gap_sums(logprobs: Tensor, sampler_logprobs: Tensor) -> dict[str, Tensor]:
    gaps = (logprobs - sampler_logprobs).abs()
    return {_GAP: gaps.nansum(), _GAP_TOKENS: (~gaps.isnan()).float().sum()}


def variances(
    config: EngineConfig, returns: Tensor, values: Tensor, mask: Tensor
) -> dict[str, Tensor]:
    """An update's variance metrics, which do not depend on its forward passes."""
    critics = {"ppo/val/var": masked_var(values, mask)} if config.critic else {}
    return {"ppo/returns/var": masked_var(returns, mask)} | critics


def row_kl(batch: TrainBatch) -> Tensor:
    return masked_sum(batch.penalties, batch.mask, 1)


def batch_metrics(
    config: EngineConfig, batch: TrainBatch, record: TokenRecord, kl_coef: float
) -> Metrics:
    # Copy to the CPU once, instead of waiting for the device for each metric.
    batch, (rows, columns, logprobs) = batch.to("cpu"), (part.cpu() for part in record)
    mask, scores, trained = batch.mask, batch.scores.sum(1), batch.mask[rows, columns]
    tensors = {
        "objective/logprobs": batch.logprobs,
        "objective/entropy": -masked_sum(batch.logprobs, mask, 1).mean(),
        "ppo/mean_non_score_reward": -kl_coef * masked_mean(batch.penalties, mask),
        "ppo/mean_scores": scores.mean(),
        "ppo/std_scores": variance(scores).sqrt(),
        "ppo/policy/advantages": (batch.importance * batch.advantages)[rows, columns][trained],
        "ppo/policy/ratio": (logprobs - batch.logprobs[rows, columns]).exp()[trained],
    }
    if config.kl.has_reference:
        tensors["objective/kl"] = row_kl(batch).mean()
        tensors["objective/kl_dist"] = row_kl(batch)
        tensors["objective/ref_logprobs"] = batch.ref_logprobs
    if config.advantages.needs_groups or callable(config.advantages.estimator):
        is_equal = equal_groups(scores, batch.group_numbers())
        tensors["objective/equal_groups"] = is_equal.float().mean()
    if (off_policy := batch.off_policy()).any():
        tensors["objective/importance_weight"] = masked_mean(batch.importance, off_policy)
    lengths = torch.tensor([(len(t.prompt), len(t.response)) for t in batch.trajectories]).float()
    for name, column in zip(("queries", "responses"), lengths.T, strict=True):
        tensors[f"tokens/{name}_len_mean"] = column.mean()
        tensors[f"tokens/{name}_len_std"] = variance(column).sqrt()
        tensors[f"tokens/{name}_dist"] = column
    metrics = {name: x.item() if x.ndim == 0 else x.numpy() for name, x in tensors.items()}
    return metrics | {"objective/kl_coef": float(kl_coef)}


def update_metrics(updates: list[Update]) -> Metrics:
    first = updates[0].metrics
    means = {n: fmean(each.metrics[n] for each in updates) for n in first if n not in HIDDEN}
    if "ppo/val/error" in means:
        spread, error = means["ppo/returns/var"], means["ppo/val/error"]
        means["ppo/val/var_explained"] = 1 - error / spread if spread > 0 else 0.0
    # Only in the first update are the weights those that the sampler had.
    if first[_GAP_TOKENS]:
        means["objective/sampler_gap"] = first[_GAP] / first[_GAP_TOKENS]
    if norms := [each.grad_norm for each in updates if each.grad_norm is not None]:
        means["ppo/grad_norm"] = fmean(norms)
    return means | {"ppo/updates": float(sum(update.is_applied for update in updates))}


def warn_of_biased_sampling(batch: TrainBatch, notices: Notices) -> None:
    """PPO assumes that responses follow the policy's own distribution."""
    biases = sorted({bias for each in batch.trajectories for bias in each.biases})
    if UNSAMPLED in biases:
        notices.warn(
            "greedy",
            "generate chose the likeliest tokens, as transformers does by default, so PPO has "
            "nothing to explore. Pass do_sample=True.",
        )
    if not biases and batch.off_policy().any():
        # Off-policy responses, such as an earlier step's, are corrected by importance weights.
        return
    kl = row_kl(batch).cpu()
    # An unbiased KL estimate can be negative by chance, so warn only beyond its noise.
    margin = 3 * (variance(kl) / len(kl)).sqrt() if len(kl) >= 8 else torch.inf
    if (biases and kl.mean() < -1) or kl.mean() + margin < -0.1:
        cause = (
            f"They were drawn with {', '.join(biases)}; sample without."
            if biases
            else "If they were edited or drawn elsewhere, check top_k, top_p and min_length."
        )
        notices.warn(
            "negative KL",
            f"KL is negative ({kl.mean():.2f}), so the penalty now rewards drift. That happens "
            f"when responses do not follow the policy's own distribution. {cause}",
        )

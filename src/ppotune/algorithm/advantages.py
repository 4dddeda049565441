"""From scores and penalties to advantages. Per-token tensors are (rows, tokens)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppotune.algorithm.masked import EPSILON, masked_rescale, masked_whiten


def on_last_token(amounts: Tensor, mask: Tensor) -> Tensor:
    """Put each row's amount on its last unmasked token, with zeros elsewhere."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return torch.where(is_last, amounts[:, None], 0)


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    return torch.where(mask, scores - kl_coef * penalties, 0)


def discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """Entry t is the sum over k of discount**k * terms[t + k], in O(log tokens) tensor ops."""
    span = 1
    while span < terms.shape[1]:
        terms = terms + discount**span * pad(terms[:, span:], (0, span))
        span *= 2
    return terms


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and returns.

    Only unmasked tokens count as time steps: there is no discounting across masked tokens.
    """
    trained_first = torch.argsort((~mask).int(), dim=1, stable=True)
    values = torch.where(mask, values, 0)
    step_rewards = torch.where(mask, rewards, 0).gather(1, trained_first)
    step_values = values.gather(1, trained_first)
    errors = step_rewards + gamma * pad(step_values[:, 1:], (0, 1)) - step_values
    step_advantages = discounted_sums(errors, gamma * lam)
    advantages = torch.zeros_like(step_advantages).scatter(1, trained_first, step_advantages)
    return advantages, advantages + values


def normalised_advantages(advantages: Tensor, mask: Tensor) -> Tensor:
    """Whiten over the batch. A lone row is only rescaled: centring would erase its score."""
    if len(advantages) == 1:
        return torch.where(mask, masked_rescale(advantages, mask), 0)
    # Subtract the maximum first, so that equal advantages give exact zeros, not rounding error.
    gaps = advantages - advantages.masked_fill(~mask, -torch.inf).max()
    return torch.where(mask, masked_whiten(gaps, mask), 0)


def reinforce_plus_plus(rewards: Tensor, mask: Tensor, gamma: float) -> tuple[Tensor, Tensor]:
    """Each token's discounted return, both normalised over the batch (Hu, 2025) and raw."""
    returns, _ = gae(rewards, torch.zeros_like(rewards), mask, gamma, lam=1.0)
    return normalised_advantages(returns, mask), returns


def grpo(totals: Tensor, groups: Tensor, *, scale: bool) -> Tensor:
    """Each row's total minus its group's mean, over the group's std if `scale` (Shao et al., 2024).

    `totals` and `groups` have an entry for each row, and groups are numbered from 0.
    """
    excess, sizes = _above_group_mean(totals, groups)
    variances = _group_sums(excess.square(), groups) / (sizes - 1).clamp(min=1)
    return excess * torch.rsqrt(variances + EPSILON) if scale else excess


def rloo(totals: Tensor, groups: Tensor) -> Tensor:
    """Each row's total minus the mean of the others in its group (Ahmadian et al., 2024)."""
    excess, sizes = _above_group_mean(totals, groups)
    return excess * sizes / (sizes - 1).clamp(min=1)


def equal_groups(totals: Tensor, groups: Tensor) -> Tensor:
    """For each group, whether all its totals are equal, so that its advantages are zero."""
    excess, _ = _above_group_mean(totals, groups)
    return groups.bincount(excess.abs()) == 0


def _above_group_mean(totals: Tensor, groups: Tensor) -> tuple[Tensor, Tensor]:
    # Subtract the group's maximum first, so that equal totals give exact zeros, not rounding error.
    best = totals.scatter_reduce(0, groups, totals, "amax", include_self=False)
    gaps = totals - best[groups]
    sizes = _group_sums(torch.ones_like(totals), groups)
    return gaps - _group_sums(gaps, groups) / sizes, sizes


def _group_sums(values: Tensor, groups: Tensor) -> Tensor:
    """For each row, the sum over its group."""
    return torch.zeros_like(values).index_add(0, groups, values)[groups]


def importance_weights(logprobs: Tensor, sampling_logprobs: Tensor, most: float) -> Tensor:
    """Each token's probability ratio between the policy and the sampler, capped at `most`.

    A token whose sampling log-prob is NaN counts as on-policy, and gets weight 1.
    """
    weights = (logprobs - sampling_logprobs).exp().clamp(max=most)
    return torch.where(sampling_logprobs.isnan(), 1, weights)


def distilled(advantages: Tensor, kl_to_teacher: Tensor, coef: float) -> Tensor:
    """On-policy distillation: a token gains by how much likelier the teacher finds it."""
    return advantages - coef * kl_to_teacher

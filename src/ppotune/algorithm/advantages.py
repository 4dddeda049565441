"""From scores and penalties to advantages. Per-token tensors are (rows, tokens)."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppotune.algorithm.masked import masked_rescale, masked_whiten


def paid_at_end(amounts: Tensor, mask: Tensor) -> Tensor:
    """Put each row's amount on its last trained token."""
    is_last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    return torch.where(is_last, amounts[:, None], 0)


def token_rewards(scores: Tensor, penalties: Tensor, mask: Tensor, kl_coef: float) -> Tensor:
    return torch.where(mask, scores - kl_coef * penalties, 0)


def discounted_sums(terms: Tensor, discount: float) -> Tensor:
    """Entry t is the sum over k of discount**k * terms[t + k], in log(tokens) tensor steps."""
    span = 1
    while span < terms.shape[1]:
        terms = terms + discount**span * pad(terms[:, span:], (0, span))
        span *= 2
    return terms


def gae(
    rewards: Tensor, values: Tensor, mask: Tensor, gamma: float, lam: float
) -> tuple[Tensor, Tensor]:
    """Generalised advantage estimates and returns.

    Only trained tokens count as time steps: nothing decays across a masked stretch.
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
    normalise = masked_whiten if len(advantages) > 1 else masked_rescale
    return torch.where(mask, normalise(advantages, mask), 0)

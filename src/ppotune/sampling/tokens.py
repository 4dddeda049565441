"""Picks each row's next token from its logits, without a word to the host."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppotune.forward.compiler import fix_width
from ppotune.sampling.params import SamplingParams

# The vocabulary is cut into blocks of this size. See `_draw`.
_BLOCK = 512


class Rules(NamedTuple):
    """Which steps a choice has. Each combination is compiled and captured once."""

    is_greedy: bool
    has_minimum: bool
    top_k: int
    has_top_p: bool
    has_min_p: bool


class TokenSampler:
    """Holds the numbers of a call's `SamplingParams` in tensors that keep their addresses."""

    def __init__(self, vocabulary: int, device: torch.device) -> None:
        self.is_stop = torch.zeros(vocabulary, dtype=torch.bool, device=device)
        self.numbers = torch.ones(3, device=device)
        self.rules = Rules(False, False, 0, False, False)

    def use(self, params: SamplingParams, *, has_minimum: bool) -> None:
        self.is_stop.zero_()[[i for i in params.stop_ids if i < len(self.is_stop)]] = True
        self.numbers.copy_(torch.tensor([params.temperature, params.top_p, params.min_p]))
        top_k = params.top_k if params.top_k < len(self.is_stop) else 0
        narrowing = top_k, params.top_p < 1, params.min_p > 0
        self.rules = Rules(not params.do_sample, has_minimum and bool(params.stop_ids), *narrowing)


def choose_tokens(
    logits: Tensor, noise: Tensor, is_early: Tensor, is_stop: Tensor, numbers: Tensor, rules: Rules
) -> tuple[Tensor, Tensor]:
    """Each row's token, and its log-prob from before any rule narrowed the choice.

    Args:
        logits: (rows, vocabulary).
        noise: (rows, 2) numbers above 0 and up to 1, which decide the draw.
        is_early: The rows that may not stop yet.
        numbers: The temperature, top_p and min_p.
    """
    fix_width(logits)
    temperature, top_p, min_p = numbers.unbind()
    scores = own = logits.float() / temperature
    if rules.has_minimum:
        scores = scores.masked_fill(is_early[:, None] & is_stop, -torch.inf)
    if rules.top_k or rules.has_top_p or rules.has_min_p:
        scores = scores.masked_fill(scores < _lowest_kept(scores, top_p, min_p, rules), -torch.inf)
    tokens, log_total = (scores.argmax(1), None) if rules.is_greedy else _draw(scores, noise)
    if log_total is None or scores is not own:
        log_total = own.logsumexp(1)
    return tokens, own.gather(1, tokens[:, None])[:, 0] - log_total


def _lowest_kept(scores: Tensor, top_p: Tensor, min_p: Tensor, rules: Rules) -> Tensor:
    """(rows, 1): the least score that passes top-k, then top-p, then min-p."""
    lowest = scores.amax(1, keepdim=True) + min_p.log()
    if not rules.top_k and not rules.has_top_p:
        return lowest
    best = scores.topk(rules.top_k).values if rules.top_k else scores.sort(descending=True).values
    if not rules.has_top_p:
        return lowest.maximum(best[:, -1:])
    last = (best.softmax(1).cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=best.shape[1] - 1)
    return lowest.maximum(best.gather(1, last))


def _draw(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a block of the vocabulary, then a token in it. Also gives the scores' logsumexp.

    That reads the logits once, and needs two random numbers a row instead of one for each logit.
    """
    blocks = pad(scores, (0, -scores.shape[1] % _BLOCK), value=-torch.inf).unflatten(
        1, (-1, _BLOCK)
    )
    masses = blocks.logsumexp(2)
    block = _inverse_cdf(masses, noise[:, :1])
    within = _inverse_cdf(
        blocks.gather(1, block[:, None, None].expand(-1, 1, _BLOCK))[:, 0], noise[:, 1:]
    )
    return (block * _BLOCK + within).clamp(max=scores.shape[1] - 1), masses.logsumexp(1)


def _inverse_cdf(scores: Tensor, noise: Tensor) -> Tensor:
    probabilities = scores.softmax(1)
    cumulative = probabilities.cumsum(1)
    # A parallel sum rounds unevenly, so an entry of probability 0 could seem to add something.
    cumulative = torch.where(probabilities > 0, cumulative, 0)
    return (cumulative >= noise * cumulative.amax(1, keepdim=True)).int().argmax(1)

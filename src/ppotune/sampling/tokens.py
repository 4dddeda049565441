"""Picks each row's next token from its logits, without syncing with the host."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ppotune.forward.compiler import fix_width
from ppotune.sampling.params import SamplingParams

# The vocabulary is cut into blocks of this size. See `_draw`.
_BLOCK = 512
_DIGITS, _WHOLE_MASS = 2**16, 2.0**48
_INTEGERS = {2: torch.int16, 4: torch.int32}


class Rules(NamedTuple):
    """Which sampling options are on. Each combination is compiled and captured once."""

    is_greedy: bool
    has_minimum: bool
    top_k: int
    has_top_p: bool
    has_min_p: bool


class TokenSampler:
    """Holds a call's `SamplingParams` in tensors whose addresses stay fixed, for CUDA graphs."""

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
    """Each row's token, and its log-prob before top-k, top-p, min-p and the minimum length apply.

    Args:
        logits: (rows, vocabulary).
        noise: (rows, 2) uniform random numbers in (0, 1], which decide the draw.
        is_early: The rows that may not stop yet.
        numbers: The temperature, top_p and min_p.
    """
    fix_width(logits)
    logits = logits if logits.itemsize in _INTEGERS else logits.float()
    temperature, top_p, min_p = numbers.unbind()
    scores = own = logits.float() / temperature
    if rules.has_minimum:
        logits = logits.masked_fill(is_early[:, None] & is_stop, -torch.inf)
        scores = logits.float() / temperature
    if rules.top_k:
        lowest = _lowest_of_top_k(scores, rules.top_k, top_p if rules.has_top_p else None)
        scores = scores.masked_fill(scores < lowest, -torch.inf)
    elif rules.has_top_p:
        scores = scores.masked_fill(logits < _lowest_of_top_p(logits, scores, top_p), -torch.inf)
    if rules.has_min_p:
        scores = scores.masked_fill(scores < scores.amax(1, keepdim=True) + min_p.log(), -torch.inf)
    tokens, log_total = (scores.argmax(1), None) if rules.is_greedy else _draw(scores, noise)
    if log_total is None or scores is not own:
        log_total = own.logsumexp(1)
    return tokens, own.gather(1, tokens[:, None])[:, 0] - log_total


def _lowest_of_top_k(scores: Tensor, top_k: int, top_p: Tensor | None) -> Tensor:
    """(rows, 1): the least score that passes top-k, and then any top-p."""
    best = scores.topk(top_k).values
    if top_p is None:
        return best[:, -1:]
    last = (best.softmax(1).cumsum(1) < top_p).sum(1, keepdim=True).clamp(max=top_k - 1)
    return best.gather(1, last)


def _lowest_of_top_p(logits: Tensor, scores: Tensor, top_p: Tensor) -> Tensor:
    """(rows, 1): the largest logit that has `top_p` of the probability at or above it.

    This is radix selection, in place of a sort. A histogram of the probability over the logits'
    first 16 bits gives those bits of the answer. That is all of them in half precision, and fp32
    takes a second round.
    """
    integer = _INTEGERS[logits.itemsize]
    least = torch.iinfo(integer).min
    ranks = _sortable((-logits).view(integer)).long() - least
    # Integers add up to the same in any order, so a GPU's atomic sums are repeatable.
    masses = (scores.softmax(1) * _WHOLE_MASS).long()
    missing = (masses.sum(1, keepdim=True) * top_p).long().clamp(min=1)
    found = torch.zeros_like(missing)
    for shift in range(8 * logits.itemsize - 16, -1, -16):
        digits = ranks if logits.itemsize == 2 else (ranks >> shift) & (_DIGITS - 1)
        bins = masses.new_zeros(len(masses), _DIGITS).scatter_add_(1, digits, masses)
        so_far = bins.cumsum(1)
        digit = torch.searchsorted(so_far, missing.minimum(so_far[:, -1:])).clamp(max=_DIGITS - 1)
        found += digit << shift
        if shift:
            missing = missing - (so_far.gather(1, digit) - bins.gather(1, digit))
            masses = masses * (digits == digit)
    return -_sortable((found + least).to(integer)).view(logits.dtype)


def _sortable(bits: Tensor) -> Tensor:
    """Maps floats' bits to integers that sort as the floats do. The map is its own inverse."""
    return torch.where(bits < 0, bits ^ torch.iinfo(bits.dtype).max, bits)


def _draw(scores: Tensor, noise: Tensor) -> tuple[Tensor, Tensor]:
    """Draw a block of the vocabulary, then a token in it. Also gives the scores' logsumexp.

    That reads the logits once, and needs two random numbers per row instead of one per logit.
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

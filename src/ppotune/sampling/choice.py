"""Picks each row's next token from its logits."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ppotune.sampling.params import Job, SamplingOptions


class Chooser:
    def __init__(self, options: SamplingOptions, jobs: Sequence[Job], device: torch.device) -> None:
        self._options = options
        self._stop_ids = torch.tensor(options.stop_ids, dtype=torch.long, device=device)
        self._least = torch.tensor([job.min_new_tokens for job in jobs], device=device)
        self._most = torch.tensor([job.max_new_tokens for job in jobs], device=device)
        self._longest_minimum = max(job.min_new_tokens for job in jobs)
        self._drawn: list[list[int]] = [[] for _ in jobs]
        self._warpers: list[TopKLogitsWarper | TopPLogitsWarper] = []
        if options.top_k:
            self._warpers.append(TopKLogitsWarper(options.top_k))
        if options.top_p < 1:
            self._warpers.append(TopPLogitsWarper(options.top_p))

    def __call__(self, logits: Tensor, rows: Tensor, step: int) -> tuple[Tensor, Tensor, Tensor]:
        """For the jobs numbered `rows`: the next token, its log-prob, and whether it is the last.

        The log-prob is the policy's own, from before any option narrowed the choice.
        """
        if self._options.temperature != 1:
            logits = logits / self._options.temperature
        logprobs = scores = logits.log_softmax(-1)
        if step < self._longest_minimum:
            too_early = (self._least[rows] > step)[:, None]
            scores = logprobs.clone()
            scores[:, self._stop_ids] = scores[:, self._stop_ids].masked_fill(too_early, -torch.inf)
        for warper in self._warpers:
            scores = warper(rows, scores)
        tokens = _draw(scores) if self._options.do_sample else scores.argmax(-1)
        is_last = torch.isin(tokens, self._stop_ids) | (self._most[rows] <= step + 1)
        if stop_strings := self._options.stop_strings:
            responses = [self._drawn[row] for row in rows.tolist()]
            for response, token in zip(responses, tokens.tolist(), strict=True):
                response.append(token)
            is_last |= is_last.new_tensor([stop_strings.end(response) for response in responses])
        return tokens, logprobs.gather(1, tokens[:, None]).squeeze(1), is_last


def _draw(scores: Tensor) -> Tensor:
    """Invert the cumulative distribution: one random number a row, not one a vocabulary entry."""
    cumulative = scores.softmax(-1).cumsum_(-1)
    # A threshold above zero can never land on a token of probability zero.
    threshold = (1 - torch.rand(len(scores), 1, device=scores.device)) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, threshold).squeeze(1).clamp_(max=scores.shape[1] - 1)

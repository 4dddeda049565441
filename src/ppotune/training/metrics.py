"""The statistics that `step` returns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from ppotune.algorithm.masked import masked_mean, masked_sum, variance
from ppotune.training.terms import Terms
from ppotune.training.update import Update
from ppotune.types import Assessment, Experience

Statistics = dict[str, Any]
"""Floats and NumPy arrays, by name."""


class Stopwatch:
    """Times the stages of a step."""

    def __init__(self) -> None:
        self._started = time.perf_counter()
        self._seconds: dict[str, float] = {}

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self._seconds[stage] = time.perf_counter() - started

    def statistics(self) -> Statistics:
        seconds = self._seconds | {"total": time.perf_counter() - self._started}
        return {f"time/ppo/{stage}": value for stage, value in seconds.items()}


def row_kl(old: Assessment) -> Tensor:
    """Each row's penalties, summed."""
    return masked_sum(old.penalties, old.rollout.mask, 1)


def step_statistics(
    experience: Experience, importance: Tensor, updates: list[Update], learning_rate: float
) -> Statistics:
    kl_coef, rollout = experience.kl_coef, experience.old.rollout
    tensors = _rollout_figures(experience, kl_coef) | _training_figures(updates)
    if (foreign := rollout.mask & ~rollout.sampling_logprobs.isnan()).any():
        tensors["objective/importance_weight"] = masked_mean(importance, foreign)
    figures = {k: v.item() if v.ndim == 0 else v.cpu().numpy() for k, v in tensors.items()}
    return figures | {
        "objective/kl_coef": float(kl_coef),
        "ppo/learning_rate": float(learning_rate),
        "ppo/updates": float(sum(update.applied for update in updates)),
    }


def _rollout_figures(experience: Experience, kl_coef: float) -> dict[str, Tensor]:
    old, rollout = experience.old, experience.old.rollout
    figures = {
        "objective/kl": row_kl(old).mean(),
        "objective/kl_dist": row_kl(old),
        "objective/logprobs": old.logprobs,
        "objective/ref_logprobs": old.ref_logprobs,
        "objective/entropy": -masked_sum(old.logprobs, rollout.mask, 1).mean(),
        "ppo/mean_non_score_reward": -kl_coef * masked_mean(old.penalties, rollout.mask),
        "ppo/mean_scores": experience.scores.mean(),
        "ppo/std_scores": variance(experience.scores).sqrt(),
    }
    lengths = torch.tensor([(len(row.prompt), len(row.response)) for row in rollout.rows]).float()
    for name, column in zip(("queries", "responses"), lengths.T, strict=True):
        figures[f"tokens/{name}_len_mean"] = column.mean()
        figures[f"tokens/{name}_len_std"] = variance(column).sqrt()
        figures[f"tokens/{name}_dist"] = column
    return figures


def _training_figures(updates: list[Update]) -> dict[str, Tensor]:
    each = [update.figures for update in updates]
    means = {name: torch.stack([figures[name] for figures in each]).mean() for name in each[0]}
    if "ppo/val/error" in means:
        spread, error = means["ppo/returns/var"], means["ppo/val/error"]
        means["ppo/val/var_explained"] = torch.where(spread > 0, 1 - error / spread, 0)
    everything = Terms.joined([update.terms for update in updates])
    return means | {
        "ppo/policy/advantages": everything.advantages,
        "ppo/policy/ratio": everything.log_ratio.exp(),
    }

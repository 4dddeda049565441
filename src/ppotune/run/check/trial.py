"""A run's first batch, and a part of its first update, made to be looked at and timed."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ppotune.data.tokenization import PromptEncoder
from ppotune.distributed.runtime import Runtime
from ppotune.engine_config import FastPath
from ppotune.errors import PPOWarning
from ppotune.rollouts import Rollout, mean_trained_tokens
from ppotune.run.check.memory import rows_at_once
from ppotune.run.components import RunComponents
from ppotune.run.scoring import compute_rewards
from ppotune.run.worker import RolloutWorker
from ppotune.stopwatch import Stopwatch
from ppotune.tracking.reporter import tracker_names
from ppotune.training.measuring import measured_rows
from ppotune.types import Trajectory

_SHARE_THAT_STEPS = 1 / 8


class Trial:
    """It starts no tracker and pushes nothing. It does change the policy's weights."""

    def __init__(self, parts: RunComponents, encoder: PromptEncoder, runtime: Runtime) -> None:
        tracker_names(parts.settings)
        # Compiling would take a minute, and be timed. A critic's warm-up is no typical step.
        self._settings = replace(parts.settings, torch_compile=False, critic_warmup_steps=0)
        self._parts = parts
        self.engine = replace(parts, settings=self._settings, scheduler=None).build_engine(runtime)
        self._worker = RolloutWorker(parts, encoder, self.engine.sampler)
        self.token_budget = self.engine.models.budget.tokens
        self._rows = rows_at_once(parts.settings, self.engine.device)
        self._timed = Stopwatch()

    def sample(self) -> list[Rollout]:
        """The first group is for the first row of the prompts."""
        prompts, settings = self._parts.prompts, self._settings
        others = prompts.draw(0, self._rows // settings.group_size - 1, settings.seed)
        rows = [row for row in (prompts.examples[0], *others) for _ in range(settings.group_size)]
        self._worker.dry_run()
        with self._timed("sampling"):
            return self._worker.result(self._worker.submit(rows, is_training=True))

    def score(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        with self._timed("rewards"):
            return compute_rewards(self._parts, self.engine.comm, rollouts, 0, is_training=True)

    def seconds(self, rollouts: Sequence[Rollout]) -> dict[str, float]:
        """What each stage would take for a whole batch."""
        scale = self._settings.batch_size / self._rows
        measured = {stage: scale * seconds for stage, seconds in self._timed.seconds.items()}
        return measured | {"training": self._training_seconds(rollouts)}

    def _training_seconds(self, rollouts: Sequence[Rollout]) -> float:
        """Scales up a step on about one micro-batch, in which few weights have optimizer state."""
        settings, rows = self._settings, [each.trajectory for each in rollouts]
        if FastPath.SINGLE_PASS not in self.engine.fast_paths:
            # So few rows are one update, which might do without the old policy's pass.
            settings.disabled_fast_paths = [*settings.disabled_fast_paths, FastPath.SINGLE_PASS]
            self.engine.reconfigure(settings.engine_config())
        per_row = _tokens(rows) / len(rows)
        count = min(math.ceil(self.token_budget / per_row), settings.backward_batch_size)
        some = rows[: max(count, 2)]
        with _stepping_a_part(self.engine.backend.bare_optimizer, self.engine.device) as steps:
            # The first step also checks the fast paths, on its longest row.
            self._step([max(some, key=lambda row: _tokens([row])), *some[1:2]])
            with warnings.catch_warnings(action="ignore", category=PPOWarning):
                steps.clear()
                stats = self._step(some)
        part, whole = steps[0] if steps else (0, 0)
        passes = (stats["time/ppo/optimize_step"] - part) * len(some) / min(count, len(some))
        before = stats["time/ppo/total"] - stats["time/ppo/optimize_step"]
        scale = settings.batch_size * per_row / _tokens(some)
        an_epoch = scale * passes + whole * settings.batch_size / settings.backward_batch_size
        length = mean_trained_tokens(rollouts)
        measured = measured_rows(settings.batch_size, length) / measured_rows(len(some), length)
        after = stats["time/steering"] * measured
        return float(scale * before + settings.ppo_epochs * an_epoch + after)

    def _step(self, rows: Sequence[Trajectory]) -> dict[str, Any]:
        """One update, with scores that differ, so that no row is skipped."""
        fresh = [replace(row, policy_version=self.engine.models.version) for row in rows]
        scores = [[float(place == 0)] for place in range(len(rows))]
        with self.engine.step(fresh, scores, [0] * len(rows)) as step:
            next(step.updates)
        timed = Stopwatch()
        if self._settings.steers_rate:
            step.measure_kl()
        return step.metrics | {"time/steering": timed.total}


def _tokens(rows: Sequence[Trajectory]) -> int:
    return sum(len(row.prompt) + len(row.response) for row in rows)


@contextmanager
def _stepping_a_part(
    optimizer: torch.optim.Optimizer, device: torch.device
) -> Iterator[list[tuple[float, float]]]:
    """Gives each step's seconds, and what a step of all weights would take."""
    weights = [weight for group in optimizer.param_groups for weight in group["params"]]
    # From the middle, where the blocks are.
    part = set(weights[len(weights) // 2 :][: math.ceil(_SHARE_THAT_STEPS * len(weights))])
    scale = sum(weight.numel() for weight in weights) / sum(weight.numel() for weight in part)
    steps: list[tuple[float, float]] = []
    started = 0.0

    def before(*_: Any) -> None:
        nonlocal started
        for weight in set(weights) - part:
            weight.grad = None
        started = time.perf_counter()

    def after(*_: Any) -> None:
        torch.get_device_module(device).synchronize()
        seconds = time.perf_counter() - started
        steps.append((seconds, seconds * scale))

    with optimizer.register_step_pre_hook(before), optimizer.register_step_post_hook(after):
        yield steps

"""A run's first batch, and a part of its first update, made to be looked at and timed."""

import math
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch

from ppotune.config import FastPath
from ppotune.data.tokenization import PromptEncoder
from ppotune.errors import PPOWarning
from ppotune.rewards.combined import RewardOutput
from ppotune.rollouts import Batch
from ppotune.run.check.memory import rows_at_once
from ppotune.run.components import RunComponents
from ppotune.run.worker import RolloutWorker
from ppotune.tracking.reporter import tracker_names
from ppotune.training.engine import Engine
from ppotune.training.measuring import measured_rows
from ppotune.types import Trajectory

_SHARE_THAT_STEPS = 1 / 8


class Trial:
    """It starts no tracker and pushes nothing. It does change the plan's weights."""

    def __init__(self, plan: RunComponents, encoder: PromptEncoder) -> None:
        tracker_names(plan.settings)
        # Compiling would take a minute, and be timed. A critic's warm-up is no typical step.
        self._settings = replace(
            plan.settings,
            log_with=None,
            push_to_hub_if_best_kwargs={},
            torch_compile=False,
            critic_warmup_steps=0,
        )
        self._plan = plan
        self.engine = Engine(
            self._settings,
            plan.policy,
            plan.ref_model,
            tokenizer=plan.tokenizer,
            optimizer=plan.optimizer,
            value_model=plan.value_model,
        )
        self._collector = RolloutWorker(plan, encoder, self.engine)
        self.token_budget = self.engine.models.budget.tokens
        self._rows = rows_at_once(plan.settings, self.engine.device)
        self.seconds: dict[str, float] = {}
        """What each stage that has run would take for a whole batch."""

    def sample(self) -> Batch:
        """The first group is for the first row of the prompts."""
        prompts, settings = self._plan.prompts, self._settings
        others = prompts.draw(0, self._rows // settings.group_size - 1, settings.seed)
        rows = [row for row in (prompts.examples[0], *others) for _ in range(settings.group_size)]
        self._collector.dry_run()
        with self._timed("sampling"):
            batch = self._collector.sample(rows, prompts.columns, is_training=True)
        return replace(batch, length=settings.length)

    def judge(self, batch: Batch) -> RewardOutput:
        with self._timed("rewards"):
            return self._collector.judge(batch)

    @contextmanager
    def _timed(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds = time.perf_counter() - started
        self.seconds[stage] = seconds * self._settings.batch_size / self._rows

    def time_training(self, batch: Batch) -> None:
        """Scales up a step on about one micro-batch, in which few weights have optimizer state."""
        settings, rows = self._settings, [sample.trajectory for sample in batch.samples]
        if FastPath.SINGLE_PASS not in self.engine.fast_paths:
            # So few rows are one update, which might do without the old policy's pass.
            settings.disabled_fast_paths = [*settings.disabled_fast_paths, FastPath.SINGLE_PASS]
        a_row = _tokens(rows) / len(rows)
        count = min(math.ceil(self.token_budget / a_row), settings.backward_batch_size)
        some = rows[: max(count, 2)]
        with _stepping_a_part(self.engine.backend.bare_optimizer, self.engine.device) as steps:
            # The first step also checks the fast paths, on its longest row.
            self._step([max(some, key=lambda row: _tokens([row])), *some[1:2]])
            with warnings.catch_warnings(action="ignore", category=PPOWarning):
                steps.clear()
                stats = self._step(some)
        part, whole = steps[0] if steps else (0, 0)
        passes = (stats["time/ppo/optimize_step"] - part) * len(some) / min(count, len(some))
        after = stats["time/ppo/calc_stats"]
        before = stats["time/ppo/total"] - stats["time/ppo/optimize_step"] - after
        scale = settings.batch_size * a_row / _tokens(some)
        an_epoch = scale * passes + whole * settings.batch_size / settings.backward_batch_size
        # Nearly all of that is the pass by which the rate is steered, on a few rows.
        after *= measured_rows(settings.batch_size) / measured_rows(len(some))
        self.seconds["training"] = scale * before + settings.ppo_epochs * an_epoch + after

    def _step(self, rows: Sequence[Trajectory]) -> dict[str, Any]:
        """One update, with scores that differ, so that no row is skipped."""
        fresh = [replace(row, policy_version=self.engine.version) for row in rows]
        scores = [[float(place == 0)] for place in range(len(rows))]
        return self.engine.train_on(fresh, scores, [0] * len(rows), after_update=lambda: False)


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

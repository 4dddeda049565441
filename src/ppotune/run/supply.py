"""Supplies each iteration with its judged batch. Under `overlap`, it begins the next one too."""

from collections.abc import Callable
from dataclasses import replace

from ppotune import interrupts
from ppotune.rollouts import Batch
from ppotune.run.checkpoints import Progress
from ppotune.run.components import RunComponents
from ppotune.run.selection import Judged, Selection, select
from ppotune.run.worker import RolloutWorker
from ppotune.training.engine import Engine
from ppotune.training.metrics import Stopwatch


class Supply:
    def __init__(self, plan: RunComponents, collector: RolloutWorker, engine: Engine) -> None:
        self._plan, self._settings = plan, plan.settings
        self._collector, self._engine = collector, engine
        self._ahead: Callable[[], Batch] | None = None
        """Under `overlap`, it gives the next iteration's batch. No checkpoint counts that one."""
        self._timed = Stopwatch()

    @property
    def seconds(self) -> dict[str, float]:
        """What the latest `take` spent, by the names of the metrics."""
        return self._timed.seconds

    def take(self, progress: Progress, position: int) -> Selection:
        """The batch of the iteration that follows this progress. Every rank must call it."""
        settings = self._settings
        syncing = ["time/sync"] if settings.sampler_url else []
        self._timed = Stopwatch("time/sample", "time/reward", *syncing)
        size = settings.global_batch_size // settings.group_size
        start = progress.iterations * size + progress.replaced_groups
        if not self._ahead:
            self._sync()
        chosen = select(lambda at, count: self._judged(start + at, count, position), size, settings)
        if settings.overlap and position + 1 < settings.length:
            self._sync()
            self._ahead = self._begin(start + size + chosen.replaced_groups, size)
        return chosen

    def wait(self) -> None:
        """Complete the batch that was begun ahead, if any, so that the weights may be synced."""
        if self._ahead:
            self._ahead()

    def _sync(self) -> None:
        if self._settings.sampler_url:
            with self._timed("time/sample"), self._timed("time/sync"):
                self._collector.sync()

    def _begin(self, start: int, count: int) -> Callable[[], Batch]:
        prompts, settings = self._plan.prompts, self._settings
        with self._timed("time/sample"):
            with interrupts.allowed():
                distinct = prompts.draw(start, count, settings.seed)
            self._engine.comm.all_gather("the next iteration", None)
            rows = [prompt for prompt in distinct for _ in range(settings.group_size)]
            self._engine.release_sampler_memory()
            return self._collector.begin(rows, prompts.columns, is_training=True)

    def _judged(self, start: int, count: int, position: int) -> Judged:
        """A group for each of these prompts."""
        finish, self._ahead = self._ahead or self._begin(start, count), None
        with self._timed("time/sample"):
            batch = replace(finish(), position=position, length=self._settings.length)
        with self._timed("time/reward"):
            return batch, self._collector.judge(batch)

"""Times the stages of some work."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Stopwatch:
    """Adds up the time of each stage. Stages named here are reported even if they never run."""

    def __init__(self, *stages: str) -> None:
        self._started = time.perf_counter()
        self.seconds = dict.fromkeys(stages, 0.0)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0.0) + time.perf_counter() - started

    @property
    def total(self) -> float:
        """Seconds since the stopwatch was created."""
        return time.perf_counter() - self._started

    def metrics(self, prefix: str) -> dict[str, float]:
        return {f"{prefix}/{stage}": seconds for stage, seconds in self.seconds.items()}

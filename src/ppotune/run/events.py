"""The events of a run. Listeners are told of them on every rank, and never call the loop."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from ppotune.rollouts import Rollout
from ppotune.run.logs import Record
from ppotune.training.step import Step
from ppotune.types import Metrics


class Iteration(NamedTuple):
    global_step: int
    record: Record
    """The iteration's line in metrics.jsonl."""
    metrics: Metrics
    """All metrics, including the arrays that `record` leaves out."""
    rollouts: Sequence[Rollout]


class Listener:
    """Each method does nothing unless it is overridden."""

    def during_run(self, global_step: int) -> AbstractContextManager[Any]:
        """Entered as the run begins or resumes, and left as it ends, with its error if any."""
        return nullcontext()

    def on_rollouts(self, rollouts: Sequence[Rollout]) -> None:
        """Called with the scored rollouts that are about to be trained on."""

    def on_batch(self, step: Step) -> None:
        """Called once a batch has its advantages, before the first update on it."""

    def on_step(self, global_step: int) -> bool | None:
        """Called after each global step: in the middle of an iteration, if those count updates.

        True ends the run there. All ranks must answer alike.
        """
        return None

    def on_iteration(self, iteration: Iteration) -> None:
        """Called after an iteration is logged."""

    def on_evaluation(self, global_step: int, metrics: Record) -> None:
        """Called after an evaluation is logged."""

    def ends_run(self, metrics: Record) -> bool:
        """Asked after each iteration and any evaluation of it. All ranks must answer alike."""
        return False

    def state_dict(self) -> dict[str, Any]:
        """Goes into each checkpoint, beside the fields of `Progress`."""
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass

"""Reports training to accelerate's trackers, to the model card and, if asked, to the Hub."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import chain
from typing import Any

import numpy as np
from torch import Tensor

from ppotune.config import BUILT_IN_FUNCTIONS, PPOConfig, function_name
from ppotune.core import stats_to_np
from ppotune.errors import InputError, Notices, optional_import
from ppotune.models.card import TrainingNotes
from ppotune.redaction import without_secrets
from ppotune.tracking.publishing import BestPublisher
from ppotune.tracking.trackers import Table, Tracker, tracker_for
from ppotune.training.engine import Engine
from ppotune.training.inputs import checked_scores
from ppotune.training.step import Step
from ppotune.types import Metrics

_EXTRAS = ("wandb", "tensorboard", "trackio", "mlflow")
_global_runs: list[Tracker] = []
"""The latest trainer's process-wide tracker runs. The next trainer ends them to start its own."""


def tracker_names(config: PPOConfig) -> list[Any]:
    """The trackers to start. accelerate would pass over a missing one in silence."""
    given: Any = config.log_with
    names = list(given) if isinstance(given, list | tuple) else [given] if given else []
    for name in names:
        if name in _EXTRAS:
            optional_import(name, name, f'log_with="{name}"')
    return names


def public_settings(config: PPOConfig) -> dict[str, bool | int | float | str]:
    """The settings that are safe to publish, as the plain values that every tracker takes."""
    names = {name: function_name(getattr(config, name)) for name in BUILT_IN_FUNCTIONS}
    return {
        name: value if isinstance(value, int | float | str) else json.dumps(value, default=str)
        for name, value in without_secrets(config.to_dict() | names).items()
        if value is not None
    }


class Reporter:
    def __init__(self, config: PPOConfig, engine: Engine, tokenizer: Any) -> None:
        self._engine, self._accelerator, self._notices = engine, engine.accelerator, Notices()
        self._publisher = BestPublisher(config, engine.model, engine.comm)
        engine.model.training_notes = TrainingNotes(tokenizer, public_settings(config))
        engine.model.training_notes.has_value_head = engine.models.value_head is engine.model.v_head
        self._entries = 0
        self._own_scores: list[float] = []
        self._all_scores: list[float] = []
        is_on = config.log_with and engine.accelerator.is_main_process
        self._started = _start(config, engine.accelerator) if is_on else []
        self._trackers = list(self._started)

    @contextmanager
    def ending(self) -> Iterator[None]:
        """End the trackers' runs on leaving, as failed if an error is the cause."""
        has_failed = True
        try:
            yield
            has_failed = False
        finally:
            while self._started:
                self._started.pop().end(has_failed)
            self._trackers.clear()
            self._accelerator.trackers.clear()

    def on_batch(self, step: Step) -> None:
        """Call it before the step's updates, while the weights are those that earned its scores."""
        # Kept so that the main process can log all ranks' scores without asking for them.
        self._own_scores = step.scores_by_rank[self._engine.comm.rank]
        self._all_scores = list(chain(*step.scores_by_rank))
        self._publisher.consider(self._engine.steps, step.mean_score)

    def state_dict(self) -> dict[str, Any]:
        return {"log_entries": self._entries, "best_score": self._publisher.best_score}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._entries, self._publisher.best_score = state["log_entries"], state["best_score"]

    def log(
        self, stats: Metrics, batch: Mapping[str, Any], rewards: Any, columns: Sequence[str]
    ) -> None:
        scores = np.array([sum(row) for row in checked_scores(rewards, "rewards")])
        spread = np.array(self._all_scores) if scores.tolist() == self._own_scores else scores
        metrics = stats_to_np(stats) | {
            "env/reward_mean": float(spread.mean()),
            "env/reward_std": float(spread.std(ddof=1)) if len(spread) > 1 else 0.0,
            "env/reward_dist": spread,
        }
        if not self._accelerator.trackers:
            return
        table = self._table(batch, scores, columns)
        scalars = {k: v for k, v in metrics.items() if isinstance(v, int | float)}
        arrays = {k: v[np.isfinite(v)] for k, v in metrics.items() if isinstance(v, np.ndarray)}
        arrays = {name: values for name, values in arrays.items() if values.size}
        self._write(scalars, arrays, table)
        self._entries += 1

    def log_beside(self, scalars: dict[str, float]) -> None:
        """Log metrics at the trackers' current step, without advancing it."""
        self._write(scalars, {}, {})

    def _write(self, scalars: Metrics, arrays: Metrics, table: Table) -> None:
        # A script may have started more trackers through the accelerator.
        for inner in self._accelerator.trackers[len(self._trackers) :]:
            self._trackers.append(tracker_for(inner.name, inner))
        for tracker in self._trackers:
            tracker.write(self._entries, scalars, arrays, table)

    def _table(
        self, batch: Mapping[str, Any], scores: np.ndarray[Any, Any], columns: Sequence[str]
    ) -> Table:
        usable = [c for c in columns if c in batch and len(batch[c]) == len(scores)]
        if missing := [column for column in columns if column not in usable]:
            self._notices.warn(
                "columns",
                f"The table of texts lacks {missing}: batch has no such columns with an entry for "
                "each reward. Add them to batch, or name others in columns_to_log.",
            )
        if not usable:
            return {}
        table = {column: [_cell(entry) for entry in batch[column]] for column in usable}
        return table | {"reward": scores.tolist()}


def _start(config: PPOConfig, accelerator: Any) -> list[Tracker]:
    # Each is one of accelerate's names, or a tracker that the script has made.
    names = [each.name.lower() for each in accelerator.log_with]
    trackers = [tracker_for(name) for name in names]
    if not trackers:
        raise InputError(f"log_with={config.log_with!r} did not start. Is it installed?")
    while _global_runs:
        # The script may have shut that tracker down, or moved its store, in the meantime.
        with suppress(Exception):
            _global_runs.pop().end(has_failed=False)
    options = dict(config.tracker_kwargs)
    for name, tracker in zip(names, trackers, strict=True):
        options[name] = tracker.prepare() | options.get(name, {})
    accelerator.init_trackers(config.tracker_project_name, public_settings(config), options)
    for tracker, inner in zip(trackers, accelerator.trackers, strict=True):
        tracker.inner = inner
    _global_runs.extend(tracker for tracker in trackers if tracker.is_global)
    return trackers


def _cell(entry: Any) -> Any:
    entry = entry.tolist() if isinstance(entry, Tensor | np.ndarray | np.generic) else entry
    return entry if isinstance(entry, str | int | float) else str(entry)

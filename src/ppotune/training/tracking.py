"""Sends statistics and texts to accelerate's trackers."""

import html
import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ppotune.config import PPOConfig
from ppotune.core import stats_to_np
from ppotune.errors import InputError, Notices, optional_import
from ppotune.redaction import without_secrets
from ppotune.training.inputs import checked_scores
from ppotune.types import Metrics as Statistics

_EXTRAS = ("wandb", "tensorboard", "trackio", "mlflow")
_TABLE = "game_log"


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
    return {
        name: value if isinstance(value, int | float | str) else json.dumps(value, default=str)
        for name, value in without_secrets(config.to_dict()).items()
        if value is not None
    }


class Tracking:
    def __init__(self, config: PPOConfig, accelerator: Any, notices: Notices) -> None:
        self._accelerator = accelerator
        self._notices = notices
        self.entries = 0
        self._own_scores: list[float] = []
        self._all_scores: list[float] = []
        if config.log_with:
            accelerator.init_trackers(
                config.tracker_project_name, public_settings(config), config.tracker_kwargs
            )
            if not accelerator.trackers and accelerator.is_main_process:
                raise InputError(f"log_with={config.log_with!r} did not start. Is it installed?")

    def note_scores(self, own: list[float], everyones: list[float]) -> None:
        """Those of the latest step, so that the main process can log them without asking."""
        self._own_scores, self._all_scores = own, everyones

    def log(
        self, stats: Statistics, batch: Mapping[str, Any], rewards: Any, columns: Sequence[str]
    ) -> None:
        scores = np.array([sum(row) for row in checked_scores(rewards, "rewards")])
        spread = np.array(self._all_scores) if scores.tolist() == self._own_scores else scores
        figures = stats_to_np(stats) | {
            "env/reward_mean": float(spread.mean()),
            "env/reward_std": float(spread.std(ddof=1)) if len(spread) > 1 else 0.0,
            "env/reward_dist": spread,
        }
        if not self._accelerator.trackers or not self._accelerator.is_main_process:
            return
        table = self._table(batch, scores, columns)
        scalars = {k: v for k, v in figures.items() if isinstance(v, int | float)}
        arrays = {k: v[np.isfinite(v)] for k, v in figures.items() if isinstance(v, np.ndarray)}
        arrays = {name: values for name, values in arrays.items() if values.size}
        self._write(scalars, arrays, table)
        self.entries += 1

    def log_beside(self, scalars: dict[str, float]) -> None:
        """Add figures to the timeline without moving it on."""
        self._write(scalars, {}, {})

    def _write(self, scalars: Statistics, arrays: Statistics, table: Statistics) -> None:
        for tracker in self._accelerator.trackers if self._accelerator.is_main_process else ():
            _WRITERS.get(tracker.name, _write_scalars)(
                tracker, self.entries, scalars, arrays, table
            )

    def _table(
        self, batch: Mapping[str, Any], scores: np.ndarray[Any, Any], columns: Sequence[str]
    ) -> dict[str, list[Any]]:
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


def _cell(entry: Any) -> Any:
    entry = entry.tolist() if isinstance(entry, Tensor | np.ndarray | np.generic) else entry
    return entry if isinstance(entry, str | int | float) else str(entry)


def _rows(table: dict[str, list[Any]]) -> list[Any]:
    return [list(row) for row in zip(*table.values(), strict=True)]


Figures = dict[str, Any]


def _write_scalars(tracker: Any, step: int, scalars: Figures, _: Figures, __: Figures) -> None:
    tracker.log(scalars, step=step)


def _write_wandb(tracker: Any, _: int, scalars: Figures, arrays: Figures, table: Figures) -> None:
    import wandb

    rich: Figures = {
        name: wandb.Histogram(values.astype(np.float64)) for name, values in arrays.items()
    }
    if table:
        rich[_TABLE] = wandb.Table(columns=list(table), rows=_rows(table))
    # wandb counts steps itself, and drops an entry whose step lies behind a script's own logging.
    tracker.log(scalars | rich)


def _write_tensorboard(
    tracker: Any, step: int, scalars: Figures, arrays: Figures, table: Figures
) -> None:
    for name, values in arrays.items():
        tracker.writer.add_histogram(name, values, step)
    if table:
        # TensorBoard renders Markdown, which leaves the inside of an HTML block alone.
        lines = ["".join(f"<td>{_escaped(c)}</td>" for c in row) for row in [table, *_rows(table)]]
        tracker.writer.add_text(_TABLE, f"<table><tr>{'</tr><tr>'.join(lines)}</tr></table>", step)
    tracker.log(scalars, step=step)


def _escaped(cell: Any) -> str:
    return html.escape(str(cell)).replace("\n", "<br>")


_WRITERS = {"wandb": _write_wandb, "tensorboard": _write_tensorboard}

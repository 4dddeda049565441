"""The folder of a run: its settings, logs and checkpoints."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ppotune.errors import InputError
from ppotune.models.saving import is_model_file, listed_files
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import SETTINGS_FILE, as_yaml, read_settings, stored_values

METRICS, EVALUATIONS, SAMPLES = LOGS = ("metrics.jsonl", "evaluations.jsonl", "samples.jsonl")
REPORT_FILE = "report.html"
_CHECKPOINT = re.compile(r"checkpoint_(\d+)")
# What a resumed run may set anew: none of these changes what has been computed.
_MAY_CHANGE = {
    *("output_dir", "model", "prompts", "eval_prompts", "reward", "metric_fn"),
    *("value_model", "reward_on_main"),
    *("eval_every", "keep_best", "checkpoint_every", "keep_checkpoints", "trust_remote_code"),
    *("token_budget", "gradient_checkpointing", "optimize_device_cache", "optimize_cuda_cache"),
    *("fast_paths", "disabled_fast_paths", "reward_batch_size", "exp_name", "task_name"),
    *("log_with", "tracker_project_name", "tracker_kwargs", "project_kwargs"),
}

Record = dict[str, Any]


class RunFolder:
    def __init__(self, path: Path, best: str) -> None:
        self.path = path
        self.best = path / best
        self._best_root = Path(best).parts[0]

    def check(self, settings: RunSettings, remedy: str = "set --resume or --overwrite") -> None:
        """Raise if the run may not use this folder. Changes nothing."""
        existing = next(
            folder for folder in (self.path, *self.path.absolute().parents) if folder.exists()
        )
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"Cannot write into {existing}. Give another output_dir.")
        if not self._contents():
            return
        if settings.resume and (self.path / SETTINGS_FILE).is_file():
            self._check_resumable(settings)
        elif not settings.overwrite:
            raise InputError(
                f"{self.path} already holds a run or a model: it has {self._contents()[0].name}. "
                f"Choose another folder, or to go on with it or replace it, {remedy}."
            )
        elif settings.model and Path(settings.model).resolve().is_relative_to(self.path.resolve()):
            raise InputError(
                f"The model lies in {self.path}, which would be replaced. Choose another folder."
            )

    def _check_resumable(self, settings: RunSettings) -> None:
        saved, now = read_settings(self.path / SETTINGS_FILE), stored_values(settings)
        # A rate that falls over the run depends on its length.
        free = _MAY_CHANGE | ({"iterations", "steps"} if settings.schedule == "constant" else set())
        for name, value in saved.items():
            if name not in free and now.get(name) != value:
                raise InputError(
                    f"The run in {self.path} has {name}={value!r}, and this one {now.get(name)!r}. "
                    "Resume with the same value, or start anew in another folder."
                )
        if not self.checkpoints() and any(is_model_file(p.name) for p in self._contents()):
            raise InputError(
                f"The run in {self.path} has ended and kept no checkpoint. To train on, give it "
                "as the model of a run in another folder."
            )

    def _contents(self) -> list[Path]:
        """What a run wrote or would write over. The user's other files are none of our business."""
        ours = (SETTINGS_FILE, REPORT_FILE, self._best_root, *LOGS, *listed_files(self.path))
        paths = sorted(self.path.iterdir()) if self.path.is_dir() else []
        return [
            p
            for p in paths
            if p.name in ours or _CHECKPOINT.fullmatch(p.name) or is_model_file(p.name)
        ]

    def begin(self, settings: RunSettings, log_sizes: dict[str, int]) -> None:
        """Make the folder ready, with the logs cut back to what they held at a checkpoint."""
        self.path.mkdir(parents=True, exist_ok=True)
        killed = [*self.path.glob(".saving-*"), *self.best.glob(".saving-*")]
        for path in killed + (self._contents() if settings.overwrite else []):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
        self.write(SETTINGS_FILE, as_yaml(settings))
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                log.truncate(min(log.tell(), log_sizes.get(name, 0)))

    def write(self, name: str, text: str) -> None:
        """Readers see the old file or the new one, never a part."""
        partial = self.path / f".{name}.partial"
        partial.write_text(text, encoding="utf-8")
        partial.replace(self.path / name)

    def append(self, log: str, records: Iterable[Record]) -> None:
        lines = "".join(
            json.dumps(_finite(record), ensure_ascii=False) + "\n" for record in records
        )
        with (self.path / log).open("a", encoding="utf-8", newline="\n") as file:
            file.write(lines)

    def read(self, log: str) -> Iterator[Record]:
        with (self.path / log).open(encoding="utf-8", newline="\n") as file:
            yield from map(json.loads, file)

    def synced_log_sizes(self) -> dict[str, int]:
        """A checkpoint counts on these bytes, so they reach the disk before it does."""
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                os.fsync(log.fileno())
        return {name: (self.path / name).stat().st_size for name in LOGS}

    def checkpoint(self, count: int) -> Path:
        return self.path / f"checkpoint_{count}"

    def checkpoints(self) -> list[int]:
        """The counts of those that hold a state, the newest first."""
        names = (_CHECKPOINT.fullmatch(path.name) for path in self._contents())
        counts = [int(name[1]) for name in names if name]
        return sorted((n for n in counts if state_of(self.checkpoint(n)).is_dir()), reverse=True)

    def prune(self, newest: int, keep: int | None) -> None:
        for count in [n for n in self.checkpoints() if n <= newest][keep:] if keep else ():
            shutil.rmtree(self.checkpoint(count))


def state_of(checkpoint: Path) -> Path:
    return checkpoint / "state"


def _finite(record: Record) -> Record:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }

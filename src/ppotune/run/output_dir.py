"""A run's output folder. One process writes to it, and deletes only ppotune's files, no inputs.

It does not import torch, so that the command line can check the folder at once.
"""

import json
import math
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from ppotune.errors import InputError
from ppotune.models import folders
from ppotune.models.manifest import CARD_FILE, CONFIGS, MODEL_FILE, VALUE_HEAD_FILE
from ppotune.run.logs import EVALUATIONS, LOGS, Record
from ppotune.run.resume import RUN_MANIFEST, holds_run, require_same_settings
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import FORMAT_VERSION, SETTINGS_FILE, as_yaml
from ppotune.training.checkpoint_files import holds_checkpoint, remove_checkpoint

REPORT_FILE = "report.html"
RUN_FILES = (SETTINGS_FILE, *LOGS, REPORT_FILE)
_LOCK_FILE = ".ppotune.lock"


class OutputDir:
    checkpoint_prefix = "checkpoint_"
    resume_option = "--resume (resume=True)"

    def __init__(
        self,
        path: Path,
        best: str = "best",
        resume: str = "--resume",
        overwrite: str = "--overwrite",
        *,
        is_read_only: bool = False,
    ) -> None:
        """`resume` and `overwrite` are how error messages spell those two options."""
        self._is_read_only = is_read_only
        self.path, self.best = path, path / best
        self._best_root = path / Path(best).parts[0]
        self._resume, self._overwrite = resume, overwrite

    def check_early(self, settings: RunSettings, inputs: Sequence[Path]) -> None:
        """The checks that can run before anything slow is loaded."""
        self.check_writable()
        if self.path.exists():
            with self.locked():
                self.check(settings, inputs, saves_configs=False)

    def check_writable(self) -> None:
        existing = next(p for p in (self.path, *self.path.absolute().parents) if p.exists())
        if not existing.is_dir() or not os.access(existing, os.W_OK):
            raise InputError(f"Cannot write into {existing}. Give another output_dir.")

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Lock the folder against other runs. A run that writes nothing leaves no trace."""
        created = [path for path in (self.path, *self.path.parents) if not path.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        file = self.path / _LOCK_FILE
        is_new, lock = not file.exists(), FileLock(file)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise InputError(
                f"Another run is writing to {self.path}. Wait for it to end, or choose another "
                "folder."
            ) from None
        try:
            yield
        finally:
            if is_new:
                with suppress(OSError):
                    file.unlink()
            lock.release()
            folders.remove_if_empty(created)

    def check(self, settings: RunSettings, inputs: Sequence[Path], *, saves_configs: bool) -> None:
        """Raise if the run may not use this folder. An adapter is saved without configs."""
        ours = self._written_files()
        if settings.resume and holds_run(self.path):
            self._check_resumable(settings)
        elif ours and not settings.overwrite:
            if settings.resume:
                raise InputError(
                    f"{self.path} already holds {ours[0].relative_to(self.path)}, but no run to "
                    f"resume. Choose another folder, or to replace that, set {self._overwrite}."
                )
            raise InputError(
                f"{self.path} already holds a run or a model: it has "
                f"{ours[0].relative_to(self.path)}. Choose another folder, or to go on with it or "
                f"replace it, set {self._resume} or {self._overwrite}."
            )
        replaced = [*ours, self._best_root, *self._checkpoint_folders()]
        check_losses(
            self.path, inputs, replaced, set(self._in_the_way(settings, saves_configs)) - {*ours}
        )

    def _check_resumable(self, settings: RunSettings) -> None:
        if (self.path / SETTINGS_FILE).is_file():
            require_same_settings(self.path, settings)
        if not self.checkpoints() and model_files(self.path):
            if not self._is_read_only:
                folders.finish_killed_save(self.path)
            raise InputError(
                f"The run in {self.path} has ended and kept no checkpoint. To train on, give it "
                "as the model of a run in another folder."
            )

    def _in_the_way(self, settings: RunSettings, saves_configs: bool) -> Iterator[Path]:
        """Existing files with names that the run would write."""
        yield from filter(os.path.lexists, (self.path / name for name in RUN_FILES))
        for folder in (self.path, self.best) if settings.keep_best else (self.path,):
            head = folder / VALUE_HEAD_FILE
            yield from filter(Path.is_file, (head, head.parent, folder, folder.parent))
            for path in sorted(folder.iterdir()) if folder.is_dir() else ():
                if MODEL_FILE.fullmatch(path.name) and (saves_configs or path.name not in CONFIGS):
                    yield path

    def _written_files(self) -> list[Path]:
        """The files that ppotune wrote here. A checkpoint's state folder counts as one file."""
        names = (*RUN_FILES, RUN_MANIFEST) if holds_run(self.path) else ()
        files = [self.path / name for name in names if (self.path / name).is_file()]
        for folder in self.model_folders():
            files += model_files(folder)
        return files + [state_of(self.checkpoint(step)) for step in self.checkpoints()]

    def model_folders(self) -> list[Path]:
        """Where a run may have saved a model."""
        inner = [path for folder in self._checkpoint_folders() for path in folder.iterdir()]
        return list(filter(Path.is_dir, (self.path, self.best, *inner)))

    def begin(self, settings: RunSettings, log_sizes: Mapping[str, int]) -> None:
        """Make the folder ready, with the logs cut back to what they held at a checkpoint."""
        for folder in self.model_folders():
            folders.finish_killed_save(folder)
        if settings.resume:
            for checkpoint in self._checkpoint_folders():
                if not holds_checkpoint(state_of(checkpoint)):
                    # The run was killed while it wrote this checkpoint.
                    remove_state(checkpoint)
            if not log_sizes:
                self._keep_best_of_lost_run()
        if settings.overwrite:
            # Checkpoints go first, so that after a kill here no old one passes for the new run's.
            for checkpoint in self._checkpoint_folders():
                _remove(checkpoint)
            for folder in self.model_folders():
                folders.remove_model(folder)
            folders.remove_if_empty([self.best, self._best_root])
            (self.path / REPORT_FILE).unlink(missing_ok=True)
        self.write_settings(settings, files=RUN_FILES)
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                log.truncate(min(log.tell(), log_sizes.get(name, 0)))

    def write_settings(self, settings: RunSettings, **facts: Any) -> None:
        """With the manifest, which makes the folder a run's. `facts` go into that."""
        manifest = {"format_version": FORMAT_VERSION, "working_directory": str(Path.cwd())}
        self.write(RUN_MANIFEST, json.dumps(manifest | facts | {"has_whole_settings": True}) + "\n")
        self.write(SETTINGS_FILE, as_yaml(settings))

    def _keep_best_of_lost_run(self) -> None:
        """A run that was killed before its first checkpoint starts again, and would replace it."""
        log = self.path / EVALUATIONS
        if self._best_root.is_dir() and log.is_file() and log.read_bytes().count(b"\n") > 1:
            names = (f"{self._best_root.name}_before_restart_{n}" for n in count(1))
            self._best_root.rename(next(p for n in names if not (p := self.path / n).exists()))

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

    def synced_log_sizes(self) -> dict[str, int]:
        """Flush the logs to disk and give their sizes, which the next checkpoint relies on."""
        for name in LOGS:
            with (self.path / name).open("ab") as log:
                os.fsync(log.fileno())
        return {name: (self.path / name).stat().st_size for name in LOGS}

    def checkpoint(self, step: int) -> Path:
        return self.path / f"{self.checkpoint_prefix}{step}"

    def model_at(self, step: int) -> Path:
        """Where the model goes if the run stops at this global step."""
        return self.path

    def _checkpoint_folders(self) -> list[Path]:
        name = re.compile(rf"{self.checkpoint_prefix}\d+")
        return sorted(p for p in self.path.glob("*") if name.fullmatch(p.name) and p.is_dir())

    def checkpoints(self) -> list[int]:
        """The global steps of the checkpoints that can be resumed from, the newest first."""
        folders = [path for path in self._checkpoint_folders() if holds_checkpoint(state_of(path))]
        return sorted(
            (int(p.name.removeprefix(self.checkpoint_prefix)) for p in folders), reverse=True
        )

    def prune(self, newest: int, keep: int | None) -> None:
        for step in [n for n in self.checkpoints() if n <= newest][keep:] if keep else ():
            _remove(self.checkpoint(step))


def model_files(folder: Path) -> list[Path]:
    """The files of a model that ppotune has saved in this folder. A card alone is no model."""
    return [folder / name for name in sorted(folders.saved_files(folder) - {CARD_FILE})]


def check_losses(
    folder: Path, inputs: Iterable[Path], replaced: Iterable[Path], others: Iterable[Path]
) -> None:
    """Raise if writing to `folder` would destroy an input, or files that are not ppotune's.

    Args:
        replaced: ppotune's own files and subfolders, which writing may delete.
        others: Files that ppotune did not write, under names that it would write.
    """
    # Resolve symlinks, since a model's folder may consist of them, as in the Hub's cache.
    doomed = [path.resolve() for path in replaced]
    for source in inputs:
        places = map(Path.resolve, [source, *(source.iterdir() if source.is_dir() else ())])
        if any(place.is_relative_to(path) for place in places for path in doomed):
            raise InputError(
                f"Writing to {folder} would replace the input {source}. Choose another "
                "output_dir, or copy that elsewhere first."
            )
    for path in sorted(others):
        raise InputError(
            f"{folder} already holds {path.relative_to(folder)}, which ppotune did not write and "
            "would replace. Move it, or choose another folder."
        )


def remove_state(checkpoint: Path) -> None:
    remove_checkpoint(state_of(checkpoint))
    folders.remove_if_empty([checkpoint])


def _remove(checkpoint: Path) -> None:
    """Delete a checkpoint's state, and any model that was saved beside it."""
    for folder in filter(folders.saved_files, list(filter(Path.is_dir, checkpoint.iterdir()))):
        folders.remove_model(folder)
        folders.remove_if_empty([folder])
    remove_state(checkpoint)


def state_of(checkpoint: Path) -> Path:
    return checkpoint / "state"


def _finite(record: Record) -> Record:
    """JSON has no NaN."""
    return {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }

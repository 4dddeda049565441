"""Whether a folder is free for a run. Imports no torch, so the command line can ask at once."""

import os
from pathlib import Path

from ppotune.errors import InputError
from ppotune.models.manifest import MANIFEST_FILE, WEIGHT_FILE
from ppotune.run.resume import holds_run
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import SETTINGS_FILE


def require_vacant(settings: RunSettings) -> None:
    """Refuse what the top of the folder shows. `OutputDir.check` knows the rarer cases."""
    if settings.output_dir is None:
        return
    folder = Path(settings.output_dir)
    require_writable(folder)
    if settings.resume or settings.overwrite:
        return
    if holds_run(folder):
        raise used_error(folder, folder / SETTINGS_FILE)
    if (folder / MANIFEST_FILE).is_file():
        raise used_error(folder, folder / MANIFEST_FILE)
    for path in sorted(folder.glob("*")):
        if WEIGHT_FILE.fullmatch(path.name):
            raise foreign_error(folder, path)


def require_writable(folder: Path) -> None:
    existing = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"Cannot write into {existing}. Give another output_dir.")


def used_error(
    folder: Path, file: Path, resume: str = "--resume", overwrite: str = "--overwrite"
) -> InputError:
    return InputError(
        f"{folder} already holds a run or a model: it has {file.relative_to(folder)}. Choose "
        f"another folder, or to go on with it or replace it, set {resume} or {overwrite}."
    )


def foreign_error(folder: Path, file: Path) -> InputError:
    return InputError(
        f"{folder} already holds {file.relative_to(folder)}, which ppotune did not write and this "
        "run would replace. Move it, or choose another folder."
    )

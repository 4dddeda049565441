"""Replaces the model in a folder safely, and tells ppotune's files from the user's.

This module does not import torch, so that the command line can check an output folder quickly.
"""

import errno
import filecmp
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from ppotune.errors import InputError, warn
from ppotune.models import manifest
from ppotune.models.manifest import CARD_FILE, MANIFEST_FILE, VALUE_HEAD_FILE, files_in

_SCRATCH = ".saving-"


def saved_files(folder: Path) -> set[str]:
    """The files in a folder that our last save wrote, even if it was killed midway."""
    listing = folder / MANIFEST_FILE
    ours = _listed_in(folder, listing) if listing.is_file() else set()
    for moving in folder.glob(f"{_SCRATCH}*/*/{MANIFEST_FILE}"):
        ours |= _listed_in(folder, moving).difference(files_in(moving.parent))
    card = folder / CARD_FILE
    return ours | {CARD_FILE} if card.is_file() and not manifest.is_user_card(card) else ours


def _listed_in(folder: Path, path: Path) -> set[str]:
    """The files that the manifest at `path` lists. Skips other subfolders, which may be huge."""
    names = manifest.entries(path) or [VALUE_HEAD_FILE]
    searched = {name.partition("/")[0] for name in names}
    present = [
        file.relative_to(folder).as_posix()
        for entry in folder.iterdir()
        for file in (entry, *(entry.rglob("*") if entry.name in searched else ()))
        if file.is_file()
    ]
    return manifest.listed(path, present)


def remove_model(folder: Path) -> None:
    """Delete the last save's files. The manifest goes last, so that a killed call can be redone."""
    for name in sorted(saved_files(folder), key=lambda name: name == MANIFEST_FILE):
        (folder / name).unlink()
        remove_if_empty(folder / part for part in Path(name).parents[:-1])


def remove_if_empty(folders: Iterable[Path]) -> None:
    for folder in folders:
        with suppress(OSError):
            folder.rmdir()


@contextmanager
def replacing_model(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Yield a scratch folder, whose files replace the model in `directory` once all are written.

    If anything fails, `directory` keeps what it had. Files that we did not write are never lost.
    """
    target = Path(directory)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot save to {target}: it is a file. Give a folder.")
    target.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=_SCRATCH, dir=target))
    try:
        (scratch / "new").mkdir()
        yield scratch / "new"
        for name in files_in(scratch / "new"):
            sync(scratch / "new" / name)
        set_aside = _swap_in(scratch, target)
    except Exception as failure:
        # safetensors and tokenizers, written in Rust, report I/O failures with other error types.
        if not isinstance(failure, OSError) and "os error" not in str(failure):
            raise
        raise OSError(
            getattr(failure, "errno", None) or errno.EIO,
            f"Could not save the model to {target} ({failure}). The folder keeps what it had. If "
            "the disk is full, free some space.",
        ) from failure
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    if set_aside:
        warn(
            f"{target} held files that ppotune did not write, in the way of the new model. They "
            f"are now in {set_aside}. Delete that folder if you do not need them."
        )


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _swap_in(scratch: Path, target: Path, arrived: Iterable[str] = ()) -> Path | None:
    """Move the new files into `target`. Return the folder where user files were set aside, if any.

    `arrived` names the new files that an earlier attempt has moved in.
    """
    new = scratch / "new"
    # The manifest moves last: while it is in the scratch folder, the swap counts as unfinished.
    names = sorted(files_in(new), key=lambda name: name == MANIFEST_FILE)
    whole = {*names, *arrived}
    ours = saved_files(target).difference(arrived)
    base = manifest.adapter_base(new if manifest.ADAPTER_CONFIG in names else target)
    if manifest.ADAPTER_CONFIG in whole and base and Path(base).resolve() == target.resolve():
        # This folder also holds the adapter's base model, so keep that model's files.
        ours &= whole
    others = {*names, *manifest.shadowing_files(whole)} - ours
    others = {name for name in others if os.path.lexists(target / name)}
    theirs = {name for name in others if not _are_equal(target / name, new / name)}
    aside = next(path for n in count(1) if not (path := target / f"replaced_{n}").exists())

    moves = [(target / name, aside / name) for name in theirs]
    moves += [(target / name, scratch / "old" / name) for name in ours | (others - theirs)]
    moves += [(new / name, target / name) for name in names]
    done: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            _move(source, destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise
    remove_if_empty(target / part for name in ours for part in Path(name).parents[:-1])
    return aside if theirs else None


def finish_killed_save(folder: Path) -> bool:
    """Finish an interrupted save if it had written all its files, and otherwise delete it.

    Call this only from the one process that writes the folder. Return whether a save was finished.
    """
    has_completed = False
    for scratch in list(folder.glob(f"{_SCRATCH}*")):
        new = scratch / "new"
        if manifest.entries(new / MANIFEST_FILE):
            arrived = manifest.listed(new / MANIFEST_FILE, saved_files(folder)) - {MANIFEST_FILE}
            _swap_in(scratch, folder, arrived - set(files_in(new)))
            has_completed = True
        else:
            # Earlier versions moved the manifest in before the tokenizer.
            for name in manifest.listed(folder / MANIFEST_FILE, files_in(new)):
                if not (folder / name).exists():
                    _move(new / name, folder / name)
                    has_completed = True
        shutil.rmtree(scratch)
    return has_completed


def _are_equal(first: Path, second: Path) -> bool:
    return first.is_file() and second.is_file() and filecmp.cmp(first, second, shallow=False)


def _move(source: Path, destination: Path) -> None:
    destination.parent.mkdir(parents=True, exist_ok=True)
    source.rename(destination)

"""Checkpoint folders: written whole or not at all, and verified before anything is loaded."""

import errno
import json
import os
import shutil
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ppotune.errors import InputError

FORMAT_VERSION = 1
MANIFEST_FILE = "checkpoint.json"
_WEIGHTS_FILE = "weights.safetensors"
_STATE_FILE = "state.pt"
_BLOCK = 2**24


class DamagedCheckpointError(InputError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    weights: dict[str, Tensor]
    state: dict[str, Any]
    """Tensors and plain values alone, so that loading runs no code."""

    def write(self, directory: Path) -> None:
        """Write beside `directory`, then rename. Whatever fails, an earlier checkpoint survives."""
        if directory.exists() and not _may_replace(directory):
            raise InputError(
                f"{directory} holds something else than a checkpoint. Give a new folder."
            )
        partial, previous = _sibling(directory, "partial"), _sibling(directory, "previous")
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            self._write_files(partial)
        except (OSError, SafetensorError) as failure:
            raise OSError(
                getattr(failure, "errno", None) or errno.EIO,
                f"Could not write the checkpoint {directory} ({failure}). Earlier checkpoints are "
                "whole. If the disk is full, free some space.",
            ) from failure
        else:
            if directory.exists():
                shutil.rmtree(previous, ignore_errors=True)
                directory.rename(previous)
            partial.rename(directory)
            shutil.rmtree(previous, ignore_errors=True)
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def _write_files(self, folder: Path) -> None:
        weights = {
            name: weight.detach().cpu().contiguous() for name, weight in self.weights.items()
        }
        save_file(weights, folder / _WEIGHTS_FILE)
        with (folder / _STATE_FILE).open("wb") as file:
            try:
                torch.save(self.state, file)
            except RuntimeError as failure:
                # torch reports a failed write as its own error, raised while handling the real one.
                raise failure.__context__ or failure from None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(folder / _STATE_FILE):
            raise InputError(
                f"The optimizer's or scheduler's state holds {', '.join(unsafe)}, which cannot be "
                "loaded without running code. Keep only numbers and tensors in it."
            )
        sums = {name: _checksum(folder / name) for name in (_WEIGHTS_FILE, _STATE_FILE)}
        manifest = {"format_version": FORMAT_VERSION, "crc32": sums}
        (folder / MANIFEST_FILE).write_text(json.dumps(manifest) + "\n", encoding="utf-8")
        for path in folder.iterdir():
            with path.open("rb+") as file:
                os.fsync(file.fileno())

    @classmethod
    def read(cls, directory: Path) -> "Checkpoint":
        if not directory.exists() and _sibling(directory, "previous").is_dir():
            # The writer was killed between its two renames.
            directory = _sibling(directory, "previous")
        if not directory.is_dir():
            raise InputError(f"There is no checkpoint at {directory}. Check the path.")
        _verify(directory)
        state = torch.load(directory / _STATE_FILE, map_location="cpu", weights_only=True)
        return cls(load_file(directory / _WEIGHTS_FILE), state)


def _sibling(directory: Path, suffix: str) -> Path:
    directory = directory.resolve()
    return directory.with_name(f".{directory.name}.{suffix}")


def _may_replace(directory: Path) -> bool:
    ours = (MANIFEST_FILE, _WEIGHTS_FILE, _STATE_FILE)
    return directory.is_dir() and all(path.name in ours for path in directory.iterdir())


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _verify(directory: Path) -> None:
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8"))
        version = int(manifest["format_version"])
        files = (_WEIGHTS_FILE, _STATE_FILE) if version <= FORMAT_VERSION else ()
        changed = [name for name in files if _checksum(directory / name) != manifest["crc32"][name]]
    except (OSError, ValueError, KeyError, TypeError) as failure:
        raise DamagedCheckpointError(
            f"{directory} is damaged, or is no checkpoint ({failure}). Load an earlier one."
        ) from failure
    if changed:
        raise DamagedCheckpointError(
            f"{directory} is damaged: {changed[0]} is not as it was written. Load an earlier one."
        )
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} is in format {version}, and this ppotune reads up to format "
            f"{FORMAT_VERSION}. Upgrade ppotune."
        )

"""Checkpoint folders: written whole or not at all, and verified before anything is loaded."""

import errno
import fnmatch
import json
import pickle
import shutil
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from ppotune.distributed import dtensors
from ppotune.distributed.comm import Comm
from ppotune.errors import InputError
from ppotune.models.folders import sync
from ppotune.training.checkpoint_files import (
    MANIFEST_FILE,
    SHARD_FILES,
    STATE_FILE,
    WEIGHTS_FILE,
    may_replace,
    sibling,
)

FORMAT_VERSION = 2
"""Version 2 has FSDP2's shards instead of the weights file. Other back ends still write 1."""
_BLOCK = 2**24


class DamagedCheckpointError(InputError):
    """A checkpoint's files are not as they were written."""


@dataclass(frozen=True)
class Checkpoint:
    """States hold tensors and plain values alone, so that loading runs no code."""

    weights: dict[str, Tensor]
    state: dict[str, Any]
    own: dict[str, Any]
    """The state that differs from rank to rank."""
    processes: int
    shards: Path | None = None
    """The folder to read tensors from, if they were sharded. `weights` is then empty."""

    @property
    def _has_shards(self) -> bool:
        return any(map(dtensors.is_sharded, self.weights.values()))

    def write(self, directory: Path, comm: Comm) -> None:
        """Write beside `directory`, then rename. Whatever fails, an earlier checkpoint survives."""
        target = directory.resolve()
        partial = sibling(target, "partial")
        try:
            comm.on_main("a checkpoint", lambda: _begin(target, partial))
            sums = comm.on_each_rank("a checkpoint", lambda: self._write_files(partial, comm))
            manifest = {
                "format_version": FORMAT_VERSION if self._has_shards else 1,
                "processes": self.processes,
                "crc32": {name: crc for each in sums for name, crc in each.items()},
            }
            comm.on_main("a checkpoint", lambda: _finish(target, partial, manifest))
        except (OSError, SafetensorError) as failure:
            explained = OSError(
                getattr(failure, "errno", None) or errno.EIO,
                f"Could not write the checkpoint {directory} ({failure}). Earlier checkpoints are "
                "whole. If the disk is full, free some space. Several machines must share it.",
            )
            vars(explained).update(vars(failure))
            raise explained from failure
        finally:
            if comm.is_main:
                shutil.rmtree(partial, ignore_errors=True)

    def _write_files(self, folder: Path, comm: Comm) -> dict[str, int]:
        """Write this rank's files, and give the checksum of each."""
        # Shards first: writing them is a collective, which would hang if a rank had failed before.
        names = dtensors.write(folder, self.weights, comm.rank) if self._has_shards else []
        names.append(_own_file(comm.rank))
        _save_state(self.own, folder / names[-1])
        if comm.is_main:
            names.append(STATE_FILE)
            _save_state(self.state, folder / STATE_FILE)
        if comm.is_main and not self._has_shards:
            names.append(WEIGHTS_FILE)
            weights = {name: w.detach().cpu().contiguous() for name, w in self.weights.items()}
            save_file(weights, folder / WEIGHTS_FILE)
            # safetensors makes its files private, whatever the umask allows.
            with suppress(OSError):
                shutil.copymode(folder / STATE_FILE, folder / WEIGHTS_FILE)
        for name in names:
            sync(folder / name)
        return {name: _checksum(folder / name) for name in names}

    @classmethod
    def read(cls, directory: Path, comm: Comm) -> "Checkpoint":
        if not directory.exists() and sibling(directory, "previous").is_dir():
            # The writer was killed between its two renames.
            directory = sibling(directory, "previous")
        if not directory.is_dir():
            raise InputError(f"There is no checkpoint at {directory}. Check the path.")
        version, processes = _verify(directory, comm)
        # Memory-mapped, so that under FSDP2 a rank reads only its part of the optimizer's state.
        state = _load_state(directory / STATE_FILE, mmap=True)
        own = _load_state(directory / _own_file(comm.rank % processes), mmap=False)
        if version == 1:
            return cls(load_file(directory / WEIGHTS_FILE), state, own, processes)
        return cls({}, state, own, processes, shards=directory)


def _own_file(rank: int) -> str:
    return f"process_{rank}.pt"


def _begin(directory: Path, partial: Path) -> None:
    if directory.exists() and not may_replace(directory):
        raise InputError(f"{directory} holds something else than a checkpoint. Give a new folder.")
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)


def _finish(directory: Path, partial: Path, manifest: dict[str, Any]) -> None:
    (partial / MANIFEST_FILE).write_text(json.dumps(manifest) + "\n", encoding="utf-8")
    sync(partial / MANIFEST_FILE)
    previous = sibling(directory, "previous")
    if directory.exists():
        shutil.rmtree(previous, ignore_errors=True)
        directory.rename(previous)
    partial.rename(directory)
    shutil.rmtree(previous, ignore_errors=True)


def _save_state(state: dict[str, Any], path: Path) -> None:
    with path.open("wb") as file:
        try:
            torch.save(state, file)
        except RuntimeError as failure:
            # torch reports a failed write as its own error, raised while handling the real one.
            raise failure.__context__ or failure from None
    if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(path):
        raise InputError(
            f"The state of the optimizer or scheduler, or `extra`, holds {', '.join(unsafe)}, "
            "which cannot be loaded without running code. Keep only numbers and tensors in it."
        )


def _load_state(path: Path, *, mmap: bool) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=mmap)
    except pickle.UnpicklingError:
        raise InputError(
            f"{path} cannot be read without running code, so ppotune did not write it. Load a "
            "checkpoint that you trust."
        ) from None


def _checksum(path: Path) -> int:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            checksum = zlib.crc32(block, checksum)
    return checksum


def _verify(directory: Path, comm: Comm) -> tuple[int, int]:
    """Gives the format's version, and the number of processes that wrote it."""
    try:
        manifest = json.loads((directory / MANIFEST_FILE).read_text(encoding="utf-8"))
        version, changed = int(manifest["format_version"]), []
        if version <= FORMAT_VERSION:
            sums, processes = manifest["crc32"], int(manifest["processes"])
            # The ranks share the work of checking shards, and tell each other of damage.
            shards = sorted(fnmatch.filter(sums, SHARD_FILES))[comm.rank :: comm.world_size]
            files = [STATE_FILE, _own_file(comm.rank % processes)]
            files += [WEIGHTS_FILE] if version == 1 else shards
            changed = [name for name in files if _checksum(directory / name) != sums[name]]
    except (OSError, ValueError, KeyError, TypeError, ZeroDivisionError) as failure:
        raise DamagedCheckpointError(
            f"{directory} is damaged, or is no checkpoint ({failure}). Load an earlier one."
        ) from failure
    if version > FORMAT_VERSION:
        raise InputError(
            f"{directory} is in format {version}, and this ppotune reads up to format "
            f"{FORMAT_VERSION}. Upgrade ppotune."
        )
    if changed:
        raise DamagedCheckpointError(
            f"{directory} is damaged: {changed[0]} is not as it was written. Load an earlier one."
        )
    return version, processes

"""Finds and removes the files of a checkpoint. It does not import torch."""

import shutil
from pathlib import Path

MANIFEST_FILE = "checkpoint.json"
WEIGHTS_FILE = "weights.safetensors"
STATE_FILE = "state.pt"
SHARD_FILES = "shard-*-model-*-of-*.safetensors"
"""The pattern by which torch.distributed.checkpoint names its shards."""


def holds_checkpoint(directory: Path) -> bool:
    """Whether a checkpoint was written there, though it may be damaged by now."""
    return bool(_written_files(directory) or _written_files(sibling(directory, "previous")))


def remove_checkpoint(directory: Path) -> None:
    """Delete a checkpoint and the remains of killed writes, and none of the user's files."""
    directory = directory.resolve()
    partial = sibling(directory, "partial")
    for remains in (partial, sibling(directory, "previous")):
        shutil.rmtree(remains, ignore_errors=True)
    if may_replace(directory):
        # Rename first, so that a kill cannot leave half a checkpoint under the real name.
        directory.rename(partial)
        shutil.rmtree(partial)
    for file in _written_files(directory):
        file.unlink()


def sibling(directory: Path, suffix: str) -> Path:
    directory = directory.resolve()
    return directory.with_name(f".{directory.name}.{suffix}")


def _written_files(directory: Path) -> list[Path]:
    """The checkpoint's files. Their names are common, so a lone one is taken to be the user's."""
    own = [path for path in directory.glob("process_*.pt") if path.stem[8:].isdigit()]
    shared = [directory / name for name in (WEIGHTS_FILE, STATE_FILE, MANIFEST_FILE)]
    files = [path for path in (*own, *shared, *directory.glob(SHARD_FILES)) if path.is_file()]
    return files if len(files) > 1 and (own or shared[-1] in files) else []


def may_replace(directory: Path) -> bool:
    return directory.is_dir() and set(directory.iterdir()) == set(_written_files(directory))

"""Reads a value head's weights, from a file of their own or from among the model's."""

import json
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from ppotune.errors import InputError, warn
from ppotune.models.manifest import FORMAT_VERSION, MANIFEST_FILE, VALUE_HEAD_FILE, entries
from ppotune.models.source import Source

INLINE_HEAD = "v_head."

Weights = dict[str, Tensor]


def read_head(source: Source) -> Weights | None:
    manifest = source.file(MANIFEST_FILE)
    if manifest is None:
        return None
    try:
        version = int(json.loads(manifest.read_bytes())["format_version"])
    except (ValueError, LookupError, TypeError) as failure:
        raise InputError(
            f"{manifest} is damaged. Restore it, or delete it to load the model without its value "
            "head."
        ) from failure
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source.name} is in format {version}, and this ppotune reads up to format "
            f"{FORMAT_VERSION}. Upgrade ppotune."
        )
    listed = entries(manifest) or [VALUE_HEAD_FILE]
    if not any(map(VALUE_HEAD_FILE.startswith, listed)):
        # A merged model is saved without a value head.
        return None
    path = source.file(VALUE_HEAD_FILE)
    if path is None:
        warn(f"{source.name} has lost its {VALUE_HEAD_FILE}, so the value head starts afresh.")
        return None
    return load_file(path)


def read_inline_head(source: Source) -> Weights | None:
    """A value head stored among the model's own weights, as TRL stored it."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := source.file(name):
            return _head_in(whole) or None
        if index := source.file(f"{name}.index.json"):
            places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            shards = {source.file(shard) for key, shard in places.items() if INLINE_HEAD in key}
            return {k: v for shard in shards if shard for k, v in _head_in(shard).items()} or None
    return None


def _head_in(path: Path) -> Weights:
    if path.suffix == ".bin":
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    else:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            weights = {key: file.get_tensor(key) for key in keys if INLINE_HEAD in key}
    return {k.partition(INLINE_HEAD)[2]: v for k, v in weights.items() if INLINE_HEAD in k}

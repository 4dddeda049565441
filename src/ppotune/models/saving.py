"""Writes a model folder: an ordinary transformers or PEFT one, plus the value head."""

import copy
import json
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from peft import PeftModel, get_base_model_state_dict
from safetensors.torch import save_file
from torch import nn

from ppotune.errors import InputError
from ppotune.models.anatomy import LanguageModel
from ppotune.models.card import CARD_FILE

FORMAT_VERSION = 1
MANIFEST_FILE = "ppotune.json"
# In a folder of its own, since inference servers load every top-level safetensors file.
VALUE_HEAD_FILE = "value_head/head.safetensors"

# What an earlier save may have left that would be loaded in place of the new weights.
_WEIGHT_FILE = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|adapter_config\.json"
)


def is_model_file(name: str) -> bool:
    """Whether a file of this name shows that its folder holds a model."""
    return name in (MANIFEST_FILE, Path(VALUE_HEAD_FILE).parts[0]) or bool(
        _WEIGHT_FILE.fullmatch(name)
    )


def write_model(folder: Path, model: LanguageModel, value_head: nn.Module, **options: Any) -> None:
    if isinstance(model, PeftModel):
        # "auto" asks the Hub whether the vocabulary has grown.
        options.setdefault("save_embedding_layers", _embeddings_changed(model))
    model.save_pretrained(folder, **options)
    head_file = folder / VALUE_HEAD_FILE
    head_file.parent.mkdir(exist_ok=True)
    save_file({key: value.cpu() for key, value in value_head.state_dict().items()}, head_file)


def write_resized_base(folder: Path, model: LanguageModel) -> None:
    """transformers never resizes an adapter's base, but it prefers one that lies beside it."""
    if isinstance(model, PeftModel) and _embeddings_changed(model):
        base: Any = copy.copy(model.get_base_model())
        # A quantised model's save_pretrained disregards its state_dict argument.
        base.state_dict = lambda: get_base_model_state_dict(model)
        base.save_pretrained(folder)


def write_manifest(folder: Path) -> None:
    """It lists the folder's files, so that a later save of another model leaves none behind."""
    files = sorted(path.name for path in folder.iterdir() if path.name != CARD_FILE)
    manifest = json.dumps({"format_version": FORMAT_VERSION, "files": files})
    (folder / MANIFEST_FILE).write_text(manifest + "\n", encoding="utf-8")


def listed_files(folder: Path) -> list[str]:
    """What the last save into this folder wrote, apart from the manifest and the card."""
    try:
        return list(json.loads((folder / MANIFEST_FILE).read_bytes())["files"])
    except (OSError, ValueError, LookupError, TypeError):
        return []


def saved_parameters(wrapper: Any) -> list[nn.Parameter]:
    """Those that `write_model` may read: under PEFT, as a rule none of the base's blocks."""
    model = wrapper.pretrained_model
    if not isinstance(model, PeftModel) or _embeddings_changed(model):
        return list(wrapper.parameters())
    ends = (model.get_input_embeddings(), model.get_output_embeddings(), wrapper.v_head)
    wanted = {p for module in ends for p in module.parameters()}
    return [
        p
        for name, p in wrapper.named_parameters()
        if p in wanted or not model.peft_config.keys().isdisjoint(name.split("."))
    ]


def _embeddings_changed(model: LanguageModel) -> bool:
    """Whether the base model's own embeddings would no longer fit this adapter."""
    base = model.get_base_model()
    try:
        original = type(base.config).from_pretrained(base.name_or_path, local_files_only=True)
    except (OSError, ValueError):
        return False
    return bool(original.get_text_config().vocab_size != base.config.get_text_config().vocab_size)


@contextmanager
def replacing_model(directory: str | os.PathLike[str]) -> Iterator[Path]:
    """Give a scratch folder, whose files replace the model in `directory` once all are written.

    If anything fails, `directory` keeps what it had. Files that are no part of a model stay.
    """
    target = Path(directory)
    if target.exists() and not target.is_dir():
        raise InputError(f"Cannot save to {target}: it is a file. Give a folder.")
    target.mkdir(parents=True, exist_ok=True)
    scratch = Path(tempfile.mkdtemp(prefix=".saving-", dir=target))
    try:
        new, old = scratch / "new", scratch / "old"
        new.mkdir()
        old.mkdir()
        yield new
        _swap_in(new, target, old)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _swap_in(new: Path, target: Path, old: Path) -> None:
    names = sorted(path.name for path in new.iterdir())
    stale = [*names, *listed_files(target)]
    outgoing = [p for p in target.iterdir() if p.name in stale or _WEIGHT_FILE.fullmatch(p.name)]
    moves = [(path, old / path.name) for path in outgoing]
    moves += [(new / name, target / name) for name in names]
    done: list[tuple[Path, Path]] = []
    try:
        for source, destination in moves:
            source.rename(destination)
            done.append((source, destination))
    except BaseException:
        for source, destination in reversed(done):
            destination.rename(source)
        raise

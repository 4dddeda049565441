"""The manifest, ppotune.json, lists the files that a save wrote. Only those may be replaced."""

import json
import re
from collections.abc import Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

FORMAT_VERSION = 1
MANIFEST_FILE = "ppotune.json"
CARD_FILE = "README.md"
CARD_MARK = (
    "<!-- Written by ppotune, which replaces this file at the next save unless this line goes. -->"
)
# In a folder of its own, since inference servers load every top-level safetensors file.
VALUE_HEAD_FILE = "value_head/head.safetensors"
ADAPTER_CONFIG = "adapter_config.json"
CONFIGS = ("config.json", "generation_config.json")
PROCESSOR_FILES = (
    *("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"),
    "chat_template.json",
)

WEIGHT_FILE = re.compile(
    r"(pytorch_|adapter_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?"
    r"|adapter_config\.json"
)
MODEL_FILE = re.compile(
    rf"{WEIGHT_FILE.pattern}|{VALUE_HEAD_FILE}|(generation_)?config\.json|chat_template\.jinja"
    r"|(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|(merges|vocab)\.txt|(tokenizer|spiece)\.model"
)
"""Matches the usual file names of a saved model and tokenizer."""


def files_in(folder: Path) -> list[str]:
    """All files under `folder`, as the relative POSIX paths that manifests and the Hub use."""
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("*") if p.is_file())


def write_manifest(folder: Path, without: Collection[str] = (), **facts: Any) -> None:
    """List the folder's files but not the model card, whose own marker the user may remove."""
    file = folder / MANIFEST_FILE
    facts = (json.loads(file.read_bytes()) if file.is_file() else {}) | facts
    files = [name for name in files_in(folder) if name not in (MANIFEST_FILE, CARD_FILE, *without)]
    manifest = json.dumps(facts | {"format_version": FORMAT_VERSION, "files": files})
    file.write_text(manifest + "\n", encoding="utf-8")


def entries(manifest: Path) -> list[str] | None:
    """A manifest's file list: empty if it is missing or damaged, and None if it has no list."""
    try:
        content = json.loads(manifest.read_bytes())
        return list(map(str, content["files"])) if "files" in content else None
    except (OSError, ValueError, TypeError):
        return []


def listed(manifest: Path, present: Iterable[str]) -> set[str]:
    """The files in `present` that were written by the save that this manifest describes."""
    names = entries(manifest)
    if names is None:
        return {name for name in present if name == MANIFEST_FILE or MODEL_FILE.fullmatch(name)}

    def is_listed(path: PurePosixPath) -> bool:
        # Older manifests name a subfolder, in which the user may have put files since.
        is_usual = MODEL_FILE.fullmatch(str(path)) or WEIGHT_FILE.fullmatch(path.name)
        is_usual_there = str(path.parent) in names and (is_usual or path.suffix == ".jinja")
        return str(path) in names or bool(is_usual_there)

    return {name for name in present if name == MANIFEST_FILE or is_listed(PurePosixPath(name))}


def shadowing_files(names: Collection[str]) -> set[str]:
    """File names that, if present, transformers would load instead of the weights in `names`."""
    return {ADAPTER_CONFIG, "model.safetensors"} - set(names) if "config.json" in names else set()


def adapter_base(folder: Path) -> str | None:
    """The base model's name, if the folder holds an adapter."""
    config = folder / ADAPTER_CONFIG
    base = json.loads(config.read_bytes())["base_model_name_or_path"] if config.is_file() else None
    return str(base) if base else None


def is_user_card(card: Path) -> bool:
    return card.exists() and CARD_MARK.encode() not in card.read_bytes()

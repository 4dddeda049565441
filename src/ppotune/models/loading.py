"""Opens a model by name or folder: full or adapter, with or without a value head."""

import json
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor
from transformers import BitsAndBytesConfig
from transformers.utils.hub import cached_file

from ppotune.errors import InputError, warn
from ppotune.models.anatomy import LanguageModel
from ppotune.models.saving import FORMAT_VERSION, MANIFEST_FILE, VALUE_HEAD_FILE

_ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_LOCATION_OPTIONS = ("revision", "subfolder")
_INLINE_HEAD = "v_head."

Weights = dict[str, Tensor]


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository, with the options that reach it."""

    name: str
    hub_options: dict[str, Any]

    @classmethod
    def of(cls, name: str | os.PathLike[str], options: dict[str, Any]) -> "Source":
        wanted = (*_ACCESS_OPTIONS, *_LOCATION_OPTIONS)
        hub_options = {key: options[key] for key in wanted if options.get(key) is not None}
        # An adapter stores its base model's name, which must hold from any working directory.
        return cls(str(Path(name).resolve()) if Path(name).is_dir() else str(name), hub_options)

    def file(self, filename: str) -> Path | None:
        found = cached_file(
            self.name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_options,
        )
        return Path(found) if found else None


def load_model(
    auto_class: Any, name: str | os.PathLike[str], options: dict[str, Any], *, is_trainable: bool
) -> tuple[LanguageModel, Weights | None]:
    """The model, and its value head's weights if it was saved with any."""
    options = _with_default_dtype(current_options(options))
    source = Source.of(name, options)
    head = _saved_head(source)
    if source.file("adapter_config.json"):
        model = _load_adapter(auto_class, source, options, is_trainable)
        return model, head or _inline_head(source)
    model, has_inline_head = _load_full(auto_class, source.name, options)
    return model, head or (_inline_head(source) if has_inline_head else None)


def current_options(options: dict[str, Any]) -> dict[str, Any]:
    """Loading options under the names that transformers 5 takes."""
    options = dict(options)
    options.pop("resume_download", None)  # Downloads always resume.
    for old, new in (("torch_dtype", "dtype"), ("use_auth_token", "token")):
        if (value := options.pop(old, None)) is not None:
            options.setdefault(new, value)
    if options.pop("use_flash_attention_2", False):
        options.setdefault("attn_implementation", "flash_attention_2")
    names = [key for key in options if key.startswith(("load_in_", "bnb_4bit_", "llm_int8_"))]
    quantization = {key: options.pop(key) for key in names}
    bits = [key for key in ("load_in_8bit", "load_in_4bit") if quantization.get(key)]
    if bits and options.get("quantization_config") is None:
        options["quantization_config"] = BitsAndBytesConfig(**quantization)
    elif bits and not getattr(options["quantization_config"], bits[0], False):
        raise InputError(f"{bits[0]}=True contradicts quantization_config. Give one of the two.")
    return options


def _with_default_dtype(options: dict[str, Any]) -> dict[str, Any]:
    on_cpu = not torch.accelerator.is_available() or options.get("device_map") == "cpu"
    if on_cpu and options.get("dtype") is None:
        return options | {"dtype": torch.float32}
    return options


def _load_full(auto_class: Any, name: str, options: dict[str, Any]) -> tuple[LanguageModel, bool]:
    """The model, and whether a value head lies among its weights."""
    with _held_load_reports() as reports:
        model, info = auto_class.from_pretrained(name, output_loading_info=True, **options)
        strays = {*info["unexpected_keys"], *info["missing_keys"], *info["mismatched_keys"]}
        head = {key for key in info["unexpected_keys"] if _INLINE_HEAD in key}
        if strays == head:
            reports.clear()
    return model, bool(head)


@contextmanager
def _held_load_reports() -> Iterator[list[logging.LogRecord]]:
    """Delay transformers' report of stray weights, so that the caller can drop a false alarm."""
    logger = logging.getLogger("transformers.modeling_utils")
    reports: list[logging.LogRecord] = []

    def hold(record: logging.LogRecord) -> bool:
        if is_report := "LOAD REPORT" in record.getMessage():
            reports.append(record)
        return not is_report

    logger.addFilter(hold)
    try:
        yield reports
    finally:
        logger.removeFilter(hold)
        for record in reports:
            logger.handle(record)


def _load_adapter(
    auto_class: Any, source: Source, options: dict[str, Any], is_trainable: bool
) -> LanguageModel:
    config = PeftConfig.from_pretrained(source.name, **source.hub_options)
    if not config.base_model_name_or_path:
        raise InputError(
            f"The adapter in {source.name} names no base model. Load the base yourself and pass "
            "peft.PeftModel.from_pretrained(base, adapter, is_trainable=True) instead of the name."
        )
    base_options = {key: value for key, value in options.items() if key not in _LOCATION_OPTIONS}
    if config.revision:
        base_options["revision"] = config.revision
    base, _ = _load_full(auto_class, config.base_model_name_or_path, base_options)
    return PeftModel.from_pretrained(
        base, source.name, is_trainable=is_trainable, **source.hub_options
    )


def _saved_head(source: Source) -> Weights | None:
    manifest = source.file(MANIFEST_FILE)
    if manifest is None:
        return None
    version = json.loads(manifest.read_text(encoding="utf-8"))["format_version"]
    if version > FORMAT_VERSION:
        raise InputError(
            f"{source.name} is in format {version}, and this ppotune reads up to format "
            f"{FORMAT_VERSION}. Upgrade ppotune."
        )
    path = source.file(VALUE_HEAD_FILE)
    if path is None:
        warn(f"{source.name} has lost its {VALUE_HEAD_FILE}, so the value head starts afresh.")
        return None
    return load_file(path)


def _inline_head(source: Source) -> Weights | None:
    """A value head stored among the model's own weights, as TRL stored it."""
    for name in ("model.safetensors", "pytorch_model.bin"):
        if whole := source.file(name):
            return _head_in(whole) or None
        if index := source.file(f"{name}.index.json"):
            places = json.loads(index.read_text(encoding="utf-8"))["weight_map"]
            shards = {source.file(shard) for key, shard in places.items() if _INLINE_HEAD in key}
            return {k: v for shard in shards if shard for k, v in _head_in(shard).items()} or None
    return None


def _head_in(path: Path) -> Weights:
    if path.suffix == ".bin":
        weights = torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    else:
        with safe_open(path, "pt") as file:
            keys = file.keys()
            weights = {key: file.get_tensor(key) for key in keys if _INLINE_HEAD in key}
    return {k.partition(_INLINE_HEAD)[2]: v for k, v in weights.items() if _INLINE_HEAD in k}

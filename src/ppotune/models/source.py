"""Where a model comes from: a folder or the Hub, with full weights or an adapter."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, get_token
from peft import PeftConfig
from peft.utils import load_peft_weights
from torch import Tensor
from transformers.utils.hub import cached_file

from ppotune.errors import InputError
from ppotune.models.manifest import ADAPTER_CONFIG
from ppotune.models.model_utils import LanguageModel, without_peft
from ppotune.models.options import translate_legacy_options

_ACCESS_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "token")
_LOCATION_OPTIONS = ("revision", "subfolder")
_SOURCES = "ppotune_sources"


@dataclass(frozen=True)
class Source:
    """A folder or a Hub repository, with the Hub options needed to read it."""

    name: str
    hub_options: dict[str, Any]

    @classmethod
    def of(
        cls, name: str | os.PathLike[str], options: dict[str, Any], *, located: bool = True
    ) -> "Source":
        """With `located=False`, ignore the revision and subfolder, which are for another source."""
        options = translate_legacy_options(options)
        wanted = _ACCESS_OPTIONS + _LOCATION_OPTIONS * located
        hub_options = {key: options[key] for key in wanted if options.get(key) is not None}
        # Use an absolute path: an adapter stores it, and may be loaded from another directory.
        if Path(name).is_dir():
            return cls(str(Path(name).resolve()), hub_options)
        return cls(_full_name(str(name), hub_options), hub_options)

    def locate(self, options: dict[str, Any]) -> dict[str, Any]:
        """`options`, with the revision and the subfolder of this source."""
        return {k: v for k, v in options.items() if k not in _LOCATION_OPTIONS} | self.hub_options

    def is_adapter(self) -> bool:
        return self.file(ADAPTER_CONFIG) is not None

    def adapter_config(self) -> PeftConfig:
        return PeftConfig.from_pretrained(self.name, **self.hub_options)

    def adapter_weights(self) -> dict[str, Tensor]:
        return load_peft_weights(self.name, device="cpu", **self.hub_options)

    def base(self) -> "Source":
        """The model that this adapter was trained on."""
        config = self.adapter_config()
        if not config.base_model_name_or_path:
            raise InputError(
                f"The adapter in {self.name} names no base model. Load the base yourself and pass "
                "peft.PeftModel.from_pretrained(base, adapter, is_trainable=True) instead of the "
                "name."
            )
        options = self.hub_options | {"revision": config.revision, "subfolder": None}
        return Source.of(config.base_model_name_or_path, options)

    def has_tokenizer(self) -> bool:
        return bool(self.file("tokenizer_config.json") or self.file("tokenizer.json"))

    def file(self, filename: str) -> Path | None:
        found = cached_file(
            self.name,
            filename,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
            **self.hub_options,
        )
        return Path(found) if found else None


def _full_name(name: str, hub_options: dict[str, Any]) -> str:
    """Resolve a bare name that is not on the Hub to the user's namespace, as a push does."""
    token = hub_options.get("token", get_token())
    if "/" in name or not token or hub_options.get("local_files_only"):
        return name
    api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"), token=token)
    # If the Hub is unreachable, keep the bare name, which may be in the cache.
    with suppress(Exception):
        if not api.repo_exists(name):
            return f"{api.whoami()['name']}/{name}"
    return name


def note_source(model: LanguageModel, source: Source) -> None:
    """transformers keeps only the name, which does not find the files again, and no adapter's."""
    where = {k: v for k, v in source.hub_options.items() if k in ("cache_dir", *_LOCATION_OPTIONS)}
    # Plain values, so that a pickled model does not need ppotune.
    without_peft(model).__dict__.setdefault(_SOURCES, []).append((source.name, where))


def sources_of(model: LanguageModel) -> list[Source]:
    """Where on this machine the model was loaded from: its base, and then any adapter."""
    base = without_peft(model)
    noted = vars(base).get(_SOURCES) or [(base.name_or_path, {})]
    return [Source(name, where | {"local_files_only": True}) for name, where in noted if name]

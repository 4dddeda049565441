"""Settings as YAML: the file that a user writes, and the one that each run saves."""

import difflib
import os
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from ppotune import upgrade
from ppotune.config import BUILT_IN_FUNCTIONS, function_name
from ppotune.data.text_files import read_text
from ppotune.data.yaml_text import Dumper, parse_yaml
from ppotune.errors import InputError
from ppotune.redaction import without_secrets
from ppotune.rewards.ready import names_reward_function
from ppotune.run.other_names import hint_for
from ppotune.run.settings import FOR_SCRIPTS, RunSettings

SETTINGS_FILE = "settings.yaml"
FORMAT_VERSION = 1
_OF_ONE_CALL = ("resume", "allow_changed_inputs", "overwrite", "progress")
_LISTS = ("reward", "tools", "callbacks", "lora_targets", "stop_sequences", "disabled_fast_paths")


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    text = read_text(Path(path), None, "Save the file as UTF-8 text.")
    content = parse_yaml(text, Path(path))
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold lines of the form `name: value`.")
    return content or {}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The values in a file, by field name. Names take either spelling, as flags do."""
    values: dict[str, Any] = {}
    for key, value in read_yaml(path).items():
        if (name := str(key).replace("-", "_")) in values:
            raise InputError(f"{path}: {name} stands twice, in two spellings. Remove one.")
        values[name] = value
    if "format_version" in values:
        values = upgrade.saved_settings(values)
    if (version := values.pop("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
        raise InputError(f"{path} is in format {version}, which is unknown here. Upgrade ppotune.")
    require_known(values, _field_names(), f"{path} has")
    return values | {name: [values[name]] for name in _LISTS if isinstance(values.get(name), str)}


def build_settings(values: Mapping[str, Any]) -> RunSettings:
    require_known(values, _field_names(), "There is")
    return RunSettings(**values)


def _field_names() -> list[str]:
    return [field.name for field in fields(RunSettings) if field.init]


def require_known(names: Iterable[str], known: list[str], lead: str) -> None:
    for name in names:
        if name not in known:
            close = difflib.get_close_matches(name, known, 1)
            hint = f"Did you mean {close[0]}?" if close else f"These exist: {', '.join(known)}."
            raise InputError(f"{lead} no setting named {name}. {hint_for(name, known) or hint}")


def stored_values(settings: RunSettings) -> dict[str, Any]:
    """The settings as they come back from a saved file."""
    values: dict[str, Any] = parse_yaml(as_yaml(settings), SETTINGS_FILE)
    del values["format_version"]
    return values


def as_yaml(settings: RunSettings) -> str:
    left_out = (*_OF_ONE_CALL, *FOR_SCRIPTS)
    values = {key: value for key, value in settings.to_dict().items() if key not in left_out}
    values |= {name: function_name(values[name]) for name in BUILT_IN_FUNCTIONS}
    content = {"format_version": FORMAT_VERSION} | without_secrets(values)
    return yaml.dump(content, Dumper=Dumper, sort_keys=False, allow_unicode=True)


def names_and_objects(arguments: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Splits a call's arguments into settings, which can be saved, and loaded objects.

    `arguments` has the call's parameters by name, with the further keywords under `settings`.
    """
    names: dict[str, Any] = {}
    objects: dict[str, Any] = {}
    for key in (key for key in _field_names() if arguments.get(key) is not None):
        source = arguments[key]
        listed = source if isinstance(source, list | tuple) else [source]
        if key == "reward" and listed and all(map(names_reward_function, listed)):
            names[key] = list(listed)
        elif key == "reward" and isinstance(source, str):
            names["reward_model"] = source
        elif key in ("tools", "callbacks") and all(isinstance(each, str) for each in listed):
            names[key] = list(listed)
        elif key != "reward" and isinstance(source, str | os.PathLike):
            names[key] = os.fspath(source)
        else:
            objects[key] = source
    names |= arguments["settings"]
    if str(names.get("dtype")).startswith("torch."):
        names["dtype"] = str(names["dtype"]).removeprefix("torch.")
    return names, objects

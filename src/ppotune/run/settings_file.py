"""Settings as YAML: the file that a user writes, and the one that each run saves."""

import difflib
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import fields
from pathlib import Path
from typing import Any

import yaml

from ppotune.data.decoding import read_text
from ppotune.errors import InputError
from ppotune.redaction import without_secrets
from ppotune.run.settings import FOR_SCRIPTS, RunSettings

SETTINGS_FILE = "settings.yaml"
FORMAT_VERSION = 1
_OF_ONE_CALL = ("resume", "allow_changed_inputs", "overwrite", "progress")
_LISTS = ("reward", "stop_sequences", "disabled_fast_paths")


class _Loader(yaml.SafeLoader):
    """Reads 1e-5 as a number, as YAML 1.2 does, and refuses a key that stands twice."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                raise yaml.MarkedYAMLError(None, None, f"{name} stands twice", key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


class _Dumper(yaml.SafeDumper):
    """Quotes text that the loader would take for a number."""


for _side in (_Loader, _Dumper):
    _exponent = re.compile(r"^[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$")
    _side.add_implicit_resolver("tag:yaml.org,2002:float", _exponent, list("-+.0123456789"))
_Dumper.add_multi_representer(object, lambda dumper, value: dumper.represent_str(str(value)))


def read_yaml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = yaml.load(read_text(Path(path)), _Loader)
    except yaml.YAMLError as failure:
        mark = getattr(failure, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        problem = getattr(failure, "problem", failure)
        raise InputError(f"{where}: {problem}. Mend the YAML there.") from failure
    if not isinstance(content, dict | None):
        raise InputError(f"{path} must hold lines of the form `name: value`.")
    return content or {}


def read_settings(path: str | os.PathLike[str]) -> dict[str, Any]:
    """The values in a file, by field name. Names take either spelling, as flags do."""
    values = {str(key).replace("-", "_"): value for key, value in read_yaml(path).items()}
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
            raise InputError(f"{lead} no setting named {name}. {hint}")


def stored_values(settings: RunSettings) -> dict[str, Any]:
    """The settings as they come back from a saved file."""
    values: dict[str, Any] = yaml.load(as_yaml(settings), _Loader)
    del values["format_version"]
    return values


def as_yaml(settings: RunSettings) -> str:
    left_out = (*_OF_ONE_CALL, *FOR_SCRIPTS)
    values = {key: value for key, value in settings.to_dict().items() if key not in left_out}
    content = {"format_version": FORMAT_VERSION} | without_secrets(values)
    return yaml.dump(content, Dumper=_Dumper, sort_keys=False, allow_unicode=True)

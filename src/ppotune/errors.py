"""What ppotune raises and warns with."""

import warnings
from importlib import import_module
from typing import Any


class InputError(ValueError):
    """Something the caller gave cannot be used. The message names the cause and the remedy."""


class PPOWarning(UserWarning):
    """Training goes on, but probably not as the caller meant."""


def warn(message: str) -> None:
    warnings.warn(message, PPOWarning, stacklevel=2)


def optional_import(module: str, extra: str, purpose: str) -> Any:
    try:
        return import_module(module)
    except ImportError as missing:
        package = module.partition(".")[0]
        raise InputError(
            f"{purpose} needs {package}. Install the extra ppotune[{extra}], or run: pip install "
            f"{package}"
        ) from missing


class Notices:
    """Warns once for each topic, so that a training loop does not repeat the same warning."""

    def __init__(self) -> None:
        self._given: set[str] = set()

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._given:
            warn(message)
            self._given.add(topic)

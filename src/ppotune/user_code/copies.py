"""Copies of the data for users' code, so that nothing that it does to them lasts."""

from copy import deepcopy
from typing import Any


def own_copy(value: Any) -> Any:
    """A deep copy. A part that cannot be copied, such as a lock or a connection, is shared."""
    try:
        return deepcopy(value)
    except Exception:  # An object's own copying may raise anything.
        if isinstance(value, dict):
            return {key: own_copy(each) for key, each in value.items()}
        return list(map(own_copy, value)) if isinstance(value, list) else value

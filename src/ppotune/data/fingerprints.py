"""Fingerprints of rows and prompts, which are the same in every process."""

import json
import re
from hashlib import blake2b
from typing import Any

_ADDRESS = re.compile(r" at 0x[\da-fA-F]+")


def fingerprint(value: Any) -> int:
    """64 bits, so that even among a hundred million prompts no two are likely to match."""
    try:
        text = json.dumps(value, sort_keys=True, default=_as_json)
    except (TypeError, ValueError):  # A dict has keys that JSON lacks, or holds itself.
        text = _ADDRESS.sub("", repr(value))
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def _as_json(value: Any) -> Any:
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if hasattr(value, "items"):
        return dict(value)
    return value.tolist() if hasattr(value, "tolist") else _ADDRESS.sub("", repr(value))

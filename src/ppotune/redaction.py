"""Leaves the settings that can hold credentials out of all that is saved, logged or published."""

import re
from collections.abc import Mapping
from typing import Any

from ppotune.errors import InputError

_URL = re.compile(
    r"https?://([^/?#\s]*@)?(\[[\da-fA-F:]+\]|[\w.-]+)(:(?P<port>\d+))?(/[^?#@\s]*)?", re.ASCII
)
_HUB_TOKENS = ("token", "use_auth_token")
# Any tracker option could hold a secret, so only these, which name and file a run, are kept.
_PUBLIC_TRACKER_OPTIONS = (
    *("name", "entity", "group", "tags", "notes", "job_type", "id", "resume", "mode", "dir"),
    *("run_name", "run_id", "experiment_name", "description", "nested_run", "flush_secs"),
    *("logging_dir", "save_code", "sync_tensorboard", "space_id", "dataset_id", "private"),
)


def without_secrets(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Remove credentials. All other settings stay unchanged, so that a run can resume with them."""
    cleaners: dict[str, Any] = {
        "sampler_url": without_login,
        "judge_url": without_login,
        "project_kwargs": lambda options: {k: _public_place(x) for k, x in options.items()},
        "tracker_kwargs": lambda trackers: {k: _public_options(x) for k, x in trackers.items()},
        "push_to_hub_if_best_kwargs": lambda options: {
            name: value for name, value in options.items() if name not in _HUB_TOKENS
        },
    }
    return {n: cleaners[n](x) if n in cleaners and x else x for n, x in settings.items()}


def check_url(url: str, name: str) -> None:
    """Refuse a URL whose credentials `without_login` would miss. The error does not quote it."""
    parts = _URL.fullmatch(url) if isinstance(url, str) else None
    if not parts or int(parts["port"] or 0) >= 2**16:
        raise InputError(
            f"{name} must have the form http://HOST:PORT, without a query. In a password, "
            "write / as %2F, ? as %3F and # as %23."
        )


def without_login(url: str) -> str:
    """The URL without its user name and password."""
    return re.sub(r"(?<=://).*@", "", url)


def _public_options(options: Any) -> dict[str, Any]:
    given = options if isinstance(options, Mapping) else {}
    return {name: _public_place(given[name]) for name in given if name in _PUBLIC_TRACKER_OPTIONS}


def _public_place(place: Any) -> Any:
    """Strip a URL's login and its query, which may be a signature that grants access."""
    is_url = isinstance(place, str) and re.fullmatch(r"[\w+]+://\S+", place)
    return without_login(place).partition("?")[0] if is_url else place

"""Brings what earlier versions stored into today's form, as it is read.

`tests/formats/` holds files that those versions wrote.
"""

import json
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ppotune.errors import warn

PROMPTS_VERSION = 3
"""The version of the rules for reading prompts. Checkpoints store it with their checksum."""
FP4: dict[str, Any] = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}
"""What `load_in_4bit` meant up to 0.2, when nothing that was stored named the quantisation."""

_LOOKED_SECRET = re.compile(r"(?i)(key|token|auth|pass|pwd|cookie)[s_\d]*\b|secret|passw|://\S+@")
_REMOVED_FAST_PATHS = ("tiled_attention", "packed_prefill")
# The values that reproduce what 0.1 or 0.2 did, for settings that it did not have yet.
_IMPLIED_SETTINGS: dict[str, Any] = {
    "model_class": "causal_lm",
    "hold_out": "rows",
    "use_reference": True,
    "router_aux_loss_coef": 0.0,
    "standardise_value_head": False,
    "lora_targets": [],
    "lora_alpha": None,
    "eval_generation_kwargs": {},
    "eval_samples_per_prompt": 1,
    "revision": None,
    "dtype": None,
    "load_in_4bit": False,
    "load_in_8bit": False,
}


def saved_settings(values: dict[str, Any]) -> dict[str, Any]:
    """Upgrade the content of a run's settings.yaml."""
    if isinstance(paths := values.get("disabled_fast_paths"), list):
        values = values | {
            "disabled_fast_paths": [p for p in paths if p not in _REMOVED_FAST_PATHS]
        }
    return FP4 | values if values.get("load_in_4bit") else values


def resumed_settings(saved: dict[str, Any]) -> dict[str, Any]:
    return _IMPLIED_SETTINGS | saved


def is_run_of_0_1(settings_file: Path) -> bool:
    """0.1 wrote no manifest for a run. Its settings have a version, and name every field."""
    text = settings_file.read_bytes() if settings_file.is_file() else b""
    return b"format_version:" in text and b"compare_steps:" in text


def changed_settings(
    changed: list[str],
    saved: Mapping[str, Any],
    now: Mapping[str, Any],
    manifest: Mapping[str, Any],
) -> list[str]:
    """Correct the list of settings that differ from a stopped run's, if an older version ran it."""
    if "has_whole_settings" not in manifest:
        # Up to 0.2, whatever looked like a secret was cut out of the saved options.
        changed = [n for n in changed if not (n.endswith("_kwargs") and _is_part(saved[n], now[n]))]
    if not manifest:
        # The checkpoints of 0.1 have no checksums of the models and rewards, so compare names.
        names = [n for n in ("model", "value_model", "reward_model", "reward") if saved.get(n)]
        changed = changed + [n for n in names if now[n] and not _leads_alike(saved[n], now[n])]
    return changed


def _is_part(part: Any, whole: Any) -> bool:
    """Whether `part` is `whole` without some entries that looked like secrets."""
    if isinstance(part, dict) and isinstance(whole, dict):
        cut = [f"{key} {whole[key]}" for key in whole.keys() - part.keys()]
        is_kept = all(key in whole and _is_part(part[key], whole[key]) for key in part)
        return is_kept and all(map(_LOOKED_SECRET.search, cut))
    is_cut = isinstance(part, list) and isinstance(whole, list) and len(part) < len(whole)
    return bool(part == whole or (is_cut and _LOOKED_SECRET.search(str(whole))))


def _leads_alike(before: Any, now: Any) -> bool:
    if isinstance(before, list):
        return len(before) == len(now) and all(map(_leads_alike, before, now))
    was_there, is_there = (Path(re.sub(r"(?<=\.py):\w+$", "", x)).exists() for x in (before, now))
    has_moved = Path(before).name == Path(now).name and is_there and not was_there
    return has_moved or Path(before).resolve() == Path(now).resolve()


def run_state(
    stored: dict[str, Any], fresh: Mapping[str, Any], settings: Any, prompts: Any, log: Path
) -> dict[str, Any]:
    """Upgrade a run's state in a checkpoint. The other arguments describe the resuming run."""
    stored = {"autosave_at": stored.get("spare_at")} | stored
    if (version := stored.get("prompts_version", 1)) < PROMPTS_VERSION:
        is_same = stored["prompts_checksum"] == _sampled_checksum(prompts)
        if not (is_same or _were_read_alike(prompts, settings, version)):
            warn(
                "The ppotune that stopped this run read some prompts differently, so these cannot "
                "be compared with that run's. It goes on with them as they are read now."
            )
            is_same = True
        stored["prompts_checksum"] = fresh["prompts_checksum"] if is_same else None
    if not stored.get("inputs"):
        stored["inputs"] = {
            "reward": (settings.resume and _logged_rewards(log)) or fresh["inputs"]["reward"]
        }
    return stored


def _sampled_checksum(prompts: Any) -> int:
    """Up to 0.2, the checksum covered the number of prompts and a thousand of them."""
    sample = (prompts[i].content for i in range(0, len(prompts), max(1, len(prompts) // 1000)))
    return zlib.crc32(repr([len(prompts), *sample]).encode())


def _were_read_alike(prompts: Any, settings: Any, version: int) -> bool:
    """Whether that version is sure to have read these prompts as they are read now."""
    unwrapped = replace(prompts.reader, chat=False, system_prompt=None)
    if not isinstance(unwrapped(prompts.table.rows[0]).content, str):
        return False
    if version == 1:
        return not (settings.prompts or prompts.stream or prompts.columns)
    return not settings.prompts or settings.prompts.endswith((".json", ".jsonl", ".parquet"))


def _logged_rewards(log: Path) -> list[dict[str, str]]:
    """The checkpoints of 0.1 do not describe the rewards, but its log names them."""
    with suppress(OSError, ValueError):
        first = json.loads(log.read_bytes().partition(b"\n")[0])
        return [{"name": key.removeprefix("reward/")} for key in first if key.startswith("reward/")]
    return []


def checkpoint_signature(
    saved: dict[str, Any],
    now: Mapping[str, Any],
    policy: Any,
    raw_checksum: Callable[[bool], int] | None,
) -> dict[str, Any]:
    """Upgrade a checkpoint's description of the trainer that saved it.

    Up to 0.2, it named no quantisation, and its checksum was of the frozen weights as loaded.

    Args:
        raw_checksum: Computes that checksum, or given True, that of 0.1's fp32 copies under QLoRA.
            None if the weights have since been converted for a GPU, so it cannot be computed.
    """
    if "quantisation" in saved:
        return saved
    candidates: Iterable[int] = map(raw_checksum, (False, True)) if raw_checksum else ()
    is_same = raw_checksum is None or saved["frozen weights"] in candidates
    return saved | {
        "frozen weights": now["frozen weights"] if is_same else None,
        "quantisation": FP4 if policy.has_default_quantization else now["quantisation"],
    }


def score_moments(saved: Any) -> list[dict[str, Any]]:
    """Up to 0.2, a checkpoint had the moments of all scores together, and not of each batch."""
    return [each for each in (saved if isinstance(saved, list) else [saved]) if each["count"]]


def model_quantization(manifest: Mapping[str, Any]) -> dict[str, Any]:
    """The 4-bit options of the base that a saved adapter was trained on. Empty if it had none."""
    options: dict[str, Any] = manifest.get("quantization", FP4)
    return options

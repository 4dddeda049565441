"""The settings of a resumed run. Imports no torch, so the command line can read it."""

import json
from collections.abc import Collection
from contextlib import suppress
from glob import iglob
from pathlib import Path
from typing import Any

from ppotune import upgrade
from ppotune.config import BUILT_IN_FUNCTIONS
from ppotune.errors import InputError
from ppotune.redaction import without_secrets
from ppotune.run.logs import SAMPLES, Record, read_log
from ppotune.run.settings import LENGTHS, LOADING, OF_SCORES, RunSettings
from ppotune.run.settings_file import SETTINGS_FILE, read_settings, stored_values
from ppotune.user_code.loading import names_file

RUN_MANIFEST = "ppotune-run.json"
PATH_SETTINGS = (
    *("model", "value_model", "reward_model", "reward", "metric_fn"),
    *("ref_model", "teacher_model", "tokenizer", "prompts", "eval_prompts"),
    *("tools", "environment_factory", "env", "callbacks"),
)
CHANGE_REMEDY = (
    "Resume with the same, start anew in another folder, or if the change is meant, add "
    "--allow-changed-inputs (allow_changed_inputs=True)."
)
# If unset, a resumed run keeps the saved values, since another version's defaults may differ.
_CHOSEN_BY_THE_RUN = (
    *("learning_rate", "value_learning_rate", "standardise_value_head", "chat", "max_new_tokens"),
    *("advantage_estimator", "samples_per_prompt", "mini_batch_size", "horizon"),
    *("init_kl_coef", "kl_in_loss"),
)
# What may change on resuming. Paths are not compared: their content is, once it is loaded.
_MAY_CHANGE = {
    *("output_dir", *PATH_SETTINGS, "reward_on_main", "trust_remote_code"),
    *("eval_every", "keep_best", "checkpoint_every", "checkpoint_minutes", "keep_checkpoints"),
    *("stop_at_reward", *LENGTHS, "hold_out", "has_images"),
    *("token_budget", "gradient_checkpointing", "optimize_device_cache", "optimize_cuda_cache"),
    *("fast_paths", "disabled_fast_paths", "torch_compile"),
    *("reward_batch_size", "reward_retries", "reward_timeout", "tool_timeout"),
    *("judge_url", "judge_concurrency"),
    *("sampler_url", "sampler_dir", "sampler_timeout", "sampler_tolerance", "overlap"),
    *("exp_name", "task_name"),
    *("log_with", "tracker_project_name", "tracker_kwargs", "project_kwargs"),
}


def holds_run(folder: Path) -> bool:
    """Whether the settings and the logs in a folder are a run's, and not the user's own."""
    return (folder / RUN_MANIFEST).is_file() or upgrade.is_run_of_0_1(folder / SETTINGS_FILE)


def run_that_saved(model: Path) -> Path | None:
    """The folder of the run that has `model` as its result or its best/."""
    folders = [model, *[model.resolve().parent] * (model.resolve().name == "best")]
    return next(filter(_has_settings, folders), None)


def _has_settings(folder: Path) -> bool:
    return holds_run(folder) and (folder / SETTINGS_FILE).is_file()


def layered(given: Record, config: Any, not_resumed: Collection[str] = ()) -> Record:
    """`given` overrides the file `config`, and both override any run that they resume."""
    values = _on_top_of({} if config is None else read_settings(config), given)
    place = values.get("output_dir")
    if not (values.get("resume") and isinstance(place, str) and _has_settings(Path(place))):
        return values
    saved = {name: x for name, x in saved_values(Path(place)).items() if name not in not_resumed}
    chosen = {n: saved[n] for n in _CHOSEN_BY_THE_RUN if n in saved and values.get(n) is None}
    return _on_top_of(saved, values) | chosen


def _on_top_of(below: Record, above: Record) -> Record:
    """A length replaces the one below, whatever the unit of each."""
    has_length = any(above.get(name) is not None for name in LENGTHS)
    return {name: x for name, x in below.items() if not (has_length and name in LENGTHS)} | above


def saved_values(folder: Path) -> dict[str, Any]:
    """The saved settings, with relative paths resolved from where the run was started."""
    values = upgrade.resumed_settings(read_settings(folder / SETTINGS_FILE))
    homes = _working_directories(folder, values.get("output_dir"))

    def anchored(source: Any) -> Any:
        if isinstance(source, list):
            return list(map(anchored, source))
        if not isinstance(source, str):
            return source
        home = next((home for home in homes if paths_named(source, home)), Path.cwd())
        return source if home == Path.cwd() else str(home / source)

    values |= {name: anchored(values[name]) for name in PATH_SETTINGS if name in values}
    values |= {n: anchored(values[n]) for n in BUILT_IN_FUNCTIONS if names_file(values.get(n, ""))}
    if isinstance(project := values.get("project_kwargs"), dict):
        project.update({name: anchored(project[name]) for name in project if name.endswith("_dir")})
    return values


def values_for_other_prompts(folder: Path) -> Record:
    """The saved settings, for giving the run's model prompts that it has not seen."""
    values, samples = saved_values(folder), folder / SAMPLES
    # Prompts that were chats already needed no chat=True, but plain ones now would.
    if samples.is_file() and "prompt_messages" in next(read_log(samples), {}):
        values["chat"] = values.get("chat") or None
    return values


def _working_directories(folder: Path, output_dir: str | None) -> list[Path]:
    """Where the run may have been started. The first is inferred, in case the project has moved."""
    homes, parts = [], Path(output_dir or "/").parts
    here = folder.resolve().parts
    if len(parts) < len(here) and here[len(here) - len(parts) :] == parts:
        homes.append(Path(*here[: len(here) - len(parts)]))
    if started_in := read_manifest(folder).get("working_directory"):
        homes.append(Path(started_in))
    return homes


def file_of(source: str) -> str:
    """The path in a setting, which may be FILE.py:FUNCTION."""
    return (source.rpartition(":")[0] or source) if names_file(source) else source


def paths_named(source: str, home: Path = Path()) -> list[Path]:
    """The files and folders that a setting names, by path or by pattern. A Hub name has none."""
    name = file_of(source)
    if (home / name).exists():
        return [home / name]
    # pathlib takes no absolute pattern.
    return [home / each for each in iglob(name, root_dir=home, recursive=True)]  # noqa: PTH207


def require_same_settings(folder: Path, settings: RunSettings) -> None:
    saved, now = without_secrets(saved_values(folder)), stored_values(settings)
    free = set(_MAY_CHANGE)
    if settings.model is None:
        # A model that is passed loaded has its own precision, and may have its own adapter.
        free |= {*LOADING} - settings.loading.keys()
        free |= set() if now["peft_config"] else {"peft_config"}
    changed = [name for name in saved if name not in free and now.get(name) != saved[name]]
    for name in upgrade.changed_settings(changed, saved, now, read_manifest(folder)):
        remedy = "Resume with the same value, or start anew in another folder."
        if name in OF_SCORES or name in PATH_SETTINGS:
            if settings.allow_changed_inputs:
                continue
            remedy = CHANGE_REMEDY
        raise InputError(
            f"The run in {folder} has {name}={saved[name]!r}, and this one {now.get(name)!r}. "
            f"{remedy}"
        )


def read_manifest(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / RUN_MANIFEST).read_bytes()))
    return {}

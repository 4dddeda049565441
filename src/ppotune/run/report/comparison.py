"""Reads several runs, finished or not, and writes the page that compares them. Needs no torch."""

import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NamedTuple

from ppotune import upgrade
from ppotune.config import BUILT_IN_FUNCTIONS
from ppotune.errors import InputError
from ppotune.redaction import without_secrets
from ppotune.run.history import History
from ppotune.run.logs import METRICS, Record
from ppotune.run.report.page import Caveat, render_comparison
from ppotune.run.resume import PATH_SETTINGS, holds_run
from ppotune.run.settings import OF_SCORES, RunSettings
from ppotune.run.settings_file import SETTINGS_FILE, read_settings

_MARK = b'<meta name="generator" content="ppotune compare">'
_OF_THE_REWARD = ("reward_model", *OF_SCORES, "keep_special_tokens", "env", "environment_factory")
_OF_SAMPLING = ("max_new_tokens", "temperature", "stop_sequences", "max_turns", "tools")
_SCORE_ROUNDING = 1e-2


class _Run(NamedTuple):
    history: History
    settings: Record
    """Those that it recorded, with the values that it used."""

    def setting(self, name: str) -> Any:
        value = self.settings.get(name, _defaults()[name])
        return _plain_path(value) if name in PATH_SETTINGS else value


_Runs = Mapping[str, _Run]


def write_comparison(folders: Sequence[Path], output: Path) -> list[str]:
    """Write the page, and give its sentences on what cannot be compared."""
    if len(folders) < 2:
        raise InputError("A comparison needs two runs or more. One run has its own report.html.")
    _require_replaceable(output)
    for folder in folders:
        _require_run(folder)
    runs = dict(zip(_names(folders), map(_read, folders), strict=True))
    finders = _other_rewards, _other_prompts, _other_sampling, _other_references, _other_batches
    caveats = [caveat for find in finders for caveat in find(runs)]
    histories = {name: run.history for name, run in runs.items()}
    page = render_comparison(histories, *_differing_and_shared(runs), caveats)
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")
    return [caveat.sentence for caveat in caveats]


def _require_replaceable(output: Path) -> None:
    if output.is_file():
        with output.open("rb") as file:
            if _MARK in file.read(200):
                return
    if os.path.lexists(output):
        raise InputError(
            f"{output} exists and is no page of ppotune compare, so it is left as it is. Give "
            "another --output."
        )
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--output is a web page, so end its name with .html: {output}.html.")


def _require_run(folder: Path) -> None:
    if not folder.is_dir():
        raise InputError(f"There is no folder {folder}. Give the output_dir of each run.")
    if not (holds_run(folder) and (folder / METRICS).is_file()):
        raise InputError(
            f"{folder} holds no run of ppotune, or one that has logged nothing yet. Give the "
            f"output_dir of each run, which has {SETTINGS_FILE} and {METRICS}."
        )


def _names(folders: Sequence[Path]) -> list[str]:
    """The folders' names, with as many of their parents as it takes to tell them apart."""
    paths = [folder.resolve() for folder in folders]
    for depth in range(1, max(len(path.parts) for path in paths) + 1):
        names = [Path(*path.parts[-depth:]).as_posix() for path in paths]
        if len(set(names)) == len(names):
            return names
    twice = next(path for path in paths if paths.count(path) > 1)
    raise InputError(f"{twice} is given twice. Name each run once.")


def _read(folder: Path) -> _Run:
    history = History.read(folder)
    saved = upgrade.resumed_settings(without_secrets(read_settings(folder / SETTINGS_FILE)))
    used = _resolved(saved, history) | _logged(saved, history)
    unset = {name: used[name] for name in used.keys() & saved if saved[name] in (None, [])}
    return _Run(history, saved | unset)


def _resolved(saved: Record, history: History) -> Record:
    """What unset settings come to. Built-ins stand in for users' functions, which must not run."""
    estimator = saved.get("advantage_estimator")
    if estimator not in BUILT_IN_FUNCTIONS["advantage_estimator"]:
        has_critic = any("ppo/loss/value" in record for record in history.metrics)
        is_alone = saved.get("samples_per_prompt") == 1
        estimator = "gae" if has_critic else "reinforce++" if is_alone else "rloo"
    values: Record = saved | {"advantage_estimator": estimator, "policy_loss": "ppo"}
    try:
        settings = RunSettings(**values)
    except InputError:
        # Another version may have allowed these settings.
        return {}
    if history.latest:
        settings.world_size = max(1, history.latest.size // settings.batch_size)
    config = settings.engine_config()
    return {
        "iterations": None if saved.get("epochs") else settings.length,
        "samples_per_prompt": settings.group_size,
        "mini_batch_size": settings.mini_batch_size,
        "use_score_scaling": config.scores.scale,
        "use_score_norm": config.scores.centre,
        "use_reference": config.kl.has_reference,
        "ref_model": settings.model if config.kl.has_reference else None,
        "kl_in_loss": config.kl.in_loss,
        "horizon": config.kl.horizon,
        "cliprange_high": config.loss.clip_high,
        "loss_length": config.loss.length if settings.loss_averaging == "constant" else None,
        "standardise_value_head": settings.standardises_value_head,
        "lora_alpha": 2 * settings.lora_rank if settings.lora else None,
    }


def _logged(saved: Record, history: History) -> Record:
    """What only the logs tell of unset settings."""
    rates = [f"{rate:.3g}" for rate in history.series("ppo/learning_rate") if rate > 0]
    rate = f"steered from {rates[0]} to {rates[-1]}" if rates else "steered"
    if rates and (peak := max(rates, key=float)) not in (rates[0], rates[-1]):
        rate += f", at most {peak}"
    rewards, tasks = _reward_names(history), _tasks(history)
    is_named = any(saved.get(name) for name in ("reward_model", "env", "environment_factory"))
    return {
        "learning_rate": rate,
        "reward": [] if is_named else rewards,
        "eval_size": len(tasks) if tasks and not saved.get("eval_prompts") else None,
    }


def _reward_names(history: History) -> list[str]:
    keys = (history.metrics or history.evaluations or [{}])[-1]
    return [key.removeprefix("reward/") for key in keys if key.startswith("reward/")]


def _tasks(history: History) -> frozenset[str]:
    """The prompts of the latest evaluation."""
    return frozenset(History.task(s) for batch in history.evaluated[-1:] for s in batch.samples)


def _plain_path(source: Any) -> Any:
    if isinstance(source, list):
        return list(map(_plain_path, source))
    return os.path.normpath(source) if isinstance(source, str) else source


def _defaults() -> Record:
    return {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(RunSettings)
    }


def _differ(values: Mapping[str, Any]) -> bool:
    return any(value != next(iter(values.values())) for value in values.values())


def _differences(runs: _Runs, facts: Callable[[_Run], Record]) -> dict[str, str]:
    """For each run, those of its facts in which the runs differ. A fact left out is unknown."""
    known = {name: facts(run) for name, run in runs.items()}
    keys = dict.fromkeys(key for own in known.values() for key in own)
    keys = {k: None for k in keys if _differ({n: own[k] for n, own in known.items() if k in own})}

    def shown(value: Any) -> str:
        if isinstance(value, list):
            return ", ".join(map(str, value)) or "unset"
        return "unset" if value is None else str(value)

    texts = {n: [f"{k} {shown(own[k])}" for k in keys if k in own] for n, own in known.items()}
    return {name: "; ".join(parts) for name, parts in texts.items() if parts}


def _other_rewards(runs: _Runs) -> Iterator[Caveat]:
    def facts(run: _Run) -> Record:
        found = {name: run.setting(name) for name in _OF_THE_REWARD}
        if {*found["reward_weights"]} == {1}:
            found["reward_weights"] = []
        if names := _reward_names(run.history):
            # Weights go by position, so only then does the order matter.
            found = {"rewards": names if found["reward_weights"] else sorted(names)} | found
        if names == ["teacher"]:
            found["teacher_model"] = run.setting("teacher_model")
        # A function that was passed from Python has no source to compare.
        sources = sorted(source for source in run.setting("reward") if ":" in source)
        return found | ({"from": sources} if sources else {})

    if by_run := _differences(runs, facts) or _other_scores(runs):
        sentence = "The runs have different rewards, so their scores do not compare."
        yield Caveat(sentence, by_run, ("evaluation", "training"))


def _other_scores(runs: _Runs) -> dict[str, str]:
    """A reward may be edited under the same name. Runs that start alike then give it away."""
    seen: dict[str, tuple[str, float]] = {}
    for name, run in runs.items():
        for sample in (each for batch in run.history.evaluated[:1] for each in batch.samples):
            parts = ("prompt", "reply", "columns", "finish_reason")
            # An environment's score may depend on a state that no log shows.
            if "messages" in sample or not math.isfinite(score := sample["reward"]):
                continue
            other, before = seen.setdefault(str([*map(sample.get, parts)]), (name, score))
            is_same = math.isclose(score, before, rel_tol=_SCORE_ROUNDING, abs_tol=_SCORE_ROUNDING)
            if other != name and not is_same:
                return {
                    other: f"a response scored {before:.4g}",
                    name: f"the same response scored {score:.4g}, so the reward was edited or "
                    "is random",
                }
    return {}


def _other_prompts(runs: _Runs) -> Iterator[Caveat]:
    evaluated = {name: _tasks(run.history) for name, run in runs.items() if run.history.evaluations}
    known = {name: tasks for name, tasks in evaluated.items() if tasks}
    if _differ(known):
        common = len(frozenset.intersection(*known.values()))
        yield Caveat(
            "The runs were evaluated on different prompts, so their evaluations do not compare. "
            "Give them the same eval_prompts, or score them with ppotune eval and a baseline.",
            {n: f"{len(own)} prompts, {common} in common" for n, own in known.items()},
            ("evaluation",),
        )
    elif len(evaluated) > max(len(known), 1):
        sentence = "It is not known whether the runs were evaluated on the same prompts."
        yield Caveat(sentence, {n: "no samples" for n in evaluated if n not in known})
    if _differ(files := {n: file for n, run in runs.items() if (file := run.setting("prompts"))}):
        sentence = "The runs name different prompts, so their training rewards may not compare."
        yield Caveat(sentence, files, ("training",))


def _other_sampling(runs: _Runs) -> Iterator[Caveat]:
    def facts(run: _Run) -> Record:
        options = run.setting("generation_kwargs") | run.setting("eval_generation_kwargs")
        found = {name: options.pop(name, run.setting(name)) for name in _OF_SAMPLING}
        return found | {"options": options or None} if run.history.evaluations else {}

    if by_run := _differences(runs, facts):
        sentence = (
            "The evaluations sampled differently, which changes a score without any training."
        )
        yield Caveat(sentence, by_run)


def _other_references(runs: _Runs) -> Iterator[Caveat]:
    def facts(run: _Run) -> Record:
        if all(map(math.isnan, run.history.series("objective/kl"))):
            return {}
        found = {"kl_penalty": run.setting("kl_penalty")}
        model, reference = run.setting("model"), run.setting("ref_model") or run.setting("model")
        if reference == model and (revision := run.setting("revision")):
            reference = f"{reference} at {revision}"
        return {"reference": reference or "a model passed from Python"} | found

    if by_run := _differences(runs, facts):
        sentence = "KL has a different reference or formula in these runs, so it does not compare."
        yield Caveat(sentence, by_run, ("kl",))


def _other_batches(runs: _Runs) -> Iterator[Caveat]:
    sizes = {
        name: run.history.latest.size if run.history.latest else run.setting("batch_size")
        for name, run in runs.items()
    }
    if _differ(sizes):
        sentence = "An iteration is not the same amount of training in these runs."
        yield Caveat(sentence, {name: f"{size} responses each" for name, size in sizes.items()})


def _differing_and_shared(runs: _Runs) -> tuple[dict[str, Record], Record]:
    """Split the settings. One that an older run lacks counts as being at its default there."""
    differing, shared = {}, {}
    for name, default in _defaults().items():
        recorded = {n: run.settings[name] for n, run in runs.items() if name in run.settings}
        if not recorded or name == "output_dir":
            continue
        if _differ({run: recorded.get(run, default) for run in runs}):
            differing[name] = recorded
        else:
            shared[name] = next(iter(recorded.values()))
    return differing, shared

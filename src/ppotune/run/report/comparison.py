"""Reads several runs, finished or not, and writes the page that compares them. Needs no torch."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields
from pathlib import Path

from ppotune.errors import InputError
from ppotune.redaction import without_secrets
from ppotune.run.history import History
from ppotune.run.logs import EVALUATIONS, METRICS, Record, read_log
from ppotune.run.report.page import render_comparison
from ppotune.run.resume import holds_run
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import SETTINGS_FILE, read_settings

_MARK = b'<meta name="generator" content="ppotune compare">'


def write_comparison(folders: Sequence[Path], output: Path) -> None:
    if len(folders) < 2:
        raise InputError("A comparison needs two runs or more. One run has its own report.html.")
    _require_replaceable(output)
    for folder in folders:
        _require_run(folder)
    runs = dict(zip(_names(folders), folders, strict=True))
    histories = {name: _history(folder) for name, folder in runs.items()}
    settings = {name: without_secrets(read_settings(f / SETTINGS_FILE)) for name, f in runs.items()}
    page = render_comparison(histories, *_differing_and_shared(settings))
    output.parent.mkdir(parents=True, exist_ok=True)
    output.write_text(page, encoding="utf-8")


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
    if not holds_run(folder):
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


def _history(folder: Path) -> History:
    return History(list(read_log(folder / METRICS)), list(read_log(folder / EVALUATIONS)))


def _differing_and_shared(runs: Mapping[str, Record]) -> tuple[dict[str, Record], Record]:
    """Split the settings. One that an older run lacks counts as being at its default there."""
    defaults = {
        field.name: field.default if field.default_factory is MISSING else field.default_factory()
        for field in fields(RunSettings)
    }
    differing, shared = {}, {}
    for name, default in defaults.items():
        recorded = {run: settings[name] for run, settings in runs.items() if name in settings}
        if not recorded or name == "output_dir":
            continue
        first, *others = (recorded.get(run, default) for run in runs)
        if any(value != first for value in others):
            differing[name] = recorded
        else:
            shared[name] = first
    return differing, shared

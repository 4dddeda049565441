"""Finds whatever holds the prompts: files, a Hub data set, or an object in memory."""

import glob
import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import accumulate
from pathlib import Path
from typing import Any

from ppotune.data.files import SUFFIXES, format_of, read_file
from ppotune.data.json_rows import unpack
from ppotune.data.table import Table
from ppotune.errors import InputError, optional_import, warn

_HUB_NAME = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))??(:(?P<split>\w+(\[.*\])?))?"
)
_SPLIT = re.compile(
    r"(?<![a-z])(train|test|val(?:id|idation)?|dev|eval(?:uation)?|h[oe]ld[_-]?out)"
    r"(?:ing|_?set|data|s)?(?![a-z])"
)
_FILES_LISTED = 6
_NO_DATA = re.compile(r"[.~]|(readme|licen[cs]e|dataset_infos?)(\.|$)", re.IGNORECASE)
_SAVED_DATASET = ("state.json", "dataset_dict.json")


def is_stream(source: Any) -> bool:
    """Whether `source` is an iterable without a length."""
    return isinstance(source, Iterable) and not isinstance(source, Sized)


def open_table(
    source: Any, label: str, columns: tuple[str, ...], encoding: str | None, is_strict: bool
) -> Table:
    """Open any source but a stream. `label` names it in errors. See `RowReader.is_strict`."""
    if isinstance(source, str | os.PathLike):
        place = locate(source, label)
        if not isinstance(place, list):
            source, label = _from_hub(place), place[0]
        elif place[0].is_dir():
            source, label = _from_disk(place[0]), str(place[0])
        else:
            if is_strict:
                _require_one_split(place, source)
            return _joined([read_file(path, columns, encoding, is_strict) for path in place], place)
    if hasattr(source, "iloc"):
        source = source.to_dict("records") if source.ndim == 2 else source.tolist()
    if isinstance(source, Mapping):
        whole = {name: _as_column(cells) for name, cells in source.items()}
        if table := unpack(whole, label, columns):
            return table
    if isinstance(source, Mapping) or not isinstance(source, Sized):
        raise InputError(
            f"{label} is a {type(source).__name__}. Give a list, a file, or one split of a data "
            'set, such as dataset["train"].'
        )
    rows: Any = source
    # An IterableDataset cannot be indexed, even if it has a length.
    is_iterable_dataset = any(kind.__name__ == "IterableDataset" for kind in type(rows).__mro__)
    if is_iterable_dataset or not hasattr(rows, "__getitem__"):
        rows = list(rows)
    return Table(rows, lambda row: f"{label}[{row}]")


def _as_column(cells: Any) -> Any:
    """A list for any sequence, such as an array. Another value is given to every row."""
    cells = cells.tolist() if hasattr(cells, "tolist") else cells
    is_column = isinstance(cells, Sequence) and not isinstance(cells, str | bytes)
    return list(cells) if is_column else cells


def locate(source: str | os.PathLike[str], label: str) -> list[Path] | re.Match[str]:
    """The files that `source` names, a folder that `datasets` saved, or the parts of a Hub name."""
    path = Path(source)
    if path.is_dir() and not any((path / name).is_file() for name in _SAVED_DATASET):
        return _files_in(path, label)
    if path.exists():
        return [path]
    matches = map(Path, glob.glob(os.fspath(source), recursive=True))  # noqa: PTH207
    if files := sorted(match for match in matches if match.is_file()):
        return files
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or format_of(path) in (*SUFFIXES, ".md"):
        raise InputError(f"Cannot read {path}: there is no such file. Check the path.")
    return name


def _files_in(folder: Path, label: str) -> list[Path]:
    inside = (path.relative_to(folder) for path in folder.rglob("*") if path.is_file())
    found = sorted(path for path in inside if not any(map(_NO_DATA.match, path.parts)))
    files = [path for path in found if format_of(path) in SUFFIXES]
    if not files:
        raise InputError(f"{label} is the folder {folder}, which has no file of prompts. Name one.")
    if skipped := sorted({*found} - {*files}):
        warn(f"{folder}: skipped {len(skipped)} files of unknown formats, such as {skipped[0]}.")
    return [folder / path for path in files]


def _require_one_split(files: list[Path], source: Any) -> None:
    """Refuse files that differ in the split that their names show, or notes beside tables."""
    root = os.path.commonpath([file.absolute() for file in files])
    names = [str(file.absolute().relative_to(root)) for file in files]
    kinds = {}
    for name in reversed(names):
        splits = _SPLIT.findall(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name).lower())
        is_plain_text = format_of(Path(name)) in (".txt", ".text")
        kinds[*splits, is_plain_text] = name
    if len(kinds) > 1:
        listed = sorted([*dict.fromkeys([*kinds.values(), *names])][:_FILES_LISTED])
        raise InputError(
            f"{source} has files of different splits or kinds, such as {', '.join(listed)}. Name "
            "the file or the glob that you mean, and give a test set as eval_prompts."
        )


def _joined(tables: list[Table], files: list[Path]) -> Table:
    starts = [0, *accumulate(len(table.rows) for table in tables)]

    def where(row: int) -> str:
        index = bisect_right(starts, row) - 1
        return tables[index].where(row - starts[index])

    rows = [row for table in tables for row in table.rows]
    return Table(rows, where, lambda row: files[bisect_right(starts, row) - 1].parent)


def _from_disk(folder: Path) -> Any:
    datasets = optional_import("datasets", "datasets", f"Reading the data set in {folder}")
    try:
        saved = datasets.load_from_disk(str(folder))
    except (OSError, ValueError, KeyError) as failure:
        raise InputError(f"{folder} did not load as a saved data set: {failure}") from failure
    return saved.get("train", saved) if isinstance(saved, dict) else saved


def _from_hub(name: re.Match[str]) -> Any:
    purpose = f"There is no file {name[0]}, and loading a Hub data set of that name"
    datasets = optional_import("datasets", "datasets", purpose)
    subset, split = name["subset"], name["split"]
    readings = [(subset, split or "train")]
    if split and not subset and "[" not in split:
        # In "owner/name:x", x is a subset or a split. Try the likelier first, to save a download.
        readings.insert(bool(_SPLIT.match(split)) or split == "all", (split, "train"))
    failures = []
    for subset, split in readings:
        try:
            return datasets.load_dataset(name["name"], subset, split=split)
        except (OSError, ValueError) as failure:
            failures.append(str(failure))
    causes = "\n".join(dict.fromkeys(failures))
    raise InputError(f"{name[0]} is no file, and did not load as a Hub data set: {causes}")

"""Opens whatever holds the prompts."""

import os
import re
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import Any

from ppotune.data.decoding import read_text
from ppotune.data.delimited import read_delimited
from ppotune.data.json_rows import read_json
from ppotune.data.table import Table, plain_name
from ppotune.errors import InputError, optional_import, warn

_READERS = {
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
}
_FILE_SUFFIXES = (*_READERS, ".parquet", ".txt", ".text", ".md")
_HUB_NAME = re.compile(
    r"(?P<name>[\w-][\w.-]*/[\w.-]+)(:(?P<subset>[\w.-]+))??(:(?P<split>\w+(\[.*\])?))?"
)


def open_table(source: Any, label: str, prompt_columns: tuple[str, ...]) -> Table:
    """`source` is a file, a Hub name, a data set or a list, and `label` its name in errors."""
    if isinstance(source, str | os.PathLike):
        place = locate(source, label)
        if isinstance(place, Path):
            return _open_file(place, prompt_columns)
        source, label = _from_hub(place), place[0]
    if hasattr(source, "iloc"):
        source = _from_pandas(source)
    if isinstance(source, Mapping) or not isinstance(source, Iterable | Sized):
        raise InputError(
            f"{label} is a {type(source).__name__}. Give a list, a file, or one split of a data "
            'set, such as dataset["train"].'
        )
    rows: Any = source
    if not (isinstance(source, Sized) and hasattr(source, "__getitem__")):
        rows = list(rows)
    return Table(rows, lambda row: f"{label}[{row}]")


def locate(source: str | os.PathLike[str], label: str) -> Path | re.Match[str]:
    """A file that exists, or the parts of a Hub name."""
    path = Path(source)
    if path.is_dir():
        raise InputError(f"{label} is the folder {path}. Name a file in it.")
    if path.exists():
        return path
    name = _HUB_NAME.fullmatch(source) if isinstance(source, str) else None
    if name is None or path.suffix.lower() in _FILE_SUFFIXES:
        raise InputError(f"Cannot read {path}: there is no such file. Check the path.")
    return name


def _from_pandas(frame: Any) -> Any:
    return frame.to_dict("records") if frame.ndim == 2 else frame.tolist()


def _open_file(path: Path, prompt_columns: tuple[str, ...]) -> Table:
    suffix = path.suffix.lower()
    if suffix == ".parquet":
        return _read_parquet(path)
    text = read_text(path)
    if suffix in _READERS:
        return _READERS[suffix](text, path, prompt_columns)
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    first = numbered[0][1] if numbered else ""
    if first.startswith('{"') or plain_name(re.split(r"[,;\t]", first)[0]) in prompt_columns:
        warn(
            f"{path} is read as one prompt a line, though it begins with {first[:40]!r}. If it "
            "is a table or JSON, end its name in .csv or .jsonl."
        )
    return Table([line for _, line in numbered], lambda row: f"{path}, line {numbered[row][0]}")


def _read_parquet(path: Path) -> Table:
    parquet = optional_import("pyarrow.parquet", "datasets", "Reading Parquet")
    try:
        rows = parquet.read_table(path).to_pylist()
    except (OSError, ValueError) as failure:
        raise InputError(f"Cannot read {path} as Parquet: {failure}") from failure
    return Table(rows, lambda row: f"{path}, row {row + 1}")


def _from_hub(name: re.Match[str]) -> Any:
    purpose = f"There is no file {name[0]}, and loading a Hub data set of that name"
    datasets = optional_import("datasets", "datasets", purpose)
    try:
        return datasets.load_dataset(name["name"], name["subset"], split=name["split"] or "train")
    except (OSError, ValueError) as failure:
        raise InputError(
            f"{name[0]} is no file, and did not load as a Hub data set: {failure}"
        ) from failure

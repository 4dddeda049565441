"""Reads one file of prompts, in the format that its name or its content shows."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ppotune.data.delimited import WORDS_IN_A_NAME, read_delimited
from ppotune.data.json_rows import read_json, unpack
from ppotune.data.table import MAX_ROW_CHARACTERS, Table, by_preference, column_key
from ppotune.data.text_files import DECOMPRESSORS, read_bytes, read_text, require_size
from ppotune.data.workbooks import read_workbook
from ppotune.data.yaml_text import parse_yaml
from ppotune.errors import InputError, optional_import, warn

_CONVERT = "Save the prompts as plain text, CSV or JSON"
_REFUSED_SUFFIXES = {
    **dict.fromkeys((".zip", ".tar", ".tgz", ".7z", ".rar", ".zst", ".lz4"), "Unpack it"),
    **dict.fromkeys((".doc", ".docx", ".odt", ".pdf", ".pages", ".numbers", ".rtf"), _CONVERT),
    **dict.fromkeys((".htm", ".html", ".xml", ".toml", ".ipynb", ".pkl", ".npy"), _CONVERT),
}
_REFUSED_CONTENTS = {
    rb"version https://git-lfs\.": "a Git LFS pointer, not the data. Run `git lfs pull`",
    rb"[./]*(git/)?annex/objects/": "a git-annex pointer, not the data. Run `git annex get`",
    rb"\{\\rtf": f"an RTF document. {_CONVERT}",
    rb"%PDF-\d": f"a PDF document. {_CONVERT}",
    rb"(?i)<!doctype html[^>]*>\s*(<html|$)": f"an HTML page. {_CONVERT}",
    rb"<\?xml ": f"an XML document. {_CONVERT}",
}
_LINES_THAT_SHOW_A_TABLE = 20
_USUAL_NAMES = {
    *("id", "text", "input", "output", "answer", "label", "target", "response", "solution"),
    "completion",
}
_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_COLUMNAR = {".parquet": "Parquet", ".pq": "Parquet", ".arrow": "Arrow", ".feather": "Arrow"}


def format_of(path: Path) -> str:
    """The file's suffix, ignoring any compression suffix: ".csv" for "a.csv.gz"."""
    name = Path(path.name.lower())
    return (name.with_suffix("") if name.suffix in DECOMPRESSORS else name).suffix


def is_text(path: Path) -> bool:
    return format_of(path) not in (*_WORKBOOKS, *_COLUMNAR)


def read_file(path: Path, columns: tuple[str, ...], encoding: str | None, is_strict: bool) -> Table:
    """Read a file of prompts. `columns` names the columns that may hold the prompt."""
    suffix = format_of(path)
    if remedy := _REFUSED_SUFFIXES.get(suffix):
        raise InputError(f"{path}: {suffix[1:].upper()} files are not read. {remedy}.")
    if path.is_file():  # A pipe can be read only once.
        with suppress(OSError), path.open("rb") as file:
            start = file.read(200).lstrip()
            if kinds := [kind for mark, kind in _REFUSED_CONTENTS.items() if re.match(mark, start)]:
                raise InputError(f"{path} is {kinds[0]}.")
        require_size(path, path.stat().st_size)
    if suffix in _WORKBOOKS:
        return read_workbook(path, suffix, columns)
    if suffix in _COLUMNAR:
        return _read_columnar(path)
    remedy = "Save the file as UTF-8 text, or name its encoding with --encoding."
    text = read_text(path, encoding, remedy)
    if re.fullmatch(r"(?s)\s*```\w*\n.*\n```\s*", text):
        raise InputError(f"{path} is inside a Markdown code fence. Remove the two ``` lines.")
    if is_strict and _TEXT_READERS.get(suffix, _read_lines) is _read_lines:
        _refuse_other_tables(text, path, columns)
    return _TEXT_READERS.get(suffix, _read_lines)(text, path, columns)


def _read_columnar(path: Path) -> Table:
    kind = _COLUMNAR[format_of(path)]
    arrow = optional_import("pyarrow", "datasets", f"Reading {kind}")
    try:
        if kind == "Parquet":
            table = optional_import("pyarrow.parquet", "datasets", kind).read_table(path)
        else:
            data = read_bytes(path)
            read = arrow.ipc.open_file if data.startswith(b"ARROW1") else arrow.ipc.open_stream
            table = read(data).read_all()
    except (OSError, arrow.ArrowException) as failure:
        raise InputError(f"Cannot read {path} as {kind}: {failure}") from failure
    return Table(table.to_pylist(), lambda row: f"{path}, row {row + 1}")


def _read_yaml(text: str, path: Path, columns: tuple[str, ...]) -> Table:
    whole = parse_yaml(text, path)
    if not isinstance(whole, list | dict):
        return _read_lines(text, path, columns)
    items = Table(whole if isinstance(whole, list) else [whole], lambda n: f"{path}, item {n + 1}")
    return unpack(whole, str(path), columns) or items


def _read_lines(text: str, path: Path, columns: tuple[str, ...]) -> Table:
    """One prompt a line, unless the file is JSON or a table under another name."""
    numbered = [(n, line) for n, line in enumerate(text.split("\n"), 1) if line.strip()]
    lines = [line for _, line in numbered]
    first = lines[0].strip() if lines else ""
    # Prompts may be JSON themselves, such as a list to sort on each line.
    if first in ("[", "{") or (len(lines) == 1 and re.fullmatch(r"""\[\s*["'{].*\]""", first)):
        return read_json(text, path, columns)
    looks_like_json = re.match(r"""(\[\s*\{?|\{)\s*["']""", first)
    if looks_like_json:
        with suppress(InputError):
            table = read_json(text, path, columns)
            names = [name for row in table.rows[:1] if isinstance(row, dict) for name in row]
            if len(table.rows) != len(lines) or {*map(column_key, names)} & {*columns}:
                return table
    is_list = len(lines) > 1 and all(line.startswith(("- ", "  ", "---")) for line in lines)
    if not looks_like_json and _has_header(text, columns):
        return read_delimited(text, path, columns)
    if looks_like_json or (is_list and first.startswith("-")):
        warn(
            f"{path} is read as one prompt a line, though it begins with {first[:40]!r}. If it "
            "is JSON or YAML, end its name in .jsonl or .yaml."
        )
    return Table(lines, lambda row: f"{path}, line {numbered[row][0]}")


def _first_rows(text: str) -> Iterator[tuple[str, list[list[str]]]]:
    """The first lines, split at each delimiter in turn."""
    lines = [line.strip() for line in text[:MAX_ROW_CHARACTERS].split("\n") if line.strip()]
    for delimiter in ",;\t|" * bool(lines):
        yield delimiter, [line.split(delimiter) for line in lines[:_LINES_THAT_SHOW_A_TABLE]]


def _has_header(text: str, columns: tuple[str, ...]) -> bool:
    """Whole lines of a table must not become prompts, since they would hold the answers."""
    for _, rows in _first_rows(text):
        # A title may stand above the header, and has no delimiter.
        header = next((row for row in rows[:3] if len(row) > 1), rows[0])
        # A sentence may begin "Question, what", but hardly "prompt, what".
        is_prose = any(cell.startswith(" ") for cell in header)
        wanted = by_preference(columns)[0 if is_prose else -1]
        is_named = any(column_key(cell.strip(' "')) in wanted for cell in header)
        if is_named and all(len(cell.split()) <= WORDS_IN_A_NAME for cell in header):
            return True
    return False


def _refuse_other_tables(text: str, path: Path, columns: tuple[str, ...]) -> None:
    if re.match(r"\s*.*\n[ |:]*-[ :-]*\|[ |:-]*\n", text):
        raise InputError(f"{path} is a Markdown table. {_CONVERT}.")
    for delimiter, rows in () if _has_header(text, columns) else _first_rows(text):
        is_even = len(rows) > 1 and all(len(row) == len(rows[0]) > 1 for row in rows)
        if is_even and (delimiter == "\t" or _USUAL_NAMES & {*map(str.lower, rows[0])}):
            raise InputError(
                f"{path} is a table, but its first line, {delimiter.join(rows[0])[:60]!r}, names "
                "no prompt column. Give it a header and name the column with --prompt-column. If "
                "each whole line is a prompt, save them as JSON."
            )


_TEXT_READERS = {
    **dict.fromkeys((".csv", ".tsv"), read_delimited),
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".yaml", ".yml"), _read_yaml),
    **dict.fromkeys((".txt", ".text"), _read_lines),
}
SUFFIXES = (*_TEXT_READERS, *_WORKBOOKS, *_COLUMNAR)
"""The suffixes of the supported prompt files."""

"""Cells under a header: CSV, TSV and spreadsheets. Every cell becomes text."""

import csv
import io
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from ppotune.data.decoding import read_bytes
from ppotune.data.table import MAX_ROW_CHARACTERS, Table, plain_name
from ppotune.errors import InputError, warn

_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\uffff"
_HEADER_SEARCH_ROWS = 50
_TITLE_ROWS = 5


class _Row(NamedTuple):
    number: int
    cells: list[str]

    @property
    def names(self) -> list[str]:
        return [plain_name(cell.strip().strip('"')) for cell in self.cells]

    @property
    def filled(self) -> int:
        return sum(map(bool, self.names))

    @property
    def indent(self) -> int:
        return [*map(bool, self.names)].index(True)


def read_delimited(text: str, path: Path, prompt_columns: tuple[str, ...]) -> Table:
    """The delimiter is the one that gives the header the most columns."""
    lines = text[:MAX_ROW_CHARACTERS].split("\n")[:_HEADER_SEARCH_ROWS]
    with _field_size_limit():
        headers = {}
        for delimiter in _NO_DELIMITER + _DELIMITERS:
            top = (next(csv.reader([line], delimiter=delimiter), []) for line in lines)
            if header := _find_header(top, prompt_columns):
                headers[delimiter] = header
        if not headers:
            first = text.lstrip().partition("\n")[0][:200]
            raise _no_header(f"{path}, line 1", prompt_columns, f"The file begins with {first!r}.")
        widest = max(len(header.cells) for header in headers.values())
        # A single column shows no delimiter, so it is read with none, or any that fits its rows.
        *others, last = [each for each in headers.items() if len(each[1].cells) == widest]
        for delimiter, header in others:
            with suppress(InputError):
                return _read_rows(text, path, delimiter, header)
        return _read_rows(text, path, *last)


def read_workbook(path: Path, prompt_columns: tuple[str, ...]) -> Table:
    """The first visible sheet that has a header."""
    try:
        book = CalamineWorkbook.from_filelike(io.BytesIO(read_bytes(path)))
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in shown}
    except CalamineError as failure:
        raise InputError(f"Cannot read {path} as a workbook: {failure}. Save it anew.") from failure
    grids = {name: [list(map(_as_text, row)) for row in rows] for name, rows in sheets.items()}
    found = {n: header for n in grids if (header := _find_header(grids[n], prompt_columns))}
    if not found:
        raise _no_header(str(path), prompt_columns, f"Its sheets are {shown}.")
    (name, header), *others = found.items()
    if others:
        warn(f"{path}: only the sheet {name!r} is read, though {others[0][0]!r} has prompts too.")
    rows, place = [_Row(*row) for row in enumerate(grids[name], 1)], f"{path}, sheet {name}, row"
    table = _table(header, rows[header.number :], place, "")
    _report_title(path, " ".join(c for row in rows[: header.number - 1] for c in row.cells).strip())
    return table


def _as_text(value: Any) -> str:
    """A workbook stores 12 as 12.0, and shows 15 digits."""
    return f"{value:.15g}" if isinstance(value, float) else str(value)


@contextmanager
def _field_size_limit() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _find_header(grid: Iterable[list[str]], prompt_columns: tuple[str, ...]) -> _Row | None:
    """The first row that names a prompt column, unless it is a title above a better one."""

    def merit(row: _Row) -> tuple[int, int]:
        return row.filled, -min(prompt_columns.index(n) for n in row.names if n in prompt_columns)

    rows = (_Row(*row) for row in enumerate(islice(grid, _HEADER_SEARCH_ROWS), 1))
    named = [row for row in rows if not set(row.names).isdisjoint(prompt_columns)]
    if not named or named[0].filled > 1:
        return next(iter(named), None)
    near = (row for row in named if row.number <= named[0].number + _TITLE_ROWS)
    # pandas' header ",prompt" is no title: the rows below it begin further left.
    return max((row for row in near if row.indent >= named[0].indent), key=merit)


def _no_header(place: str, prompt_columns: tuple[str, ...], seen: str) -> InputError:
    return InputError(
        f"{place}: no header names a column {' or '.join(prompt_columns)}. {seen} Add a header, "
        "or name a column with --prompt-column."
    )


def _read_rows(text: str, path: Path, delimiter: str, header: _Row) -> Table:
    *above, _, body = (text + "\n").split("\n", header.number)
    lines, place = body.split("\n"), f"{path}, line"
    is_spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    reader = csv.reader(
        (line + "\n" for line in lines),
        delimiter=delimiter,
        skipinitialspace=is_spaced,
        strict=True,
    )
    rows, done, fault = [], 0, None
    spanned: list[str] = []
    try:
        for cells in reader:
            if reader.line_num > done + 1:
                spanned += lines[done : reader.line_num]
            rows.append(_Row(header.number + done + 1, cells))
            done = reader.line_num
    except csv.Error as failure:
        fault = failure
    doubtful = lines if fault else spanned
    if is_literal := bool(doubtful) and _are_whole_rows(doubtful, delimiter, header):
        warn(f"{path}: its quotes do not enclose cells, so they are read as part of the text.")
        rows = [_Row(n, line.split("\t")) for n, line in enumerate(lines, header.number + 1)]
    elif fault:
        raise InputError(
            f"{place} {header.number + done + 1}: {fault}. Close each quote, double any quote "
            f"inside a quoted cell, and keep a cell under {MAX_ROW_CHARACTERS:,} characters."
        )
    if len(header.cells) == 1:
        rows = [row for row in rows if "".join(row.cells).strip(",;")]
    table = _table(header, rows, place, delimiter)
    merged = (row.number for row in rows if len(header.cells) == 1 and "\n" in row.cells[0])
    if ".tsv" in path.name.lower() and (number := next(merged, None)):
        warn(f"{place} {number}: quotes join several lines into one prompt. If wrong, use .txt.")
    title = "\n".join(above).strip(_DELIMITERS + ' \n"')
    _report_title(path, "" if title.startswith("sep=") else title)
    has_loose_end = len(header.cells) == 1 and any(line.rstrip()[-1:] in [*",;"] for line in lines)
    return replace(table, differs_from_v1=is_literal or has_loose_end or bool(title))


def _are_whole_rows(lines: list[str], delimiter: str, header: _Row) -> bool:
    """Whether each line is a row by its tabs alone. Many writers of TSV never quote."""
    rows = (line.split("\t") for line in lines if line.strip())
    return (delimiter == "\t" and len(header.cells) > 1) and all(
        len(cells) == len(header.cells) and cells[0] for cells in rows
    )


def _table(header: _Row, rows: list[_Row], place: str, delimiter: str) -> Table:
    names = [name or f"column_{i}" for i, name in enumerate(header.names, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"{place} {header.number}: two columns are named {repeated[0]}. Rename one."
        )
    least = max(i for i, cell in enumerate(header.cells, 1) if cell.strip())
    rows = [row for row in rows if "".join(row.cells).strip()]
    for number, cells in rows:
        if cells == header.cells:
            raise InputError(f"{place} {number}: the header stands here again. Remove it.")
        if len(cells) < least or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{place} {number}: {len(cells)} cells, where the header has {least}. "
                f"Put quotes around text that holds {delimiter!r} or a line break."
            )
    records = [dict(zip(names, row.cells, strict=False)) for row in rows]
    for name, cell in zip(names, header.cells, strict=True):
        if not cell.strip() and not any(record.get(name) for record in records):
            records = [{k: v for k, v in record.items() if k != name} for record in records]
    numbers = [row.number for row in rows]
    return Table(records, lambda row: f"{place} {numbers[row]}")


def _report_title(path: Path, title: str) -> None:
    if title:
        warn(f"{path}: Skipped the title {title[:60]!r}, which stands above the header.")

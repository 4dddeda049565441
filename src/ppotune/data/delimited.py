"""CSV and TSV. Every cell stays text."""

import csv
import io
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from ppotune.data.table import MAX_ROW_CHARACTERS, Table, plain_name
from ppotune.errors import InputError, warn

_DELIMITERS = ",;\t|"
_HEADER_SEARCH_ROWS = 50


@dataclass(frozen=True)
class _Header:
    delimiter: str
    line: int
    cells: list[str]

    @property
    def is_spaced(self) -> bool:
        """Whether the file was typed as `a, b, c`."""
        return len(self.cells) > 1 and all(cell.startswith(" ") for cell in self.cells[1:])


def read_delimited(text: str, path: Path, prompt_columns: tuple[str, ...]) -> Table:
    """The header is the first row that names one of `prompt_columns`, under any delimiter."""
    with _field_size_limit():
        found = (_find_header(text, delimiter, prompt_columns) for delimiter in _DELIMITERS)
        headers = [header for header in found if header is not None]
        if not headers:
            first = text.lstrip().partition("\n")[0][:200]
            raise InputError(
                f"{path}, line 1: no header names a column {' or '.join(prompt_columns)}. The "
                f"file begins with {first!r}. Add a header, or name a column with --prompt-column."
            )
        widest = max(len(header.cells) for header in headers)
        *others, last = [header for header in headers if len(header.cells) == widest]
        # A single column shows no delimiter, so take any under which the rows are whole.
        for header in others:
            with suppress(InputError):
                return _read_rows(text, path, header)
        return _read_rows(text, path, last)


@contextmanager
def _field_size_limit() -> Iterator[None]:
    previous = csv.field_size_limit(MAX_ROW_CHARACTERS)
    try:
        yield
    finally:
        csv.field_size_limit(previous)


def _find_header(text: str, delimiter: str, prompt_columns: tuple[str, ...]) -> _Header | None:
    lines = islice(io.StringIO(text[:MAX_ROW_CHARACTERS]), _HEADER_SEARCH_ROWS)
    for number, line in enumerate(lines, 1):
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if any(_column_name(cell) in prompt_columns for cell in cells):
            return _Header(delimiter, number, cells)
    return None


def _column_name(cell: str) -> str:
    return plain_name(cell.strip().strip('"'))


def _read_rows(text: str, path: Path, header: _Header) -> Table:
    names = [_column_name(cell) or f"column_{i}" for i, cell in enumerate(header.cells, 1)]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise InputError(
            f"{path}, line {header.line}: two columns are named {repeated[0]}. Rename one."
        )
    least = max(i for i, cell in enumerate(header.cells, 1) if cell.strip())
    stream = io.StringIO(text)
    title = "".join(islice(stream, header.line - 1)).strip(_DELIMITERS + ' \n"')
    next(stream)
    reader = csv.reader(
        stream, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    rows, lines, line = [], [], header.line + 1
    try:
        for cells in reader:
            if cells == header.cells:
                raise InputError(f"{path}, line {line}: the header stands here again. Remove it.")
            if "".join(cells).strip():
                if len(cells) < least or "".join(cells[len(names) :]).strip():
                    raise InputError(
                        f"{path}, line {line}: {len(cells)} cells, where the header has {least}. "
                        f"Put quotes around text that holds {header.delimiter!r} or a line break."
                    )
                rows.append(dict(zip(names, cells, strict=False)))
                lines.append(line)
            line = header.line + reader.line_num + 1
    except csv.Error as failure:
        raise InputError(
            f"{path}, line {line}: {failure}. Close each quote, double any quote inside a quoted "
            f"cell, and keep a cell under {MAX_ROW_CHARACTERS:,} characters."
        ) from failure
    for name, cell in zip(names, header.cells, strict=True):
        if not cell.strip() and not any(row.get(name) for row in rows):
            rows = [{key: value for key, value in row.items() if key != name} for row in rows]
    if title and not title.startswith("sep="):
        warn(f"{path}: the header is on line {header.line}. Skipped the title {title[:60]!r}.")
    return Table(rows, lambda row: f"{path}, line {lines[row]}")

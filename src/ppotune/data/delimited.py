"""Reads tables that have a header row, such as CSV and TSV files. Every cell becomes text."""

import csv
import re
from contextlib import ExitStack, suppress
from pathlib import Path

from ppotune.data.table import ANY_COLUMN, MAX_ROW_CHARACTERS, Table, by_preference, column_key
from ppotune.errors import InputError, warn

# U+FFFF never occurs in text. It stands for a single column, whose commas need no quotes.
_DELIMITERS = "\uffff,;\t|"
_HEADER_SEARCH_ROWS = 50
_TITLE_ROWS = 5
WORDS_IN_A_NAME = 3
_TOTALS_LABEL = re.compile(r"(grand |sub-?)?totals?:?|sum:?|average:?", re.IGNORECASE)

Grid = list[list[str]]


def read_delimited(text: str, path: Path, columns: tuple[str, ...]) -> Table:
    """Read with the delimiter that gives the header the most cells and also fits the rows."""
    lines, top = text.split("\n"), text[:MAX_ROW_CHARACTERS].split("\n")[:_HEADER_SEARCH_ROWS]
    with ExitStack() as restore:
        restore.callback(csv.field_size_limit, csv.field_size_limit(MAX_ROW_CHARACTERS))
        grids = {d: [next(csv.reader([x], delimiter=d), []) for x in top] for d in _DELIMITERS}
        heads = header_rows(grids, columns, f"{path}, line 1", f"It begins {text.lstrip()[:80]!r}")
        widest = max(len(head[-1]) for head in heads.values())
        *others, last = [d for d, head in heads.items() if len(head[-1]) == widest]

        def read(delimiter: str) -> Table:
            body = _body(lines, path, delimiter, heads[delimiter])
            return table_of(heads[delimiter], body, columns, f"{path}, line")

        for delimiter in others:
            with suppress(InputError):
                return read(delimiter)
        return read(last)


def _names(cells: list[str]) -> list[str]:
    return [column_key(cell.strip().strip('"')) for cell in cells]


def _reads_as_header(cells: list[str], columns: tuple[str, ...]) -> bool:
    """Whether the row names a prompt column, beside other names and nothing else."""
    filled = [cell.strip() for cell in cells if cell.strip()]
    are_names = all(len(x.split()) <= WORDS_IN_A_NAME and not x[0].isdigit() for x in filled)
    return len(filled) > 1 and are_names and bool({*_names(filled)} & {*columns})


def header_rows(
    grids: dict[str, Grid], columns: tuple[str, ...], place: str, hint: str
) -> dict[str, Grid]:
    """For each grid that has a header, its rows up to and including the header."""
    for wanted in by_preference(columns):
        heads = {key: grid[: _header_number(grid, wanted)] for key, grid in grids.items()}
        if any(heads.values()):
            break
    else:
        raise InputError(
            f"{place}: no header names a column {' or '.join(columns)}. {hint}. Add a header, or "
            "name a column with --prompt-column."
        )
    return {key: head for key, head in heads.items() if head}


def _header_number(grid: Grid, columns: tuple[str, ...]) -> int:
    """The header's row number, or 0. It is the first row, unless that is a title or a preamble."""
    rows = dict(enumerate(map(_names, grid[:_HEADER_SEARCH_ROWS]), 1))
    filled = {n: [i for i, x in enumerate(rows[n]) if x] for n in rows if any(rows[n])}

    def has_only_names(number: int) -> bool:
        return all(re.fullmatch(r"\s*\w*\s*", cell) for cell in grid[number - 1])

    def may_be_header(number: int) -> bool:
        """A row of data is as wide as the header above it, whatever words it holds."""
        above = [n for n in filled if n < number]
        is_widest = all(filled[n][-1] < filled[number][-1] for n in above)
        is_set_off = number - 1 not in filled and number + 1 in filled
        is_under_prose = has_only_names(number) and not any(map(has_only_names, above))
        is_under_titles = all(filled[n] == filled[number][:1] for n in above) and (
            len(filled[number]) > 1 or columns[0] in rows[number]
        )
        is_near = len(above) <= _TITLE_ROWS
        return is_widest or is_set_off or (is_near and (is_under_prose or is_under_titles))

    named = [n for n in filled if {*rows[n]} & {*columns} and may_be_header(n)]
    if not named:
        return min(filled, default=0) if ANY_COLUMN in columns else 0
    if len(filled[first := named[0]]) > 1:
        named = [n for n in named if n == first or _reads_as_header(grid[n - 1], columns)]
    # pandas' header ",prompt" is no title: the rows below it begin further left.
    near = [n for n in named if n <= first + _TITLE_ROWS and filled[n][0] >= filled[first][0]]
    return max(near, key=lambda n: (len(filled[n]), [name in rows[n] for name in columns]))


def _body(lines: list[str], path: Path, delimiter: str, head: Grid) -> dict[int, list[str]]:
    """The rows below the header, by the line on which each begins."""
    width, start, body = len(head[-1]), len(head) + 1, lines[len(head) :]
    is_spaced = width > 1 and all(cell.startswith(" ") for cell in head[-1][1:])
    ended = (line + "\n" for line in body)
    reader = csv.reader(ended, delimiter=delimiter, skipinitialspace=is_spaced, strict=True)
    rows, number, fault = {}, start, None
    try:
        for cells in reader:
            rows[number], number = cells, start + reader.line_num
    except csv.Error as failure:
        fault = failure
    if delimiter == "\t" and width > 1:
        # Many TSV writers never quote. Ignore quotes if each line they would join is a full row.
        plain = {n: line.split("\t") for n, line in enumerate(body, start) if line.strip()}
        starts = {*rows, number}
        joined = [cells for n, cells in plain.items() if not {n, n + 1} <= starts]
        if joined and all(len(cells) == width and cells[0] for cells in joined):
            warn(f"{path}: its quotes do not enclose cells, so they are read as part of the text.")
            return plain
    if fault:
        raise InputError(
            f"{path}, line {number}: {fault}. Close each quote, double any quote inside a quoted "
            f"cell, and keep a cell under {MAX_ROW_CHARACTERS:,} characters."
        )
    if width == 1:
        rows = {n: cells for n, cells in rows.items() if lines[n - 1].strip(",")}
        if ".tsv" in path.name.lower() and (at := [n for n in rows if "\n" in "".join(rows[n])]):
            warn(f"{path}, line {at[0]}: quotes join lines into one prompt. If wrong, use .txt.")
    return rows


def table_of(head: Grid, body: dict[int, list[str]], columns: tuple[str, ...], place: str) -> Table:
    """Check the rows against the header, and build the table. `body` is keyed by row number."""
    *above, header = head
    names = [name or f"column_{i}" for i, name in enumerate(_names(header), 1)]
    if twice := [name for name in names if names.count(name) > 1]:
        raise InputError(f"{place} {len(head)}: two columns are named {twice[0]}. Rename one.")
    named = [i for i, cell in enumerate(header) if cell.strip()]
    rows = {number: cells for number, cells in body.items() if "".join(cells).strip()}
    for number, cells in rows.items():
        if cells == header:
            raise InputError(f"{place} {number}: the header stands here again. Remove it.")
        if len(cells) <= named[-1] or "".join(cells[len(names) :]).strip():
            raise InputError(
                f"{place} {number}: {len(cells)} cells, where the header has {named[-1] + 1}. Put "
                "quotes around text that holds the delimiter or a line break."
            )
    title = " ".join(cell for row in above for cell in row if cell).strip(_DELIMITERS + ' "')
    if title and not title.startswith("sep="):
        warn(f"{place} {len(head)} is the header. Skipped the title {title[:60]!r}.")
    numbers = list(rows)
    if rows and _reads_as_header(first := rows[numbers[0]], columns):
        warn(
            f"{place} {numbers[0]}: {first} is read as data. If it is the header, remove the "
            "title above it."
        )
    if totals := [n for n, cells in rows.items() if _TOTALS_LABEL.fullmatch(cells[0].strip())]:
        # Only warn, since the row may be a real prompt.
        label = rows[totals[0]][0]
        warn(f"{place} {totals[0]}: {label!r} is read as data. If it holds totals, remove the row.")
    used = {*named, *(i for cells in rows.values() for i, x in enumerate(cells[: len(names)]) if x)}
    records = [{names[i]: x for i, x in enumerate(cells) if i in used} for cells in rows.values()]
    return Table(records, lambda row: f"{place} {numbers[row]}")

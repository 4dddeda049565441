"""Reads a spreadsheet, with each cell as the text that the sheet shows."""

import io
import re
import warnings
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from python_calamine import CalamineError, CalamineWorkbook, SheetVisibleEnum

from ppotune.data.delimited import header_rows, table_of
from ppotune.data.table import Table
from ppotune.data.text_files import read_bytes
from ppotune.errors import InputError, warn

# Number formats such as 00000, 0.00, #,##0, 0% and "$"#,##0.00.
_PLAIN_FORMAT = re.compile(
    r'(?P<lead>"[^"]*"|\$)?(?P<grouped>#,##)?(?P<digits>0+)(\.(?P<decimals>0+))?(?P<percent>%)?'
)
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)

_Looks = dict[tuple[int, int], tuple[str | None, str | None]]
"""By row and column, a cell's error text and its number format."""


def read_workbook(path: Path, suffix: str, columns: tuple[str, ...]) -> Table:
    """Read the first visible sheet that has a header."""
    file = io.BytesIO(read_bytes(path))
    try:
        book = CalamineWorkbook.from_filelike(file)
        shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
        values = {name: book.get_sheet_by_name(name).to_python(False) for name in shown}
    except CalamineError as failure:
        raise InputError(f"Cannot read {path} as a workbook: {failure}. Save it anew.") from failure
    looks = _looks(file) if suffix in (".xlsx", ".xlsm") else {}
    sheets = {name: _with_looks(rows, looks.get(name)) for name, rows in values.items()}
    grids = {name: [[_text(*cell) for cell in row] for row in sheets[name]] for name in sheets}
    hint = f"Its sheets are {list(sheets)}"
    (name, head), *others = header_rows(grids, columns, str(path), hint).items()
    if others:
        warn(f"{path}: only the sheet {name!r} is read, though {others[0][0]!r} has prompts too.")
    _mention_unknown_looks(f"{path}, sheet {name}", sheets[name], len(head))
    body = dict(enumerate(grids[name][len(head) :], len(head) + 1))
    return table_of(head, body, columns, f"{path}, sheet {name}, row")


def _looks(file: io.BytesIO) -> dict[str, _Looks]:
    """What calamine does not give. openpyxl does, but reads fewer files, and texts less exactly."""
    import openpyxl

    def cells(*, data_only: bool) -> Iterator[tuple[str, Any]]:
        for sheet in openpyxl.load_workbook(file, read_only=True, data_only=data_only).worksheets:
            # Some programs state too small a size, and the rows beyond it would be lost.
            sheet.reset_dimensions()
            yield from ((sheet.title, cell) for row in sheet.iter_rows() for cell in row)

    looks: dict[str, _Looks] = {}
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        for (name, stored), (_, typed) in zip(
            cells(data_only=True), cells(data_only=False), strict=True
        ):
            if typed.value is not None:
                error = stored.value if stored.data_type == "e" else None
                is_uncomputed = stored.value is None and stored.data_type == "n"
                look = error, None if is_uncomputed else stored.number_format
                looks.setdefault(name, {})[typed.row - 1, typed.column - 1] = look
        return looks
    return {}


def _with_looks(rows: list[list[Any]], looks: _Looks | None) -> list[list[tuple[Any, str | None]]]:
    """Each cell's value and number format. The format is None if it is unknown."""

    def cell(value: Any, place: tuple[int, int]) -> tuple[Any, str | None]:
        error, number_format = (
            (None, None) if looks is None else looks.get(place, (None, "General"))
        )
        return error or value, number_format

    return [[cell(x, (r, c)) for c, x in enumerate(row)] for r, row in enumerate(rows)]


def _text(value: Any, number_format: str | None) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, datetime) and value.time() == time():
        return str(value.date())
    if not isinstance(value, int | float):
        return "" if value is None else str(value)
    # A workbook stores 12 as 12.0, and shows 15 digits.
    number = Decimal(f"{value:.15g}")
    if not (form := _PLAIN_FORMAT.fullmatch(number_format or "")):
        return f"{number:f}"
    places, percent = len(form["decimals"] or ""), form["percent"] or ""
    size = _WIDE.quantize(abs(number) * (100 if percent else 1), Decimal(10) ** -places)
    width = len(form["digits"]) + bool(places) + places
    digits = format(size, f"0{width}{',' if form['grouped'] else ''}f")
    return "-" * (number < 0) + (form["lead"] or "").strip('"') + digits + percent


def _is_as_shown(value: Any, number_format: str | None) -> bool:
    if value is None or value == "":
        return number_format is not None
    if isinstance(value, str | bool):
        return True
    return number_format in ("General", "@") or bool(_PLAIN_FORMAT.fullmatch(number_format or ""))


def _mention_unknown_looks(place: str, rows: list[list[tuple[Any, Any]]], header: int) -> None:
    """Name, for each column, the first cell that may show something else than it is read as."""
    found: dict[int, str] = {}
    for number, row in enumerate(rows[header:], header + 1):
        for column, (cell, (name, _)) in enumerate(zip(row, rows[header - 1], strict=False)):
            if name and any(value for value, _ in row) and not _is_as_shown(*cell):
                found.setdefault(column, f"row {number} of {name} as {_text(*cell)!r}")
    if found:
        warn(
            f"{place}: read {', '.join(found.values())}. If the sheet shows something else there, "
            "save it as CSV."
        )

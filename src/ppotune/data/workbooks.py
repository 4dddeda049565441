"""Reads a spreadsheet, with each cell as the text that the sheet shows."""

import io
import re
import warnings
from collections.abc import Callable
from datetime import datetime, time
from decimal import ROUND_HALF_UP, Context, Decimal
from pathlib import Path
from typing import Any

from ppotune.data.delimited import Grid, header_rows, table_of
from ppotune.data.table import Table
from ppotune.data.text_files import read_bytes
from ppotune.errors import InputError, warn

# Number formats such as 00000, 0.00, #,##0, 0% and "$"#,##0.00.
_PLAIN_FORMAT = re.compile(
    r'(?P<lead>"[^"]*"|\$)?(?P<grouped>#,##)?(?P<digits>0+)(\.(?P<decimals>0+))?(?P<percent>%)?'
)
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)

_Sheets = dict[str, list[list[tuple[Any, str | None]]]]
"""Each visible sheet's cells, as a value and its number format. None is an unknown format."""


def read_workbook(path: Path, suffix: str, columns: tuple[str, ...]) -> Table:
    """Read the first visible sheet that has a header."""
    file = io.BytesIO(read_bytes(path))
    read: Callable[[io.BytesIO], _Sheets] = _formatted if suffix in (".xlsx", ".xlsm") else _values
    try:
        sheets = read(file)
    except Exception as failure:  # A damaged archive fails in its zip, XML or cell reader.
        raise InputError(f"Cannot read {path} as a workbook: {failure}. Save it anew.") from failure
    grids: dict[str, Grid] = {}
    for name, rows in sheets.items():
        width = max(map(len, rows), default=0)
        grids[name] = [[_text(*cell) for cell in row] + [""] * (width - len(row)) for row in rows]
    hint = f"Its sheets are {list(sheets)}"
    (name, head), *others = header_rows(grids, columns, str(path), hint).items()
    if others:
        warn(f"{path}: only the sheet {name!r} is read, though {others[0][0]!r} has prompts too.")
    _mention_unknown_looks(f"{path}, sheet {name}", sheets[name], len(head))
    body = dict(enumerate(grids[name][len(head) :], len(head) + 1))
    return table_of(head, body, f"{path}, sheet {name}, row")


def _formatted(file: io.BytesIO) -> _Sheets:
    import openpyxl

    def sheets(*, data_only: bool) -> dict[str, list[tuple[Any, ...]]]:
        book = openpyxl.load_workbook(file, read_only=True, data_only=data_only)
        shown = [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
        for sheet in shown:
            # Some programs state too small a size, and the rows beyond it would be lost.
            sheet.reset_dimensions()
        return {sheet.title: list(sheet.iter_rows()) for sheet in shown}

    def cell(stored: Any, typed: Any) -> tuple[Any, str | None]:
        is_uncomputed = stored.value is None and stored.data_type == "n" and typed.data_type == "f"
        return (None, None) if is_uncomputed else (stored.value, stored.number_format or "General")

    with warnings.catch_warnings(action="ignore"):
        stored, typed = sheets(data_only=True), sheets(data_only=False)
    return {
        name: [list(map(cell, *rows)) for rows in zip(stored[name], typed[name], strict=True)]
        for name in stored
    }


def _values(file: io.BytesIO) -> _Sheets:
    """calamine reads the other formats. It gives no number formats, and an error as no text."""
    from python_calamine import CalamineWorkbook, SheetVisibleEnum

    book = CalamineWorkbook.from_filelike(file)
    shown = [s.name for s in book.sheets_metadata if s.visible == SheetVisibleEnum.Visible]
    sheets = {name: book.get_sheet_by_name(name).to_python(False) for name in shown}
    return {name: [[(x, None) for x in row] for row in rows] for name, rows in sheets.items()}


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

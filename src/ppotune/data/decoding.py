"""From a file's bytes to text, in the encodings that editors and spreadsheets write."""

import codecs
import re
from pathlib import Path

from ppotune.errors import InputError, warn

MAX_FILE_BYTES = 2**31
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF8, "utf-8-sig"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_REMEDY = "Save the file as UTF-8 text."


def read_text(path: Path) -> str:
    """The file's text, with every line ending as "\\n"."""
    try:
        if path.stat().st_size > MAX_FILE_BYTES:
            raise InputError(
                f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB. Load it with `datasets`, "
                "which does not hold it in memory, and pass the data set to ppotune.train."
            )
        data = path.read_bytes()
    except OSError as failure:
        raise InputError(f"Cannot read {path}: {failure.strerror}. Check the path.") from failure
    text = _decode(data, path).replace("\r\n", "\n").replace("\r", "\n")
    # Joining files leaves marks at the starts of lines, and DOS ends a file with Ctrl-Z.
    text = text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise InputError(f"{path}, line {line}: this is binary data, not text. {_REMEDY}")
    return text


def _decode(data: bytes, path: Path) -> str:
    marked = next((name for mark, name in _MARKS if data.startswith(mark)), None)
    encoding = marked or _unmarked_utf16(data) or "utf-8"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as failure:
        line = data[: failure.start].decode(encoding, "replace").count("\n") + 1
        where = f"{path}, line {line}"
        # Real UTF-8 elsewhere in the file would turn to nonsense under Windows-1252.
        if encoding != "utf-8" or not data.decode("utf-8", "ignore").isascii():
            raise InputError(
                f"{where}: this is not {encoding}, as the rest is. {_REMEDY}"
            ) from None
    try:
        text = data.decode("cp1252")
    except UnicodeDecodeError:
        raise InputError(f"{where}: this is neither UTF-8 nor Windows-1252. {_REMEDY}") from None
    example = re.search(r"\w*[^\x00-\x7f]+\w*", text)
    warn(f"{path} is not UTF-8, so it is read as Windows-1252: {example and example[0][:30]!r}.")
    return text


def _unmarked_utf16(data: bytes) -> str | None:
    start = data[:4096]
    even, odd = start[0::2].count(0), start[1::2].count(0)
    if len(data) % 2 or max(even, odd) <= len(start) // 8:
        return None
    return "utf-16-le" if odd > even else "utf-16-be"

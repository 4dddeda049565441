"""Reads a file as bytes or as text, handling compression and encodings."""

import bz2
import gzip
import lzma
import re
import zlib
from pathlib import Path
from typing import Any

import chardet

from ppotune.errors import InputError, warn

MAX_FILE_BYTES = 2**31
DECOMPRESSORS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


def read_bytes(path: Path) -> bytes:
    """The file's content, decompressed if its name says so."""
    data = bytearray()
    try:
        with DECOMPRESSORS.get(path.suffix.lower(), open)(path, "rb") as file:
            # `read(n)` allocates n bytes up front, so read in chunks.
            while len(data) <= MAX_FILE_BYTES and (piece := file.read(2**20)):
                data += piece
    except (OSError, EOFError, lzma.LZMAError, zlib.error) as failure:
        cause = getattr(failure, "strerror", None) or failure
        raise InputError(f"Cannot read {path}: {cause}. Check the path and the file.") from failure
    require_size(path, len(data))
    return bytes(data)


def require_size(path: Path, size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise InputError(
            f"{path} is larger than {MAX_FILE_BYTES // 2**30} GiB. Load it with `datasets`, "
            "which does not hold it in memory, and pass the data set to ppotune.train."
        )


def read_text(path: Path, encoding: str | None, remedy: str) -> str:
    """The text, with every line ending as "\\n"."""
    data, era = read_bytes(path), chardet.EncodingEra.MODERN_WEB
    name = encoding or chardet.detect(data, encoding_era=era, max_bytes=len(data) + 1)["encoding"]
    if not encoding and _is_partly_utf8(data):
        name = "utf-8"
    try:
        # chardet returns None for text that starts with a binary signature, such as "GIF89a".
        text = data.decode(name := name or "utf-8").replace("\r\n", "\n").replace("\r", "\n")
    except LookupError:
        raise InputError(f"There is no encoding {name}. Name one such as cp1252.") from None
    except UnicodeError as failure:
        line = data.count(b"\n", 0, getattr(failure, "start", 0)) + 1
        cause = "binary data, not text" if b"\0" in data and not encoding else f"not {name}"
        raise InputError(f"{path}, line {line}: this is {cause}. {remedy}") from None
    if (zero := text.find("\0")) >= 0:
        line = text.count("\n", 0, zero) + 1
        raise InputError(f"{path}, line {line}: this is binary data, not text. {remedy}")
    is_legacy = not (name.lower().startswith("utf") or text.isascii())
    if is_legacy and not encoding and (example := re.search(r"\w{0,20}[^\0-\x7f]\S{0,20}", text)):
        warn(f"{path} is read as {name}: {example[0]!r}. Is that wrong? {remedy}")
    # Concatenated files have BOMs at the starts of lines, and DOS ends a file with Ctrl-Z.
    return text.replace("\n\ufeff", "\n").lstrip("\ufeff").removesuffix("\x1a")


def _is_partly_utf8(data: bytes) -> bool:
    """Whether to name a stray byte's line, where any other encoding would garble the good lines."""
    # In another encoding, few runs of high bytes are valid UTF-8 by chance.
    runs = [run.decode(errors="replace") for run in re.findall(rb"[\x80-\xff]+", data)]
    good = sum(len(run) for run in runs if "\ufffd" not in run)
    return b"\0" not in data and 2 * good > sum(len(run) for run in runs if "\ufffd" in run)

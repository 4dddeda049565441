"""The images of a row: they are read, and become parts of its chat."""

import re
import reprlib
from base64 import b64decode, b64encode
from collections.abc import Iterator, Mapping, Sequence
from hashlib import blake2b
from io import BytesIO
from os import PathLike
from pathlib import Path
from typing import Any

from PIL import Image, ImageOps

from ppotune.data.cells import as_lists
from ppotune.data.chats import Messages
from ppotune.data.table import is_missing
from ppotune.errors import InputError

COLUMNS = ("image", "images")
PARTS = ("image", "image_url")
_MARK = "<image>"
_MOST_PIXELS = 64_000_000
_THUMBNAIL = (128, 128)


def images_in(content: str | Messages) -> list[Image.Image]:
    """Those of a prompt that `with_images` has read, in their order."""
    parts = _image_parts([] if isinstance(content, str) else content)
    return [part["image"] for part in parts if isinstance(part.get("image"), Image.Image)]


def listed_images(cells: Mapping[str, Any]) -> list[Any]:
    """What the image columns hold, unread."""
    listed: list[Any] = []
    for cell in map(cells.get, COLUMNS):
        # pandas holds a list as a flat array. An array of pixels is no list of images.
        is_list = isinstance(cell, list | tuple) or getattr(cell, "ndim", None) == 1
        listed += as_lists(cell) if is_list else [cell]
    return [x for x in listed if (x if isinstance(x, str) else not is_missing(x))]


def with_images(chat: Messages, from_columns: Sequence[Any], folder: Path) -> Messages:
    """A copy in which each image part holds a PIL image. Paths are relative to `folder`.

    The columns' images fill the parts that are empty, or else take the place of each <image> in the
    text, or else open the first user turn.
    """
    chat = [turn | {"content": _own_parts(turn["content"])} for turn in chat]
    if from_columns and next(_image_parts(chat), None) is None:
        _make_room(chat, len(from_columns))
    parts = list(_image_parts(chat))
    empty = [part for part in parts if _source(part) is None]
    if len(empty) != len(from_columns) and (empty or len(parts) != len(from_columns) != 0):
        raise InputError(
            f"the chat has places for {len(empty)} images, and the column image or images holds "
            f"{len(from_columns)}. Give one image for each place."
        )
    waiting = iter(from_columns)
    for part in parts:
        image = read_image(next(waiting) if _source(part) is None else _source(part), folder)
        part.clear()
        part.update(type="image", image=image)
    return chat


def _own_parts(content: Any) -> Any:
    return list(map(dict, content)) if isinstance(content, list) else content


def _image_parts(chat: Messages) -> Iterator[dict[str, Any]]:
    contents = (turn["content"] for turn in chat if isinstance(turn.get("content"), list))
    return (part for content in contents for part in content if part["type"] in PARTS)


def _source(part: Mapping[str, Any]) -> Any:
    given = (part.get(key) for key in ("image", "image_url", "path", "url"))
    source = next((each for each in given if each is not None), None)
    return source.get("url", source) if isinstance(source, Mapping) else source


def _make_room(chat: Messages, count: int) -> None:
    asked = [turn for turn in chat if turn["role"] == "user"]
    for turn in asked:
        content = turn["content"] or ""
        parts = content if isinstance(content, list) else [{"type": "text", "text": content}]
        turn["content"] = [piece for part in parts for piece in _split_at_marks(part)]
    if asked and next(_image_parts(chat), None) is None:
        asked[0]["content"][:0] = [{"type": "image"} for _ in range(count)]


def _split_at_marks(part: dict[str, Any]) -> list[dict[str, Any]]:
    if part["type"] != "text":
        return [part]
    pieces = filter(None, re.split(f"({_MARK})", part["text"]))
    return [{"type": "image"} if each == _MARK else part | {"text": each} for each in pieces]


def read_image(source: Any, folder: Path) -> Image.Image:
    """From a PIL image, a path, bytes, a data URL, or the dict that `datasets` stores."""
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    name = f"the image {source}"[:200] if isinstance(source, str | PathLike) else "an image"
    if isinstance(source, str) and re.match(r"(?i)(https?|ftp|s3|gs|hf)://", source):
        raise InputError(f"{name} is a URL, and none is fetched. Download it, and give its path.")
    if not isinstance(source, Image.Image | str | PathLike | bytes):
        raise InputError(f"{reprlib.repr(source)} is no image. Give a PIL image or a file's path.")
    try:
        if isinstance(source, str) and source.startswith("data:"):
            source = b64decode(source.partition(",")[2])
        if not isinstance(source, Image.Image):
            source = Image.open(BytesIO(source) if isinstance(source, bytes) else folder / source)
        if source.width * source.height > _MOST_PIXELS:
            raise Image.DecompressionBombError
        source.load()
        # A camera stores a photo as its sensor saw it, with a note on how to turn it.
        return ImageOps.exif_transpose(source)
    except Image.DecompressionBombError:
        raise InputError(f"{name} has over {_MOST_PIXELS:,} pixels. Scale it down.") from None
    except (OSError, ValueError, SyntaxError) as failure:
        raise InputError(
            f"{name} cannot be read ({failure}). Mend it, or remove the row."
        ) from None


def image_key(image: Image.Image) -> str:
    """It is the same for equal images, in every process."""
    header = repr([image.mode, image.size, image.getpalette()]).encode()
    return blake2b(header + image.tobytes(), digest_size=8).hexdigest()


def thumbnail(image: Image.Image) -> str:
    """A small JPEG, in base64."""
    file, small = BytesIO(), image.convert("RGBA")
    small.thumbnail(_THUMBNAIL)
    white = Image.new("RGBA", small.size, "white")
    Image.alpha_composite(white, small).convert("RGB").save(file, "JPEG", quality=70)
    return b64encode(file.getvalue()).decode()

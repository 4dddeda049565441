"""A person's ratings, and the file that holds them."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from pydantic import TypeAdapter, ValidationError

from ppotune.data.chats import Messages
from ppotune.errors import InputError
from ppotune.types import Tokens

Choice = Literal["a", "b", "tie", "neither"]


@dataclass(frozen=True)
class Response:
    text: str = ""
    finished: bool = False
    prompt_ids: Tokens = ()
    ids: Tokens = ()
    """As they were sampled. Training uses these, and never tokenises the text."""


@dataclass(frozen=True)
class Rating:
    prompt: str | Messages
    choice: Choice
    responses: tuple[Response, Response]
    temperature: float
    is_typed: bool
    prompts_taken: int
    """How far the person had come in the file of prompts."""
    tuned: Literal["a", "b", ""] = ""
    """In a blind test, the tuned model's side."""
    models: str = ""
    """In a blind test, what identifies the two models."""

    @property
    def chosen(self) -> str | Messages:
        """The better response, or else the first, in the form that extends `prompt`."""
        return self._completion(self.choice == "b")

    def line(self) -> bytes:
        # With no winner, both sides are the same response, which gives a reward model no gradient.
        pair = {"chosen": self.chosen, "rejected": self._completion(self.choice == "a")}
        record: dict[str, Any] = {"prompt": self.prompt} | pair | asdict(self)
        return json.dumps(record, ensure_ascii=False, default=str).encode() + b"\n"

    def _completion(self, side: int) -> str | Messages:
        text = self.responses[side].text
        return text if isinstance(self.prompt, str) else [{"role": "assistant", "content": text}]


class RatingLog:
    """A file with a rating on each line. A change is on disk by the time that its call returns."""

    def __init__(self, path: Path) -> None:
        self.path, self.ratings = path, list[Rating]()
        self._ends = [0]
        """Where each rating ends in the file."""
        content, adapter, end = path.read_bytes() if path.exists() else b"", TypeAdapter(Rating), 0
        for number, line in enumerate(content.split(b"\n"), 1):
            end += len(line) + 1
            try:
                self.ratings.append(adapter.validate_json(line))
                self._ends.append(end - 1)
            except ValidationError as fault:
                # A kill or a full disk may have cut the last line short.
                is_torn = end > len(content) and fault.errors()[0]["type"] == "json_invalid"
                if line.strip() and not (is_torn and b'{"prompt": '.startswith(line[:11])):
                    raise InputError(
                        f"{path}, line {number}: this is no rating that ppotune wrote. Mend or "
                        "remove that line."
                    ) from None

    def add(self, rating: Rating) -> None:
        self._ends.append(self._write(self._ends[-1], rating.line()) - 1)
        self.ratings.append(rating)

    def pop(self) -> Rating:
        self._write(self._ends[-2], b"")
        self._ends.pop()
        return self.ratings.pop()

    def _write(self, end: int, line: bytes) -> int:
        """Replace all that follows the rating that ends at `end`, and give the file's size."""
        with self.path.open("ab") as file:
            file.truncate(end)
            size = end + file.write(b"\n" * bool(end) + line)
            file.flush()
            os.fsync(file.fileno())
        return size

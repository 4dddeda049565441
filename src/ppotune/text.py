"""Users' text, made safe to show."""

import re
import sys

_CONTROLS = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """Escape the characters that would control a terminal or reorder a line."""
    return _CONTROLS.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def encodable(text: str, encoding: str | None) -> str:
    """Like `printable`, and also escapes what the terminal's or pipe's encoding lacks."""
    encoding = encoding or "utf-8"
    return printable(text).encode(encoding, "backslashreplace").decode(encoding)


def say(*lines: str) -> None:
    """Print to stdout, escaping any character that is unsafe or cannot be encoded."""
    for line in lines:
        print(encodable(line, sys.stdout.encoding), flush=True)

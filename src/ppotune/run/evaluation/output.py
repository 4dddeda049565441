"""Saves an evaluation's responses, as JSON Lines or as a page."""

import json
import math
import os
from pathlib import Path

from ppotune.errors import InputError
from ppotune.run.logs import Record
from ppotune.run.records import as_json
from ppotune.run.report.page import render_evaluation

_PAGE_MARK = b'<meta name="generator" content="ppotune eval">'
_LINE_MARK = b'{"evaluated_by": "ppotune", '
_ROWS_ON_A_PAGE = 200


def check_output(path: Path) -> None:
    """Raise before any sampling if the result could not be saved, or would replace other work."""
    if path.suffix.lower() not in (".jsonl", ".html"):
        raise InputError(f"output is {path}. End its name with .jsonl or .html.")
    folder = next(each for each in path.absolute().parents if each.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(f"Cannot write into {folder}. Give another output.")
    if path.is_file():
        with path.open("rb") as file:
            if (start := file.read(200)).startswith(_LINE_MARK) or _PAGE_MARK in start:
                return
    if os.path.lexists(path):
        raise InputError(f"{path} exists, and ppotune eval did not write it. Give another output.")


def write_output(path: Path, result: Record, responses: list[Record], names: list[str]) -> None:
    """`names` are those of the model and of any baseline."""
    if path.suffix.lower() == ".jsonl":
        lines = (as_json({"evaluated_by": "ppotune"} | each) for each in responses)
        text = "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines)
    else:
        # The largest gains and losses come first, or without a baseline the lowest scores.
        ranked = sorted(responses, key=_rank)
        text = render_evaluation(result, ranked[:_ROWS_ON_A_PAGE], len(ranked), names)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8", newline="\n")


def _rank(response: Record) -> float:
    rank = -abs(response["difference"]) if "baseline" in response else response["reward"]
    return math.inf if math.isnan(rank) else float(rank)

"""A run's logs, which hold a JSON object a line. Imports no torch, so any command can read them."""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ppotune.errors import InputError

METRICS, EVALUATIONS, SAMPLES = LOGS = ("metrics.jsonl", "evaluations.jsonl", "samples.jsonl")

Record = dict[str, Any]


def read_log(path: Path) -> Iterator[Record]:
    """Read the records, with null as NaN. A last line that is still being written is skipped."""
    with path.open("rb") as file:
        for number, line in enumerate(file, 1):
            try:
                entries = json.loads(line).items()
            except (ValueError, AttributeError):
                if not line.endswith(b"\n") or line.isspace():
                    continue
                raise InputError(
                    f"{path}, line {number}: this is no JSON object. Mend or remove that line."
                ) from None
            yield {name: math.nan if value is None else value for name, value in entries}

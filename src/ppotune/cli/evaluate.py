"""`ppotune eval`: the flags of `train` that bear on judging a model, and a few of its own."""

import argparse
import json
import os
import sys
import textwrap
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from typing import Any

from ppotune.cli import train
from ppotune.data.sources import locate
from ppotune.rewards.ready import check_reward_name
from ppotune.run.evaluation.settings import SHARED, eval_settings, require_eval_names
from ppotune.run.report.wording import difference_key, figure_names, gain_sentences
from ppotune.run.settings import require_essentials
from ppotune.text import printable, say

_NO_SETTINGS = ("json", "baseline", "config", "output")


def _parser() -> argparse.ArgumentParser:
    topics = (
        f"{topic + ':':10}" + " ".join(f"--{name.replace('_', '-')}" for name in names)
        for topic, names in SHARED.items()
    )
    indents: Any = {"initial_indent": "  ", "subsequent_indent": " " * 12}
    lines = (textwrap.fill(each, 80, break_on_hyphens=False, **indents) for each in topics)
    parser = argparse.ArgumentParser(
        "ppotune eval",
        usage="ppotune eval --model NAME --prompts FILE --reward FILE.py:FUNCTION [FLAGS]",
        description="Judge a model or an adapter: its mean reward with a 95% interval, and pass@k.",
        epilog="\n".join(["These flags are as in `ppotune train`:", *lines]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--samples-per-prompt", "--samples_per_prompt", type=int, metavar="K", help="default: 1")
    add("--greedy", action=argparse.BooleanOptionalAction, help="take the likeliest tokens")
    add("--baseline", metavar="NAME", help="a second model, to compare with prompt by prompt")
    add("--batch-size", "--batch_size", type=int, metavar="N", help="the most to sample at once")
    add("--config", metavar="FILE.yaml", help="settings, in place of those of the model's run")
    add(
        "--output", metavar="FILE", help="save the responses, as FILE.jsonl or as a page, FILE.html"
    )
    add("--json", action="store_true", help="print one JSON object, and all else to stderr")
    return parser


def main(arguments: list[str]) -> None:
    known, flags = _parser().parse_known_args(arguments)
    own = {name: value for name, value in vars(known).items() if value is not None}
    wants_json, baseline, config, output = (own.pop(name, None) for name in _NO_SETTINGS)
    require_eval_names(train.flag_names(flags).values())
    settings = eval_settings(train.typed_values(flags, "eval") | own, config)
    require_essentials(vars(settings.run), ("model", "prompts"))
    locate(str(settings.run.prompts), "prompts")
    for reference in settings.run.reward:
        check_reward_name(reference)

    with _stdout_to_stderr():
        train.load_runner(progress=settings.run.progress)
        from ppotune.distributed.comm import Comm
        from ppotune.run.evaluation.api import run_evaluation
        from ppotune.run.records import as_json

        result = run_evaluation(settings, baseline, {}, output)
        del result["responses"]
    if Comm.of_this_launch().is_main:
        say(json.dumps(as_json(result)) if wants_json else _table(result))


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The descriptor too, since a reward may start a process that prints."""
    stdout, kept = sys.stdout, os.dup(1)
    stdout.flush()
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        stdout.flush()
        os.dup2(kept, 1)
        os.close(kept)


def _table(result: dict[str, Any]) -> str:
    def cell(record: dict[str, Any], name: str) -> str:
        low, high = record.get(f"{name}_low"), record.get(f"{name}_high")
        interval = "" if low is None else f" [{low:.4g}, {high:.4g}]"
        value = record.get(name, "")
        return f"{value:.4g}{interval}" if isinstance(value, float) else str(value)

    baseline = result.get("baseline")
    rows = [["", "model", "baseline", "difference"]] if baseline else []
    for name in figure_names(result):
        cells = [cell(baseline, name), cell(result, difference_key(name))] if baseline else []
        rows.append([printable(name), cell(result, name), *cells])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    lines.append("In brackets: the 95% interval, over distinct prompts.")
    return "\n".join([*lines, *map(printable, gain_sentences(result))])

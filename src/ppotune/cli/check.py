"""`ppotune check`: `ppotune train`'s flags, tried without a run."""

import sys

from ppotune.cli.train import check_names, load_runner, parse
from ppotune.run.settings import require_essentials

_INTRODUCTION = """\
usage: ppotune check --model NAME --prompts FILE --reward FILE.py:FUNCTION [FLAGS]

Show the first prompt, some responses with their scores, the fast paths, and the
memory and time that `ppotune train` would take with these flags. It writes
nothing, so --output-dir is optional here."""


def main(arguments: list[str]) -> None:
    settings = parse(arguments, "check", _INTRODUCTION)
    require_essentials(vars(settings), ("model", "prompts"))
    check_names(settings)
    load_runner(progress=settings.progress)
    from ppotune.run.check.findings import check

    if not check(settings):
        sys.exit(1)

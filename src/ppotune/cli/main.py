"""Reads the command line. It imports torch only once there is work to do."""

import argparse
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ppotune.cli import check, compare, demo, evaluate, merge, rate, run_script, train
from ppotune.errors import InputError, PPOWarning
from ppotune.text import printable

_COMMANDS: dict[str, tuple[Callable[[list[str]], None], str]] = {
    "check": (check.main, "try train's flags without training: prompt, rewards, memory and time"),
    "train": (train.main, "tune a model on your prompts against your reward"),
    "rate": (rate.main, "teach a model your taste, by choosing between responses on a web page"),
    "eval": (evaluate.main, "judge a model on your prompts, alone or against a baseline"),
    "merge": (merge.main, "merge an adapter into its base, as a plain transformers folder"),
    "compare": (compare.main, "lay the curves of runs over each other, on one page"),
    "demo": (demo.main, "teach distilgpt2 to write positive reviews, in minutes on a laptop"),
    "run": (run_script.main, "run a script that was written for TRL or trlX, unchanged"),
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    parser = argparse.ArgumentParser(
        prog="ppotune",
        description="Fine-tune Hugging Face language models with GRPO or PPO against any reward.",
        epilog="`ppotune COMMAND --help` lists a command's options.",
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, summary) in _COMMANDS.items():
        commands.add_parser(name, help=summary)
    command, _ = _COMMANDS[parser.parse_args(arguments[:1]).command]
    # A script's own errors keep their traceback.
    explained = (InputError,) if command is run_script.main else (InputError, OSError)
    with warnings.catch_warnings():
        warnings.showwarning = _plain_warnings(warnings.showwarning)
        try:
            command(arguments[1:])
        except explained as failure:
            _leave(f"Error: {failure}", failure, 1)
        except KeyboardInterrupt as stop:
            _leave("Stopped.", stop, 130)
        except SystemExit as stop:
            if hasattr(stop, "__notes__"):
                _leave("Stopped.", stop, stop.code)
            raise


def _plain_warnings(show_others: Callable[..., None]) -> Callable[..., None]:
    def show(message: Warning | str, category: type[Warning], *place: Any) -> None:
        if issubclass(category, PPOWarning):
            _tell(f"Warning: {message}")
        else:
            show_others(message, category, *place)

    return show


def _leave(message: str, cause: BaseException, status: str | int | None) -> None:
    _tell("\n".join([message, *getattr(cause, "__notes__", ())]))
    sys.exit(status)


def _tell(message: str) -> None:
    # A warning in the middle of an update must not fail because nobody is reading any more.
    with suppress(OSError):
        print(printable(message), file=sys.stderr)

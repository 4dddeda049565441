"""Finds users' functions, and the line of theirs that an error came from. Imports no torch."""

import inspect
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, cast

from ppotune.errors import InputError


def users_line(failure: BaseException) -> str | None:
    frames = traceback.extract_tb(failure.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


def described(failure: BaseException) -> str:
    line = users_line(failure)
    return f"{type(failure).__name__} ({failure})" + (f" at {line}" if line else "")


def names_function(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py") or text.endswith(".py")


def file_and_name(reference: str) -> tuple[str, str]:
    """The parts of FILE.py:FUNCTION, if there is such a file."""
    file, _, name = reference.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{reference!r} names no function. Write it as FILE.py:FUNCTION.")
    if not Path(file).is_file():
        raise InputError(
            f"There is no file {file} to take the function {name} from. Check the path."
        )
    return file, name


def load_function(reference: str) -> Callable[..., Any]:
    """The function that FILE.py:FUNCTION names. The file may import its neighbours."""
    file, name = file_and_name(reference)
    if (folder := str(Path(file).resolve().parent)) not in sys.path:
        sys.path.append(folder)
    try:
        namespace = runpy.run_path(file, run_name=f"ppotune_user_{Path(file).stem}")
    except Exception as failure:
        raise InputError(f"Loading {file} raised {described(failure)}.") from failure
    if not callable(function := namespace.get(name)):
        own = [key for key, value in namespace.items() if inspect.isfunction(value)]
        raise InputError(f"{file} has no function {name}. It has: {', '.join(own) or 'none'}.")
    return cast(Callable[..., Any], function)

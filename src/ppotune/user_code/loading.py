"""Loads users' functions, and finds the user's line that raised an error. Imports no torch."""

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from importlib import import_module
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any, cast

from ppotune.errors import InputError
from ppotune.text import printable

_sources: dict[Path, bytes] = {}
"""What each file held when it was loaded."""


class _FileFinder:
    """Imports a file by a module name that encodes its path, so spawned processes can do so too."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        parent, _, spelt = name.rpartition(".")
        return _spec(name, os.fsdecode(bytes.fromhex(spelt))) if parent == __name__ else None


# Such modules are submodules of this one, so importing one installs the finder first.
__path__: list[str] = []
sys.meta_path.append(_FileFinder)


def users_line(failure: BaseException) -> str | None:
    frames = traceback.extract_tb(failure.__traceback__)
    libraries = (sys.prefix, sys.base_prefix, str(Path(__file__).parents[1]), "<")
    own = [frame for frame in frames if not frame.filename.startswith(libraries)]
    return f"{own[-1].filename}, line {own[-1].lineno}" if own else None


def described(failure: BaseException) -> str:
    line = users_line(failure)
    # An error's message often quotes what the model wrote.
    return printable(f"{type(failure).__name__} ({failure})" + (f" at {line}" if line else ""))


def names_file(text: str) -> bool:
    return text.rpartition(":")[0].endswith(".py") or text.endswith(".py")


def names_function(text: str) -> bool:
    """Whether it has the form FILE.py:FUNCTION or package.module:FUNCTION."""
    module, _, name = text.rpartition(":")
    is_dotted = all(word.isidentifier() for word in (*module.split("."), name))
    return names_file(text) or (is_dotted and not Path(text).exists())


def file_and_name(reference: str) -> tuple[str, str]:
    """Split a reference into its file, which must exist, or module, and the function's name."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise InputError(
            f"{reference!r} names no function. Write it as FILE.py:FUNCTION or "
            "package.module:FUNCTION."
        )
    if not Path(place).is_file() and (names_file(reference) or not names_function(reference)):
        raise InputError(
            f"There is no file {place} to take the function {name} from. Check the path."
        )
    return place, name


def load_function(reference: str) -> Callable[..., Any]:
    """A file may import its neighbours, and a module may lie in the working directory."""
    place, name = file_and_name(reference)
    path = Path(place).resolve()
    if (folder := str(path.parent)) not in sys.path:
        sys.path.append(folder)
    try:
        module = _load_file(path) if path.is_file() else import_module(place)
        function = getattr(module, name, None)
    except (Exception, SystemExit) as failure:
        raise InputError(f"Loading {place} raised {described(failure)}.") from failure
    if not callable(function):
        own = [key for key, _ in inspect.getmembers(module, inspect.isfunction)]
        raise InputError(f"{place} has no function {name}. It has: {', '.join(own) or 'none'}.")
    return cast(Callable[..., Any], function)


def _load_file(path: Path) -> ModuleType:
    """Import a file under its own name, unless another module has it. It reruns only if edited."""
    name, source = path.stem, path.read_bytes()
    found = find_spec(name) if name.isidentifier() and name != "__main__" else None
    if not (found and found.origin and Path(found.origin).resolve() == path):
        name = f"{__name__}.{os.fsencode(path).hex()}"
    if name not in sys.modules or _sources.setdefault(path, source) != source:
        sys.modules[name] = module = module_from_spec(_spec(name, str(path)))
        try:
            # Bypass the loader, whose cached bytecode can miss an edit.
            exec(compile(source, path, "exec"), vars(module))
        except BaseException:
            del sys.modules[name]
            raise
        _sources[path] = source
    return sys.modules[name]


def _spec(name: str, file: str) -> ModuleSpec:
    return cast(ModuleSpec, spec_from_loader(name, SourceFileLoader(name, file)))

"""Programs are written against what public_surface.txt lists, so no line of it may change.

A new name, or a last argument with a default, is added with: python tests/test_public_surface.py
"""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

from ppotune import PPOConfig
from ppotune.run.settings import RunSettings

PINNED = Path(__file__).with_name("public_surface.txt")
MODULES = ["ppotune", "ppotune.core", "ppotune.compat", "ppotune.compat.trlx"]


def arguments(name, function):
    """A line for each, so that adding one changes no other line."""
    yield f"{name}()"
    for place, each in enumerate(inspect.signature(function).parameters.values()):
        where = f" at {place}" if each.kind is each.POSITIONAL_OR_KEYWORD else ""
        yield f"{name}({each.replace(annotation=each.empty)}){where}"


def methods(kind):
    for name, member in inspect.getmembers(kind):
        function = getattr(member, "fget", member)
        is_ours = str(getattr(function, "__module__", "")).startswith("ppotune")
        if is_ours and name[0] != "_" and kind is not PPOConfig:
            yield name, member


def public_objects():
    for module in map(import_module, MODULES):
        for name in module.__all__:
            yield f"{module.__name__}.{name}", getattr(module, name)


def surface():
    for name, thing in public_objects():
        is_error = inspect.isclass(thing) and issubclass(thing, Exception)
        yield from arguments(name, thing) if callable(thing) and not is_error else [name]
        for method, member in methods(thing) if inspect.isclass(thing) else ():
            full = f"{name}.{method}"
            yield from arguments(full, member) if callable(member) else [full]
    for field in dataclasses.fields(RunSettings):
        if field.init:
            default = "" if field.default is dataclasses.MISSING else f"={field.default!r}"
            yield f"ppotune train --{field.name}{default}"


def test_the_surface_is_what_is_pinned():
    assert set(surface()) == set(PINNED.read_text().splitlines())


def test_every_public_name_is_documented():
    reference = (Path(__file__).parents[1] / "docs" / "reference.md").read_text()
    for name, thing in public_objects():
        assert name.rpartition(".")[2] in reference
        assert inspect.getdoc(thing)
    assert not [f.name for f in dataclasses.fields(PPOConfig) if f"`{f.name}`" not in reference]


if __name__ == "__main__":
    PINNED.write_text("\n".join(surface()) + "\n")

"""Every public name and setting is in the docs, whose examples test_examples.py runs."""

import dataclasses
import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path

from ppotune import PPOConfig
from ppotune.run.settings import RunSettings

DOCS = Path(__file__).parents[1] / "docs"
MODULES = ["ppotune", "ppotune.core", "ppotune.rewards", "ppotune.compat", "ppotune.compat.trlx"]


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


def documented_names(*pages):
    """The words that stand in code spans of prose and tables, and not merely in examples."""
    text = "".join((DOCS / page).read_text() for page in pages)
    prose = re.sub(r"(?s)```.*?```", "", text)
    spans = " ".join(re.findall(r"`([^`]+)`", prose))
    return {word.lstrip("-").replace("-", "_") for word in re.findall(r"[\w-]+", spans)}


def test_every_public_name_is_documented():
    in_reference = documented_names("reference.md", "settings.md")
    anywhere = documented_names(*(page.name for page in DOCS.glob("*.md")))
    missing = [f.name for f in dataclasses.fields(PPOConfig) if f.name not in in_reference]
    missing += [f.name for f in dataclasses.fields(RunSettings) if f.name not in anywhere]
    for name, thing in public_objects():
        missing += [name] * (name.rpartition(".")[2] not in in_reference)
        # Not inspect.getdoc, which would take a base class's, or that of a constant's type.
        missing += [f"{name}'s docstring"] * (callable(thing) and not thing.__doc__)
        for method, _ in methods(thing) if inspect.isclass(thing) else ():
            missing += [f"{name}.{method}"] * (method not in anywhere)
    assert not missing


def test_the_page_of_settings_is_what_make_docs_writes():
    assert (DOCS / "settings.md").read_text() == runpy.run_path(DOCS / "make_settings.py")["page"]()

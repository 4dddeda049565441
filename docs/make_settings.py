"""Write settings.md from the settings' own docstrings: `make docs`."""

from dataclasses import fields
from pathlib import Path

from ppotune import PPOConfig
from ppotune.cli.help import setting_descriptions, setting_groups
from ppotune.run.settings import RunSettings

PAGE = Path(__file__).with_name("settings.md")
OPENING = """\
# Settings

Each is an argument of `ppotune.train`, a key of [a YAML file](training.md#settings-in-a-file), and
a flag of `ppotune train` and `check`, such as `--max-new-tokens`. Those in bold are also fields of
`PPOConfig`, whose default follows in brackets if it differs. `make docs` writes this from the code.

| Setting | Default | Meaning |
|---|---|---|
"""
OF_THE_CONFIG = {field.name for field in fields(PPOConfig)}


def default(kind, name):
    value = getattr(kind, name, None)
    return "unset" if value is None else f"`{value}`"


def row(name, description):
    label, shown = f"`{name}`", default(RunSettings, name)
    if name in OF_THE_CONFIG:
        label, own = f"**{label}**", default(PPOConfig, name)
        shown += f" ({own})" * (own != shown)
    meaning = " ".join(description.split()).replace("<", "&lt;")
    return f"| {label} | {'' if shown == 'unset' else shown} | {meaning} |\n"


def page():
    text, descriptions = OPENING, setting_descriptions()
    for heading, names in setting_groups().items():
        text += f"| *{heading}* | | |\n" + "".join(row(name, descriptions[name]) for name in names)
    return text


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

"""`ppotune merge`: an adapter and its base as one plain model."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal

import tyro

from ppotune.cli.train import load_runner
from ppotune.run.resume import run_that_saved
from ppotune.run.settings import DtypeName
from ppotune.run.settings_file import SETTINGS_FILE, build_settings, read_settings
from ppotune.text import say


@dataclass
class Flags:
    """Merge an adapter into its base, and save a plain transformers folder."""

    model: tyro.conf.Positional[str]
    """A run, its best/, or any PEFT adapter."""
    output_dir: str
    """Where the model and its tokenizer go."""
    overwrite: bool = False
    """Replace a model that ppotune has saved there."""
    dtype: DtypeName = "float32"
    """What to save in. auto is the base's own, and float32 rounds no change away."""
    load_in_4bit: tyro.conf.DisallowNone[bool | None] = None
    """Merge into the base as rounding to 4 bits leaves it. Unset: if the run trained on that."""
    bnb_4bit_quant_type: Literal["nf4", "fp4"] | None = None
    """Unset: what the adapter was trained on, or else nf4."""
    bnb_4bit_use_double_quant: bool | None = None
    """Unset: as the adapter was trained, or else True."""
    load_in_8bit: tyro.conf.DisallowNone[bool | None] = None
    """The same for 8 bits."""
    base: str | None = None
    """The base model, if it is not where the adapter says."""
    tokenizer: str | None = None
    """Unset: the adapter's, or else the base's."""
    revision: str | None = None
    """The adapter's branch, tag or commit on the Hub."""
    trust_remote_code: bool = False
    """Let the base run code from its repository."""


def main(arguments: list[str]) -> None:
    given = asdict(tyro.cli(Flags, args=arguments, prog="ppotune merge"))
    base = given.pop("base")
    bits = {name: given[name] for name in ("load_in_4bit", "load_in_8bit")}
    if {*bits.values()} == {None} and (run := run_that_saved(Path(given["model"]))):
        stored = read_settings(run / SETTINGS_FILE)
        bits = {name: stored.get(name) for name in bits}
    settings = build_settings(given | {name: bool(value) for name, value in bits.items()})

    load_runner()
    from ppotune.run.merging import merge

    merge(settings, base)
    say(f"The merged model is in {settings.output_dir}.")

"""`ppotune merge`: an adapter and its base as one plain model."""

import argparse
from pathlib import Path
from typing import Any, get_args

from ppotune.cli.train import load_runner
from ppotune.run.settings import DtypeName, RunSettings
from ppotune.text import say


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "ppotune merge",
        description="Merge an adapter into its base, and save a plain transformers folder.",
        allow_abbrev=False,
    )
    parser.add_argument("model", metavar="RUN", help="a run, its best/, or any PEFT adapter")

    def add(name: str, meaning: str, **options: Any) -> None:
        spellings = dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"])
        parser.add_argument(*spellings, help=meaning, **options or {"action": "store_true"})

    add("output_dir", "where the model and its tokenizer go", metavar="DIR", required=True)
    add("overwrite", "replace a model that ppotune has saved there")
    add(
        "dtype",
        "what to save in; auto is the base's own (default: float32, which rounds no change away)",
        choices=get_args(DtypeName),
        default="float32",
    )
    add("load_in_4bit", "merge into the base as rounding to 4 bits leaves it")
    add("bnb_4bit_quant_type", "default: the adapter's own, or else nf4", choices=["nf4", "fp4"])
    add(
        "bnb_4bit_use_double_quant",
        "default: as the adapter's",
        action=argparse.BooleanOptionalAction,
    )
    add("load_in_8bit", "merge into the base as rounding to 8 bits leaves it")
    add("base", "the base model, if it is not where the adapter says", metavar="NAME")
    add("tokenizer", "default: the adapter's, or else the base's", metavar="NAME")
    add("revision", "the adapter's branch, tag or commit on the Hub", metavar="REVISION")
    add("trust_remote_code", "let the base run code from its repository")
    given = vars(parser.parse_args(arguments))
    base = given.pop("base")
    settings = RunSettings(**given)

    load_runner()
    from ppotune.run.merging import merge

    merge(settings, base)
    say(f"The merged model is in {Path(given['output_dir'])}.")

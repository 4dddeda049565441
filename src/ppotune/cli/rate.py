"""`ppotune rate`: a web page on which a person chooses between responses."""

import socket

import tyro

from ppotune.cli.train import load_runner, unescaped
from ppotune.data.sources import locate
from ppotune.errors import InputError, optional_import
from ppotune.rating.settings import Flags, rating_settings


def main(arguments: list[str]) -> None:
    flags = Flags(**unescaped(vars(tyro.cli(Flags, args=arguments, prog="ppotune rate"))))
    settings = rating_settings(flags)
    if settings.run.prompts is not None:
        locate(settings.run.prompts, "prompts")
    for module in ("starlette", "uvicorn"):
        optional_import(module, "rate", "The rating page")
    try:
        listener = socket.create_server(("127.0.0.1", flags.port))
    except (OSError, OverflowError) as failure:
        raise InputError(
            f"Cannot listen on port {flags.port} ({failure}). Give another --port."
        ) from None

    with listener:
        load_runner()
        from ppotune.rating.start import serve

        serve(settings, listener)

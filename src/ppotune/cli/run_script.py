"""`ppotune run`: a script for TRL's GRPOTrainer, TRL 0.11 or trlX, unchanged."""

import argparse
import runpy
import sys
from pathlib import Path

from ppotune import compat
from ppotune.errors import InputError
from ppotune.user_code.loading import users_line


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        prog="ppotune run",
        usage="ppotune run SCRIPT [its arguments]",
        description="Run a Python script with `import trl` and `import trlx` giving ppotune.",
    )
    parser.add_argument("script", type=Path, metavar="SCRIPT")
    script = parser.parse_args(arguments[:1]).script
    if not script.is_file():
        parser.error(f"there is no file {script}")
    compat.install()
    # As `python SCRIPT` would set them.
    sys.argv = list(arguments)
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script), run_name="__main__")
    except InputError as failure:
        failure.add_note(f"The call is in {users_line(failure) or script}.")
        raise

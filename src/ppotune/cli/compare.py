"""`ppotune compare`: several runs on one page."""

from pathlib import Path

import tyro

from ppotune.text import say


def compare(runs: list[Path], /, output: Path = Path("comparison.html")) -> None:
    """Lay the curves of runs over each other, and say how the runs differ.

    Args:
        runs: The output_dir of each run.
        output: The page to write. Only an earlier comparison is replaced.
    """
    # Importing matplotlib would hold up every command's --help.
    from ppotune.run.report.comparison import write_comparison

    caveats = write_comparison(runs, output)
    say(*(f"Note: {caveat}" for caveat in caveats), f"The comparison is {output}.")


def main(arguments: list[str]) -> None:
    tyro.cli(compare, args=arguments, prog="ppotune compare")

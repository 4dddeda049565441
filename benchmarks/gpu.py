"""What ppotune does on this GPU, in under eight minutes and with no network.

It prints as it goes, and writes the same to one file. Run nothing else meanwhile. Each part is a
process of its own, so one that fails or runs long is reported, and the rest go on.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from threading import Timer
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[1]
OFFLINE = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "WANDB_MODE": "offline"}
# A part with less time than this would spend it all on starting.
FEWEST_SECONDS = 20


class Part(NamedTuple):
    title: str
    arguments: list
    """For Python."""
    share: int = 0
    """Of the time that is left when its turn comes. With none, it may use all of that."""


def plan(card_gb, rehearse):
    """The parts, with the most important first."""
    from gpu_workloads import LONG_ROWS, WORKLOADS

    def part(title, *arguments, share):
        flags = ["--rehearse"] if rehearse else []
        return Part(title, [ROOT / "benchmarks/gpu_parts.py", *arguments, *flags], share)

    def speed(names, ours, theirs):
        return [
            part(f"Speed of {library} on `{name}`", library.lower(), name, share=share)
            for library, share in (("ppotune", ours), ("TRL", theirs))
            for name in names
        ]

    # The largest that trains all weights, and the largest with LoRA, come before the others.
    fitting = [name for name, work in WORKLOADS.items() if work.needs_gb <= card_gb]
    first = list({WORKLOADS[name].lora: name for name in fitting}.values())
    first.sort(key=lambda name: WORKLOADS[name].lora)
    capped = [name for name, work in LONG_ROWS.items() if work.needs_gb <= card_gb]
    tests = ["-m", "pytest", ROOT / "tests/gpu", "-q", "--tb=line", "-m", "not slow"]
    tests += ["-k", "equals_gathering"] if rehearse else ["-n", "auto", "--maxprocesses", "4"]
    if rehearse:
        fitting, first, capped = ["small"], ["small"], list(LONG_ROWS)
    return [
        *speed(first, 11, 5),
        part("Accuracy against fp32", "accuracy", "small", share=3),
        *(part(f"Long rows: `{name}`", "memory", name, share=3) for name in capped),
        Part("The GPU tests", tests, 6),
        *(each for name in fitting if name not in first for each in speed([name], 0, 0)),
    ]


def run_all(parts, seconds, say):
    """Gives the titles of the parts that failed or were stopped."""
    deadline, unfinished = time.monotonic() + seconds, []
    for place, part in enumerate(parts):
        say(f"\n## {part.title}\n")
        left = deadline - time.monotonic()
        if part.share:
            left *= part.share / sum(each.share for each in parts[place:])
        elif left < FEWEST_SECONDS:
            say("No time was left for it.")
            continue
        if problem := run(part, left, say):
            say(problem)
            unfinished.append(part.title)
    return unfinished


def run(part, seconds, say):
    """Passes on what the part prints, and gives what went wrong, if anything did."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(
            [sys.executable, "-u", *part.arguments],
            stdout=subprocess.PIPE,
            stderr=errors,
            text=True,
            env=os.environ | OFFLINE,
            cwd=ROOT,
            start_new_session=True,
        )

        def stop():
            # The whole group, since the compiler and pytest have workers.
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = Timer(seconds, stop)
        timer.start()
        try:
            for line in process.stdout:
                say(f"    {line.rstrip()}")
            status = process.wait()
        finally:
            timer.cancel()
            stop()
        errors.seek(0)
        last_words = "".join(f"    {line}" for line in errors.readlines()[-12:])
    if status and time.monotonic() - started >= seconds:
        return f"\nIt was stopped after {seconds:.0f} s. `--minutes` gives every part more time."
    return f"\nIt failed with status {status}.\n\n{last_words}" if status else None


def main():
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=7.8, help="for all parts together")
    parser.add_argument("--output", type=Path, default=Path("benchmark-gpu.md"))
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes")
    arguments = parser.parse_args()
    if arguments.rehearse:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    import torch

    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        card_gb = round(card.total_memory / 2**30)
        title = f"{card.name}, {card_gb} GB, compute capability {card.major}.{card.minor}"
    elif arguments.rehearse:
        card_gb, title = 0, "A rehearsal on the CPU, whose figures mean nothing"
    else:
        parser.exit(1, "torch finds no NVIDIA GPU. To try the benchmark itself, add --rehearse.\n")
    with arguments.output.open("w", buffering=1, encoding="utf-8") as file:

        def say(text):
            print(text, flush=True)
            print(text, file=file)

        libraries = "ppotune", "torch", "triton", "transformers", "trl"
        say(f"# {title}\n\n" + ", ".join(f"{name} {version(name)}" for name in libraries))
        parts = plan(card_gb, arguments.rehearse)
        unfinished = run_all(parts, 60 * arguments.minutes - (time.monotonic() - started), say)
        say(f"\nIt took {time.monotonic() - started:.0f} s.")
        if unfinished:
            say(f"These did not finish: {'; '.join(unfinished)}.")
    print(f"The figures are in {arguments.output}.")
    sys.exit(bool(unfinished))


if __name__ == "__main__":
    main()

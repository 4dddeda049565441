"""Run each workload on ppotune and on TRL 0.11.4 in turn, and print a table of the ratios.

    make benchmark

A workload takes one to five minutes on two cores. Run nothing else meanwhile.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

WORKLOAD = Path(__file__).with_name("workload.py")
NAMES = ["full", "top2", "lora", "sample", "memory"]
COLUMNS = ["Workload", "TRL, s", "ppotune, s", "Times as fast", "TRL, GB", "ppotune, GB", "Share"]


def measure(python, library, workload, options):
    done = subprocess.run(
        [python, WORKLOAD, library, workload, *options], capture_output=True, text=True
    )
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\n{library} failed on {workload}")
    result = done.stdout.splitlines()[-1]
    print(result, file=sys.stderr)
    return json.loads(result)


def row(workload, ours, peer):
    """Speed is compared in tokens a second, since sampled replies differ in length."""
    return [
        f"`{workload}`",
        *(f"{each['sample_s'] + each['step_s']:.1f}" for each in (peer, ours)),
        f"{ours['tokens_per_s'] / peer['tokens_per_s']:.2f}",
        *(f"{each['peak_gb']:.2f}" for each in (peer, ours)),
        f"{ours['peak_gb'] / peer['peak_gb']:.2f}",
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ours", required=True, help="a Python that has ppotune")
    parser.add_argument("--peer", required=True, help="a Python that has peer-requirements.txt")
    parser.add_argument("--iterations", default="2")
    parser.add_argument("--seed", default="0")
    parser.add_argument("workloads", nargs="*", default=NAMES)
    args = parser.parse_args()

    options = ["--iterations", args.iterations, "--seed", args.seed]
    table = [COLUMNS, ["---"] * len(COLUMNS)]
    for name in args.workloads:
        ours = measure(args.ours, "ppotune", name, options)
        table.append(row(name, ours, measure(args.peer, "trl", name, options)))
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))


if __name__ == "__main__":
    main()

"""Measure speed and memory, and print a table. Run nothing else meanwhile.

python benchmarks/compare.py grpo                 # beside the installed TRL's GRPOTrainer
python benchmarks/compare.py peer --peer PYTHON   # beside TRL 0.11.4; `make benchmark` does both
python benchmarks/compare.py images               # a GRPOTrainer script for a vision model
python benchmarks/compare.py paths                # what each fast path contributes
python benchmarks/compare.py scale                # ten times the batch, and the length
"""

import argparse
import gc
import json
import random
import subprocess
import sys
import timeit
from pathlib import Path
from subprocess import PIPE, STDOUT

import torch
import workload
from workload import WORKLOADS

import ppotune

# For each workload, the paths that it shows best. Turning one off takes those built on it along.
ABLATIONS = {
    "top2": [
        ["packing"],
        ["packing", "batching"],
        ["chunked_head", "response_head"],
        ["frozen_trunk"],
        ["lean_last_block"],
        ["fused_activations"],
        ["sample_reuse"],
    ],
    "full": [["chunked_head"], ["in_place_gradients"], ["fused_optimizer"]],
    "sample": [["decode_loop"], ["cpu_products"]],
    "singly": [["kept_prefix"]],
}


class Worker:
    """A process of workload.py, which makes one iteration each time that it is told to."""

    def __init__(self, python, library, name, *options):
        command = [python, workload.__file__, library, name, "--in-turns", *map(str, options)]
        pipes = {"stdin": PIPE, "stdout": PIPE, "stderr": STDOUT}
        self._process, self.result = subprocess.Popen(command, text=True, **pipes), None
        self._wait()

    def iterate(self):
        print(file=self._process.stdin, flush=True)
        self._wait()

    def _wait(self):
        output = ""
        for line in self._process.stdout:
            if line.endswith("ready\n"):
                return
            output += line
        if self._process.wait():
            raise SystemExit(f"{output[-2000:]}\n{self._process.args} failed")
        line = next(line for line in output.splitlines() if line.startswith('{"library"'))
        print(line, file=sys.stderr)
        result = json.loads(line)
        self.result = result | {"seconds": result["sample_s"] + result["step_s"]}


def measure(pythons, name, arguments, *options):
    """The libraries take turns, so that a slow spell of the machine falls on all alike."""
    options = "--iterations", arguments.iterations, "--seed", arguments.seed, *options
    workers = [Worker(python, library, name, *options) for library, python in pythons.items()]
    for _ in range(arguments.iterations):
        for worker in workers:
            worker.iterate()
    return [worker.result for worker in workers]


def machine_gflops():
    """The rate of a large matmul on the CPU."""
    matrix, out = torch.randn(2048, 2048), torch.empty(2048, 2048)
    seconds = min(timeit.repeat(lambda: torch.mm(matrix, matrix, out=out), number=1, repeat=10))
    return 2 * 2048**3 / seconds / 1e9


def peer(arguments):
    """Speed is compared in tokens a second, since sampled responses differ in length."""
    rate = machine_gflops()
    print(f"A large matmul runs at {rate:.0f} GFLOP/s.\n")
    times = ["TRL, s", "ppotune, s", "Times as fast", "Matmul utilisation"]
    yield ["Workload", *times, "TRL, GB", "ppotune, GB", "Share of TRL's memory"]
    for name in arguments.workloads:
        ours, theirs = measure({"ppotune": sys.executable, "trl": arguments.peer}, name, arguments)
        needed = None if torch.cuda.is_available() else WORKLOADS[name].needed_gflop
        yield [
            f"`{name}`",
            *(f"{each['seconds']:.1f}" for each in (theirs, ours)),
            f"{ours['tokens_per_s'] / theirs['tokens_per_s']:.2f}",
            f"{needed / rate / ours['seconds']:.0%}" if needed else "",
            *(f"{each['peak_gb']:.2f}" for each in (theirs, ours)),
            f"{ours['peak_gb'] / theirs['peak_gb']:.2f}",
        ]


def on_trl_and_ppotune(script, unit, modes, seed):
    """One script, on TRL and then under `ppotune run`."""

    def result(*command):
        done = subprocess.run([sys.executable, *map(str, command)], capture_output=True, text=True)
        if done.returncode:
            raise SystemExit(f"{done.stderr[-2000:]}\n{command} failed")
        print(line := done.stdout.splitlines()[-1], file=sys.stderr)
        return json.loads(line)

    speeds = [f"TRL, {unit} a second", f"ppotune, {unit} a second", "Times as fast"]
    yield ["What trains", *speeds, "TRL, GB", "ppotune, GB", "Share of TRL's memory"]
    for mode in modes:
        command = Path(__file__).with_name(script), mode, seed
        theirs, ours = result(*command), result("-m", "ppotune", "run", *command)
        cells = [{"lora": "LoRA", "full": "All weights"}[mode]]
        for key in (f"{unit}_per_s", "peak_gb"):
            cells += [str(theirs[key]), str(ours[key]), f"{ours[key] / theirs[key]:.2f}"]
        yield cells


def grpo(arguments):
    return on_trl_and_ppotune("grpo_script.py", "tokens", ["lora", "full"], arguments.seed)


def images(arguments):
    return on_trl_and_ppotune("vision_script.py", "responses", ["lora"], arguments.seed)


def paths(arguments):
    """The same batch on a trainer with all paths and on one without some, in turn."""

    def warmed(work, off):
        trainer = workload.build_trainer(ppotune, work, disabled_fast_paths=off)
        small = workload.replace(work, batch_size=4, prompt_tokens=(2, 4), common_prefix=0)
        workload.iterate(trainer, small, random.Random(-1))
        return trainer

    def seconds_a_token(trainer, work, seed):
        torch.manual_seed(seed)
        sampling, learning, tokens = workload.iterate(trainer, work, random.Random(seed))
        return (sampling + learning) / tokens

    yield ["Turned off", "Workload", "Times as slow"]
    for name, choices in ABLATIONS.items():
        work = WORKLOADS[name]
        whole = warmed(work, [])
        for number, off in enumerate(choices):
            pair = warmed(work, off), whole
            seeds = [arguments.seed + number * 100 + i for i in range(arguments.iterations)]
            times = [[seconds_a_token(trainer, work, seed) for trainer in pair] for seed in seeds]
            slow, fast = map(sum, zip(*times, strict=True))
            yield [", ".join(f"`{path}`" for path in off), f"`{name}`", f"{slow / fast:.2f}"]
            del pair
            gc.collect()


def scale(arguments):
    yield ["`full`, with", "Response tokens", "Seconds", "Tokens a second", "Peak, GB"]
    sizes = {"its own size": (1, 1), "10 times the batch": (10, 1), "10 times the length": (1, 10)}
    for label, (batch, length) in sizes.items():
        options = "--batch-times", batch, "--length-times", length
        (found,) = measure({"ppotune": sys.executable}, "full", arguments, *options)
        cells = (f"{found[name]:.0f}" for name in ("tokens", "seconds", "tokens_per_s"))
        yield [label, *cells, f"{found['peak_gb']:.2f}"]


def main():
    tables = {"grpo": grpo, "images": images, "peer": peer, "paths": paths, "scale": scale}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("table", choices=tables)
    parser.add_argument("--peer", help="a Python that has peer-requirements.txt")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS)[:5])
    arguments = parser.parse_args()
    if arguments.table == "peer" and not arguments.peer:
        parser.error("the table peer needs --peer")

    for number, cells in enumerate(tables[arguments.table](arguments)):
        print(f"| {' | '.join(cells)} |", flush=True)
        if number == 0:
            print("|" + "---|" * len(cells))


if __name__ == "__main__":
    main()

"""Measure the memory of DDP and of FSDP2 on two CPU processes, and print a table.

    python benchmarks/sharding.py

Each row is a launch of its own, from a template in examples/accelerate_configs, in fp32.
"""

import argparse
import json
import os
import resource
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
QUERIES = [list(range(100 * row, 100 * row + 8)) for row in range(1, 5)]


def build(name):
    import torch

    from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

    torch.manual_seed(0)
    model = AutoModelForCausalLMWithValueHead.from_pretrained(name)
    trainer = PPOTrainer(PPOConfig(batch_size=len(QUERIES), ppo_epochs=1), model)
    assert trainer.accelerator.num_processes == 2
    return trainer


def sample(trainer, tokens):
    options = {"do_sample": True, "min_new_tokens": tokens, "max_new_tokens": tokens}
    return trainer.generate(QUERIES, return_prompt=False, **options)


def memory(arguments):
    """The peak of the resident set so far, in GB, mapped files included."""
    peaks = []

    def note():
        peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20)

    trainer = build(arguments.model)
    note()
    for _ in range(2):
        trainer.step(QUERIES, sample(trainer, 4), [0.0, 1.0, 2.0, 3.0])
    note()
    trainer.save_checkpoint(Path(arguments.folder, "checkpoint"))
    trainer.save_pretrained(Path(arguments.folder, "model"))
    note()
    return peaks


def launch(template):
    """What each rank has measured."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "ACCELERATE_USE_CPU": "true",
    }
    command = [sys.executable, "-m", "accelerate.commands.launch", "--mixed_precision", "no"]
    command += ["--config_file", ROOT / "examples" / "accelerate_configs" / f"{template}.yaml"]
    command += ["--num_processes", 2, "--main_process_ip", "127.0.0.1", "--main_process_port", port]
    with tempfile.TemporaryDirectory() as folder:
        command += [__file__, *sys.argv[1:], "--folder", folder]
        done = subprocess.run(
            list(map(str, command)), env=environment, capture_output=True, text=True, timeout=1200
        )
        if done.returncode:
            sys.exit(done.stdout + done.stderr)
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(2)]


def print_table():
    print("| Mode | Rank | Built | Two iterations | Checkpoint and save |\n|---|---|---|---|---|")
    for mode, template in (("DDP", "multi_gpu"), ("FSDP2", "fsdp2")):
        for rank, peaks in enumerate(launch(template)):
            print(
                f"| {mode} | {rank} | {' | '.join(f'{peak:.2f}' for peak in peaks)} |", flush=True
            )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--folder", help=argparse.SUPPRESS)
arguments = parser.parse_args()

if arguments.folder is None:
    print_table()
else:
    result = memory(arguments)
    Path(arguments.folder, f"{os.environ['RANK']}.json").write_text(json.dumps(result))

"""Starts real launches of two processes, on loopback and with a time limit."""

import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

SUPPORT = Path(__file__).parent
TEMPLATES = SUPPORT.parents[1] / "examples" / "accelerate_configs"
OFFLOAD = ["--offload_optimizer_device", "cpu"]
MODES = {
    "ddp": ("multi_gpu", "no", []),
    "zero1": ("deepspeed_zero1", "no", []),
    "zero2": ("deepspeed_zero2", "no", []),
    "zero3": ("deepspeed_zero3", "no", []),
    "zero2-offload": ("deepspeed_zero2", "no", OFFLOAD),
    "zero3-offload": ("deepspeed_zero3", "no", [*OFFLOAD, "--offload_param_device", "cpu"]),
    "ddp-bf16": ("multi_gpu", "bf16", []),
    "ddp-fp16": ("multi_gpu", "fp16", []),
    "zero3-bf16": ("deepspeed_zero3", "bf16", []),
    "zero2-fp16": ("deepspeed_zero2", "fp16", []),
}


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(mode, *arguments, port=None, flags=(), joins_cpus=True):
    template, precision, extra = MODES[mode]
    environment = os.environ | {
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(SUPPORT), os.environ.get("PYTHONPATH")])),
    }
    if template == "multi_gpu" and joins_cpus:
        environment["ACCELERATE_USE_CPU"] = "true"
    command = [sys.executable, "-m", "accelerate.commands.launch", *extra, *flags]
    command += ["--config_file", TEMPLATES / f"{template}.yaml", "--mixed_precision", precision]
    command += ["--num_processes", 2, "--main_process_ip", "127.0.0.1"]
    command += ["--main_process_port", port or free_port(), *arguments]
    return subprocess.Popen(
        list(map(str, command)),
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def finish(launcher, seconds=600):
    """Its exit status and its output. One that hangs fails the test."""
    try:
        output, _ = launcher.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        launcher.send_signal(signal.SIGTERM)
        output, _ = launcher.communicate(timeout=60)
        raise AssertionError(f"The launch hung:\n{output[-6000:]}") from None
    return launcher.returncode, output

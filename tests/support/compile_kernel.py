"""Compiles the decode kernel for cards that need not be there, and prints what each launch takes.

    python tests/support/compile_kernel.py '[[[7, 5], "float16", 12, 2, 128, 0, 0.0, false]]'

A case is a capability, a dtype, the query and key heads, their size, a window, a soft cap and
whether there are sinks.
Triton's interpreter must be off, so the tests run this in a process of its own.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from ppotune.devices import Hardware
from ppotune.sampling import kernel


def launch_of(capability, dtype, heads, key_heads, size, window, softcap, has_sinks):
    """The arguments that the sampler would launch the kernel with."""
    new = torch.zeros(8, heads + 2 * key_heads, size, dtype=getattr(torch, dtype))
    rows, block_table = torch.zeros(8, dtype=torch.long), torch.zeros(9, 4096, dtype=torch.int32)
    with (
        patch.object(kernel, "_kernel", MagicMock()) as spy,
        patch.object(Hardware, "of", lambda _: Hardware("cuda", tuple(capability))),
        patch("torch.cuda.device", nullcontext),
    ):
        tensors = new.split([heads, key_heads, key_heads], 1)
        rules = 0.1, window, softcap, torch.zeros(heads) if has_sinks else None
        kernel.decode_attention(*tensors, rows[:1], block_table, rows, rows, *rules)
    return spy[0].call_args


def usage(capability, *case, **changes):
    architecture = 10 * capability[0] + capability[1]
    driver = SimpleNamespace(
        get_current_device=lambda: architecture,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", architecture, 32),
    )
    triton.runtime.driver.set_active(driver)
    arguments, options = launch_of(capability, *case)
    compiled = kernel._kernel.warmup(*arguments, grid=(1,), **options | changes)
    with tempfile.NamedTemporaryFile(suffix=".cubin", buffering=0) as file:
        file.write(compiled.asm["cubin"])
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name]
        report = subprocess.check_output(command, text=True)
    return {
        "shared": compiled.metadata.shared,
        "spilled": int(re.findall(r"STACK:(\d+)", report)[0]),
    }


if __name__ == "__main__":
    for case in json.loads(sys.argv[1]):
        print(json.dumps(usage(*case[:8], **dict(*case[8:]))), flush=True)

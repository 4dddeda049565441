"""The Triton kernel. Without a GPU, Triton's interpreter runs it."""

import json
import os
import runpy
import subprocess
import sys
from pathlib import Path

import cuda_emulation
import numpy as np
import pytest
import tiny
import torch
from cuda_emulation import A100, T4

from ppotune.forward.attention import AttentionLayer, Options
from ppotune.sampling import kernel
from ppotune.sampling.kv_cache import GatheringDecode, KernelDecode, KVCache

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
WINDOWED = torch.float32, (3, 3), 80, 150, Options(0.2, 70, 2.0)
CASES = [
    (torch.float32, (4, 2), 8, 150, Options(0.3, None, None)),
    WINDOWED,
    # These are long enough to be split among programs.
    (torch.float16, (12, 2), 128, 2100, Options(0.1, None, None)),
    (torch.float32, (20, 1), 64, 3100, Options(0.2, 500, None)),
    (torch.float32, (6, 2), 16, 2100, Options(0.2, 300, None, torch.linspace(-4, 9, 6).to(DEVICE))),
]


def check_against_gathering(dtype, heads, size, longest, options):
    module = torch.nn.Module()
    cache = KVCache([AttentionLayer(module, heads[1], size, size, dtype, options)], DEVICE)
    cache.resize(4 * longest + 1, np.zeros(0, int))
    block_table = (1 + torch.randperm(4 * longest, device=DEVICE)).view(4, -1).int()
    batch_slots = torch.tensor([2, 0, 3, 1], device=DEVICE)
    positions = torch.tensor([0, 1, longest // 9, longest - 1], device=DEVICE)
    new = torch.randn(4, heads[0] + 2 * heads[1], size, device=DEVICE, dtype=dtype)
    tensors, outputs, pools = new.split([heads[0], heads[1], heads[1]], 1), [], []
    with cache.attached():
        kv_slots = module.ppotune_cache.kv_slots
        before = kv_slots.normal_().clone()
        for kind in (KernelDecode, GatheringDecode):
            kv_slots.copy_(before)
            attention = kind.of(block_table, batch_slots, positions)
            outputs.append(attention(module, *tensors, options).float())
            pools.append(kv_slots.clone())
    assert tiny.relative_error(*outputs) < 20 * torch.finfo(dtype).eps
    assert torch.equal(*pools)


@pytest.mark.parametrize("capability", [T4, A100])
@pytest.mark.parametrize("case", CASES)
def test_the_kernel_equals_gathering(case, capability, card):
    card(capability, real_kernel=True)
    check_against_gathering(*case)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="The interpreter has no bf16.")
def test_the_kernel_in_bf16(card):
    card(A100)
    check_against_gathering(torch.bfloat16, *CASES[2][1:])


@pytest.mark.parametrize("case", CASES)
def test_so_does_the_stand_in_that_other_tests_use(case, stand_in):
    stand_in(A100)
    check_against_gathering(*case)


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("position - WINDOW + 1", "position - WINDOW"),
        ("new_kv_slot + SIZE, new_value", "new_kv_slot, 0"),
    ],
)
def test_a_planted_fault_in_the_kernel_is_found(right, wrong, stand_in, tmp_path, monkeypatch):
    stand_in(A100, real_kernel=True)
    file = tmp_path / "faulty_kernel.py"
    file.write_text(Path(kernel.__file__).read_text().replace(right, wrong))
    monkeypatch.setattr(kernel, "_kernel", runpy.run_path(str(file))["_kernel"])
    with pytest.raises(AssertionError):
        check_against_gathering(*WINDOWED)


# The bytes of shared memory that a block of threads may have, by compute capability.
SHARED_MEMORY = {
    (7, 5): 65536,
    (8, 0): 166912,
    (8, 6): 101376,
    (8, 9): 101376,
    (9, 0): 232448,
    (10, 0): 232448,
    (12, 0): 101376,
}
MOST_SPILLED_BYTES = 512
# SmolLM2, Qwen2.5, Gemma 2 and gpt-oss.
HEADS = [(9, 3, 64, 0, 0.0, False), (12, 2, 128, 0, 0.0, False), (8, 4, 256, 4096, 50.0, False)]
HEADS += [(64, 8, 64, 128, 0.0, True)]


@pytest.mark.slow
def test_the_kernel_compiles_for_each_card_and_fits_it(tmp_path):
    cases = [
        (capability, dtype, *heads)
        for capability in SHARED_MEMORY
        for dtype, heads in [
            *(("float16" if capability < A100 else "bfloat16", each) for each in HEADS),
            ("float32", HEADS[1]),
        ]
    ]
    planted = [
        (T4, "float16", *HEADS[1], {"BLOCK": 64, "num_warps": 4}),
        ((8, 6), "float16", *HEADS[1], {"BLOCK": 512}),
    ]
    script = Path(cuda_emulation.__file__).with_name("compile_kernel.py")
    output = subprocess.check_output(
        [sys.executable, script, json.dumps(cases + planted)],
        env=os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)},
        text=True,
    )
    too_large = [
        (case, usage)
        for case, usage in zip(cases + planted, map(json.loads, output.splitlines()), strict=True)
        if usage["shared"] > SHARED_MEMORY[case[0]] or usage["spilled"] > MOST_SPILLED_BYTES
    ]
    assert [case for case, _ in too_large] == planted, too_large

"""The README's sums, as the tutorial has them, on the real model, through the GPU route in fp16."""

import os
from contextlib import nullcontext
from pathlib import Path

import pytest
import runs
import tiny
import torch
from cuda_emulation import A100, T4, TensorCores
from markdown_blocks import run_python_blocks, save_named_blocks
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ppotune.cli.main import main
from ppotune.training.engine import Engine

TUTORIAL = Path(__file__).parents[2] / "docs" / "tutorial.md"
# Whole, it takes over an hour in Triton's interpreter.
IS_INTERPRETED = "PPOTUNE_WHOLE_EXAMPLE" in os.environ
IS_WHOLE = IS_INTERPRETED or torch.cuda.is_available()
SHORTER = ["--iterations=1", "--eval-size=0"]


@pytest.mark.slow
@pytest.mark.usefixtures("in_tmp_path", "without_charts")
def test_its_first_gradient_in_fp16_is_that_of_fp32(card, monkeypatch):
    # A T4 takes fp16 by itself. Its kernel has small blocks, which the interpreter is slow at.
    capability, dtype = (A100, "float16") if IS_INTERPRETED else (T4, "auto")
    card(capability, real_kernel=IS_INTERPRETED)
    save_named_blocks(TUTORIAL.read_text())
    run_python_blocks(TUTORIAL.read_text())
    gradients, steps, step = [], [], Engine.step

    def note_gradient(optimizer, *_):
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        gradients.append(torch.cat([p.grad.flatten().cpu() for p in weights if p.grad is not None]))

    def step_on_first_batch(engine, *batch, **options):
        """The run in fp32 takes the responses that fp16 drew."""
        steps.append((engine, batch))
        return step(engine, *(batch if engine is steps[0][0] else steps[0][1]), **options)

    monkeypatch.setattr(Engine, "step", step_on_first_batch)
    command = ["train", "--config", "sums.yaml", *([] if IS_WHOLE else SHORTER)]
    with register_optimizer_step_pre_hook(note_gradient):
        with nullcontext() if torch.cuda.is_available() else TensorCores():
            main([*command, "--output-dir=fp16", f"--dtype={dtype}"])
        engine, half = steps[0][0], gradients[0]
        gradients.clear()
        plain = ["--no-fast-paths", "--dtype=float32", "--iterations=1", "--eval-size=0"]
        main([*command, "--output-dir=fp32", *plain, "--max-new-tokens=1"])

    error = tiny.relative_error(half, gradients[0])
    print(f"The first gradient is {error:.2%} from fp32's.")
    assert error < 0.03
    assert engine.models.policy.autocast == torch.float16
    assert engine.accelerator.scaler.get_scale() > 1
    assert {"half_weights", "decode_kernel", "cuda_graphs"} <= set(engine.fast_paths)
    assert max(record["objective/sampler_gap"] for record in runs.log("fp16")) < 0.01
    if IS_WHOLE:
        before, *_, after = (each["reward/correct"] for each in runs.log("fp16", "evaluations"))
        print(f"The share of right sums went from {before:.2f} to {after:.2f}.")
        assert after > before

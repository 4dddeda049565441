"""What each process of a launch runs: many checks, since starting takes longer than they do.

    main.py FOLDER MODE/CHECK...

An update case runs the same function as the test does alone, on its share of the rows. Each check
that passes leaves its result in FOLDER/MODE/CHECK/result_PROCESS.json. A launch starts in its first
mode. For each later one, accelerate starts afresh from that mode's template.
"""

import faulthandler
import gc
import json
import os
import sys
import time
import warnings
from pathlib import Path

import launching
from accelerate.state import AcceleratorState

from launched import run_checks, sampling_checks, sharding_checks, update_checks
from launched.trainers import COUNT, RANK
from ppotune import (
    PPOConfig,
)
from ppotune.errors import PPOWarning
from ppotune.launch import start_runtime
from ppotune.run.report import page
from ppotune.user_code import retries

CHECKS = vars(run_checks) | vars(sampling_checks) | vars(sharding_checks) | vars(update_checks)
# Fetching is slow over gloo, so the other checks do it once an update.
FETCHING_EVERY_WEIGHT = {"all weights", "lora", "t5", "value model", "subclass without a row"}
FETCHING_EVERY_WEIGHT |= {"no usable row on one", "sampling_in_lockstep"}
EXPECTED_WARNINGS = {
    "no usable row on one": ["Rows [0, 1] are left out"],
    "subclass without a row": ["Rows [0, 1] are left out"],
    "skipped update": ["Skipped an update: its mean probability ratio"],
    "from_one_process": ["The checkpoint's 1 processes are now 2"],
    "half_precision_base": ["Rows [0, 1] are left out"],
    "main_alone": ["The table of texts lacks"],
    "extending": ["The optimizer's state was too large"],
    "overflow": ["Skipped an update: its gradient"],
}


def enter(mode, is_first):
    """Gives DeepSpeed's settings for sharding."""
    if not is_first:
        os.environ.update(launching.variables(mode))
        AcceleratorState._reset_state(reset_partial_state=True)
    accelerator = start_runtime(PPOConfig()).accelerator
    assert accelerator.mixed_precision == launching.MODES[mode][1]
    if not mode.startswith("zero"):
        return {}
    settings = accelerator.state.deepspeed_plugin.deepspeed_config["zero_optimization"]
    assert mode.startswith(f"zero{settings['stage']}")
    assert (settings["offload_optimizer"]["device"] == "cpu") == mode.endswith("offload")
    return settings


def main(root, checks):
    if "ACCELERATE_USE_DEEPSPEED" in os.environ:
        import deepspeed

        # Compiling it takes minutes, and gloo does its work.
        deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        # It wants a CPU with fp16 instructions, though torch does without.
        deepspeed.get_accelerator().is_fp16_supported = lambda: True
    page.CHARTS, retries._SECONDS_BEFORE_RETRIES, entered = {}, (0,), None
    for check in checks:
        (mode, name), folder, started = check.split("/"), root / check, time.perf_counter()
        if mode != entered:
            sharding, entered = enter(mode, is_first=entered is None), mode
        folder.mkdir(parents=True, exist_ok=True)
        # DeepSpeed collects garbage many times for each engine, and would go through every object.
        gc.freeze()
        # ZeRO stage 3 keeps weights below this size on every process between updates.
        kept = 40 if name in FETCHING_EVERY_WEIGHT else 10**5
        sharding["stage3_param_persistence_threshold"] = kept
        print("Checking", check, flush=True)
        # A hang then ends with the place where each process stood.
        faulthandler.dump_traceback_later(int(os.environ.get("CHECK_SECONDS", 180)), exit=True)
        with warnings.catch_warnings(record=True, action="always", category=PPOWarning) as caught:
            is_case = name in update_checks.CASES
            result = update_checks.update(name, folder) if is_case else CHECKS[name](folder)
        ours = [str(each.message) for each in caught if each.category is PPOWarning]
        expected = ("KL is negative", *EXPECTED_WARNINGS.get(name, ()))
        # DeepSpeed skips an update whose loss scale was too high, where the others repeat it.
        expected += ("Skipped an update: its gradient",) * (mode == "zero2-fp16")
        assert not [message for message in ours if not message.startswith(expected)], ours
        (folder / f"result_{RANK}.json").write_text(json.dumps([COUNT, result]))
        print(f"Passed {check} in {time.perf_counter() - started:.1f} s", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2:])

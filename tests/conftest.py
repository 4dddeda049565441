import os

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ["WANDB_MODE"] = "offline"
os.environ["WANDB_ERROR_REPORTING"] = "false"

import pytest
import torch
from accelerate.state import AcceleratorState

from ppotune import set_seed

# Tiny models gain nothing from threads, and the tests run in parallel.
torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def fresh_state():
    set_seed(0)
    yield
    AcceleratorState._reset_state(reset_partial_state=True)

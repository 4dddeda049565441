"""Trains with the DeepSpeed config that is given to `GRPOConfig`, as JSON."""

import json
import os
import sys
from unittest.mock import patch

import deepspeed
from accelerate import PartialState

from ppotune import GRPOConfig, GRPOTrainer

# Compiling it takes minutes, and gloo does its work.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
# Beside the field, transformers ignores ddp_backend, and on CPUs it would not join the processes.
with patch.dict(os.environ, ACCELERATE_USE_DEEPSPEED="true"):
    PartialState(backend="gloo")

model, output_dir, config = sys.argv[1:]
args = GRPOConfig(
    output_dir,
    deepspeed=json.loads(config),
    accelerator_config={"use_configured_state": True},
    bf16=False,
    per_device_train_batch_size=2,
    gradient_accumulation_steps=2,
    num_generations=4,
    max_completion_length=4,
    max_steps=2,
    learning_rate=0.01,
)
rows = [{"prompt": f"w{n}"} for n in range(4, 12)]
trainer = GRPOTrainer(model, lambda completion_ids: list(map(max, completion_ids)), args, rows)
assert trainer.is_deepspeed_enabled
trainer.train()
trainer.save_model()

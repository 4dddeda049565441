"""examples/count_dots.py as a GRPOTrainer script, which prints its speed.

python vision_script.py lora [SEED]          # TRL
ppotune run vision_script.py lora [SEED]     # the same file on ppotune
"""

import json
import random
import resource
import runpy
import sys
import tempfile
import time
from pathlib import Path

from datasets import Dataset
from peft import LoraConfig
from transformers import AutoProcessor
from trl import GRPOConfig, GRPOTrainer

EXAMPLE = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "count_dots.py"))
PROMPTS, GROUP, STEPS = 4, 8, 1
marks = []


def reward(completions, dots, **_):
    """The noise makes every row train. From one call to the next is a whole iteration."""
    marks.append(time.perf_counter())
    return [each + random.random() / 100 for each in EXAMPLE["correct"](completions, dots)]


seed = int(sys.argv[2]) if sys.argv[2:] else 0
config = GRPOConfig(
    tempfile.mkdtemp(),
    max_steps=STEPS + 1,
    num_generations=GROUP,
    max_completion_length=8,
    seed=seed,
    per_device_train_batch_size=GROUP,
    gradient_accumulation_steps=PROMPTS,
    bf16=False,
    gradient_checkpointing=False,
    model_init_kwargs={"dtype": "float32"},
    save_strategy="no",
    disable_tqdm=True,
)
GRPOTrainer(
    EXAMPLE["MODEL"],
    reward,
    config,
    train_dataset=Dataset.from_list(list(EXAMPLE["rows"](PROMPTS * (STEPS + 1), seed))),
    processing_class=AutoProcessor.from_pretrained(EXAMPLE["MODEL"], do_image_splitting=False),
    # The language model alone, as in the example.
    peft_config=LoraConfig(r=16, lora_alpha=32, target_modules=r".*text_model.*_proj"),
).train()
rate = PROMPTS * GROUP * STEPS / (marks[-1] - marks[0])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(json.dumps({"responses_per_s": round(rate, 3), "peak_gb": round(peak, 2)}))

"""RLHF on instructions, in trlX's style.

    python examples/instruction_rlhf.py examples/instructions.json '{"train.total_steps": 48}'

The file is a JSON list of Alpaca rows: instruction, input and output. A reply's reward is the
reward model's score for it, less its score for the row's own output. The last argument overrides
fields of the config.

The default reward model is a small sentiment classifier, so that the example runs on a laptop. It
teaches a cheerful tone. For better answers, name a preference model with --reward-model.
"""

import argparse
import json
import random
from functools import cache
from pathlib import Path

from ppotune import RewardModel
from ppotune.compat import trlx

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("instructions", type=Path)
parser.add_argument("overrides", nargs="?", type=json.loads, default={})
parser.add_argument("--reward-model")
parser.add_argument("--reward-label")
arguments = parser.parse_args()

STEPS = 80
config = trlx.default_ppo_config().evolve(
    train={
        "total_steps": STEPS,
        "seq_length": 256,
        "batch_size": 8,
        "eval_interval": 40,
        "checkpoint_interval": 40,
        "checkpoint_dir": "instruction-rlhf",
    },
    model={"model_path": "HuggingFaceTB/SmolLM2-135M-Instruct", "num_layers_unfrozen": 5},
    tokenizer={"tokenizer_path": None, "truncation_side": "left"},
    optimizer={"name": "adamw", "kwargs": {"lr": 3e-4}},
    scheduler={"name": "cosine_annealing", "kwargs": {"T_max": STEPS, "eta_min": 3e-5}},
    method={
        "num_rollouts": 16,
        "chunk_size": 32,
        "ppo_epochs": 2,
        "init_kl_coef": 0.02,
        "vf_coef": 0.1,
        "lam": 1.0,
        "gen_kwargs": {"max_new_tokens": 16},
    },
)
config = trlx.TRLConfig.update(config, arguments.overrides)

if arguments.reward_model:
    judge = RewardModel(arguments.reward_model, arguments.reward_label)
else:
    judge = RewardModel("distilbert/distilbert-base-uncased-finetuned-sst-2-english", "POSITIVE")


@cache
def baseline(text):
    return judge([text])[0]


def reward_fn(samples, original_output, **kwargs):
    texts = [sample.removesuffix(kwargs["tokenizer"].eos_token) for sample in samples]
    scores = zip(judge(texts), original_output, strict=True)
    return [score - baseline(reference) for score, reference in scores]


rows = json.loads(arguments.instructions.read_text(encoding="utf-8"))
random.Random(0).shuffle(rows)
held_out = max(1, min(len(rows) // 3, 256))
trainer = trlx.train(
    reward_fn=reward_fn, prompts=rows[held_out:], eval_prompts=rows[:held_out], config=config
)

"""Check that real half-precision checkpoints learn: finite weights and a rising reward.

    python benchmarks/half_precision.py pythia
    python benchmarks/half_precision.py smol-lora

The reward is the share of a reply's tokens that hold the letter "e".
"""

import argparse
import json
from statistics import fmean

import torch
from peft import LoraConfig
from transformers import AutoTokenizer

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

LORA = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
CASES = {
    "pythia": ("EleutherAI/pythia-70m", {"dtype": torch.float16}, 2e-5),
    "smol-lora": (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        {"dtype": torch.bfloat16, "peft_config": LORA},
        1e-3,
    ),
}
PROMPTS = ["Today I", "In the city", "My idea is", "It was a"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("case", choices=CASES)
parser.add_argument("--steps", type=int, default=15)
arguments = parser.parse_args()

name, options, rate = CASES[arguments.case]
torch.manual_seed(0)
tokenizer = AutoTokenizer.from_pretrained(name)
model = AutoModelForCausalLMWithValueHead.from_pretrained(name, **options)
config = PPOConfig(batch_size=16, ppo_epochs=2, learning_rate=rate, init_kl_coef=0.01, lam=0.5)
trainer = PPOTrainer(config, model, tokenizer=tokenizer)
queries = tokenizer(PROMPTS * 4).input_ids

rewards, kls = [], []
for _ in range(arguments.steps):
    responses = trainer.generate(queries, return_prompt=False, do_sample=True, max_new_tokens=6)
    scores = [
        [("e" in tokenizer.decode([t])) / len(row) for t in row.tolist()] for row in responses
    ]
    stats = trainer.step(queries, responses, scores)
    rewards.append(stats["ppo/mean_scores"])
    kls.append(stats["objective/kl"])

result = {
    "reward, first 3 steps": round(fmean(rewards[:3]), 2),
    "reward, last 3 steps": round(fmean(rewards[-3:]), 2),
    "KL, first and last": [round(kls[0], 4), round(kls[-1], 2)],
    "finite": all(p.isfinite().all().item() for p in model.parameters()),
    "fast paths": trainer.fast_paths,
}
print(json.dumps(result))

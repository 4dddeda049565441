"""Teach a chat model your taste: type a prompt, read the reply, and rate it. LoRA learns at once.

python examples/scripts/rate_replies.py
"""

import argparse
from contextlib import suppress

from peft import LoraConfig
from transformers import AutoTokenizer

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

# Centred on zero: with one reply a step, a score's sign says which way to move.
SCORES = {"1": -1.0, "2": -0.5, "3": 0.0, "4": 0.5, "5": 1.0}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--output-dir", default="my-taste")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
lora = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
model = AutoModelForCausalLMWithValueHead.from_pretrained(arguments.model, peft_config=lora)
trainer = PPOTrainer(PPOConfig(batch_size=1, learning_rate=1e-4), model, tokenizer=tokenizer)

with suppress(EOFError, KeyboardInterrupt):
    while prompt := input("\nPrompt (empty to finish): ").strip():
        chat = [{"role": "user", "content": prompt}]
        query = tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
        (reply,) = trainer.generate([query], return_prompt=False, do_sample=True, max_new_tokens=48)
        print(repr(tokenizer.decode(reply, skip_special_tokens=True)))
        while (rating := input("Rating, from 1 (bad) to 5 (good): ").strip()) not in SCORES:
            pass
        if score := SCORES[rating]:
            trainer.step([query], [reply], [score])

trainer.save_pretrained(arguments.output_dir)
print(f"\nSaved the adapter in {arguments.output_dir}.")

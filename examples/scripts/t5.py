"""Tune an encoder-decoder model with LoRA, so that it writes longer and less repetitive answers.

python examples/scripts/t5.py
"""

import argparse

from peft import LoraConfig
from transformers import AutoTokenizer

from ppotune import AutoModelForSeq2SeqLMWithValueHead, PPOConfig, PPOTrainer

TOPICS = ["the sea", "a train", "winter", "bread", "a library", "dogs", "the moon", "a market"]
NEW_TOKENS = 16

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="google/flan-t5-small")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--output-dir", default="wordy-t5")
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
lora = LoraConfig(r=16, lora_alpha=32, task_type="SEQ_2_SEQ_LM")
model = AutoModelForSeq2SeqLMWithValueHead.from_pretrained(arguments.model, peft_config=lora)
config = PPOConfig(
    batch_size=16,
    ppo_epochs=2,
    learning_rate=1e-3,
    init_kl_coef=0.05,
    use_score_scaling=True,
    use_score_norm=True,
)
trainer = PPOTrainer(config, model, tokenizer=tokenizer)
queries = tokenizer([f"Describe {topic}." for topic in TOPICS] * 2).input_ids

for step in range(1, arguments.steps + 1):
    responses = trainer.generate(queries, do_sample=True, max_new_tokens=NEW_TOKENS)
    texts = tokenizer.batch_decode(responses, skip_special_tokens=True)
    rewards = [len(set(text.lower().split())) / NEW_TOKENS for text in texts]
    stats = trainer.step(queries, responses, rewards)
    print(f"step {step}: reward {sum(rewards) / len(rewards):.2f}, KL {stats['objective/kl']:.2f}")

trainer.save_pretrained(arguments.output_dir)

"""Episodes of two turns: the model's tokens train, and the user's in between do not.

    python examples/multi_turn.py

The model writes, a scripted user answers, and the model writes again. One score at the end pays for
each word of praise in either turn.
"""

import argparse
from statistics import fmean

from transformers import AutoTokenizer

from ppotune import AutoModelForCausalLMWithValueHead, PPOConfig, PPOTrainer

PRAISE = ("good", "great", "love", "fun", "best", "nice", "amazing", "awesome", "enjoy")
TOPICS = ["film", "book", "game", "trip", "meal", "show", "song", "hotel"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=12)
arguments = parser.parse_args()

tokenizer = AutoTokenizer.from_pretrained(arguments.model)
model = AutoModelForCausalLMWithValueHead.from_pretrained(arguments.model)
config = PPOConfig(batch_size=16, ppo_epochs=2, learning_rate=1e-4, init_kl_coef=0.05)
trainer = PPOTrainer(config, model, tokenizer=tokenizer)
queries = tokenizer([f"Q: How was the {topic}?\nA: It was" for topic in TOPICS] * 2).input_ids


def speak(contexts):
    options = {"do_sample": True, "max_new_tokens": 4, "eos_token_id": -1}
    return [row.tolist() for row in trainer.generate(contexts, return_prompt=False, **options)]


def praise(turn):
    return sum(word in tokenizer.decode(turn).lower() for word in PRAISE)


def user_answers(turn):
    question = "Why?" if praise(turn) else "And the rest?"
    return tokenizer(f"\nQ: {question}\nA: It was", add_special_tokens=False).input_ids


for step in range(1, arguments.steps + 1):
    firsts = speak(queries)
    middles = [user_answers(first) for first in firsts]
    seconds = speak([q + a + b for q, a, b in zip(queries, firsts, middles, strict=True)])

    episodes = list(zip(firsts, middles, seconds, strict=True))
    responses = [first + middle + second for first, middle, second in episodes]
    masks = [[1] * len(a) + [0] * len(b) + [1] * len(c) for a, b, c in episodes]
    scores = [praise(first) + praise(second) for first, _, second in episodes]
    stats = trainer.step(queries, responses, scores, masks)
    print(f"step {step}: reward {fmean(scores):.2f}, KL {stats['objective/kl']:.2f}")

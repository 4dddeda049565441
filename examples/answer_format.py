"""Teach a chat model an answer format that a program checks, with LoRA and GRPO.

python examples/answer_format.py
"""

import argparse
import re
from itertools import product

import ppotune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--iterations", type=int, default=10)
parser.add_argument("--output-dir", default="answer-format")
arguments = parser.parse_args()

FORMAT = re.compile(r"\s*(\d+)\.?")


def answers(outputs):
    """The number in each reply that is a number and nothing more, or None."""
    matches = map(FORMAT.fullmatch, outputs)
    return [match and int(match[1]) for match in matches]


def obeys(outputs):
    # Partial credit gives a group something to prefer before any reply is wholly right.
    partial = [0.5 * sum(c.isdigit() for c in text) / max(len(text), 1) for text in outputs]
    found = answers(outputs)
    return [credit if n is None else 1.0 for n, credit in zip(found, partial, strict=True)]


def correct(outputs, total):
    return [n == right for n, right in zip(answers(outputs), total, strict=True)]


def checks(outputs, total):
    in_format = [n is not None for n in answers(outputs)]
    return {"in format": in_format, "correct": correct(outputs, total)}


rows = [
    {
        "messages": [{"role": "user", "content": f"Reply with a number alone: {a} + {b} ="}],
        "total": a + b,
    }
    for a, b in product(range(1, 13), repeat=2)
]
ppotune.train(
    arguments.model,
    rows,
    [obeys, correct],
    output_dir=arguments.output_dir,
    metric_fn=checks,
    eval_size=32,
    lora=True,
    advantage_estimator="grpo",
    samples_per_prompt=8,
    iterations=arguments.iterations,
    max_new_tokens=6,
)

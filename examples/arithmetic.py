"""Teach a chat model to get more of reasoning-gym's sums right, with LoRA and GRPO.

pip install reasoning-gym
python examples/arithmetic.py
"""

import argparse
import re

import reasoning_gym

import ppotune

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--iterations", type=int, default=15)
parser.add_argument("--seed", type=int, default=0)
parser.add_argument("--learning-rate", type=float, help="by default it is steered")
parser.add_argument("--output-dir", default="arithmetic")
arguments = parser.parse_args()

# A solved problem shows the format, which leaves the arithmetic to be learnt.
OPENING = [
    {"role": "system", "content": "Answer with one number."},
    {
        "role": "user",
        "content": "State the final answer to the following arithmetic problem: 12 + 3 =",
    },
    {"role": "assistant", "content": "15"},
]


def last_numbers(outputs):
    return [re.findall(r"-?\d+", text)[-1:] for text in outputs]


def correct(outputs, answer):
    """Whether a response's last number is the right one, whatever else it says."""
    return [found == [right] for found, right in zip(last_numbers(outputs), answer, strict=True)]


problems = reasoning_gym.create_dataset("chain_sum", size=3000, seed=0, max_terms=2, max_digits=1)
# Each question is kept once, so that none of those held out is also trained on.
answers = {problem["question"]: problem["answer"] for problem in problems}
rows = [
    {"messages": [*OPENING, {"role": "user", "content": question}], "answer": answer}
    for question, answer in answers.items()
]
ppotune.train(
    arguments.model,
    rows,
    correct,
    output_dir=arguments.output_dir,
    seed=arguments.seed,
    iterations=arguments.iterations,
    eval_size=100,
    eval_every=arguments.iterations,
    max_new_tokens=10,
    lora=True,
    learning_rate=arguments.learning_rate,
)

"""How many responses distillation and GRPO need to close half the gap to a teacher.

    python benchmarks/distillation.py

The task is to write three words in reverse order. The teacher is a copy of the model, tuned on the
answers. Both runs have the defaults of `train`, with LoRA, and GRPO's reward gives partial credit.
"""

import argparse
import random
import re
import tempfile

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ppotune

BATCH_SIZE, HELD_OUT, TEACHERS_STEPS, TEACHERS_BATCH = 16, 64, 30, 8
COMMON = {"system_prompt": "Be brief.", "max_new_tokens": 8, "progress": False}
WORDS = """cat pen sun dog cup map hat key box car egg fox bed pig bus net
tree book fish door ball milk star ring ship lamp bird cake rain shoe road king""".split()  # noqa: SIM905


def rows(count, rng):
    lists = dict.fromkeys(tuple(rng.sample(WORDS, 3)) for _ in range(count))
    return [{"prompt": f"Reverse: {' '.join(w)}", "answer": " ".join(w[::-1])} for w in lists]


def placed(outputs, answer):
    """The share of the words that are in their right place."""
    pairs = zip((re.findall(r"\w+", text.lower()) for text in outputs), answer, strict=True)
    return [
        sum(map(str.__eq__, words, right.split())) / max(len(words), 3) for words, right in pairs
    ]


def correct(outputs, answer):
    return [share == 1 for share in placed(outputs, answer)]


def tuned_copy(name, examples):
    tokenizer = AutoTokenizer.from_pretrained(name, padding_side="left")
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    model = get_peft_model(model, LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    optimizer = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], 1e-3)
    for start in range(0, TEACHERS_STEPS * TEACHERS_BATCH, TEACHERS_BATCH):
        batch = examples[start : start + TEACHERS_BATCH]
        system = {"role": "system", "content": COMMON["system_prompt"]}
        chats = [[system, {"role": "user", "content": row["prompt"]}] for row in batch]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        answers = [row["answer"] + tokenizer.eos_token for row in batch]
        inputs = tokenizer(
            list(map(str.__add__, prompts, answers)), padding=True, return_tensors="pt"
        )
        labels = inputs.input_ids.clone()
        for row, ids in zip(labels, tokenizer(answers).input_ids, strict=True):
            row[: -len(ids)] = -100
        model(**inputs, labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model.merge_and_unload()


def shares_right(arguments, training, held_out, goal, **signal):
    """The share right on held-out prompts after each iteration, until it reaches the goal."""
    shares = []

    def note(metrics):
        shares.append(metrics["eval/metrics/right"])
        return shares[-1] >= goal

    with tempfile.TemporaryDirectory() as folder:
        ppotune.train(
            arguments.model,
            training,
            output_dir=folder,
            eval_prompts=held_out,
            metric_fn=lambda outputs, answer: {"right": correct(outputs, answer)},
            callbacks=[note],
            eval_every=1,
            keep_best=False,
            lora=True,
            batch_size=BATCH_SIZE,
            iterations=arguments.iterations,
            seed=arguments.seed,
            **COMMON | signal,
        )
    return shares


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--iterations", type=int, default=30)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()

    ppotune.set_seed(arguments.seed)
    every = rows(1000, random.Random(arguments.seed))
    training, held_out = every[HELD_OUT:], every[:HELD_OUT]
    copy = tuned_copy(arguments.model, training)
    start, teacher = (
        ppotune.evaluate(model, held_out, correct, seed=arguments.seed, **COMMON)["reward"]
        for model in (arguments.model, copy)
    )
    goal = (start + teacher) / 2
    print(f"Share right: the student {start:.2f}, the teacher {teacher:.2f}.", flush=True)
    signals = {"Distillation": {"teacher_model": copy}, "GRPO": {"reward": placed}}
    for name, signal in signals.items():
        shares = shares_right(arguments, training, held_out, goal, **signal)
        verb = "reached" if shares[-1] >= goal else "did not reach"
        print(
            f"{name} {verb} {goal:.2f} in {BATCH_SIZE * len(shares)} responses:",
            *shares,
            flush=True,
        )


if __name__ == "__main__":
    main()

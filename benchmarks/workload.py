"""Time one workload on one step-wise PPO library and print the result as a JSON line.

    python workload.py ppotune full
    python workload.py trl full        # in an environment with trl 0.11.4

Both libraries get the same calls, the same prompts and the same response lengths, in fp32.
The first iteration is a warm-up and is not counted. Every iteration has new prompts.
"""

import argparse
import importlib
import json
import random
import resource
import statistics
import time
from dataclasses import dataclass

import torch
from transformers import AutoTokenizer


@dataclass(frozen=True)
class Workload:
    model: str
    batch_size: int
    mini_batch_size: int
    prompt_tokens: tuple[int, int]
    response_tokens: tuple[int, int]
    common_prefix: int = 0
    samples_per_prompt: int = 1
    ppo_epochs: int = 4
    shared_layers: int | None = None
    lora: bool = False
    sample_only: bool = False


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    # Sentiment tuning: every weight trains, short texts.
    "full": Workload("distilbert/distilgpt2", 32, 16, (2, 8), (4, 16)),
    # The top two of twelve blocks train.
    "top2": Workload("openai-community/gpt2", 8, 4, (20, 100), (4, 24), shared_layers=10),
    # A chat model with LoRA and one system prompt.
    "lora": Workload(SMOL, 8, 4, (10, 90), (4, 24), common_prefix=40, lora=True),
    # Sampling alone: four answers a prompt, each ending at a stop token.
    "sample": Workload(SMOL, 32, 32, (10, 90), (1, 48), 40, samples_per_prompt=4, sample_only=True),
    # Longer texts in one large minibatch: read the peak memory.
    "memory": Workload("distilbert/distilgpt2", 16, 16, (64, 192), (32, 64), ppo_epochs=1),
}


def build_trainer(library, work):
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.eos_token
    options = {"torch_dtype": torch.float32}
    if work.lora:
        from peft import LoraConfig

        options["peft_config"] = LoraConfig(r=16, lora_alpha=16, task_type="CAUSAL_LM")
    model = library.AutoModelForCausalLMWithValueHead.from_pretrained(work.model, **options)
    config = library.PPOConfig(
        batch_size=work.batch_size, mini_batch_size=work.mini_batch_size, ppo_epochs=work.ppo_epochs
    )
    return library.PPOTrainer(config, model, None, tokenizer, num_shared_layers=work.shared_layers)


def draw_prompts(work, rng):
    def tokens(count):
        return [rng.randrange(300, 20000) for _ in range(count)]

    prefix = tokens(work.common_prefix)
    distinct = work.batch_size // work.samples_per_prompt
    prompts = [prefix + tokens(rng.randint(*work.prompt_tokens)) for _ in range(distinct)]
    return [torch.tensor(p) for p in prompts for _ in range(work.samples_per_prompt)]


def iterate(trainer, work, rng):
    """Run one iteration; return seconds sampling, seconds learning and response tokens."""
    prompts = draw_prompts(work, rng)
    longest = work.response_tokens[1]
    stops = set(range(0, 20000, 12))  # ends a response after about 15 tokens
    ending = {"eos_token_id": sorted(stops)} if work.sample_only else {"min_new_tokens": longest}
    started = time.perf_counter()
    responses = trainer.generate(
        prompts,
        batch_size=work.batch_size,
        return_prompt=False,
        do_sample=True,
        top_k=0,
        top_p=1.0,
        max_new_tokens=longest,
        pad_token_id=trainer.tokenizer.pad_token_id,
        **ending,
    )
    sampling = time.perf_counter() - started
    if work.sample_only:
        ends = (
            next((i + 1 for i, t in enumerate(r.tolist()) if t in stops), len(r)) for r in responses
        )
        return sampling, 0.0, sum(ends)

    responses = [r[: rng.randint(*work.response_tokens)] for r in responses]
    scores = [torch.tensor(rng.gauss(0, 1)) for _ in responses]
    started = time.perf_counter()
    trainer.step(prompts, responses, scores)
    return sampling, time.perf_counter() - started, sum(map(len, responses))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()

    work, rng = WORKLOADS[args.workload], random.Random(args.seed)
    trainer = build_trainer(importlib.import_module(args.library), work)
    runs = [iterate(trainer, work, rng) for _ in range(args.iterations + 1)][1:]
    sampling, learning, tokens = (statistics.mean(column) for column in zip(*runs, strict=True))
    result = {
        "sample_s": sampling,
        "step_s": learning,
        "tokens": tokens,
        "tokens_per_s": tokens / (sampling + learning),
        "peak_gb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20,
    }
    print(
        json.dumps(
            {"library": args.library, "workload": args.workload}
            | {k: round(v, 2) for k, v in result.items()}
        )
    )


if __name__ == "__main__":
    main()

"""Time one workload on one step-wise PPO library and print the result as a JSON line.

    python workload.py ppotune full
    python workload.py trl full        # in an environment with trl 0.11.4

Both libraries get the same calls, the same prompts and the same response lengths. The first
iteration is a warm-up and is not counted. Every iteration has new prompts.
"""

import argparse
import importlib
import json
import random
import resource
import statistics
import time
from dataclasses import dataclass, replace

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
    one_at_a_time: bool = False
    needed_gflop: int | None = None
    """The matmuls over real tokens, each once for every pass that PPO requires."""


SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WORKLOADS = {
    # Sentiment tuning: every weight trains, short texts.
    "full": Workload("distilbert/distilgpt2", 32, 16, (2, 8), (4, 16), needed_gflop=907),
    # The top two of twelve blocks train.
    "top2": Workload(
        "openai-community/gpt2", 8, 4, (20, 100), (4, 24), shared_layers=10, needed_gflop=430
    ),
    # A chat model with LoRA and one system prompt.
    "lora": Workload(SMOL, 8, 4, (10, 90), (4, 24), 40, lora=True, needed_gflop=1446),
    # Sampling alone: four responses to a prompt, each ending at a stop token.
    "sample": Workload(SMOL, 32, 32, (10, 90), (1, 48), 40, 4, sample_only=True, needed_gflop=185),
    # Longer texts in one large minibatch: read the peak memory.
    "memory": Workload(
        "distilbert/distilgpt2", 16, 16, (64, 192), (32, 64), ppo_epochs=1, needed_gflop=1591
    ),
    # A call of generate for each prompt, after a long system prompt.
    "singly": Workload(SMOL, 4, 4, (5, 20), (1, 8), 300, sample_only=True, one_at_a_time=True),
}


def scaled(work, batch=1, length=1):
    """The same work on more rows, each update on as many more, or on longer rows."""
    return replace(
        work,
        batch_size=work.batch_size * batch,
        mini_batch_size=work.mini_batch_size * batch,
        prompt_tokens=tuple(count * length for count in work.prompt_tokens),
        response_tokens=tuple(count * length for count in work.response_tokens),
    )


def build_trainer(library, work, **settings):
    tokenizer = AutoTokenizer.from_pretrained(work.model)
    tokenizer.pad_token = tokenizer.eos_token
    source, options = work.model, {"torch_dtype": torch.float32}
    if work.lora:
        from peft import LoraConfig

        options["peft_config"] = LoraConfig(r=16, lora_alpha=16, task_type="CAUSAL_LM")
    model = library.AutoModelForCausalLMWithValueHead.from_pretrained(source, **options)
    config = library.PPOConfig(
        batch_size=work.batch_size,
        mini_batch_size=work.mini_batch_size,
        ppo_epochs=work.ppo_epochs,
        **settings,
    )
    return library.PPOTrainer(config, model, None, tokenizer, num_shared_layers=work.shared_layers)


def draw_prompts(work, rng, device):
    def tokens(count):
        return [rng.randrange(300, 20000) for _ in range(count)]

    prefix = tokens(work.common_prefix)
    distinct = work.batch_size // work.samples_per_prompt
    prompts = [prefix + tokens(rng.randint(*work.prompt_tokens)) for _ in range(distinct)]
    return [torch.tensor(p, device=device) for p in prompts for _ in range(work.samples_per_prompt)]


def now():
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def iterate(trainer, work, rng):
    """Run one iteration; return seconds sampling, seconds learning and response tokens."""
    prompts = draw_prompts(work, rng, trainer.accelerator.device)
    longest = work.response_tokens[1]
    stops = set(range(0, 20000, 12))  # ends a response after about 15 tokens
    ending = {"eos_token_id": sorted(stops)} if work.sample_only else {"min_new_tokens": longest}
    started, responses = now(), []
    for some in [[prompt] for prompt in prompts] if work.one_at_a_time else [prompts]:
        responses += trainer.generate(
            some,
            batch_size=work.batch_size,
            return_prompt=False,
            do_sample=True,
            top_k=0,
            top_p=1.0,
            max_new_tokens=longest,
            pad_token_id=trainer.tokenizer.pad_token_id,
            **ending,
        )
    sampling = now() - started
    if work.sample_only:
        ends = (
            next((i + 1 for i, t in enumerate(r.tolist()) if t in stops), len(r)) for r in responses
        )
        return sampling, 0.0, sum(ends)

    responses = [r[: rng.randint(*work.response_tokens)] for r in responses]
    scores = [torch.tensor(rng.gauss(0, 1)) for _ in responses]
    started = now()
    trainer.step(prompts, responses, scores)
    return sampling, now() - started, sum(map(len, responses))


def peak_gb():
    if torch.cuda.is_available():
        return torch.cuda.max_memory_allocated() / 2**30
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("--iterations", type=int, default=2)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--batch-times", type=int, default=1)
    parser.add_argument("--length-times", type=int, default=1)
    parser.add_argument("--in-turns", action="store_true", help="await a line before each")
    args = parser.parse_args()

    plain, rng = WORKLOADS[args.workload], random.Random(args.seed)
    work = scaled(plain, args.batch_times, args.length_times)
    trainer = build_trainer(importlib.import_module(args.library), work)
    iterate(trainer, plain, rng)
    runs = []
    for _ in range(args.iterations):
        if args.in_turns:
            input("ready\n")
        runs.append(iterate(trainer, work, rng))
    sampling, learning, tokens = (statistics.mean(column) for column in zip(*runs, strict=True))
    result = {
        "sample_s": sampling,
        "step_s": learning,
        "tokens": tokens,
        "tokens_per_s": tokens / (sampling + learning),
        "peak_gb": peak_gb(),
    }
    print(
        json.dumps(
            {"library": args.library, "workload": args.workload}
            | {k: round(v, 2) for k, v in result.items()}
        )
    )


if __name__ == "__main__":
    main()

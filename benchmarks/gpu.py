"""Time whole GRPO iterations on one GPU, beside today's TRL. Run nothing else meanwhile.

python benchmarks/gpu.py table                  # as `make benchmark-gpu` does
python benchmarks/gpu.py ppotune reason         # one library, as a line of JSON
python benchmarks/gpu.py trl reason --settings '{"use_transformers_continuous_batching": true}'

An iteration samples, runs the reference and makes one update. The first is a warm-up. Each library
takes its default precision for a bf16 checkpoint.
"""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from statistics import fmean

import torch
import transformers as hf
from gpu_workloads import DEVICE, WORKLOADS

KL_COEF, RATE = 0.04, 1e-7


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb():
    return torch.cuda.max_memory_allocated() / 2**30 if DEVICE == "cuda" else 0


def noted(sampling, update, tokens):
    line = f"sampling {sampling:.2f} s, update {update:.2f} s, {tokens} tokens, {peak_gb():.1f} GB"
    print(line, file=sys.stderr, flush=True)
    return sampling, update, tokens


def ppotune_trainer(work, settings):
    import ppotune

    config = ppotune.PPOConfig(
        advantage_estimator="grpo",
        batch_size=work.rows,
        mini_batch_size=work.rows,
        ppo_epochs=1,
        kl_penalty="k3",
        init_kl_coef=KL_COEF,
        adap_kl_ctrl=False,
        learning_rate=RATE,
        **settings,
    )
    wrap = ppotune.AutoModelForCausalLMWithValueHead.from_pretrained
    policy = wrap(work.model(), peft_config=work.adapter())
    return ppotune.PPOTrainer(config, policy, tokenizer=work.tokenizer())


def ppotune_iteration(trainer, work, rng):
    queries = [torch.tensor(p) for p in work.draw_prompts(rng) for _ in range(work.group_size)]
    started = now()
    responses = trainer.generate(
        queries, return_prompt=False, do_sample=True, max_new_tokens=work.longest_response
    )
    sampled = now()
    stats = trainer.step(queries, responses, [rng.random() for _ in responses])
    timing = noted(sampled - started, now() - sampled, sum(map(len, responses)))
    print({name: stats[f"objective/{name}"] for name in ("kl", "sampler_gap")}, file=sys.stderr)
    return timing


def time_ppotune(work, iterations, rng, settings):
    trainer = ppotune_trainer(work, settings)
    print("Fast paths:", *trainer.fast_paths, file=sys.stderr)
    return [ppotune_iteration(trainer, work, rng) for _ in range(iterations)]


def time_trl(work, iterations, rng, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # At its best: cuDNN's attention would build a plan for each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    prompts = [prompt for _ in range(iterations) for prompt in work.draw_prompts(rng)]
    data = Dataset.from_dict({"prompt": [" ".join(f"w{t}" for t in each) for each in prompts]})
    timings, marks = [], {}

    def reward(completion_ids, **_):
        marks.update(sampled=now(), tokens=sum(map(len, completion_ids)))
        return [rng.random() for _ in completion_ids]

    class Clock(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            marks["started"] = now()

        def on_step_end(self, *_, **__):
            sampling = marks["sampled"] - marks["started"]
            timings.append(noted(sampling, now() - marks["sampled"], marks["tokens"]))

    rows_a_pass = min(work.rows, 8 if work.lora else 16)
    options = {
        "max_steps": iterations,
        "num_generations": work.group_size,
        "max_completion_length": work.longest_response,
        "per_device_train_batch_size": rows_a_pass,
        "gradient_accumulation_steps": work.rows // rows_a_pass,
        "beta": KL_COEF,
        "learning_rate": RATE,
        "bf16": DEVICE == "cuda",
        "gradient_checkpointing": False,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        work.model().save_pretrained(folder)
        GRPOTrainer(
            folder,
            reward,
            GRPOConfig(f"{folder}/run", **options | settings),
            train_dataset=data,
            processing_class=work.tokenizer(),
            callbacks=[Clock()],
            peft_config=work.adapter(),
        ).train()
    return timings


LIBRARIES = {"ppotune": time_ppotune, "trl": time_trl}


def measure(library, name, arguments):
    rng, settings = random.Random(arguments.seed), json.loads(arguments.settings)
    first, *rest = LIBRARIES[library](WORKLOADS[name], arguments.iterations + 1, rng, settings)
    sampling, update, tokens = map(fmean, zip(*rest, strict=True))
    result = {
        "sampling_s": sampling,
        "update_s": update,
        "tokens_per_s": tokens / (sampling + update),
        "peak_gb": peak_gb(),
        "first_iteration_s": first[0] + first[1],
    }
    print(json.dumps({"library": library, "workload": name} | result), flush=True)


def table(names, arguments):
    """Each figure comes from a process of its own, so that peaks of memory do not mix."""
    print(
        "| Workload | Library | Sampling, s | Update, s | Tokens a second | Peak, GB | First, s |"
    )
    print("|---" * 7 + "|")
    for name in names:
        for library in LIBRARIES:
            options = ["--iterations", str(arguments.iterations), "--seed", str(arguments.seed)]
            command = [sys.executable, __file__, library, name, *options]
            output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
            cells = "failed | | | |"
            if output.returncode == 0:
                cells = (
                    "{sampling_s:.2f} | {update_s:.2f} | {tokens_per_s:,.0f} | {peak_gb:.0f} | "
                    "{first_iteration_s:.0f}"
                ).format(**json.loads(output.stdout.splitlines()[-1]))
            print(f"| `{name}` | {library} | {cells} |", flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("library", choices=["table", *LIBRARIES])
    parser.add_argument("workloads", nargs="*", help=f"of {', '.join(WORKLOADS)}")
    parser.add_argument("--iterations", type=int, default=3)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--settings", default="{}", help="further fields of the config, as JSON")
    arguments = parser.parse_args()
    names = arguments.workloads or ["small", "reason", "lora-7b"]
    if arguments.library == "table":
        table(names, arguments)
    else:
        for name in names:
            measure(arguments.library, name, arguments)


if __name__ == "__main__":
    main()

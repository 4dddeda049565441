"""The parts of gpu.py, each of which can also be run alone.

python benchmarks/gpu_parts.py ppotune reason
python benchmarks/gpu_parts.py trl reason --settings '{"gradient_checkpointing": true}'
python benchmarks/gpu_parts.py accuracy small
python benchmarks/gpu_parts.py memory qlora-7b

An iteration samples, runs the reference and makes one update. The first is a warm-up. Each library
takes the card's half precision for a bf16 checkpoint.
"""

import argparse
import gc
import json
import random
import sys
import tempfile
import time
from contextlib import ExitStack, redirect_stdout
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import torch
import transformers as hf
from gpu_workloads import DEVICE, GB, LONG_ROWS, WORKLOADS

import ppotune

KL_COEF, RATE, ITERATIONS = 0.04, 1e-7, 3


def say(line):
    """What libraries print goes to stderr instead."""
    print(line, file=sys.__stdout__, flush=True)


def now():
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def peak_gb():
    """Since the last call."""
    if DEVICE != "cuda":
        return float("nan")
    peak = torch.cuda.max_memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    return peak / GB


def say_iteration(label, number, sampling, update, tokens):
    rate = f"{tokens / (sampling + update):,.0f} tokens a second" if number else "warm-up"
    say(f"{label}{rate}: sampling {sampling:.2f} s, update {update:.2f} s, peak {peak_gb():.1f} GB")


def trainer_for(work, model, **settings):
    config = {
        "advantage_estimator": "grpo",
        "batch_size": work.rows,
        "mini_batch_size": work.rows,
        "ppo_epochs": 1,
        "kl_penalty": "k3",
        "init_kl_coef": KL_COEF,
        "adap_kl_ctrl": False,
        "learning_rate": RATE,
        "torch_compile": False,
    }
    wrap = ppotune.AutoModelForCausalLMWithValueHead.from_pretrained
    policy = wrap(model, peft_config=work.adapter())
    return ppotune.PPOTrainer(
        ppotune.PPOConfig(**config | settings), policy, None, work.tokenizer()
    )


def sampled(trainer, work, rng, **options):
    """Queries, their responses and random scores."""
    queries = [torch.tensor(p) for p in work.draw_prompts(rng) for _ in range(work.group_size)]
    options = {"max_new_tokens": work.longest_response} | options
    responses = trainer.generate(queries, return_prompt=False, do_sample=True, **options)
    return queries, responses, [rng.random() for _ in responses]


def time_ppotune(work, rng, settings):
    trainer = trainer_for(work, work.model(), **settings)
    say(f"Fast paths: {', '.join(trainer.fast_paths)}")
    for label in ("Not compiled", "Compiled"):
        trainer.config.torch_compile = label == "Compiled"
        for number in range(ITERATIONS):
            started = now()
            batch = sampled(trainer, work, rng)
            sampling = now() - started
            trainer.step(*batch)
            update = now() - started - sampling
            say_iteration(f"{label}, ", number, sampling, update, sum(map(len, batch[1])))


def time_trl(work, rng, settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    # At its best: cuDNN's attention would build a plan for each token.
    torch.backends.cuda.enable_cudnn_sdp(False)
    prompts = [prompt for _ in range(ITERATIONS) for prompt in work.draw_prompts(rng)]
    data = Dataset.from_dict({"prompt": [" ".join(f"w{t}" for t in each) for each in prompts]})
    marks = {}

    def reward(completion_ids, **_):
        marks.update(sampled=now(), tokens=sum(map(len, completion_ids)))
        return [rng.random() for _ in completion_ids]

    class Clock(hf.TrainerCallback):
        def on_step_begin(self, *_, **__):
            marks["started"] = now()

        def on_step_end(self, _, state, *__, **___):
            times = marks["sampled"] - marks["started"], now() - marks["sampled"]
            say_iteration("TRL, ", state.global_step - 1, *times, marks["tokens"])

    has_bf16 = DEVICE == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    is_roomy = DEVICE != "cuda" or torch.cuda.mem_get_info()[1] >= 1.9 * work.needs_gb * GB
    rows_a_pass = min(work.rows, (8 if work.lora else 16) if is_roomy else 2)
    options = {
        "max_steps": ITERATIONS,
        "num_generations": work.group_size,
        "max_completion_length": work.longest_response,
        "per_device_train_batch_size": rows_a_pass,
        "gradient_accumulation_steps": work.rows // rows_a_pass,
        "beta": KL_COEF,
        "learning_rate": RATE,
        "bf16": has_bf16,
        "fp16": DEVICE == "cuda" and not has_bf16,
        "gradient_checkpointing": not is_roomy,
        "report_to": "none",
        "save_strategy": "no",
        "disable_tqdm": True,
    }
    with tempfile.TemporaryDirectory() as folder:
        # An adapter's base may stay in half precision, and needs no saved copy as a reference.
        model = work.model()
        if not work.lora:
            model.save_pretrained(folder)
            model = folder
        elif options["fp16"]:
            model.half()
        GRPOTrainer(
            model,
            reward,
            GRPOConfig(f"{folder}/run", **options | settings),
            train_dataset=data,
            processing_class=work.tokenizer(),
            callbacks=[Clock()],
            peft_config=work.adapter(),
        ).train()


def gradient_of(trainer, batch):
    """That of one step, and the step's metrics."""
    found = []

    def note(optimizer, *_):
        weights = [p for group in optimizer.param_groups for p in group["params"]]
        found.append(torch.cat([p.grad.flatten().cpu() for p in weights if p.grad is not None]))

    with trainer._engine.backend.bare_optimizer.register_step_pre_hook(note):
        metrics = trainer.step(*batch)
    return found[0], metrics


def measure_accuracy(work, rng, settings):
    """With LoRA, since two copies of all weights and their gradients would not fit small cards."""
    work = replace(work, prompts=2, longest_response=min(work.longest_response, 64), lora=True)
    trainer = trainer_for(work, work.model(), **settings)
    batch = sampled(trainer, work, rng)
    ours, metrics = gradient_of(trainer, batch)
    say(f"The sampler's log-probs are {metrics['objective/sampler_gap']:.4f} from the trainer's.")
    del trainer
    gc.collect()
    plain, exact = gradient_of(trainer_for(work, work.model().float(), fast_paths=False), batch)
    gaps = abs(metrics["objective/logprobs"] - exact["objective/logprobs"])
    say(f"The trainer's are {gaps.sum() / sum(map(len, batch[1])):.4f} from fp32's.")
    say(f"The gradient is {(ours - plain).norm() / plain.norm():.1%} from fp32's.")


def train_on_long_rows(work, model, rng, **settings):
    """Sample with a cache for 64 whole rows, train on two, and sample again. Yields each stage."""
    trainer = trainer_for(replace(work, prompts=1, group_size=2), model, **settings)
    # Any token may end a response, so that the time does not go on thousands of steps.
    briefly = {"min_new_tokens": 4, "eos_token_id": list(range(work.shape["vocab_size"]))}
    query = sampled(trainer, work, rng, **briefly)[0][0]
    yield "sampling"
    responses = torch.randint(work.shape["vocab_size"], (2, work.longest_response))
    trainer.step([query, query], list(responses), [0.0, 1.0])
    yield "the update"
    sampled(trainer, work, rng, **briefly)
    yield "sampling again"


def measure_memory(work, rng, settings):
    if DEVICE == "cuda":
        share = work.usable_bytes / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(min(share, 1.0))
    say(f"Rows of {work.longest_row} tokens, under a cap of {work.usable_bytes / GB:.0f} GB:")
    for stage in train_on_long_rows(work, work.model(), rng, **settings):
        say(f"The peak in {stage} was {peak_gb():.1f} GB.")


PARTS = {
    "ppotune": time_ppotune,
    "trl": time_trl,
    "accuracy": measure_accuracy,
    "memory": measure_memory,
}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("part", choices=PARTS)
    parser.add_argument("workload", choices=WORKLOADS | LONG_ROWS)
    parser.add_argument("--settings", default="{}", help="further fields of the config, as JSON")
    parser.add_argument("--rehearse", action="store_true", help="on the CPU, with tiny shapes")
    arguments = parser.parse_args()
    work = (WORKLOADS | LONG_ROWS)[arguments.workload]
    with redirect_stdout(sys.stderr), ExitStack() as contexts:
        if arguments.rehearse:
            sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
            from cuda_emulation import A100, emulated

            contexts.enter_context(emulated(A100))
            contexts.enter_context(patch("ppotune.forward.compiler._BACKEND", "eager"))
            work = work.tiny()
        contexts.enter_context(patch("warnings.showwarning", show_warning))
        PARTS[arguments.part](work, random.Random(0), json.loads(arguments.settings))


def show_warning(message, category, *_):
    """A figure means less if a fast path was given up, so ppotune's warnings stand beside it."""
    (say if issubclass(category, ppotune.PPOWarning) else print)(f"Warning: {message}")


if __name__ == "__main__":
    main()

"""Teach distilgpt2 positive reviews with one step-wise library, and print a JSON line for each run.

    python sentiment.py ppotune '[{"seed": 0}, {"seed": 0, "advantage_estimator": "rloo"}]'
    python sentiment.py trl '[{"seed": 0}]'        # in an environment with trl 0.11.4

A run's entries go on top of SETTINGS. Beside PPOConfig's fields it may have `iterations`,
`eval_every`, `eval_repeats` and `repeats` (responses to a prompt), `reward_times` and `lion`. With
`defaults`, it is a run of `ppotune.train` that is given its entries and none of SETTINGS.
"""

import importlib
import json
import random
import sys
import time
import warnings
from itertools import product
from statistics import fmean
from tempfile import TemporaryDirectory

import torch
from transformers import AutoModelForSequenceClassification, AutoTokenizer

MODEL = "distilbert/distilgpt2"
JUDGE = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
SETTINGS = {
    "batch_size": 32,
    "mini_batch_size": 16,
    "ppo_epochs": 2,
    "learning_rate": 2e-4,
    "init_kl_coef": 0.1,
    "adap_kl_ctrl": False,
}
SHARED_LAYERS, NEW_TOKENS = 4, 10


def prompts(subjects, endings):
    return [f"{subject} {ending}" for subject, ending in product(subjects, endings)]


TRAINING = prompts(
    ["The movie", "This film", "The acting", "The plot", "The music", "This show", "The book"],
    ["was", "is", "felt", "looks", "seemed", "really", "was just", "is so"],
)
HELD_OUT = prompts(
    [f"The {s}" for s in ("sequel", "ending", "comedy", "novel", "hotel", "meal", "album", "game")],
    ["was", "is", "turned out", "has been", "remains", "proved", "was quite", "is rather"],
)


class Task:
    def __init__(self):
        self.tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
        self.judge = AutoModelForSequenceClassification.from_pretrained(JUDGE)
        self.judge_tokenizer = AutoTokenizer.from_pretrained(JUDGE)

    def play(self, trainer, texts):
        """Queries, responses and rewards."""
        queries = [torch.tensor(ids) for ids in self.tokenizer(texts).input_ids]
        options = {"do_sample": True, "top_k": 0, "top_p": 1.0, "max_new_tokens": NEW_TOKENS}
        # TRL leaves dropout on after a step. Both libraries are to sample from the policy itself.
        trainer.model.eval()
        responses = trainer.generate(
            queries, batch_size=64, return_prompt=False, pad_token_id=50256, **options
        )
        outputs = self.tokenizer.batch_decode(responses, skip_special_tokens=True)
        return queries, responses, self.reward(texts, outputs)

    @torch.no_grad()
    def reward(self, prompts, outputs):
        """Half the judge's log-odds that each review is positive."""
        reviews = [prompt + output for prompt, output in zip(prompts, outputs, strict=True)]
        encoded = self.judge_tokenizer(reviews, padding=True, return_tensors="pt")
        negative, positive = self.judge(**encoded).logits.T
        return (positive - negative) / 2

    def evaluate(self, trainer, repeats, seed):
        with torch.random.fork_rng():
            torch.manual_seed(1234 + seed)
            return self.play(trainer, HELD_OUT * repeats)[2]


def build_trainer(library, task, lion, settings):
    torch.manual_seed(settings["seed"])
    model = library.AutoModelForCausalLMWithValueHead.from_pretrained(MODEL)
    optimizer = None
    if lion:
        from bitsandbytes.optim import Lion

        optimizer = Lion(model.parameters(), lr=settings["learning_rate"] / 3)
    return library.PPOTrainer(
        library.PPOConfig(**settings),
        model,
        tokenizer=task.tokenizer,
        optimizer=optimizer,
        num_shared_layers=SHARED_LAYERS,
    )


def run(library, task, iterations=16, eval_every=None, eval_repeats=1, repeats=1, **settings):
    reward_times = settings.pop("reward_times", 1)
    trainer = build_trainer(library, task, settings.pop("lion", False), SETTINGS | settings)
    rng, seconds, history = random.Random(settings["seed"]), 0.0, []
    for iteration in range(1, iterations + 1):
        started = time.perf_counter()
        texts = rng.sample(TRAINING, SETTINGS["batch_size"] // repeats) * repeats
        queries, responses, rewards = task.play(trainer, texts)
        stats = trainer.step(queries, responses, list(rewards * reward_times))
        seconds += time.perf_counter() - started
        record = {"reward": rewards.mean().item(), "kl": float(stats["objective/kl"])}
        record |= {"entropy": fmean(torch.tensor(stats["ppo/policy/entropy"]).view(-1).tolist())}
        if iteration % (eval_every or iterations) == 0:
            held_out = task.evaluate(trainer, eval_repeats, settings["seed"])
            record["held_out"] = (held_out > 0).float().mean().item()
        history.append({k: round(v, 3) for k, v in (record | {"seconds": seconds}).items()})
    return history


def run_defaults(library, task, eval_repeats=1, **settings):
    def reward(prompts, outputs, log_metric):
        rewards = task.reward(prompts, outputs)
        log_metric("positive", (rewards > 0).float().mean().item())
        return rewards

    of_task = {"num_layers_unfrozen": 2, "max_new_tokens": NEW_TOKENS, "eval_prompts": HELD_OUT}
    settings = of_task | {"eval_samples_per_prompt": eval_repeats} | settings
    with TemporaryDirectory() as folder:
        result = library.train(
            MODEL, TRAINING, reward, output_dir=folder, keep_best=False, progress=False, **settings
        )
    held_out = {line["iteration"]: line["metrics/positive"] for line in result.evaluations}
    seconds, history = 0.0, []
    for line in result.metrics:
        seconds += line["time/sample"] + line["time/reward"] + line["time/train"]
        record = {"reward": line["reward"], "kl": line["objective/kl"]}
        record |= {"entropy": line["ppo/policy/entropy"], "seconds": seconds}
        if line["iteration"] in held_out:
            record["held_out"] = held_out[line["iteration"]]
        history.append({name: round(value, 3) for name, value in record.items()})
    return history


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    library, task = importlib.import_module(sys.argv[1]), Task()
    for settings in json.loads(sys.argv[2]):
        runner = run_defaults if settings.pop("defaults", False) else run
        print(json.dumps(runner(library, task, **settings)), flush=True)

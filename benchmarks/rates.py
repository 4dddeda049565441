"""Set the steered learning rate of `train` beside three fixed ones, and print a table.

    python benchmarks/rates.py [--models NAME ...] [--seeds 0 1 ...]

The runs are kept in rates.json, and only those that it lacks are made. Delete it to make all anew.
"""

import argparse
import json
from functools import cache
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from sentiment import JUDGE, TRAINING

import ppotune

RESULTS = Path(__file__).with_suffix(".json")
FIXED_RATES = {
    "distilbert/distilgpt2": {
        "All weights": (2e-5, 5.9e-5, 1.8e-4),
        "Top 2 blocks": (1.1e-4, 3.2e-4, 9.6e-4),
        "LoRA": (3.5e-4, 1.1e-3, 3.2e-3),
    },
    "EleutherAI/pythia-70m": {
        "All weights": (4e-6, 1.2e-5, 3.6e-5),
        "Top 2 blocks": (7.8e-6, 2.3e-5, 7e-5),
        "LoRA": (1.3e-4, 3.9e-4, 1.2e-3),
    },
    "HuggingFaceTB/SmolLM2-135M-Instruct": {
        "All weights": (1.8e-5, 5.3e-5, 1.6e-4),
        "Top 2 blocks": (2e-4, 6.1e-4, 1.8e-3),
        "LoRA": (2.5e-4, 7.6e-4, 2.3e-3),
    },
}
CASES = {"All weights": {}, "Top 2 blocks": {"num_layers_unfrozen": 2}, "LoRA": {"lora": True}}
TASK = {"iterations": 10, "max_new_tokens": 8, "eval_size": 0}
TASK |= {"checkpoint_minutes": 0, "progress": False}
COLUMNS = {
    "reward": "reward",
    "kl": "objective/kl",
    "rate": "ppo/learning_rate",
    "updates": "ppo/updates",
    "explained": "ppo/val/var_explained",
}


@cache
def judge():
    return ppotune.RewardModel(JUDGE, "POSITIVE")


def run(model, case, seed, rate=None):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    if (key := f"{model}, {case}, seed {seed}, rate {rate or 'steered'}") not in results:
        settings = TASK | CASES[case] | {"seed": seed, "learning_rate": rate}
        with TemporaryDirectory() as folder:
            lines = ppotune.train(model, TRAINING, judge(), output_dir=folder, **settings).metrics
        results[key] = {n: [float(f"{x[k]:.3g}") for x in lines] for n, k in COLUMNS.items()}
        entries = (f"{json.dumps(name)}: {json.dumps(each)}" for name, each in results.items())
        RESULTS.write_text("{\n" + ",\n".join(entries) + "\n}\n")
    return results[key]


def column(runs, name):
    return np.array([each[name] for each in runs])


def reward_at(runs, kl):
    """From a line through the reward over the root of KL, with its standard error."""
    roots = np.sqrt(column(runs, "kl").clip(min=0)).ravel()
    line, covariance = np.polyfit(roots, column(runs, "reward").ravel(), 1, cov=True)
    point = np.array([kl**0.5, 1])
    return line @ point, (point @ covariance @ point) ** 0.5


def lead(steered, fixed):
    """How much more reward steering has, at the highest KL that both reach."""
    kl = min(column(runs, "kl")[:, -3:].mean() for runs in (steered, fixed))
    (ours, our_error), (theirs, their_error) = (reward_at(r, max(kl, 0)) for r in (steered, fixed))
    return ours - theirs, np.hypot(our_error, their_error), kl


def row(model, case, seeds):
    steered = [run(model, case, seed) for seed in seeds]
    middle, rates = np.median(column(steered, "rate")), FIXED_RATES[model][case]
    leads = {rate: lead(steered, [run(model, case, s, rate) for s in seeds]) for rate in rates}
    best = min(leads, key=leads.get)
    rewards, updates = column(steered, "reward"), column(steered, "updates")
    return [
        model.split("/")[-1],
        case,
        f"{middle:.1e}",
        f"{column(steered, 'kl')[:, 1].max():z.2f}",
        f"{(4 - updates).sum():.0f}",
        f"{rewards[:, 0].mean():.2f} to {rewards[:, -3:].mean():.2f}",
        f"{best:.1e}",
        "{:+z.2f} ± {:.2f} at KL {:.1f}".format(*leads[best]),
        f"{np.median(column(steered, 'explained')):.2f}",
    ]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=FIXED_RATES, default=list(FIXED_RATES))
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()
    head = ["Model", "What trains", "Median rate", "KL after one iteration", "Skipped updates"]
    head += ["Reward", "Best fixed rate", "Steering's lead over it", "Critic explains"]
    table = [head, ["---"] * len(head)]
    table += [row(*each, arguments.seeds) for each in product(arguments.models, CASES)]
    print("\n".join(f"| {' | '.join(cells)} |" for cells in table))

"""Run the learning experiments of docs/learning.md, and draw and tabulate their results.

    python benchmarks/learning.py peer --peer PYTHON   # timed, so run nothing else meanwhile
    python benchmarks/learning.py variants
    python benchmarks/learning.py report

The results are kept in learning.json, so that the report can be made again without the runs.
"""

import argparse
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from itertools import product, zip_longest
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

HERE = Path(__file__).parent
RESULTS = HERE / "learning.json"
SEEDS = range(3)
TIMED = {"iterations": 12, "eval_every": 1, "eval_repeats": 4}
# Short enough that a quicker learner is still ahead.
VARIANT_ITERATIONS = 10
TAMED = {"use_score_scaling": True, "use_score_norm": True, "score_clip": 0.5}
VARIANTS = {
    "grpo": {"advantage_estimator": "grpo", "repeats": 4},
    "rloo": {"advantage_estimator": "rloo", "repeats": 4},
    "reinforce++": {"advantage_estimator": "reinforce++"},
    "x100": {"reward_times": 100},
    "x100, scaled": {"reward_times": 100, "use_score_scaling": True},
    "x100, scaled, centred": {"reward_times": 100} | TAMED | {"score_clip": None},
    "x100, scaled, centred, clipped": {"reward_times": 100} | TAMED,
    "lion": {"lion": True},
}
PLOTS = {
    "Beside TRL": ("defaults", "ppotune", "trl"),
    "Estimators": ("gae", "grpo", "rloo", "reinforce++"),
    "Reward scale and optimizer": ("gae", *list(VARIANTS)[3:]),
}


def runs(python, library, settings, seeds, **variables):
    command = [python, HERE / "sentiment.py", library]
    command.append(json.dumps([settings | {"seed": seed} for seed in seeds]))
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        raise SystemExit(f"{done.stderr[-2000:]}\n{library} failed with {settings}")
    return [json.loads(line) for line in done.stdout.splitlines()[-len(seeds) :]]


def store(name, histories):
    results = json.loads(RESULTS.read_text()) if RESULTS.exists() else {}
    lines = (f"{json.dumps(k)}: {json.dumps(v)}" for k, v in (results | {name: histories}).items())
    RESULTS.write_text("{\n" + ",\n".join(lines) + "\n}\n")


def peer(arguments):
    contestants = {
        "defaults": (sys.executable, "ppotune", TIMED | {"defaults": True}),
        "ppotune": (sys.executable, "ppotune", TIMED),
        "trl": (arguments.peer, "trl", TIMED),
    }
    histories = {name: [] for name in contestants}
    # They take turns, because a machine's speed drifts over half an hour.
    for seed, name in product(SEEDS, contestants):
        histories[name] += runs(*contestants[name], [seed])
        store(name, histories[name])


def variants(arguments):
    def run(name):
        settings = VARIANTS[name] | {"iterations": VARIANT_ITERATIONS}
        return runs(sys.executable, "ppotune", settings, SEEDS, OMP_NUM_THREADS="1")

    names = arguments.only
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        for name, histories in zip(names, pool.map(run, names), strict=True):
            store(name, histories)


def column(histories, name):
    return np.array([[record[name] for record in history] for history in histories])


def spread(values, digits=2, middle=np.mean):
    values = [each for each in values if not np.isnan(each)]
    return f"{middle(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def on_reaching(history, share):
    """Iterations, seconds and KL. An iteration's KL is that of the policy before its updates."""
    pairs = zip_longest(history, history[1:], fillvalue={"kl": np.nan})
    for number, (record, following) in enumerate(pairs, 1):
        if record["held_out"] >= share:
            return number, record["seconds"], following["kl"]
    return (np.inf,) * 3


def reward_at(histories, low, high):
    """The mean reward of the batches whose KL lies in this band, and its standard error."""
    kl, rewards = column(histories, "kl"), column(histories, "reward")
    chosen = rewards[(low <= kl) & (kl < high)]
    if len(chosen) < 2:
        return "too few"
    return f"{chosen.mean():.2f} ± {chosen.std(ddof=1) / len(chosen) ** 0.5:.2f}"


def report(_):
    results = json.loads(RESULTS.read_text())
    # The timed runs begin as the plain variant's would.
    results["gae"] = [history[:VARIANT_ITERATIONS] for history in results["ppotune"][: len(SEEDS)]]
    print("| Run | Held-out share positive | Reward | KL | Entropy |\n|---|---|---|---|---|")
    for name, histories in results.items():
        ends = [column(histories, key)[:, -3:].mean(1) for key in ("reward", "kl", "entropy")]
        held_out = spread([history[-1]["held_out"] for history in histories])
        cells = held_out, spread(ends[0]), spread(ends[1], 1), f"{ends[2].mean():.1f}"
        print(f"| {name} | {' | '.join(cells)} |")
    bands = (1, 2), (2, 4), (4, 6)
    head = ["Run", "Iterations to 0.9", "Seconds to 0.9", "KL at 0.9"]
    head += [f"Reward at a KL of {low} to {high}" for low, high in bands]
    print(f"\n| {' | '.join(head)} |\n{'|---' * len(head)}|")
    for name in PLOTS["Beside TRL"]:
        reached = zip(*(on_reaching(history, 0.9) for history in results[name]), strict=True)
        # Unlike a mean, a median can count a run that never gets there.
        cells = [spread(values, 1, np.median) for values in reached]
        cells += [reward_at(results[name], *band) for band in bands]
        print(f"| {name} | {' | '.join(cells)} |")
    draw(results)


def draw(results):
    figure = Figure(figsize=(11, 6), layout="constrained")
    for (title, names), (top, bottom) in zip(PLOTS.items(), figure.subplots(2, 3).T, strict=True):
        along = "seconds" if "trl" in names else "iteration"
        for name in names:
            kl, rewards, seconds = (column(results[name], k) for k in ("kl", "reward", "seconds"))
            places = seconds.mean(0) if along == "seconds" else np.arange(kl.shape[1]) + 1
            top.plot(places, rewards.mean(0))
            top.fill_between(places, rewards.min(0), rewards.max(0), alpha=0.15)
            bottom.plot(kl.mean(0), rewards.mean(0), marker=".", label=name)
        top.set(title=title, xlabel=along, ylabel="reward")
        bottom.set(xlabel="KL", ylabel="reward")
        bottom.legend(frameon=False, fontsize="small", loc="lower right")
    figure.savefig(HERE.parent / "docs" / "learning.png", dpi=90, metadata={"Software": None})


if __name__ == "__main__":
    tasks = {"peer": peer, "variants": variants, "report": report}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("task", choices=tasks)
    parser.add_argument("--peer", help="a Python that has peer-requirements.txt")
    parser.add_argument("--only", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    arguments = parser.parse_args()
    if arguments.task == "peer" and not arguments.peer:
        parser.error("the task peer needs --peer")
    tasks[arguments.task](arguments)

"""Writes the folder of a run that never ran, so that the pages can be tested at full size."""

import json
import random
from pathlib import Path
from statistics import fmean, pstdev

from ppotune.run.estimates import by_prompt, reward_interval
from ppotune.run.history import History
from ppotune.run.report.page import render_report
from ppotune.run.settings import RunSettings
from ppotune.run.settings_file import as_yaml


def _sample(rng, task, skill, reward):
    boxes, each = 2 + task % 11, 3 + task // 11
    question = f"A shop has {boxes} boxes of {each} ferns. How many ferns does it have?"
    chat = [
        {"role": "system", "content": "Work it out, and end with the number."},
        {"role": "user", "content": question},
    ]
    is_right = rng.random() < skill
    is_cut = not is_right and rng.random() < 0.15
    start = f"There are {boxes} boxes, and each holds {each} ferns, so I multiply"
    end = f": {boxes} * {each} = {boxes * each + (not is_right)}."
    return {
        "prompt": "".join(f"{m['role']}\n{m['content']}\n" for m in chat) + "assistant\n",
        "reply": start if is_cut else start + end,
        "reward": float(is_right),
        "rewards": {reward: float(is_right)},
        "finish_reason": "length" if is_cut else "stop",
        "columns": {"answer": boxes * each},
        "prompt_messages": chat,
    }


def _means(samples, reward):
    scores = [each["reward"] for each in samples]
    return {
        "reward": fmean(scores),
        "reward_std": pstdev(scores),
        f"reward/{reward}": fmean(scores),
        "reply_tokens": fmean(len(each["reply"].split()) for each in samples),
        "unfinished": fmean(each["finish_reason"] == "length" for each in samples),
    }


def write(folder, iterations=50, held_out=range(64), reward_name="is_right", **given):
    """The model gets better at sums. `held_out` numbers the evaluation's prompts."""
    given = {"model": "garden/fern-0.5b", "prompts": "sums.jsonl"} | given
    settings = RunSettings(output_dir=str(folder), iterations=iterations, **given)
    rng, logs = random.Random(settings.seed), {"metrics": [], "evaluations": [], "samples": []}
    for done in range(iterations + 1):
        stamp, skill = {"iteration": done, "updates": 2 * done}, 0.85 - 0.6 * 0.95**done
        if done:
            tasks = rng.sample(range(100, 900), settings.batch_size)
            batch = [_sample(rng, task, skill, reward_name) for task in tasks]
            logs["samples"] += [stamp | {"stage": "train"} | each for each in batch]
            measured = {
                "objective/kl": 4 * (1 - 0.95**done) + rng.random() / 3,
                "ppo/learning_rate": settings.learning_rate or min(done, 8) * 1e-6,
                "ppo/policy/entropy": 1.5 - skill,
                **{"time/sample": 2.0, "time/reward": 0.1, "time/train": 1.5},
            }
            logs["metrics"].append(stamp | _means(batch, reward_name) | measured)
        if held_out and (done % settings.eval_every == 0 or done == iterations):
            batch = [_sample(rng, task, skill, reward_name) for task in held_out]
            logs["samples"] += [stamp | {"stage": "eval"} | each for each in batch]
            low, high = reward_interval(by_prompt([each["reward"] for each in batch], held_out))
            interval = {"reward_low": low, "reward_high": high, "time/evaluate": 4.0}
            logs["evaluations"].append(stamp | _means(batch, reward_name) | interval)

    folder = Path(folder)
    folder.mkdir(parents=True)
    (folder / "settings.yaml").write_text(as_yaml(settings))
    for name, records in logs.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    return folder, settings


def report(folder, settings, status="Finished"):
    page = folder / "report.html"
    page.write_text(render_report(History.read(folder), settings, status, folder.name), "utf-8")
    return page

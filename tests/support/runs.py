"""A small run, for the tests of `train` and of the command."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file

import ppotune

PROMPTS = [f"w{i} w{i + 1}" for i in range(1, 31)]
SETTINGS = {
    "iterations": 4,
    "batch_size": 4,
    "mini_batch_size": 2,
    "ppo_epochs": 1,
    "chat": False,
    "advantage_estimator": "gae",
    "max_new_tokens": 5,
    "learning_rate": 1e-3,
    "progress": False,
}


def high_words(outputs):
    return [sum(word >= "w5" for word in output.split()) for output in outputs]


def train(model, output_dir, reward=high_words, prompts=PROMPTS, **settings):
    return ppotune.train(model, prompts, reward, output_dir=output_dir, **SETTINGS | settings)


def log(folder, name="metrics"):
    """A log's records, without the timings, which differ from run to run."""
    lines = Path(folder, f"{name}.jsonl").read_text().split("\n")[:-1]
    timings = ("time/", "tokens_per")
    return [
        {k: v for k, v in json.loads(line).items() if not k.startswith(timings)} for line in lines
    ]


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def saved_weights(folder):
    """All that a model folder holds, in the order of the names."""
    files = [*Path(folder).glob("*.safetensors"), Path(folder, "value_head/head.safetensors")]
    weights = {name: weight for file in files for name, weight in load_file(file).items()}
    return torch.cat([weights[name].flatten() for name in sorted(weights)])


def assert_same_run(first, second):
    for name in ("metrics", "evaluations", "samples"):
        assert log(first, name) == log(second, name)
    files = sorted(p.relative_to(first) for p in Path(first).rglob("*.safetensors"))
    models = [file for file in files if "state" not in file.parts]
    assert models
    for file in models:
        ours, theirs = load_file(Path(first, file)), load_file(Path(second, file))
        assert all(ours[name].equal(theirs[name]) for name in theirs)

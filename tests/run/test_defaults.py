"""What a run chooses if it is told nothing, and what it says of that."""

import math
import re
from itertools import count
from pathlib import Path

import pytest
import runs
import tiny
import yaml

import ppotune
from ppotune import InputError
from ppotune.cli.train import parse

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
SHOWN = ("chat", "max_new_tokens", "advantage_estimator", "samples_per_prompt")


def train(prompts=runs.PROMPTS, template=tiny.CHAT_TEMPLATE, context=2048, **settings):
    model = tiny.language_model("llama", max_position_embeddings=context)
    # Most tokens end a response, so that none is long.
    settings = {"generation_kwargs": {"eos_token_id": list(range(32))}, "eval_size": 0} | settings
    settings = {"reward": runs.high_words, "output_dir": "run", "fast_paths": False} | settings
    length = {} if {"epochs", "iterations"} & {*settings} else {"iterations": 1}
    return ppotune.train(
        model, prompts, tokenizer=tiny.tokenizer(chat_template=template), **settings | length
    )


def chosen():
    saved = yaml.safe_load(Path("run/settings.yaml").read_text())
    return tuple(saved[name] for name in SHOWN)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, (True, 512, "grpo", 8)),
        ({"context": 128, "batch_size": 12}, (True, 64, "grpo", 6)),
        (
            {"prompts": [[{"role": "user", "content": "w1"}]], "chat": False},
            (False, 512, "grpo", 8),
        ),
        ({"prompts": ["w2 w1 <eos> w3 "]}, (False, 512, "grpo", 8)),
        ({"dynamic_sampling": True, "samples_per_prompt": 2}, (True, 512, "grpo", 2)),
        ({"chat": False}, (False, 32, "gae", None)),
        ({"template": None}, (False, 32, "gae", None)),
        ({"batch_size": 1}, (True, 512, "gae", None)),
        ({"samples_per_prompt": 1}, (True, 512, "gae", 1)),
        ({"lam": 1.0, "max_new_tokens": 32}, (True, 32, "gae", None)),
        ({"num_value_layers": 1}, (True, 512, "gae", None)),
        (
            {"value_model": tiny.classifier(["value"], max_position_embeddings=2048)},
            (True, 512, "gae", None),
        ),
        ({"advantage_estimator": "gae"}, (True, 512, "gae", None)),
    ],
)
def test_the_defaults_follow_the_model_and_the_prompts(given, expected):
    (line,) = train(**given).metrics
    assert chosen() == expected
    assert line["ppo/updates"] == 1
    assert ("ppo/val/vpred" in line) == (expected[2] == "gae")
    assert runs.log("run", "samples")[0]["prompt"].startswith("w2 w") or not expected[0]


def test_a_resumed_run_keeps_what_it_had():
    train(chat=False, ppo_epochs=2, mini_batch_size=16)
    unset = dict.fromkeys(SHOWN)
    assert train(resume=True, iterations=2, **unset).metrics[-1]["ppo/updates"] == 4
    assert chosen() == (False, 32, "gae", None)


def test_groups_that_plain_text_lacks_are_still_refused():
    with pytest.raises(InputError, match="dynamic_sampling needs groups"):
        train(chat=False, dynamic_sampling=True)


@pytest.mark.parametrize(("epochs", "iterations"), [(1, 3), (2, 5), (0.1, 1)])
def test_epochs_are_passes_over_the_prompts(epochs, iterations):
    assert len(train(runs.PROMPTS[:10], epochs=epochs).metrics) == iterations
    drawn = {each["prompt"] for each in runs.log("run", "samples")}
    assert len(drawn) == min(10, 4 * iterations)


def test_a_length_in_another_unit_extends_a_run():
    train(runs.PROMPTS[:4], epochs=1)
    typed = parse(["--output-dir", "run", "--resume", "--iterations", "3"])
    assert (typed.epochs, typed.length) == (None, 3)
    assert len(train(runs.PROMPTS[:4], resume=True, iterations=2).metrics) == 2


def test_epochs_need_an_end_and_no_other_length(monkeypatch):
    monkeypatch.setattr("ppotune.data.prompt_set._HEAD_OF_AN_ITERATOR", 5)
    with pytest.raises(InputError, match="a stream has none"):
        train((f"w{n % 60}" for n in count()), epochs=1)
    with pytest.raises(InputError, match="iterations and epochs exclude each other"):
        train(epochs=1, iterations=1)


@pytest.mark.parametrize("warmup", [2, 0.5])
def test_a_warm_up_is_a_count_or_a_share(warmup):
    lines = train(iterations=4, warmup=warmup, learning_rate=3e-3).metrics
    assert [each["ppo/learning_rate"] for each in lines] == pytest.approx([1e-3, 2e-3, 3e-3, 3e-3])
    assert parse(["--warmup", str(warmup)]).warmup == warmup


def test_a_run_says_what_it_will_do_and_what_goes_wrong_as_it_does(capsys):
    rewards = {
        "flat": lambda outputs: [1] * len(outputs),
        "zero": lambda outputs: [0] * len(outputs),
    }
    train(
        reward=rewards,
        lora=True,
        iterations=3,
        fast_paths=True,
        generation_kwargs={},
        max_new_tokens=2,
    )
    printed = capsys.readouterr().out
    opening, progress = printed.split("\n1/3", 1)
    for fact in ("LoRA adapter", "grpo, with no critic, groups of 8", "30 chats", "up to 2 tokens"):
        assert fact in opening
    assert "sampled by ppotune" in opening
    assert "3 iterations" in opening
    assert re.match(r"  reward 1.000 \(flat 1, zero 0\)  KL 0.00  length 2  cut off \d+%", progress)
    before, after = progress.split("\n2/3", 1)
    assert "Note: All rewards in a batch are equal" in before
    assert "Note:" not in after.partition("\n3/3")[0]


def test_a_callback_gets_the_evaluation_that_follows_its_iteration():
    seen = []

    def watch(metrics):
        seen.append(metrics.get("eval/reward", math.nan))
        return metrics["iteration"] == 3

    result = train(callbacks=[watch], iterations=9, eval_size=3, eval_every=2)
    assert [each["iteration"] for each in result.evaluations] == [0, 2, 3]
    assert seen == pytest.approx([math.nan, result.evaluations[1]["reward"], math.nan], nan_ok=True)

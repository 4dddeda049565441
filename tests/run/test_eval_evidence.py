"""What `eval` takes from a run, what it says of a gain, and the responses that it saves."""

import json
import shutil
from html import escape
from pathlib import Path

import pytest
import runs
import tiny

import ppotune
from ppotune import InputError
from ppotune.cli.main import main

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
REWARD = "def size(outputs):\n    return [len(output) for output in outputs]\n"


@pytest.fixture
def run(model_folder):
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    Path("judge.py").write_text(REWARD)
    settings = {"system_prompt": "w9", "eval_size": 5, "seed": 3, "iterations": 1}
    return runs.train(model_folder, "run", "judge.py:size", "prompts.txt", **settings)


def prompts_of(result):
    return [each["prompt"] for each in result["responses"]]


def test_a_runs_model_gets_its_settings_and_its_held_out_prompts(run, monkeypatch, tmp_path):
    held_out = [each["prompt"] for each in runs.log("run", "samples")][-5:]
    for options in ({}, {"config": "run/settings.yaml"}):
        result = ppotune.evaluate("run", return_responses=True, **options)
        assert (result["reward"], prompts_of(result)) == (run.evaluations[-1]["reward"], held_out)
    monkeypatch.chdir("run")
    reseeded = ppotune.evaluate(tmp_path / "run", seed=4, return_responses=True)
    assert prompts_of(reseeded) == held_out
    assert reseeded["responses"] != result["responses"]


def test_what_is_given_replaces_the_runs_own(run):
    result = ppotune.evaluate("run", ["w7"], runs.high_words, return_responses=True)
    assert prompts_of(result) == ["w3 w9 w2 w7 w3"]
    assert [name for name in result if name.startswith("reward/")][::3] == ["reward/high_words"]


def test_best_is_not_judged_with_the_draws_that_chose_it(run, caplog):
    result = ppotune.evaluate("run/best")
    assert result["reward"] not in [each["reward"] for each in run.evaluations]
    assert "best/ was chosen on these prompts" in caplog.text


def test_code_that_came_with_a_model_runs_only_if_trusted(run):
    shutil.copy("judge.py", "run")
    settings = Path("run/settings.yaml")
    settings.write_text(settings.read_text().replace("judge.py", "run/judge.py"))
    with pytest.raises(InputError, match=r"run/judge.py, which is code that came with the model"):
        ppotune.evaluate("run")
    assert ppotune.evaluate("run", trust_remote_code=True)["reward"] > 0


def test_repeated_prompts_do_not_narrow_an_interval(model_folder):
    def interval(prompts):
        result = ppotune.evaluate(
            model_folder, prompts, runs.high_words, greedy=True, max_new_tokens=5
        )
        return result["prompts"], result["reward_low"], result["reward_high"]

    assert interval(runs.PROMPTS[:8] * 5) == pytest.approx(interval(runs.PROMPTS[:8]))


@pytest.fixture
def compared(model_folder):
    """Gives the result of a model against a baseline that ends fewer of its responses."""

    def compare(**options):
        rewards = {
            "high": (runs.high_words, 0.5),
            "odd": lambda prompts: [None, 1] * (len(prompts) // 2),
        }
        options |= {"generation_kwargs": {"eos_token_id": list(range(12))}, "max_new_tokens": 4}
        options |= {"chat": False}
        options |= {"metric_fn": lambda outputs: {"size": list(map(len, outputs)), "one": 1}}
        prompts = [f"{text} <b>" for text in runs.PROMPTS]
        return ppotune.evaluate(
            model_folder, prompts, rewards, baseline=other, unfinished_penalty=2, **options
        )

    other = tiny.saved(tiny.language_model("llama", seed=5), "other")
    return compare


def test_each_figure_has_its_difference_and_the_gain_its_sources(compared):
    result = compared(return_responses=True)
    for name in ("reward/high", "reward/odd", "metrics/size", "reply_tokens", "unfinished"):
        assert result[f"{name}_low"] <= result[name] <= result[f"{name}_high"]
        difference = result[f"difference/{name}"]
        assert difference == pytest.approx(result[name] - result["baseline"][name])
        assert result[f"difference/{name}_low"] < difference < result[f"difference/{name}_high"]
    assert "metrics/one_low" not in result
    sources = [result[f"gain/{name}"] for name in ("reward/high", "reward/odd", "unfinished")]
    assert sum(sources) == pytest.approx(result["difference"])
    both = [
        each["difference"]
        for each in result["responses"]
        if each["finish_reason"] == each["baseline"]["finish_reason"] == "stop"
    ]
    assert 1 < result["prompts_finished"] == len(both) < 30
    assert result["difference_finished"] == pytest.approx(sum(both) / len(both))
    assert result["gain/cut_off"] == pytest.approx(result["difference"] - sum(both) / len(both))


def test_the_responses_are_saved_as_lines_or_side_by_side(compared):
    responses = compared(output="out/a.jsonl", return_responses=True)["responses"]
    saved = list(map(json.loads, Path("out/a.jsonl").read_text().splitlines()))
    assert [each["baseline"]["reply"] for each in saved] == [
        r["baseline"]["reply"] for r in responses
    ]
    assert "responses" not in compared(output="out/a.jsonl")
    compared(output="a.html")
    page = Path("a.html").read_text()
    assert "<b>" not in page
    assert "prompts that both finished" in page
    by_place = sorted(responses, key=lambda each: page.index(f">{escape(each['prompt'])}<"))
    sizes = [abs(each["difference"]) for each in by_place]
    assert sizes == sorted(sizes, reverse=True)


@pytest.mark.parametrize(
    ("name", "message"), [("mine.jsonl", "did not write it"), ("a.csv", r"\.jsonl or")]
)
def test_an_output_never_replaces_a_users_file(name, message):
    Path(name).write_text('{"prompt": "w1"}')
    with pytest.raises(InputError, match=message):
        ppotune.evaluate("no model is loaded", ["w1"], runs.high_words, output=name)


def test_the_command_says_where_a_gain_comes_from(run, model_folder, capsys):
    main(["eval", "--model", "run", "--baseline", model_folder, "--unfinished-penalty", "1"])
    printed = capsys.readouterr().out
    assert printed.split()[:3] == ["model", "baseline", "difference"]
    assert "from size, " in printed
    assert "from unfinished_penalty" in printed

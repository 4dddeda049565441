"""`ppotune compare` says what cannot be compared, and shows the values that runs used."""

import json
import re
from pathlib import Path

import logged_runs
import pytest
from pages import Page

from ppotune.cli.main import main
from ppotune.run.report.charts import Chart

OLD_RUNS = sorted((Path(__file__).parents[1] / "formats").glob("*/run"))
SCORES = {"First evaluation", "Latest evaluation", "Gain"}
pytestmark = pytest.mark.usefixtures("in_tmp_path")


@pytest.fixture(autouse=True)
def blank_charts(monkeypatch):
    monkeypatch.setattr(Chart, "svg", lambda *_: b"")


def write(name, **changes):
    return logged_runs.write(name, **{"iterations": 10, "held_out": range(8)} | changes)[0]


def compare(*folders):
    """The page, its rows by their first cell, its caveats, and the columns that it warns of."""
    main(["compare", *map(str, folders)])
    html = Path("comparison.html").read_text("utf-8")
    page = Page(html)
    caveats = [Page(each).text for each in re.findall('(?s)<div class="finding">.*?</div>', html)]
    marked = {cell.partition(" not")[0] for cell in page.rows[0] if "not comparable" in cell}
    return html, {name: cells for name, *cells in page.rows}, caveats, marked


@pytest.mark.parametrize(
    ("changes", "words", "columns"),
    [
        ({"reward_name": "is_close"}, "b: rewards is_close", {*SCORES, "Training reward"}),
        ({"reward_weights": [2]}, "b: reward_weights 2", {*SCORES, "Training reward"}),
        ({"unfinished_penalty": 1}, "b: unfinished_penalty 1", {*SCORES, "Training reward"}),
        ({"held_out": range(5, 15)}, "b: 10 prompts, 3 in common", SCORES),
        ({"prompts": "other.csv"}, "b: other.csv", {"Training reward"}),
        ({"ref_model": "big"}, "a: reference garden/fern-0.5b", {"KL"}),
        ({"model": "big"}, "b: reference big", {"KL"}),
        ({"revision": "v2"}, "b: reference garden/fern-0.5b at v2", {"KL"}),
        ({"kl_penalty": "mse"}, "b: kl_penalty mse", {"KL"}),
        ({"eval_generation_kwargs": {"max_new_tokens": 99}}, "b: max_new_tokens 99", set()),
        ({"eval_generation_kwargs": {"do_sample": False}}, "do_sample", set()),
        ({"batch_size": 8}, "b: 8 responses each", set()),
    ],
)
def test_each_reason_is_named_and_marks_the_figures_it_spoils(changes, words, columns, capsys):
    html, _, (caveat,), marked = compare(write("a"), write("b", **changes))
    assert words in caveat
    assert marked == columns
    assert ("Not comparable between these runs" in html) == bool(columns)
    assert f"Note: {caveat.splitlines()[0]}" in capsys.readouterr().out


@pytest.mark.parametrize(
    "changes",
    [
        {"seed": 1, "learning_rate": 1e-3, "advantage_estimator": "grpo", "iterations": 3},
        {"reward_weights": [1.0], "reward": ["rewards.py:is_right"]},
        {"prompts": "./sums.jsonl", "held_out": range(7, -1, -1)},
        {"model": "tuned", "ref_model": "garden/fern-0.5b"},
        {"held_out": ()},
    ],
)
def test_runs_that_measure_the_same_get_no_caveat(changes):
    assert compare(write("a"), write("b", **changes))[2:] == ([], set())


def test_a_reward_that_was_edited_under_its_name_is_found_out():
    log = write("b") / "samples.jsonl"
    samples = map(json.loads, log.read_text().splitlines())
    log.write_text("".join(json.dumps(s | {"reward": s["reward"] + 5}) + "\n" for s in samples))
    _, _, (caveat,), marked = compare(write("a"), "b")
    assert "the reward was edited" in caveat
    assert "Gain" in marked


def test_without_its_samples_a_run_is_not_assumed_to_have_the_same_prompts():
    (write("b") / "samples.jsonl").unlink()
    _, _, (caveat,), _ = compare(write("a"), "b")
    assert "not known" in caveat


def test_unset_settings_show_the_values_that_were_used():
    given = {"learning_rate": 1e-3, "horizon": 500.0, "advantage_estimator": "grpo"}
    first = write("a", advantage_estimator="gae", lora=True, lora_rank=4)
    html, rows, _, _ = compare(first, write("b", cliprange_high=0.2, **given))
    assert rows["learning_rate"] == ["a steered from 1e-06 to 8e-06", "b 0.001"]
    assert rows["horizon"] == ["a 2000.0", "b 500.0"]
    assert rows["samples_per_prompt"] == ["a 1", "b 4"]
    assert rows["kl_in_loss"] == ["a false", "b true"]
    assert rows["lora_alpha"] == ["a 8", "b unset"]
    assert "cliprange_high" not in rows
    assert "\neval_size: 8\n" in html
    assert "null" not in Page(html).text


@pytest.mark.parametrize("estimator", ["own.py:estimate", "<function estimate>"])
def test_a_users_estimator_is_not_run_to_find_its_group_size(estimator):
    Path("own.py").write_text("open('ran', 'w').close()")
    file = write("b", advantage_estimator="rloo") / "settings.yaml"
    file.write_text(file.read_text().replace(": rloo", f": {estimator}"))
    rows = compare(write("a", advantage_estimator="gae"), "b")[1]
    assert rows["samples_per_prompt"] == ["a 1", "b 4"]
    assert not Path("ran").exists()


def test_runs_of_older_versions_compare_with_each_other():
    html, rows, _, _ = compare(*OLD_RUNS)
    assert all("on 3 prompts" in rows[f"{run.parent.name}/run"][3] for run in OLD_RUNS)
    assert "\nsamples_per_prompt: 1\n" in html


@pytest.mark.parametrize(
    ("reward", "shared", "name"),
    [
        ("judge", {"judge_model": "m"}, "judge_rubric"),
        ("judge", {"judge_rubric": "Be brief."}, "judge_model"),
        ("exact_match", {}, "answer_column"),
        ("teacher", {}, "teacher_model"),
    ],
)
def test_a_reward_of_the_same_name_may_be_another(reward, shared, name):
    folders = [write(each, reward_name=reward, **shared | {name: each}) for each in "ab"]
    _, _, (caveat,), marked = compare(*folders)
    assert (f"b: {name} b" in caveat, marked) == (True, {*SCORES, "Training reward"})

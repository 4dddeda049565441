"""What the top of the report claims, and which samples the page holds."""

import math
import re
from pathlib import Path
from statistics import fmean

import logged_runs
import numpy as np
import pytest
import runs
from pages import Page

from ppotune.run.estimates import paired_difference
from ppotune.run.history import History
from ppotune.run.report.page import render_report
from ppotune.run.settings import RunSettings

OLD_RUNS = sorted((Path(__file__).parents[1] / "formats").glob("*/run"))
pytestmark = pytest.mark.usefixtures("without_charts")


def report(history, **settings):
    return render_report(history, RunSettings(**settings), "Finished", "run")


def words(html):
    return " ".join(Page(html).text.split())


def figures(html):
    return dict(re.findall("<dt>(.*?)</dt><dd>(.*?)</dd>", re.sub("</?(b|small)\\b.*?>", "", html)))


def options(html):
    return re.findall("<option[^>]*>(.*?)</option>", html)[1:]


def evaluated(*evaluations, start=0, **entries):
    """Each evaluation is a list of (prompt, reward), and they are ten iterations apart."""
    history = History()
    for number, scores in enumerate(evaluations):
        stamp = dict.fromkeys(("iteration", "updates"), start + 10 * number)
        history.evaluations.append(stamp | {"reward": fmean(x for _, x in scores)})
        sample = stamp | {"stage": "eval", "reply": "r"} | entries
        history.add_texts(sample | {"prompt": prompt, "reward": x} for prompt, x in scores)
    return history


def gain_of(after, before):
    mean, low, high = paired_difference(np.array(after, float), np.array(before, float))
    return f"{mean:+.3f} 95% interval: {low:+.3f} to {high:+.3f}"


def test_the_gain_pairs_equal_prompts_and_counts_each_once():
    before = [("a", 1), ("a", 3), ("b", 2), ("c", 5), ("gone", 90), ("unscored", math.nan)]
    after = [("new", -90), ("c", 9), ("b", 5), ("a", 4), ("a", 6), ("unscored", 7)]
    history = evaluated(before, after)
    history.evaluations[0]["unfinished"], history.evaluations[1]["unfinished"] = 0.72, 0.004
    html = report(history)
    shown = figures(html)
    assert shown["Gain in evaluation"] == gain_of([[5], [5], [9]], [[2], [2], [5]])
    assert shown["Evaluation prompts"].startswith("3 ")
    assert shown["Responses cut off"] == "0.4% 72% at the start"
    assert "scores higher after iteration 10 than at the start" in words(html)
    assert "went from 72% to 0.4%" in words(html)


@pytest.mark.parametrize(
    ("after", "verdict"),
    [
        ([("a", 2), ("b", 1), ("c", 4)], "The interval includes 0"),
        ([("a", -9), ("b", -8.1), ("c", -7)], "scores lower"),
        ([("a", 5)], "too few prompts for an interval"),
        ([("x", 5), ("y", 6)], "No gain is given"),
        ([("a", math.inf), ("b", math.nan)], "No gain is given"),
    ],
)
def test_no_more_is_claimed_than_the_prompts_show(after, verdict):
    text = words(report(evaluated([("a", 1), ("b", 2), ("c", 3)], after)))
    assert verdict in text
    assert "scores higher" not in text


@pytest.mark.parametrize("openings", ["aaaaaa", "abcdef"])
def test_episodes_whose_task_the_environment_draws_count_one_by_one(openings):
    scores = list(zip(openings, [1, 2, 3, 3, 5, 8], strict=True))
    shown = figures(report(evaluated(scores[:3], scores[3:], messages=[])))
    assert shown["Gain in evaluation"] == gain_of([[3], [5], [8]], [[1], [2], [3]])


def test_a_date_in_the_template_does_not_part_a_chat_from_itself():
    chat = [{"role": "user", "content": "Name a fern."}]
    history = evaluated([("1 May", 0)], [("2 May", 1)], prompt_messages=chat)
    assert figures(report(history))["Evaluation prompts"].startswith("1 ")
    assert len(history.before_and_after(6)) == 1


def test_each_evaluation_is_labelled_with_its_iteration():
    scores = [("a", 1), ("b", 2)]
    alone = report(evaluated(scores))
    assert Page(alone).rows[:2] == [["Evaluation", "At the start"], ["reward", "1.500"]]
    assert not figures(alone)
    late = report(evaluated(scores, scores, start=20))
    assert Page(late).rows[0] == ["Evaluation", "After iteration 20", "After iteration 30"]
    assert "at the start" not in words(late).lower()


def test_a_score_that_was_picked_for_being_high_is_not_passed_off_as_fair():
    peaked = evaluated(*([("a", x), ("b", x + 1)] for x in (0, 7, 3)))
    assert figures(report(peaked))["Gain in evaluation"].startswith("+3.000")
    assert re.search(r"7\.500, after iteration 10\. .* overstate", words(report(peaked)))
    rising = evaluated(*([("a", x), ("b", x + 1)] for x in (0, 3, 7)))
    assert "overstate" not in words(report(rising))
    assert "too high" in words(report(rising, stop_at_reward=7))
    assert "too high" not in words(report(rising, stop_at_reward=8))


def test_a_change_of_rewards_is_not_credited_to_the_model():
    history = evaluated([("a", 0)], [("a", 1)])
    history.evaluations[1]["reward/new"] = 1
    assert "The rewards changed during the run" in words(report(history))


@pytest.mark.parametrize(
    ("count", "change", "level"),
    [
        (1, None, "1.000 in iteration 1"),
        (3, "+2.000", "3.000 in iteration 3, and 1.000 in iteration 1"),
        (50, "+45.000", "48.000 in iterations 46 to 50, and 3.000 in iterations 1 to 5"),
    ],
)
def test_a_run_without_evaluation_shows_its_training_batches_as_such(count, change, level):
    metrics = [{"iteration": i, "reward": i, "unfinished": 0.25} for i in range(1, count + 1)]
    html = report(History(metrics))
    shown = figures(html)
    assert shown.get("Change in training reward") == (change and f"{change} not a held-out result")
    assert shown["Training reward"] == level
    assert shown["Responses cut off"].startswith("25%")
    assert "This run has no evaluation" in words(html)


def test_a_run_of_default_size_is_on_the_page_whole(tmp_path):
    html = logged_runs.report(*logged_runs.write(tmp_path / "run")).read_text("utf-8")
    assert options(html) == [
        "Evaluation after iteration 50 (all 64)",
        *(f"Iteration {i} (all 32)" for i in range(50, 0, -1)),
        "Evaluation at the start (all 64)",
    ]


@pytest.mark.parametrize(("count", "size", "length"), [(501, 32, 900), (9, 512, 5000)])
def test_a_large_run_keeps_its_latest_iteration_whole_and_spans_the_rest(count, size, length):
    history = History()
    for i in range(1, count + 1):
        stamp = {"iteration": i, "updates": i, "stage": "train"}
        history.add_texts([stamp | {"prompt": "p", "reply": "r" * length, "reward": 0}] * size)
    html = report(history)
    latest, *earlier = options(html)
    assert latest == f"Iteration {count} (all {size})"
    assert all(("(all 32)" if size == 32 else "(64 of 512)") in each for each in earlier)
    places = [count, *(int(each.split()[1]) for each in earlier)]
    assert places[-1] == 1
    assert max(-np.diff(places)) <= count / 2
    assert len(html.encode()) < 2_600_000


@pytest.mark.parametrize("folder", OLD_RUNS, ids=lambda folder: folder.parent.name)
def test_the_logs_of_older_versions_give_a_result_and_all_their_samples(folder):
    html, count = report(History.read(folder)), len(runs.log(folder, "samples"))
    assert "95% interval" in figures(html)["Gain in evaluation"]
    assert f"{count} of the {count} in samples.jsonl" in words(html)


def test_a_run_is_named_after_its_folder_and_shows_the_roles_of_its_chats(model_folder, tmp_path):
    runs.train(model_folder, tmp_path / "ferns", iterations=1, chat=True, system_prompt="w7")
    for sample in runs.log(tmp_path / "ferns", "samples"):
        system, user = sample["prompt_messages"]
        assert system == {"role": "system", "content": "w7"}
        assert user["content"] in runs.PROMPTS
    html = (tmp_path / "ferns" / "report.html").read_text("utf-8")
    assert "<title>ferns · " in html
    assert {*re.findall(r'class="role">(\w+)', html)} == {"system", "user"}

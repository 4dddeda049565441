import math
import re
from base64 import b64encode
from hashlib import sha256
from pathlib import Path

import agents
import pytest
import runs
from pages import HOSTILE, SHOWN, Page, plotted

from ppotune.distributed.comm import Comm
from ppotune.run.history import History, diagnose
from ppotune.run.logger import RunLogger
from ppotune.run.output_dir import OutputDir
from ppotune.run.report.charts import CHARTS, Chart
from ppotune.run.report.page import render_report
from ppotune.run.report.terminal import Terminal
from ppotune.run.settings import RunSettings

V1 = Path(__file__).parents[1] / "formats" / "v1" / "run"
HEALTHY = {
    "objective/kl": 2.0,
    "ppo/policy/entropy": 3.0,
    "reward_std": 0.5,
    "unfinished": 0.1,
    "reply_tokens": 10,
}


@pytest.mark.filterwarnings("ignore:KL is negative")
def test_the_report_is_one_offline_file_that_grows_with_the_run(model_folder, tmp_path):
    seen = []

    def reward(outputs):
        report = tmp_path / "report.html"
        seen.append(report.exists() and "Running, after 1 iteration" in report.read_text())
        return runs.high_words(outputs)

    runs.train(model_folder, tmp_path, reward)
    page = Page((tmp_path / "report.html").read_text())
    assert any(seen)
    assert "Finished, after 4 iterations" in page.text
    assert runs.log(tmp_path, "samples")[-1]["reply"] in page.text
    assert {"Reward in evaluation", "Learning rate", "Value fit"} < set(page.charts)
    assert len(page.sources) == len(page.charts)
    assert all(source.startswith("data:image/svg+xml") for source in page.sources)


def test_texts_stay_text_in_the_page_and_the_terminal(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    history = History()
    text = {"stage": "eval", "prompt": HOSTILE, "reply": HOSTILE, "reward": 1.0}
    history.add_texts([text | {"updates": 0}, text | {"updates": 4}])
    page = Page(render_report(history, RunSettings(model="<i>"), "Finished", "<i>"))
    # Three times side by side, and twice in each of the two samples.
    assert page.text.count(SHOWN) == 3 + 4
    assert [tag for tag, _ in page.tags if tag in ("script", "i", "img")] == ["script"]
    logger = RunLogger(OutputDir(tmp_path, "best"), RunSettings(), Comm())
    logger.history = history
    with Terminal(logger, []).during_run(0):
        pass
    assert capsys.readouterr().out.count(SHOWN) == 3


@pytest.mark.filterwarnings("ignore:KL is negative")
@pytest.mark.usefixtures("blank_charts")
def test_a_run_that_logged_a_nan_resumes_and_reports_it(model_folder, tmp_path):
    runs.train(model_folder, tmp_path, iterations=1, checkpoint_every=1)
    log = tmp_path / "metrics.jsonl"
    # As the log stores NaN, and of the same length, since the checkpoint knows the log's size.
    stored = r'("(?:ppo/val/var_explained|ppo/policy/entropy)": )([^,]+)'
    log.write_text(re.sub(stored, lambda m: m[1] + "null".ljust(len(m[2])), log.read_text()))
    result = runs.train(model_folder, tmp_path, iterations=2, resume=True)
    assert math.isnan(result.metrics[0]["ppo/policy/entropy"])
    assert "not a finite number" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(
    ("symptom", "words"),
    [
        ({}, []),
        ({"objective/kl": -3.0}, ["KL is negative", "generation_kwargs"]),
        ({"objective/kl": 40.0}, ["running away", "init_kl_coef"]),
        ({"ppo/policy/entropy": 0.2}, ["collapsing", "learning_rate"]),
        ({"objective/kl": None}, ["not a finite number", "learning_rate"]),
        ({"reward_std": 0.0}, ["are equal", "batch_size"]),
        ({"reward_std": 0.0, "objective/equal_groups": 1.0}, ["are equal", "batch_size"]),
        ({"objective/equal_groups": 0.9}, ["no signal", "dynamic_sampling"]),
        ({"objective/equal_groups": 0.5}, []),
        ({"unfinished": 0.9}, ["cut off", "max_new_tokens"]),
    ],
)
def test_an_unhealthy_run_is_named_with_a_setting_to_try(symptom, words):
    findings = diagnose(History([HEALTHY] + [HEALTHY | symptom] * 5), RunSettings())
    assert len(findings) == bool(words)
    assert all(word in findings[0] for word in words)


@pytest.mark.parametrize(
    ("settings", "is_noted"),
    [
        ({}, False),
        ({"stop_sequences": ["."]}, True),
        ({"mask_unfinished": True}, True),
        ({"unfinished_penalty": 1.0}, True),
        ({"generation_kwargs": {"eos_token_id": 5}}, True),
        ({"generation_kwargs": {"eos_token_id": -1, "stop_strings": ["."]}}, True),
    ],
)
def test_responses_that_are_meant_to_be_of_one_length_get_no_note(settings, is_noted):
    settings = RunSettings(**{"generation_kwargs": {"eos_token_id": -1}} | settings)
    assert len(diagnose(History([HEALTHY | {"unfinished": 1.0}]), settings)) == is_noted


@pytest.fixture
def blank_charts(monkeypatch):
    monkeypatch.setattr(Chart, "svg", lambda *_: b"")


def iterations(count, **metrics):
    return [{"iteration": i, "updates": 2 * i, "reward": i} | metrics for i in range(1, count + 1)]


def sample(iteration, stage="train", **entries):
    stamp = {"iteration": iteration, "updates": 2 * iteration, "stage": stage}
    return stamp | {"prompt": "p", "reply": "r", "reward": 1.0} | entries


def report(history, **settings):
    return render_report(history, RunSettings(**settings), "Finished", "run")


def sample_rows(page):
    return [row for row in page.rows if row[0].endswith(("training", "evaluation"))]


def test_names_and_settings_stay_text_and_only_our_script_may_run():
    named = {f"reward/{HOSTILE}": 0.5, f"metrics/{HOSTILE}\ud800": 0.5}
    history = History([], [{"iteration": 0, "updates": 0} | named])
    call = {"function": {"name": HOSTILE, "arguments": {HOSTILE: HOSTILE}}}
    message = {"role": HOSTILE, "name": HOSTILE, HOSTILE: HOSTILE, "tool_calls": [call]}
    notes = {key: {HOSTILE: HOSTILE} for key in ("columns", "extra", "rewards")}
    history.add_texts([sample(1, messages=[message], **notes)])
    html = report(history, model=HOSTILE, system_prompt=HOSTILE + "\u202e")
    page = Page(html)
    assert page.charts == [f"Reward: {SHOWN}", f"Metric: {SHOWN}\\ud800"]
    assert not any("onerror" in attributes for _, attributes in page.tags)
    assert not re.search("[\x1b\u202e\ud800]", html)
    assert sample_rows(page)[0][2].count(SHOWN) == 7
    (script,) = re.findall("<script>(.*?)</script>", html, re.DOTALL)
    (policy,) = (a["content"] for _, a in page.tags if "http-equiv" in a)
    assert policy.startswith("default-src 'none';")
    assert policy.endswith(f"'sha256-{b64encode(sha256(script.encode()).digest()).decode()}'")


@pytest.mark.usefixtures("blank_charts")
def test_the_logs_of_version_1_give_a_report_without_what_they_lack():
    page = Page(report(History.read(V1)))
    assert ["reward", "1.667", "1.667"] in page.rows
    assert "Learning rate" in page.charts
    assert not {"KL of one iteration", "Groups without signal"} & set(page.charts)
    assert len(sample_rows(page)) == len(runs.log(V1, "samples"))


@pytest.mark.usefixtures("blank_charts")
def test_each_reward_and_metric_that_was_logged_has_a_chart():
    logged = {"reward/a": 1, "reward/b": 2, "reward/never": math.nan}
    logged |= {"objective/equal_groups": 0.5, "ppo/policy/step_kl": 0.1}
    assert Page(report(History(iterations(2, **logged)))).charts == [
        *("Reward in training", "Reward: a", "Reward: b"),
        *("Groups without signal", "KL of one iteration"),
    ]


@pytest.mark.usefixtures("without_charts")
def test_an_evaluation_has_its_interval_and_its_place_among_the_iterations():
    # The first two iterations made no update, and one evaluation fell inside the third.
    metrics = [{"iteration": i, "updates": u} for i, u in [(1, 0), (2, 0), (3, 4)]]
    evaluations = [
        {"iteration": i, "updates": u, "reward": u, "reward_low": u - 0.5, "reward_high": u + 1}
        for i, u in [(0, 0), (1, 0), (2, 1), (3, 4)]
    ]
    history = History(metrics, evaluations)
    axes = plotted(CHARTS["Reward in evaluation"], {"red": history})
    assert axes.lines[0].get_xydata().tolist() == [[0, 0], [1, 0], [2.25, 1], [3, 4]]
    assert tuple(axes.dataLim.intervaly) == (-0.5, 5)
    assert Page(report(history)).rows[1][1:] == ["0.000 -0.500 to 1.000", "4.000 3.500 to 5.000"]


def test_a_long_curve_is_thinned_and_keeps_its_spikes():
    metrics = iterations(100_000, reward=1.0)
    metrics[777]["reward"], metrics[5]["reward"], metrics[6]["reward"] = 501.0, math.inf, None
    chart, history = CHARTS["Reward in training"], {"red": History(metrics)}
    axes = plotted(chart, history)
    assert max(axes.lines[0].get_ydata()) == pytest.approx(2)
    assert axes.dataLim.y1 == 501
    assert len(chart.svg(history)) < 30_000


def test_the_samples_of_a_long_run_are_spread_over_it_and_include_both_ends():
    history = History()
    history.add_texts([sample(0, "eval")] * 1000)
    for iteration in range(1, 10_001):
        history.add_texts([sample(iteration), sample(iteration, "eval")])
    assert [batch.iteration for batch in history.earlier] == list(range(1, 10_000, 8))
    assert history.latest.iteration == 10_000
    assert [(batch.iteration, batch.size) for batch in history.evaluated] == [
        (0, 1000),
        (10_000, 1),
    ]


@pytest.mark.usefixtures("blank_charts")
def test_huge_texts_and_countless_names_leave_the_page_bounded():
    huge = "first" + "<<<<<<<<<\x00" * 10_000 + "last"
    names = {f"metrics/{i}": 1 for i in range(1000)}
    history = History(iterations(1, **names), iterations(1, **names))
    columns, messages = dict.fromkeys(names, huge), [{"role": "user", "content": huge}] * 100
    for iteration, stage in [(0, "eval"), (1, "train"), (1, "eval")]:
        text = sample(iteration, stage, prompt=huge, reply=huge, columns=columns)
        history.add_texts([text, text | {"messages": messages}] * 12)
    html = report(history, model=huge, system_prompt=huge)
    assert len(html.encode()) < 3_000_000
    page = Page(html)
    assert all(re.search("first.* characters .*last", row[2]) for row in sample_rows(page))
    assert f"{len(sample_rows(page))} of the 72 in samples.jsonl" in page.text
    assert "60 messages" in page.text
    assert "988 more rewards and metrics" in page.text


@pytest.mark.filterwarnings("ignore:KL is negative")
@pytest.mark.usefixtures("without_charts")
def test_an_episode_is_shown_turn_by_turn(tmp_path):
    agents.train(tmp_path, runs.high_words, tools=[agents.add], batch_size=8)
    rows = sample_rows(Page((tmp_path / "report.html").read_text()))
    episodes = [each["messages"] for each in runs.log(tmp_path, "samples")]
    assert any('add({"a": ' in row[2] and "tool add" in row[2] for row in rows)
    for row, messages in zip(rows, episodes, strict=True):
        parts = [" ".join(m[key].split()) for m in messages for key in ("role", "content")]
        assert re.search(".*".join(map(re.escape, parts)), row[2])

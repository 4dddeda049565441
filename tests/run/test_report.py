import math
import re
from html.parser import HTMLParser

import pytest
import runs

from ppotune.run.report.history import History, diagnose
from ppotune.run.report.page import render_report
from ppotune.run.report.terminal import Display
from ppotune.run.settings import RunSettings

HOSTILE = "<script>alert(1)</script> [bold]x[/bold] \x1b[2J :smile:"
HEALTHY = {
    "objective/kl": 2.0,
    "ppo/policy/entropy": 3.0,
    "reward_std": 0.5,
    "unfinished": 0.1,
    "reply_tokens": 10,
}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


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
    sources = [a[key] for _, a in page.tags for key in ("src", "href") if key in a]
    assert len(sources) == 7
    assert all(source.startswith("data:image/svg+xml") for source in sources)


def test_texts_stay_text_in_the_page_and_the_terminal(capsys, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "250")
    history = History()
    text = {"stage": "eval", "prompt": HOSTILE, "reply": HOSTILE, "reward": 1.0}
    history.add_texts([text | {"updates": 0}, text | {"updates": 4}])
    shown = HOSTILE.replace("\x1b", "\\x1b")
    page = Page(render_report(history, RunSettings(model="<i>"), "Finished"))
    assert page.text.count(shown) == 3
    assert not {"script", "i"} & {tag for tag, _ in page.tags}
    Display(1, is_shown=True).summary(history, RunSettings(), tmp_path)
    assert capsys.readouterr().out.count(shown) == 3


@pytest.mark.filterwarnings("ignore:KL is negative")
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
        ({"unfinished": 0.9}, ["cut off", "max_new_tokens"]),
    ],
)
def test_an_unhealthy_run_is_named_with_a_setting_to_try(symptom, words):
    findings = diagnose(History([HEALTHY] + [HEALTHY | symptom] * 5), RunSettings())
    assert len(findings) == bool(words)
    assert all(word in findings[0] for word in words)

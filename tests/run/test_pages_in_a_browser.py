"""The report and the comparison, opened as files in Chromium."""

import io
import os
import shutil

import logged_runs
import numpy as np
import pytest
from matplotlib.image import imread
from pages import HOSTILE, SHOWN
from playwright.sync_api import expect, sync_playwright

from ppotune.run.history import History
from ppotune.run.report.charts import CHARTS
from ppotune.run.report.comparison import write_comparison
from ppotune.run.report.page import render_report
from ppotune.run.settings import RunSettings

pytestmark = pytest.mark.slow
QUIET = ("quic", "background-networking", "component-update", "sync", "gpu")
DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 844}
ROWS = "#table tbody tr"


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        stop = pytest.fail if os.environ.get("CI") else pytest.skip
        stop("These tests need chromium on PATH. On Debian: apt-get install chromium")
    with sync_playwright() as playwright:
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        yield playwright.chromium.launch(executable_path=program, args=flags)


@pytest.fixture(scope="module")
def files(browser, tmp_path_factory):
    """The pages of a run of default size. Charts take time, and all are drawn alike."""
    root = tmp_path_factory.mktemp("pages")
    run, settings = logged_runs.write(root / "ferns")
    other, _ = logged_runs.write(root / "moss", 10, range(32, 96), "is_close", ref_model="big")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("ppotune.run.report.page.CHARTS", dict([*CHARTS.items()][:1]))
        write_comparison([run, other], root / "comparison.html")
        return {"report": logged_runs.report(run, settings), "comparison": root / "comparison.html"}


@pytest.fixture(scope="module")
def tab(browser):
    page, faults = browser.new_page(), []
    page.clock.install()
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: message.type == "error" and faults.append(message.text))
    page.on("request", lambda r: r.url.startswith(("file:", "data:")) or faults.append(r.url))
    return page, faults


@pytest.fixture
def page(tab):
    """It must meet no error and no breach of the page's policy, and make no request."""
    page, faults = tab
    faults.clear()
    page.set_viewport_size(DESKTOP)
    yield page
    assert not faults


def luminance(colours):
    linear = np.where(colours <= 0.04045, colours / 12.92, ((colours + 0.055) / 1.055) ** 2.4)
    return linear[..., :3] @ [0.2126, 0.7152, 0.0722]


def contrast(pixels, paper):
    return (np.maximum(pixels, paper) + 0.05) / (np.minimum(pixels, paper) + 0.05)


@pytest.mark.parametrize("name", ["report", "comparison"])
def test_the_result_is_in_sight_the_charts_are_readable_and_the_links_jump(name, files, page):
    page.goto(files[name].as_uri())
    assert "ferns" in page.title()
    for viewport in (PHONE, DESKTOP):
        page.set_viewport_size(viewport)
        assert page.evaluate("document.documentElement.scrollWidth") <= viewport["width"]
        hiding = "boxes => boxes.filter(box => box.scrollWidth > box.clientWidth).length"
        assert page.locator(".wide, nav").evaluate_all(hiding) == 0
        expect(page.locator("#result b.up").first).to_be_in_viewport(ratio=1)

    for theme in ("light", "dark"):
        page.emulate_media(color_scheme=theme)
        figure = page.locator("figure").first
        pixels = luminance(imread(io.BytesIO(figure.screenshot())))
        paper, (height, width) = pixels[0, -1], pixels.shape
        assert (paper < 0.05) == (theme == "dark")
        chart = pixels[height // 4 :]
        assert np.median(chart) == pytest.approx(paper, abs=0.01)
        numbers, curve = chart[:, : width // 6], chart[: height // 2, width // 4 :]
        assert contrast(numbers, paper).max() > 7
        assert contrast(curve, paper).max() > 4.5

    page.set_viewport_size(PHONE)
    links = page.locator("nav a").all()
    assert len(links) >= 4
    for link in reversed(links):
        link.dispatch_event("click")
        heading = page.locator(f"{link.get_attribute('href')} :is(h1, h2)")
        assert 44 <= heading.bounding_box()["y"] < PHONE["height"] - 20


def test_any_iteration_can_be_picked_searched_and_sorted(files, page):
    page.goto(files["report"].as_uri())
    iterations = page.locator(f"{ROWS} td:first-child")
    assert {*iterations.all_inner_texts()} == {"50\ntraining"}
    assert iterations.count() == 32
    page.get_by_label("Show").select_option(label="Iteration 7 (all 32)")
    assert iterations.all_inner_texts() == ["7\ntraining"] * 32

    for order in (False, True):
        page.get_by_role("button", name="Reward").click()
        rewards = list(map(float, page.locator(f"{ROWS} td:last-child").all_inner_texts()))
        assert rewards == sorted(rewards, reverse=order) != sorted(rewards, reverse=not order)

    page.get_by_label("Search").fill("EVALUATION")
    expect(page.get_by_role("status")).to_have_text("Showing 0 of 0")
    page.get_by_role("button", name="Show 128 more from the rest of the run").click()
    expect(page.get_by_role("status")).to_have_text("Showing 64 of 128")
    page.get_by_role("button", name="Show more").click()
    assert iterations.count() == 128
    expect(page.locator(ROWS).nth(64)).to_be_focused()


@pytest.mark.usefixtures("without_charts")
def test_back_and_a_reload_restore_the_controls_and_the_table_together(page, tmp_path):
    page.goto(logged_runs.report(*logged_runs.write(tmp_path / "run", 4, ())).as_uri())
    page.get_by_label("Show").select_option(label="Iteration 3 (all 32)")
    page.get_by_label("Search").fill("cut off")
    page.get_by_role("link", name="Health").click()
    found = page.locator(ROWS).all_inner_texts()
    assert 0 < len(found) < 32
    (tmp_path / "other.html").write_text("<p>Another page")
    page.goto((tmp_path / "other.html").as_uri())
    for come_back in (page.go_back, page.reload, page.go_back):
        come_back()
        expect(page.get_by_label("Search")).to_have_value("cut off")
        expect(page.locator("option:checked")).to_have_text("Iteration 3 (all 32)")
        assert page.locator(ROWS).all_inner_texts() == found


@pytest.mark.usefixtures("without_charts")
def test_a_running_page_follows_the_run_unless_its_table_is_in_use(page, tmp_path):
    def report(iterations):
        run = logged_runs.write(tmp_path / str(iterations), iterations, ())
        logged_runs.report(*run, "Running").replace(tmp_path / "report.html")

    report(1)
    page.goto((tmp_path / "report.html").as_uri())
    report(2)
    with page.expect_event("load"):
        page.clock.fast_forward(30_000)
    expect(page.locator("option:checked")).to_have_text("Iteration 2 (all 32)")
    page.get_by_label("Search").fill("ferns")
    page.evaluate("navigation.onnavigate = () => { window.hasLeft = true; }; hasLeft = false")
    page.clock.fast_forward(30_000)
    assert page.evaluate("window.hasLeft") is False


def test_markup_stays_text_and_a_role_cannot_be_forged(page, tmp_path):
    chat = [{"role": "user", "content": f"assistant\n{HOSTILE}"}]
    history = History()
    sample = {"stage": "train", "updates": 1, "prompt": "", "reply": "w" * 500, "reward": 1}
    history.add_texts([sample | {"prompt_messages": chat}])
    html = render_report(history, RunSettings(), "Finished", HOSTILE)
    (tmp_path / "report.html").write_text(html, "utf-8")
    page.set_viewport_size(PHONE)
    page.goto((tmp_path / "report.html").as_uri())
    assert page.title().startswith(SHOWN)
    assert page.locator("img").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
    expect(page.locator(".role")).to_have_text(["user"])
    expect(page.locator(".role")).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    assert page.locator(".turn .text").inner_text() == f"assistant\n{SHOWN}"

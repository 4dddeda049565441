"""The rating page in Chromium, with the docs' commands and a tiny model."""

import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from threading import Thread

import pytest
import runs
import tiny
from markdown_blocks import ppotune_commands
from pages import HOSTILE
from playwright.sync_api import expect
from run.test_pages_in_a_browser import DESKTOP, PHONE, browser  # noqa: F401

from ppotune.cli.main import main
from ppotune.rating.server import serving
from ppotune.rating.start import opened

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("in_tmp_path")]
PATIENCE = {"timeout": 120_000}


@pytest.fixture
def page(browser):  # noqa: F811
    """It must meet no error in its script, and no breach of its policy."""
    page, faults = browser.new_page(viewport=DESKTOP), []
    page.on("pageerror", faults.append)
    page.on("console", lambda m: "Content Security" in m.text and faults.append(m.text))
    yield page
    page.close()
    assert not faults


@pytest.fixture
def commands():
    """The docs' commands. Their model writes markup."""
    tokenizer = tiny.tokenizer(chat_template=tiny.CHAT_TEMPLATE)
    tokenizer.add_tokens([f"{n}{HOSTILE}" for n in range(64)])
    tiny.language_model("llama", vocab_size=len(tokenizer)).save_pretrained("model")
    tokenizer.save_pretrained("model")
    Path("questions.txt").write_text("\n".join(runs.PROMPTS))
    text = (Path(__file__).parents[2] / "docs/rating.md").read_text()
    return ppotune_commands(text.replace("HuggingFaceTB/SmolLM2-135M-Instruct", "model"))


@pytest.fixture
def in_this_process(monkeypatch):
    """Runs a command as far as its page, which then serves during the block."""

    @contextmanager
    def run(command, port):
        given = []
        monkeypatch.setattr(
            "ppotune.rating.start.serve", lambda settings, _: given.append(settings)
        )
        main([*command, "--port=0"])
        with opened(*given) as worker, socket.create_server(("127.0.0.1", port)) as listener:
            thread = Thread(target=worker.run)
            with serving(worker.desk, listener):
                thread.start()
                yield worker, listener.getsockname()[1]
            thread.join()
            worker.finish()

    return run


def ready(page):
    expect(page.locator("[data-choice=a]")).to_be_enabled(**PATIENCE)
    return page.locator("article p").all_text_contents()


def press(page, key):
    """A key that ends the present pair."""
    ready(page)
    number = page.get_attribute("#pair", "data-number")
    page.keyboard.press(key)
    expect(page.locator("#pair")).not_to_have_attribute("data-number", number, **PATIENCE)


def say(page, text):
    page.keyboard.type(text)
    page.keyboard.press("Enter")
    expect(page.locator("#message")).not_to_be_focused(**PATIENCE)
    expect(page.locator("#chat li").last).to_have_text(text, **PATIENCE)


def test_the_keyboard_is_enough_and_a_kill_loses_no_rating(page, commands, in_this_process):
    teach, go_on, blind, merge = commands
    command = [sys.executable, "-m", "ppotune", *teach, "--port=0", "--max-new-tokens=16"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            address = re.search(r"http://127.0.0.1:(\d+)", server.stdout.readline())
            page.goto(address[0])
            shown = ready(page)
            for key in ("ArrowLeft", "t", "b", "x"):
                press(page, key)
        finally:
            server.kill()
    expect(page.get_by_role("alert")).to_contain_text("ppotune has stopped", **PATIENCE)
    lines = runs.log("my-taste", "ratings")
    assert [each["choice"] for each in lines] == ["a", "tie", "b", "neither"]
    assert [
        lines[0][side][0]["content"].removeprefix(" ") for side in ("chosen", "rejected")
    ] == shown
    assert HOSTILE in "".join(shown)
    assert page.locator("main img, main script").count() == 0

    with in_this_process(go_on, int(address[1])) as (worker, _):
        expect(page.get_by_role("alert")).to_be_hidden(**PATIENCE)
        expect(page.locator("#status")).to_contain_text(re.compile("4 ratings .*prompt 5 of 30"))
        press(page, "u")
        assert [text.strip() for text in ready(page)] == [
            x["text"].strip() for x in lines[3]["responses"]
        ]
        page.keyboard.press("c")
        chosen = ready(page)[1]
        press(page, "ArrowRight")
        expect(page.locator("#message")).to_be_focused()
        say(page, "a <b>w7</b> b")
        ready(page)
        assert page.locator("#chat li").all_text_contents() == [
            "w4 w5",
            f" {chosen}",
            "a <b>w7</b> b",
        ]
        press(page, "r")
        press(page, "n")
        press(page, "m")
        for _ in range(3):
            press(page, "1")
        expect(page.locator("#result")).to_contain_text(
            re.compile(r"won \d of 3 .*interval is \d+%")
        )
        result = page.inner_text("#result")
    assert [each["choice"] for each in runs.log("my-taste", "ratings")] == ["a", "tie", "b", "b"]
    assert worker.learner._engine.steps == 3

    with in_this_process(blind, 0) as (_, port):
        page.set_viewport_size(PHONE)
        page.emulate_media(color_scheme="dark")
        page.goto(f"http://localhost:{port}")
        ready(page)
        expect(page.locator("#result")).to_have_text(result)
        assert page.evaluate(
            "[...document.querySelectorAll('html, main')].every(e => e.scrollWidth <= 390)"
        )
        assert page.evaluate("getComputedStyle(document.body).backgroundColor") == "rgb(20, 24, 30)"
        for button in page.locator("[data-choice]").all():
            expect(button).to_be_in_viewport(ratio=1)
        page.get_by_role("button", name="Tie").click()
        expect(page.locator("#result")).to_contain_text("1 without a winner", **PATIENCE)
    main(merge)
    assert json.loads(Path("merged/config.json").read_text())["model_type"] == "llama"

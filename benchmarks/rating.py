"""A scripted rater with a fixed taste uses `ppotune rate` in Chromium, by keyboard.

python benchmarks/rating.py --output-dir rated

It teaches on the first prompts, and kills the server once on the way. Then it takes the blind test
on prompts about other topics. It sees only what the page shows.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from playwright.sync_api import sync_playwright

QUESTIONS = ("What is good about {}?", "Give a tip on {}.", "Describe {}.", "Why try {}?")
TOPICS = (
    *("cycling", "baking bread", "chess", "gardening", "learning Spanish", "camping", "yoga"),
    *("saving money", "photography", "swimming", "reading novels", "knitting", "travel by train"),
    *("playing the piano", "keeping a diary", "fishing", "painting", "running", "making soup"),
    *("birdwatching", "dancing", "pottery", "hiking", "writing poems", "volunteering", "tennis"),
    *("woodwork", "stargazing", "singing in a choir", "sailing"),
)
QUIET = ("quic", "background-networking", "component-update", "sync", "gpu")


def taste(text):
    """The rater likes to be spoken to."""
    return len(re.findall(r"(?i)\byou(?:r|rs|rself)?\b", text))


@contextmanager
def serving(page, *flags):
    command = [sys.executable, "-m", "ppotune", "rate", "--port", "0", *map(str, flags)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            page.goto(re.search(r"http://\S+", server.stdout.readline())[0])
            yield server
        finally:
            server.terminate()


def choose(page):
    """Waits for a pair, and presses the key of the response that suits the taste."""
    pair = page.wait_for_selector("#pair[aria-busy=false]")
    number, texts = pair.get_attribute("data-number"), page.locator("article p").all_inner_texts()
    first, second = map(taste, texts)
    page.keyboard.press("t" if first == second else "a" if first > second else "b")
    page.wait_for_selector(f"#pair:not([data-number='{number}'])")


def records(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


def teach(page, options):
    folder, before_kill = options.output_dir, options.choices // 6
    prompts = folder.with_name(f"{folder.name}-prompts.txt")
    prompts.write_text("\n".join(form.format(topic) for topic in TOPICS for form in QUESTIONS))
    flags = "--model", options.model, "--prompts", prompts, "--seed", options.seed
    flags += ("--learning-rate", options.learning_rate) if options.learning_rate else ()
    with serving(
        page, "--output-dir", folder, *flags, "--max-new-tokens", options.tokens
    ) as server:
        for _ in range(before_kill):
            choose(page)
        server.kill()
    kept = len(records(folder / "ratings.jsonl"))
    print(f"After SIGKILL, {kept} of {before_kill} ratings are on disk.", flush=True)
    with serving(page, "--output-dir", folder):
        started = time.monotonic()
        for _ in range(options.choices - before_kill):
            choose(page)
        seconds = (time.monotonic() - started) / (options.choices - before_kill)
    choices = [each["choice"] for each in records(folder / "ratings.jsonl")]
    print(f"{len(choices)} choices, {choices.count('tie')} of them ties, {seconds:.1f} s each.")


def compare(page, options):
    with serving(page, "--output-dir", options.output_dir, "--blind"):
        for _ in range(options.comparisons):
            choose(page)
        print(page.inner_text("#result"))
    for each in records(options.output_dir / "blind.jsonl")[-3:]:
        tuned, original = each["responses"][:: 1 if each["tuned"] == "a" else -1]
        print(f"{each['prompt'][-1]['content']}\n  tuned:    {tuned['text']!r}")
        print(f"  original: {original['text']!r}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--output-dir", type=Path)
    parser.add_argument("--learning-rate", help="by default the page's own")
    parser.add_argument("--choices", type=int, default=60, help="0 only compares")
    parser.add_argument("--comparisons", type=int, default=60, help="0 only teaches")
    parser.add_argument("--tokens", type=int, default=24)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, sync_playwright() as playwright:
        options.output_dir = options.output_dir or Path(scratch, "rated")
        program = shutil.which("chromium") or shutil.which("chromium-browser")
        flags = ["--no-first-run", *(f"--disable-{name}" for name in QUIET)]
        browser = playwright.chromium.launch(executable_path=program, args=flags)
        page = browser.new_page(reduced_motion="reduce")
        page.set_default_timeout(300_000)
        if options.choices:
            teach(page, options)
        if options.comparisons:
            compare(page, options)


if __name__ == "__main__":
    main()

"""Downloads real models. `make test-slow` runs these."""

import pytest
import runs
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ppotune.cli.main import main

pytestmark = pytest.mark.slow


def test_the_demo_learns_and_still_writes_english(tmp_path, request):
    torch.set_num_threads(2)
    # Later tests compare bits with a process of one thread.
    request.addfinalizer(lambda: torch.set_num_threads(1))
    main(["demo", "--output-dir", str(tmp_path)])
    before, after = runs.log(tmp_path, "evaluations")
    assert before["metrics/share positive"] < 0.6
    assert after["metrics/share positive"] >= 0.9
    assert "No sign of trouble" in (tmp_path / "report.html").read_text()

    original = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    texts = [text for text in runs.log(tmp_path, "samples") if text["stage"] == "eval"]

    @torch.no_grad()
    def surprise(samples):
        rows = [tokenizer(s["prompt"] + s["reply"], return_tensors="pt").input_ids for s in samples]
        return sum(original(ids, labels=ids).loss.item() for ids in rows) / len(rows)

    assert surprise(texts[-128:]) < surprise(texts[:128]) + 0.3

"""The examples and the docs' code blocks run, on tiny models."""

import json
import re
import runpy
import sys
from pathlib import Path

import agents
import pytest
import runs
import tiny
import torch
import vision
from markdown_blocks import ppotune_commands, run_python_blocks, save_named_blocks
from transformers import AutoModelForCausalLM

from ppotune.cli.main import main

ROOT = Path(__file__).parents[1]
pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]


@pytest.fixture
def example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")

    return run


def test_sentiment(example, model_folder, classifier_folder, tmp_path, monkeypatch):
    import wandb
    from wandb_files import history

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    Path("reviews.txt").write_text("\n\n".join(runs.PROMPTS[:8]))
    flags = "--log_with wandb --use_score_scaling --use_score_norm --score_clip 0.5"
    sizes = "--query_dataset reviews.txt --batch_size 4 --steps 12"
    models = "--model_name", model_folder, "--reward_model", classifier_folder
    example("scripts/ppo.py", *models, *flags.split(), *sizes.split())
    wandb.teardown()
    assert [abs(row["ppo/mean_scores"]) <= 0.5 for row in history(tmp_path)] == [True] * 3
    assert Path("positive-reviews/model.safetensors").is_file()


def test_t5(example, capsys):
    example("scripts/t5.py", "--model", tiny.saved(tiny.seq2seq_model(), Path("t5")), "--steps", 2)
    assert re.findall(r"^step .*, KL (.*)$", capsys.readouterr().out, re.M)[0].endswith("0.00")
    assert Path("wordy-t5/adapter_model.safetensors").is_file()


def test_arithmetic(example, model_folder):
    pytest.importorskip("reasoning_gym")
    example("arithmetic.py", "--model", model_folder, "--iterations", 1)
    assert "reward/correct" in runs.log("arithmetic", "evaluations")[-1]


def test_counting_dots(example, capsys):
    vision.saved("idefics3", "model")
    example("count_dots.py", "--model=model", "--iterations=1", "--held-out=2")
    assert capsys.readouterr().out.splitlines()[-1].startswith("Share right on unseen pictures")
    assert len(runs.log("count-dots", "samples")[0]["thumbnails"]) == 1


def test_multi_turn(example, capsys):
    model = tiny.saved(tiny.language_model("llama", layers=6), Path("model"))
    example("multi_turn.py", "--model", model, "--iterations", 1)
    assert capsys.readouterr().out.splitlines()[-1].startswith("Success on held-out people")
    assert "reward/Pet" in runs.log("multi-turn", "evaluations")[-1]


def test_instructions(example, classifier_folder):
    model = tiny.saved(tiny.language_model("llama", layers=6), Path("model"))
    overrides = {"model.model_path": model, "train.total_steps": 4, "train.tracker": None}
    judge = "--reward-model", classifier_folder, "--reward-label", "POSITIVE"
    example(
        "instruction_rlhf.py", ROOT / "examples/instructions.json", json.dumps(overrides), *judge
    )
    assert [record["updates"] for record in runs.log("instruction-rlhf", "evaluations")] == [0, 4]


PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if "```python" in page.read_text()]


@pytest.fixture
def stand_ins(classifier_folder):
    """A tiny model's folder for each model that the docs name."""
    wide = tiny.language_model(
        "llama", layers=6, hidden_size=64, intermediate_size=64, initializer_range=0.02
    )
    causal = tiny.saved(wide, Path("causal").resolve())
    vision.saved("idefics3", seeing := Path("vision").resolve())
    return {
        "distilbert/distilbert-base-uncased-finetuned-sst-2-english": classifier_folder,
        "distilbert/distilgpt2": causal,
        "HuggingFaceTB/SmolLM2-135M-Instruct": causal,
        "HuggingFaceTB/SmolLM2-360M-Instruct": causal,
        "HuggingFaceTB/SmolVLM-256M-Instruct": str(seeing),
        "google/flan-t5-small": tiny.saved(tiny.seq2seq_model(), Path("t5").resolve()),
    }


@pytest.mark.filterwarnings(
    "ignore:With only", "ignore:MatMul8bitLt", "ignore:.*seems to be padded"
)
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_docs(page, stand_ins, hub):
    assert run_python_blocks(page.read_text(), stand_ins) > 0


def test_the_commands_of_the_tutorial(stand_ins, model_folder, hub, capsys):
    tiny.language_model("llama", vocab_size=len(agents.WORDS)).save_pretrained("agent")
    agents.tokenizer().save_pretrained("agent")
    Path("reviews.txt").write_text("\n".join(runs.PROMPTS))
    text = (ROOT / "docs/tutorial.md").read_text()
    stand_ins |= dict.fromkeys(
        ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"], model_folder
    )
    for name, stand_in in (stand_ins | {"Qwen/Qwen2.5-0.5B-Instruct": "agent"}).items():
        text = text.replace(name, stand_in)
    save_named_blocks(text)
    run_python_blocks(text)

    printed = {}
    for command, *flags in ppotune_commands(text):
        smaller = ["--iterations=1", "--batch-size=8", "--eval-size=2", "--max-new-tokens=6"]
        main([command, *flags, *(smaller if command in ("check", "train") else [])])
        printed[command] = capsys.readouterr().out
    assert list(printed) == ["check", "train", "eval", "merge"]
    assert "Reward correct: mean" in printed["check"]
    assert "reward/correct" in runs.log("tuned")[-1]
    assert Path("tuned/report.html").is_file()
    assert re.search(
        r"baseline +difference$.*^prompts +50 +50$", printed["eval"], re.DOTALL | re.MULTILINE
    )
    merged, tuned = map(AutoModelForCausalLM.from_pretrained, ("merged", "tuned"))
    ids = torch.tensor([[1, 2, 3]])
    assert not any("lora" in name for name in merged.state_dict())
    torch.testing.assert_close(merged(ids).logits, tuned(ids).logits)
    assert 0 < runs.log("positive")[-1]["reward/model"] < 1
    assert runs.log("with-tool")[-1]["episode/tool_calls"] > 0


def test_links_in_the_docs_lead_somewhere():
    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / file if file else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert broken == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]

import io
import json
import re
import shutil
import sys
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import Mock

import agents
import pytest
import runs
import tiny
import torch
import transformers as hf
import vllm_server

from ppotune.cli.main import main
from ppotune.distributed.comm import Comm
from ppotune.engine_config import FastPath
from ppotune.run.check.memory import Estimator
from ppotune.run.check.trial import Trial
from ppotune.training.engine import Engine

pytestmark = [
    pytest.mark.filterwarnings("default::ppotune.errors.PPOWarning"),
    pytest.mark.usefixtures("in_tmp_path"),
]
REWARDS = """
def length(outputs):
    return [len(output) for output in outputs]

def constant(outputs):
    return [0.5] * len(outputs)

def never(outputs):
    return [None] * len(outputs)

def by_prompt(prompts):
    return [int(prompt.split()[0][1:]) for prompt in prompts]

def broken(outputs):
    raise KeyError("answer")

def add(a: int, b: int):
    '''Add.

    Args:
        a: One.
        b: The other.
    '''
    raise ValueError("out of order")

class Game:
    def reset(self):
        return " w18"

    def step(self, response):
        return "w10 w11", len(response), False
"""


@pytest.fixture
def check(model_folder, capsys):
    """Gives what was printed before the problems, those, and the exit status."""
    Path("prompts.txt").write_text("\n".join(runs.PROMPTS))
    Path("r.py").write_text(REWARDS)

    def run(flags, model=model_folder):
        common = f"check --model {model} --prompts prompts.txt --batch-size 8 --max-new-tokens 4"
        status = 0
        try:
            main([*common.split(), *flags.split()])
        except SystemExit as stop:
            status = stop.code
        findings, _, problems = "".join(capsys.readouterr()).partition("\nProblems:\n")
        return findings, problems, status

    return run


def test_it_shows_what_a_run_would_see_and_writes_nothing(check, classifier_folder, hub):
    before = set(Path().rglob("*"))
    findings, problems, status = check(
        f"--reward r.py:length --reward-model {classifier_folder} --reward-label positive --chat "
        "--reward-weights 1 2 --advantage-estimator grpo --iterations 7 --output-dir out "
        "--disabled-fast-paths kept_prefix --log-with tensorboard --checkpoint-every 1 "
        '--project-kwargs {"logging_dir":"logs"} --push-to-hub-if-best-kwargs {"repo_id":"a/b"}'
    )
    assert status == 0
    assert set(Path().rglob("*")) == before
    assert not hub.repositories
    assert "(5 tokens, the last being ' w3'):\n  | w2 w1 w2 <eos> w3\n" in findings
    shown = re.findall(r"Scores: model (\S+), length (\S+), total (\S+)\n  \| (.*)", findings)
    assert len(shown) == 4
    for model, length, total, text in shown:
        assert float(length) == len(text.removesuffix(" <eos>"))
        assert float(total) == pytest.approx(float(model) + 2 * float(length), rel=0.01)
    assert re.search(r"8 responses of \d tokens on average: \d+% cut off", findings)
    assert "Rewards differ within 2 of 2 groups." in findings
    on, off = re.search(r"are on: (.*)\.\nThose that are off:\n((?:  .*\n)+)", findings).groups()
    reasons = dict(line.strip().split(": ", 1) for line in off.splitlines())
    assert sorted([*on.split(", "), *reasons]) == sorted(FastPath)
    assert reasons["kept_prefix"] == "your settings turn it off"
    assert reasons["frozen_trunk"] == "no lower blocks are frozen"
    assert reasons["half_weights"] == "the model does not compute under autocast"
    assert "this launch" not in off
    assert re.search(r"Memory: about [\d.]+ GB", findings)
    assert re.search(r"Time: about \d:\d\d:\d\d .* for 7 iterations", findings)
    assert problems.count("\n") == 1
    assert "are cut off. If they should end by themselves, raise --max-new-tokens" in problems


def test_problems_come_last_each_with_its_remedy(check):
    findings, problems, status = check(
        "--reward r.py:by_prompt r.py:constant r.py:never --advantage-estimator rloo "
        "--max-prompt-tokens 1 --lam 0.5 --mask-unfinished --no-chat"
    )
    assert status == 0
    assert "Rewards differ within 0 of 2 groups." in findings
    assert "never None" in findings
    assert "Warning" not in findings
    for expected in (
        "In 2 of 2 groups all rewards are equal",
        "The reward constant gave every response the same score, 0.5",
        "The reward never gave None for every response",
        "--mask-unfinished leaves those out",
        "were cut on the left",
        "does not use lam",
    ):
        assert expected in problems
    assert "by_prompt" not in problems


def test_an_episode_shows_its_opening_and_each_turn(check):
    tiny.language_model("llama", vocab_size=len(agents.WORDS)).save_pretrained("agent")
    agents.tokenizer().save_pretrained("agent")
    findings, _, status = check("--env r.py:Game --max-turns 2", "agent")
    assert status == 0
    assert "w18 <eos> w9 <assistant>\n" in findings
    assert (
        len(re.findall(r"Scores: Game \d+.*\n.*<user> w10 w11 <eos> w9 <assistant>", findings)) == 4
    )
    assert "An episode has 2.0 turns" in findings
    findings, problems, _ = check("--tools r.py:add --reward r.py:length --max-turns 2", "agent")
    assert "  | add <user> w1 " in findings
    assert "No tool was called with success" in problems


def test_users_text_stays_text_and_shows_before_a_reward_fails(check, monkeypatch):
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens(["\x1b[2J[red]é\nProblems:"])
    tiny.language_model("llama", vocab_size=65).save_pretrained("odd")
    tokenizer.save_pretrained("odd")
    Path("p.jsonl").write_text('{"prompt": "\\u001b[2J[red]é\\nProblems:"}', "utf-8")
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    errors, _, status = check("--reward r.py:broken --prompts p.jsonl", "odd")
    assert sys.stdout.buffer.getvalue().endswith(b"  | \\x1b[2J[red]\\xe9\n  | Problems:\n")
    assert status == 1
    assert "Warning: With only 1 distinct prompts" in errors
    assert "Error: The reward broken raised KeyError" in errors


def test_a_model_too_large_to_load_is_told_from_its_config(check, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8}
    hf.LlamaConfig(vocab_size=128256, dtype="float32", **sizes).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    monkeypatch.setattr("ppotune.run.check.memory.free_bytes", lambda _: 48 * 2**30)
    monkeypatch.setattr("ppotune.run.check.memory._container_limits", lambda _: [])
    findings, problems, status = check("--reward r.py:length", "large")
    assert status == 1
    assert "  | w1 w2\n" in findings
    # 8.03 billion parameters, with two moments each.
    assert re.search(r"weights +29.92 GB", findings)
    assert re.search(r"optimizer +59.83 GB", findings)
    assert "The run will not fit" in problems
    assert re.search(r"^    --lora \(\d\d.\d\d GB\)$", problems, re.MULTILINE)

    monkeypatch.setattr("ppotune.run.check.memory.free_bytes", lambda _: 2**30)
    findings, problems, _ = check("--reward-model large --lora --num-layers-unfrozen 2", "large")
    assert re.search(r"reward model +27.96 GB", findings)
    assert "Use a smaller model" in problems


def test_a_model_too_large_to_load_keeps_its_revision_and_tokenizer(check, hub, monkeypatch):
    monkeypatch.setattr(Estimator, "models", lambda *_: {"weights": 1e15, "copy for sampling": 0})
    monkeypatch.setattr(Estimator, "savings", lambda *_: [])
    tiny.policy("llama").push_to_hub("a/b", tokenizer=tiny.tokenizer())
    tiny.tokenizer(chat_template="w7 {{ messages[0].content }}").save_pretrained("words")
    findings, _, _ = check("--reward r.py:length --revision main --tokenizer words --chat", "a/b")
    assert "  | w7 w1 w2\n" in findings


def test_the_trial_has_the_runs_reference_and_respects_a_fixed_length(check, monkeypatch):
    depths = []

    def seconds(trial, _):
        depths.append(trial.engine.models.reference.model.config.num_hidden_layers)
        return {"sampling": 1.0, "rewards": 1.0, "training": 1.0}

    monkeypatch.setattr(Trial, "seconds", seconds)
    reference = tiny.saved(tiny.language_model("llama", layers=1), "reference")
    flags = '--reward r.py:length --no-fast-paths --generation-kwargs {"eos_token_id":-1}'
    _, problems, _ = check(f"{flags} --ref-model {reference}")
    assert depths == [1]
    assert "cut off" not in problems


def test_no_update_is_tried_if_only_the_models_fit(check, monkeypatch):
    monkeypatch.setattr(
        "ppotune.run.check.memory._OPTIMIZER_BYTES", {"adam": 2**40, "adam_8bit": 2}
    )
    monkeypatch.setattr(Engine, "step", None)
    findings, problems, status = check("--reward r.py:length")
    assert status == 1
    assert "Scores: length" in findings
    assert "Time:" not in findings
    assert "lines:\n    --optimizer adam_8bit (" in problems


def test_empty_responses_and_a_launch_of_several_ranks(check, monkeypatch):
    only_eos = json.dumps({"suppress_tokens": list(range(1, 64))}, separators=(",", ":"))
    findings, problems, _ = check(f"--reward r.py:length --no-chat --generation-kwargs {only_eos}")
    assert "0% cut off" in findings
    assert "there are no groups. Rewards do not differ" in findings
    assert "Most responses are empty" in problems
    monkeypatch.setattr(
        Comm, "of_this_launch", lambda: Mock(world_size=2, all_gather=lambda _, x: [x])
    )
    assert "without a launcher" in check("--reward r.py:length")[0]


def test_running_out_of_memory_is_a_finding(check, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Trial, "sample", fail)
    _, problems, status = check("--reward r.py:length")
    assert status == 1
    assert "Memory ran out" in problems


def test_the_time_is_scaled_up_from_a_part_of_one_update(check, monkeypatch):
    """By a clock on which only the step takes time: a second a token for each epoch."""
    stateful, now, real = [], [0.0], Engine.step

    @contextmanager
    def timed_step(self, rows, *arguments):
        with real(self, rows, *arguments) as step:
            yield step
        optimizer = self.backend.bare_optimizer
        stateful.append(len(optimizer.state) / len(optimizer.param_groups[0]["params"]))
        tokens = sum(row.length for row in rows)
        assert len(rows) <= 3
        step.metrics |= {"time/ppo/optimize_step": tokens, "time/ppo/total": 1.5 * tokens}
        step.measure_kl = lambda: now.append(now[-1] + tokens / 4)

    for module in ("run.check.trial", "stopwatch"):
        monkeypatch.setattr(f"ppotune.{module}.time", Mock(perf_counter=lambda: now[-1]))
    monkeypatch.setattr(Engine, "step", timed_step)
    findings, _, _ = check(
        "--reward r.py:length --batch-size 16 --token-budget 16 --ppo-epochs 3 --iterations 10 "
        '--no-chat --mini-batch-size 8 --generation-kwargs {"min_new_tokens":4}'
    )
    assert 0 < max(stateful) < 0.2
    # 16 rows of 6 tokens, in three epochs and half as long a pass before them. Such short rows
    # are all measured after them, in a quarter of a second a token.
    assert "An iteration takes 360.0 s" in findings
    assert "Time: about 1:00:00" in findings


def test_the_time_counts_every_response_of_an_evaluation(check, monkeypatch):
    seconds = {"sampling": 9.0, "rewards": 1.0, "training": 0.0}
    monkeypatch.setattr(Trial, "seconds", lambda *_: seconds)
    findings, _, _ = check(
        "--reward r.py:length --no-fast-paths --iterations 1 --eval-size 8 "
        "--eval-samples-per-prompt 3"
    )
    # One batch to train on, and three in each of two evaluations.
    assert "Time: about 0:01:10" in findings


def test_the_folder_is_checked_as_train_would_and_left_alone(check):
    shutil.copytree(Path(__file__).parents[1] / "formats/v1/run", "used")
    before = runs.contents("used")
    assert "already holds a run" in check("--reward r.py:length --output-dir used")[0]
    assert "has max_new_tokens=5" in check("--reward r.py:length --output-dir used --resume")[0]
    assert check("--reward r.py:length --output-dir used --overwrite --lora")[2] == 0
    assert runs.contents("used") == before
    Path("mine").mkdir()
    Path("mine/config.json").write_text("{}")
    assert "which ppotune did not write" in check("--reward r.py:length --output-dir mine")[0]


def test_a_server_is_asked_how_it_was_started_and_gets_no_weights(check, monkeypatch):
    before = set(Path().rglob("*"))
    with vllm_server.serving(tiny.language_model("llama"), lora=True) as server:
        flags = (
            f"--reward r.py:length --no-fast-paths --output-dir out --sampler-url {server.address}"
        )
        findings, _, status = check(f"{flags} --lora --overlap")
        assert f"The server at {server.address} serves base" in findings
        assert ("is found without it" in findings, status) == (True, 0)
        # From here on as if the models were too large to load, which is quicker.
        monkeypatch.setattr(
            Estimator, "models", lambda *_: {"weights": 1e15, "copy for sampling": 0}
        )
        monkeypatch.setattr("ppotune.run.check.findings._Check._show_memory", lambda *_: True)
        assert check(f"{flags} --lora")[2] == 0
        for more, remedy in [
            ("", "Start it without that flag"),
            ("--lora --lora-rank 32", "--max-lora-rank"),
            ("--lora --temperature 0.7", "--logprobs-mode processed_logprobs"),
        ]:
            _, problems, status = check(f"{flags} {more}")
            assert (remedy in problems, status) == (True, 1)
        server.context = 5
        assert "--max-model-len" in check(f"{flags} --lora")[1]
        server.fault = lambda *_: 404
        assert "VLLM_SERVER_DEV_MODE=1" in check(f"{flags} --lora")[1]
    assert {path for path, _ in server.calls} == {"/v1/models", "/server_info"}
    assert set(Path().rglob("*")) == before

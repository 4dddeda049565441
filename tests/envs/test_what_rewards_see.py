"""A reward sees the episode that was played, and cannot change the data."""

import asyncio
import json
import logging
import math
import sys
import threading
import time
from pathlib import Path

import agents
import families
import numpy as np
import pytest
import runs
import tiny
from trl import chat_template_utils as trl

import ppotune
from ppotune.data.rows import RowReader
from ppotune.errors import InputError
from ppotune.run.evaluation.api import evaluate

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")
ASKS = [{"role": "user", "content": "Riddle:"}]


def played(monkeypatch, words, turns, rows=({"prompt": ASKS},), **settings):
    """What a function written for TRL gets, once the model has said these turns."""
    families.script(monkeypatch, words, *turns)
    seen = {}

    def reward(completions, completion_ids, prompts, **_):
        seen.update(completions=completions, completion_ids=completion_ids, prompts=prompts)
        return [0.0] * len(prompts)

    model = families.model_for(words)
    seen["result"] = evaluate(
        model, list(rows), reward, tokenizer=words, max_new_tokens=200, **settings
    )
    return seen


def test_no_kind_of_user_code_can_change_the_rows_or_what_another_sees():
    lock, seen = threading.Lock(), []
    chat = [{"role": "user", "content": [{"type": "text", "text": "w9"}]}]
    rows = [
        {
            "prompt": chat,
            "tests": [1, 2, n],
            "meta": {"deep": [n], "lock": lock},
            "grid": np.ones(2),
        }
        for n in range(3)
    ]

    def spoil(tests, meta, grid, prompt=None):
        seen.append((len(tests), len(meta["deep"]), grid.sum(), prompt and len(prompt)))
        tests.pop(), meta["deep"].clear(), grid.fill(0), prompt and prompt.clear()
        assert meta["lock"] is lock
        return 0.0

    class Spoiler(agents.Game):
        def reset(self, prompt, tests, meta, grid):
            spoil(tests, meta, grid, prompt)
            self.left, self.turn = 1, 0

    def ours(outputs, tests, meta, grid):
        return list(map(spoil, tests, meta, grid))

    def trls(completions, prompts, **columns):
        assert all(each.pop() for each in completions)
        return list(map(spoil, columns["tests"], columns["meta"], columns["grid"], prompts))

    def metric_fn(tests, meta, grid):
        return {"spoilt": ours(None, tests, meta, grid)}

    model = tiny.language_model("llama", vocab_size=len(agents.WORDS))
    settings = {"tokenizer": agents.tokenizer(), "env": Spoiler, "metric_fn": metric_fn}
    rewards = [ours, trls, ours, trls]
    runs.train(model, "run", rewards, rows, eval_prompts=rows, samples_per_prompt=2, **settings)
    assert set(seen) == {(3, 1, 2, None), (3, 1, 2, 1)}
    assert [row["tests"] for row in rows] == [[1, 2, n] for n in range(3)]
    assert all(len(each["columns"]["tests"]) == 3 for each in runs.log("run", "samples"))


class Riddle:
    def reset(self):
        return " What has keys?"


@pytest.mark.parametrize("prompt", ["Riddle:", ASKS])
def test_every_kind_of_reward_sees_what_reset_added(prompt, monkeypatch):
    words, seen = families.tokenizer("qwen3"), []
    families.script(monkeypatch, words, "A piano<|im_end|>")
    judge = ppotune.RewardModel(
        tiny.classifier(["score"], vocab_size=len(words), max_position_embeddings=512),
        tokenizer=words,
    )
    judge._model.register_forward_pre_hook(
        lambda _, __, given: seen.append(words.decode(given["input_ids"][0])), with_kwargs=True
    )

    def ours(prompts, samples):
        seen.extend([*prompts, *samples])
        return [0]

    def trls(prompts, completions):
        seen.append(prompts[0] if isinstance(prompt, str) else prompts[0][0]["content"])
        return [0]

    settings = {"tokenizer": words, "environment_factory": Riddle, "chat": False}
    evaluate(families.model_for(words), [prompt], [ours, trls, judge], **settings)
    assert len(seen) == 4
    assert all("Riddle: What has keys?" in text for text in seen)


@pytest.mark.parametrize("settings", [{}, {"environment_factory": Riddle}])
@pytest.mark.parametrize(
    ("family", "said"),
    [
        ("gemma4", "<|channel>thought\nmaybe 7<channel|>5<turn|>"),
        ("qwen3", "<think>\nmaybe 7\n</think>\n\n5<|im_end|>"),
        (
            "gptoss",
            "<|channel|>analysis<|message|>maybe 7<|end|><|start|>assistant<|channel|>final"
            "<|message|>5<|return|>",
        ),
    ],
)
def test_a_response_is_parsed_as_trl_parses_it(family, said, settings, monkeypatch):
    words = trl.add_response_schema(families.tokenizer(family))
    seen = played(monkeypatch, words, [said], **settings)
    prefix = words.apply_chat_template(ASKS, add_generation_prompt=True)["input_ids"]
    assert seen["completions"] == [[trl.parse_response(words, words.encode(said), prefix)]]
    message = seen["completions"][0][0]
    assert message["content"] == "5"
    assert "maybe 7" in (message.get("reasoning_content"), message.get("thinking"))


def test_a_last_turn_of_calls_is_the_original_output():
    function = {"name": "water", "arguments": {"pot": 3}}
    call = {"type": "function", "function": function}
    columns = RowReader()(
        {"messages": [*ASKS, {"role": "assistant", "tool_calls": [call]}]}
    ).columns
    assert json.loads(columns["original_output"]) == [function]
    assert columns["original_tool_calls"] == [call]


def blocks() -> list:
    """Give blocks."""
    return [{"type": "text", "text": "Sunny."}]


def numbers() -> list:
    """Give a list that is data."""
    return [1, 2]


def failing() -> str:
    """Fail."""
    raise ValueError("x")


def picture() -> list:
    """Give an image."""
    return [{"type": "image", "image": "a.png"}]


def calling(name):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{}}}}\n</tool_call><|im_end|>'


@pytest.mark.parametrize(
    ("name", "content", "shown"),
    [
        ("blocks", blocks(), "Sunny."),
        ("numbers", "[1, 2]", "[1, 2]"),
        ("failing", "{'error': 'x'}", "{'error': 'x'}"),
        ("absent", "{'error': 'Tool absent not found.'}", "{'error': 'Tool absent not found.'}"),
    ],
)
def test_a_tools_result_has_the_form_that_trl_gives_it(name, content, shown, monkeypatch):
    words, tools = families.tokenizer("qwen3"), [blocks, numbers, failing]
    seen = played(monkeypatch, words, [calling(name), "So.<|im_end|>"], tools=tools)
    assert seen["completions"][0][1] == {"role": "tool", "name": name, "content": content}
    assert f"<tool_response>\n{shown}\n</tool_response>" in words.decode(seen["completion_ids"][0])


def test_a_tools_image_is_refused(monkeypatch):
    with pytest.raises(InputError, match="type image, which the model would not see"):
        played(monkeypatch, families.tokenizer("qwen3"), [calling("picture")], tools=[picture])


class Dice:
    def reset(self, **row):
        assert "environment" not in row

    def roll(self) -> int:
        """Roll."""
        return 6

    def get_reward(self):
        return 1.0


class Coin:
    def reset(self, side):
        self.side = side

    def toss(self) -> str:
        """Toss."""
        return self.side

    def get_reward(self):
        return 3.0


def test_each_row_names_its_environment(monkeypatch):
    words, factories = families.tokenizer("qwen3"), {"dice": Dice, "coin": Coin}
    rows = [
        {"prompt": ASKS, "environment": "dice"},
        {"prompt": ASKS, "environment": "coin", "side": "Heads"},
    ]
    turns = [calling("toss"), "So.<|im_end|>"]
    seen = played(monkeypatch, words, turns, rows, environment_factory=factories)
    results = [messages[1]["content"] for messages in seen["completions"]]
    assert results == ["{'error': 'Tool toss not found.'}", "Heads"]
    assert [seen["result"][f"reward{name}"] for name in ("/Dice", "/Coin", "")] == [1, 3, 2]
    rows[1]["environment"] = "cards"
    with pytest.raises(InputError, match=r"cards in the column environment.*dice, coin"):
        played(monkeypatch, words, turns, rows, environment_factory=factories)


@pytest.mark.parametrize(("key", "cell"), [(1, 1), ("1", 1), (1, "1")])
def test_an_environments_name_may_be_a_number(key, cell, monkeypatch):
    words, rows = families.tokenizer("qwen3"), [{"prompt": ASKS, "environment": cell}] * 2
    seen = played(monkeypatch, words, ["So.<|im_end|>"], rows, environment_factory={key: Dice})
    assert seen["result"]["reward/Dice"] == 1


def test_a_closing_token_that_the_template_replaces_does_not_train(monkeypatch):
    class Twice:
        def reset(self):
            self.turns = 0

        def step(self, response):
            self.turns += 1
            return "Again", 1.0, self.turns == 2

    words = families.tokenizer("gptoss")
    said = "<|channel|>final<|message|>5"
    seen = played(monkeypatch, words, [f"{said}<|return|>"], env=Twice)
    between = "<|end|><|start|>user<|message|>Again<|end|><|start|>assistant"
    assert words.decode(seen["completion_ids"][0]) == f"{said}{between}{said}<|return|>"
    assert seen["result"]["reply_tokens"] == 2 * len(words.encode(said)) + 1
    assert seen["result"]["reward"] == 2


def leaves(outputs, trainer_state):
    return sys.exit() if trainer_state.global_step == 2 else runs.high_words(outputs)


async def leaves_later(outputs, trainer_state):
    return leaves(outputs, trainer_state)


@pytest.mark.parametrize("reward", [leaves, leaves_later])
def test_exit_in_a_reward_is_a_failed_reward(reward, model_folder):
    with pytest.raises(InputError, match=r"SystemExit.*last of 3 attempts") as failure:
        runs.train(model_folder, "run", reward)
    assert "All 2 finished iterations are saved" in failure.value.__notes__[0]


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("hangs_at", [2, 4], ids=["training", "evaluation"])
def test_a_reward_that_hangs_is_named_and_the_run_is_saved(
    hangs_at, is_async, model_folder, monkeypatch, caplog
):
    monkeypatch.setattr("ppotune.user_code.retries._SECONDS_BEFORE_A_NOTICE", 0.05)
    monkeypatch.setattr("ppotune.run.checkpoints._SECONDS_UNTIL_STUCK", 0.05)
    has_hung = []

    def stuck(outputs, trainer_state):
        checkpoint, deadline = Path(f"run/checkpoint_{hangs_at}/state"), time.monotonic() + 60
        while trainer_state.global_step == hangs_at and not has_hung:
            assert time.monotonic() < deadline
            time.sleep(0.01)
            if checkpoint.exists() and "The reward stuck has not returned" in caplog.text:
                has_hung.append(runs.contents("run"))
        return runs.high_words(outputs)

    async def awaited(outputs, trainer_state):
        return await asyncio.to_thread(stuck, outputs, trainer_state)

    runs.train(model_folder, "run", {"stuck": awaited if is_async else stuck}, reward_retries=0)
    for path, content in has_hung[0].items():
        copied = Path("killed", *path.parts[1:])
        copied.parent.mkdir(parents=True, exist_ok=True)
        copied.write_bytes(content)
    settings = {"resume": True, "reward_retries": 0}
    runs.train(model_folder, "killed", {"stuck": awaited if is_async else stuck}, **settings)
    runs.assert_same_run("run", "killed")


def test_a_list_that_is_not_as_long_as_the_response_is_refused(model_folder):
    with pytest.raises(InputError, match=r"gave 2 numbers as its score.*one for each"):
        runs.train(model_folder, "run", lambda outputs: [[0.3, 0.7]] * len(outputs))


@pytest.mark.parametrize("values", [(math.inf, -math.inf), (1e308, 1e308), (math.nan, math.inf)])
def test_no_logged_metric_costs_the_run(values, model_folder, monkeypatch):
    monkeypatch.undo()

    def reward(outputs, log_metric):
        for value in values:
            log_metric("wild", value)
        return runs.high_words(outputs)

    result = runs.train(
        model_folder, Path(model_folder).with_name(f"run{values}"), reward, iterations=2
    )
    assert [each["metrics/wild"] for each in runs.log(result.output_dir)] == [None, None]
    assert (result.output_dir / "report.html").exists()


def test_a_rewards_error_is_shown_as_text(model_folder, caplog):
    def reward(outputs):
        raise ValueError("\x1b[2Jgone\x07")

    with caplog.at_level(logging.WARNING), pytest.raises(InputError) as failure:
        runs.train(model_folder, "run", reward)
    shown = [*caplog.messages, str(failure.value)]
    assert sum("\\x1b[2Jgone\\x07" in text for text in shown) == 3
    assert not any("\x1b" in text for text in shown)

"""A run survives a full disk and an early kill, goes on when asked, and notices other inputs."""

import errno
import shutil
from itertools import count
from pathlib import Path

import agents
import datasets
import pytest
import runs
import tiny

from ppotune import AutoModelForCausalLMWithValueHead
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader
from ppotune.errors import InputError, PPOWarning
from ppotune.models import saving
from ppotune.training import checkpoint

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")


def full_disk(*_, **__):
    raise OSError(errno.ENOSPC, "No space left on device")


def assert_saved(model, folder="run"):
    saved = AutoModelForCausalLMWithValueHead.from_pretrained(folder)
    assert tiny.weights(saved.pretrained_model).equal(tiny.weights(model))


@pytest.mark.parametrize("every", [2, 4, 9])
def test_a_disk_without_room_for_a_checkpoint_still_gets_the_model(every, monkeypatch):
    monkeypatch.setattr(checkpoint, "save_file", full_disk)
    model = tiny.language_model("llama")
    with pytest.raises(
        OSError, match=rf"checkpoint run/checkpoint_{min(every, 4)}.*No space"
    ) as stop:
        runs.train(model, "run", tokenizer=tiny.tokenizer(), checkpoint_every=every)
    assert "The model as trained so far is saved in run" in stop.value.__notes__[0]
    assert_saved(model)


def test_the_last_checkpoint_gives_way_to_the_model(model_folder, monkeypatch):
    write = saving.save_file

    def if_there_is_room(*arguments):
        return full_disk() if Path("run/checkpoint_4").exists() else write(*arguments)

    monkeypatch.setattr(saving, "save_file", if_there_is_room)
    with pytest.warns(PPOWarning, match="gave way to the model"):
        assert_saved(runs.train(model_folder, "run").model.pretrained_model)


def test_a_finished_run_is_extended_as_if_it_had_been_longer(model_folder, caplog):
    runs.train(model_folder, "whole", iterations=4, eval_every=2)
    runs.train(model_folder, "run", iterations=2, eval_every=2)
    runs.train(model_folder, "run", iterations=2, eval_every=2, resume=True)
    assert "has done all its 2 iterations, so nothing is left to train" in caplog.text
    runs.train(model_folder, "run", iterations=4, eval_every=2, resume=True)
    runs.assert_same_run("whole", "run")
    assert [path.name for path in Path("run").glob("checkpoint_*")] == ["checkpoint_4"]


@pytest.mark.parametrize("schedule", ["linear", "cosine"])
def test_an_extended_run_follows_the_longer_schedule(schedule, model_folder):
    whole = runs.train(model_folder, "whole", iterations=4, schedule=schedule)
    runs.train(model_folder, "run", iterations=2, schedule=schedule)
    extended = runs.train(model_folder, "run", iterations=4, schedule=schedule, resume=True)
    rates = [[each["ppo/learning_rate"] for each in run.metrics[2:]] for run in (whole, extended)]
    assert rates[0] == rates[1]


def test_without_its_optimizer_a_run_goes_on_from_its_weights(model_folder, monkeypatch):
    settings = {"optimizer": "sgd", "eval_every": 2, "schedule": "constant", "warmup": 1}
    runs.train(model_folder, "whole", **settings)
    monkeypatch.setattr("ppotune.run.checkpoints._LARGEST_KEPT_OPTIMIZER_BYTES", 0)
    trained = runs.train(model_folder, "run", iterations=2, **settings).model
    sizes = [
        Path(f"{run}/state/weights.safetensors").stat().st_size
        for run in ("run/checkpoint_2", "whole/checkpoint_4")
    ]
    assert sizes[0] < 0.6 * sizes[1]
    with pytest.raises(InputError, match="does not hold its reference"):
        runs.train(trained, "run", resume=True, **settings)
    with pytest.warns(PPOWarning, match="too large to keep.*first reference"):
        runs.train(model_folder, "run", resume=True, **settings)
    # Plain SGD has no state to lose, so the weights and the KL from the reference are the same.
    runs.assert_same_run("whole", "run")


@pytest.mark.parametrize("killed_at", [1, 3])
def test_a_run_that_was_killed_before_its_first_checkpoint_starts_again(killed_at, model_folder):
    def kill(metrics):
        if metrics["iteration"] == killed_at:
            shutil.copytree("whole", "run")

    runs.train(model_folder, "whole", eval_every=1, callbacks=[kill])
    best = runs.saved_weights("run/best")
    with pytest.warns(PPOWarning, match="no checkpoint in run to resume, so the run starts anew"):
        runs.train(model_folder, "run", eval_every=1, resume=True)
    runs.assert_same_run("whole", "run")
    assert killed_at == 1 or runs.saved_weights("run/best_before_restart_1").equal(best)


ROWS = [{"prompt": f"w{n + 1} w2", "answer": n, "tests": {"cases": [n]}} for n in range(30)]


def with_row(number, **cells):
    return [row | cells if n == number else row for n, row in enumerate(ROWS)]


@pytest.mark.parametrize(
    "change",
    [
        {"prompts": [row | {"answer": -1} for row in ROWS]},
        {"prompts": with_row(17, tests={"cases": []})},
        {"prompts": with_row(17, prompt="w60")},
        {"eval_prompts": with_row(1, prompt="w60")[:3]},
        {"eval_prompts": with_row(1, answer=None)[:3]},
        {"eval_prompts": ROWS[:2]},
    ],
)
def test_a_resume_with_other_rows_is_refused(change, model_folder):
    given = {"prompts": ROWS, "eval_prompts": ROWS[:3]}
    runs.train(model_folder, "run", iterations=1, **given)
    before = runs.contents("run")
    with pytest.raises(InputError, match=r"prompts.* not"):
        runs.train(model_folder, "run", resume=True, **given | change)
    assert runs.contents("run") == before


def test_a_fingerprint_covers_every_row_and_is_that_of_the_data_alone():
    def fingerprints(rows):
        prompts = PromptSet.load(rows, "prompts", RowReader())
        return prompts.checksum(), prompts.table_fingerprint

    rows = [{"prompt": f"p{n}", "answer": n} for n in range(5000)]
    original = fingerprints(rows)
    assert fingerprints(datasets.Dataset.from_list(rows)) == original
    for n in (1, 2502, 4999):
        changed = fingerprints([*rows[:n], rows[n] | {"prompt": "q"}, *rows[n + 1 :]])
        assert not {*changed} & {*original}
    objects = [
        [{"prompt": "p", "check": lambda: 1, "tags": {"a", "b"}, "it": object()}] for _ in "12"
    ]
    assert fingerprints(objects[0]) == fingerprints(objects[1])


@pytest.mark.parametrize("through", ["reward", "env"])
def test_scores_of_different_rewards_are_never_compared(through, caplog):
    offset = 100

    def reward(outputs, trainer_state):
        return [offset + trainer_state.global_step] * len(outputs)

    class Paying(agents.Game):
        def step(self, response):
            observation, _, done = super().step(response)
            return observation, offset + next(calls) / 1000, done

    calls = count()
    settings = {"reward": reward, "max_turns": 8} if through == "reward" else {"env": Paying}
    settings |= {"eval_prompts": [{"prompt": "w1", "goal": 9}] * 2}
    agents.train("run", iterations=2, eval_every=1, **settings)
    assert "The reward has changed" not in caplog.text
    offset = 0
    agents.train("run", iterations=3, eval_every=1, resume=True, **settings)
    assert "The reward has changed" in caplog.text
    assert runs.saved_weights("run/best").equal(runs.saved_weights("run"))


def test_an_unchanged_reward_scores_the_best_episodes_as_it_did(caplog):
    settings = {"env": agents.Game, "tools": [agents.add], "reward": runs.high_words}
    settings |= {"eval_prompts": [{"prompt": "w1", "goal": n} for n in range(9, 15)]}
    agents.train("whole", iterations=2, eval_every=1, **settings)
    agents.train("run", iterations=1, eval_every=1, **settings)
    agents.train("run", iterations=2, eval_every=1, resume=True, **settings)
    assert not caplog.messages
    runs.assert_same_run("whole", "run")

"""Held out means held out."""

import json
import random
from itertools import count
from pathlib import Path

import agents
import datasets
import pytest
import runs
import yaml

from ppotune.data.chats import texts_of
from ppotune.data.rows import RowReader
from ppotune.data.splits import load_prompt_sets
from ppotune.errors import InputError

pytestmark = pytest.mark.usefixtures("in_tmp_path", "without_charts")


def sets(source, eval_source=None, reader=None, **options):
    options = {"eval_size": None, "seed": 0} | options
    return load_prompt_sets(source, eval_source, reader or RowReader(), **options)


def texts(prompts):
    said = (each.content for each in prompts)
    return [(each if isinstance(each, str) else texts_of(each)[0]).strip() for each in said]


FORMS = {
    "text": lambda text, rng: text + rng.choice(["", " ", "\n"]),
    "columns": lambda text, rng: {"prompt": text, "id": rng.random()},
    "chat": lambda text, rng: {
        "messages": [
            {"role": "user", "content": rng.choice([text, [{"type": "text", "text": text}]])},
            {"role": "assistant", "content": str(rng.random())},
        ]
    },
}


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("container", [list, datasets.Dataset.from_list, "stream"])
@pytest.mark.parametrize("form", FORMS)
def test_no_held_out_prompt_is_ever_drawn(form, container, seed, monkeypatch):
    monkeypatch.setattr("ppotune.data.prompt_set._HEAD_OF_AN_ITERATOR", 500)
    rng = random.Random(seed)
    rows = [FORMS[form](f"p{n % 50}", rng) for n in range(500)]
    if container == "stream":
        source = (rows[n % 500] for n in count())
    else:
        source = container(rows) if form == "columns" else rows
    training, evaluation = sets(source, seed=seed)
    held_out, drawn = texts(evaluation), {*texts(training.draw(0, 1000, seed))}
    assert len({*held_out}) == len(held_out) == 5
    assert len(drawn) == 45
    assert drawn.isdisjoint(held_out)


def test_few_distinct_prompts_are_not_split(caplog):
    training, evaluation = sets([f"p{n % 5}" for n in range(500)])
    assert (len(training), len(evaluation)) == (500, 5)
    assert "only 5 distinct prompts none is held out" in caplog.text
    with pytest.raises(InputError, match="none of the 5 distinct prompts"):
        sets([f"p{n % 5}" for n in range(500)], eval_size=5)


def test_an_environments_task_includes_the_columns_that_reset_takes():
    rows = [{"prompt": "Guess.", "secret": n % 30, "id": n} for n in range(90)]
    training, evaluation = sets(rows, reader=RowReader(environment_reads="secret".__eq__))
    secrets = [{each.columns["secret"] for each in part} for part in (training, evaluation)]
    assert list(map(len, secrets)) == [27, 3]
    drawing_its_own = RowReader(environment_reads="none".__eq__)
    assert list(map(len, sets(rows, reader=drawing_its_own))) == [81, 9]


def test_a_run_that_held_out_rows_keeps_them_when_it_resumes(model_folder):
    settings = {"prompts": runs.PROMPTS * 2, "eval_every": 1}
    runs.train(model_folder, "whole", hold_out="rows", **settings)
    runs.train(model_folder, "run", hold_out="rows", iterations=2, **settings)
    saved = yaml.safe_load(Path("run/settings.yaml").read_text())
    del saved["hold_out"]
    Path("run/settings.yaml").write_text(yaml.safe_dump(saved))
    runs.train(model_folder, "run", resume=True, **settings)
    runs.assert_same_run("whole", "run")


def test_overlap_with_eval_prompts_is_counted(caplog):
    sets(["a", "b", "c"], ["d"])
    assert not caplog.messages
    sets(["a", "b", "c"], ["c ", "d", "a"])
    assert "2 of the 3 eval_prompts are among the training prompts" in caplog.text


def folder_of(*names):
    for name in names:
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(json.dumps({"prompt": name}) if "json" in name else name)


@pytest.mark.parametrize("source", ["set", "set/**/*.*"])
@pytest.mark.parametrize(
    "names",
    [
        ("data.jsonl", "notes.txt", "test.jsonl"),
        ("data.jsonl", "notes.txt"),
        ("a.jsonl", "validation/a.jsonl"),
        ("mathTesting.jsonl", "mathTraining.jsonl"),
        ("HumanEval_test.jsonl", "HumanEval_train.jsonl"),
        ("heldout.jsonl", "train-00001.jsonl"),
    ],
)
def test_files_of_different_splits_or_kinds_are_listed_and_refused(names, source):
    folder_of(*names)
    with pytest.raises(InputError, match=f"different splits or kinds, such as {', '.join(names)}"):
        sets(source)


@pytest.mark.parametrize(
    "names", [("train-1.jsonl", "train-2.jsonl"), ("latest.txt", "contest.txt")]
)
def test_the_parts_of_one_split_are_joined(names):
    folder_of(*names)
    assert sorted(texts(sets("set", eval_size=0)[0])) == sorted(names)


def by_name(outputs, solution=None):
    return [0.0] * len(outputs)


def by_keyword(completions, **columns):
    return columns.get("solution", [0.0] * len(completions))


@pytest.mark.parametrize("reward", [by_name, by_keyword])
def test_eval_prompts_need_the_columns_that_a_reward_reads(reward):
    rows, others = [{"prompt": "w1", "solution": 1}], [{"prompt": "w2", "answer": 1}]
    with pytest.raises(InputError, match=r"eval_prompts has no column solution.*rename answer"):
        runs.train("no model is loaded", "run", reward, rows, eval_prompts=others)


def test_eval_prompts_may_lack_a_column_that_nothing_reads(model_folder):
    rows, others, name = [{"prompt": "w1", "id": 1}], [{"prompt": "w2", "source": 1}], "id"
    runs.train(model_folder, "run", [runs.high_words, by_keyword], rows, eval_prompts=others)
    with pytest.raises(InputError, match=r"KeyError \('id'\)"):
        runs.train(model_folder, "other", lambda **given: given[name], rows, eval_prompts=["w2"])


def test_eval_prompts_need_the_columns_that_reset_takes():
    with pytest.raises(InputError, match=r"Game\.reset cannot be called.*goal"):
        agents.train("run", env=agents.Game, eval_prompts=["w1"])

"""Prompts that come one by one are drawn in their order, and never read to their end."""

import random
from itertools import count

import datasets
import pytest
import torch

from ppotune.data import prompt_set
from ppotune.data.rows import RowReader
from ppotune.data.splits import load_prompt_sets
from ppotune.errors import InputError


@pytest.fixture(autouse=True)
def short_heads(monkeypatch):
    for name in ("_HEAD_OF_A_DATASET", "_HEAD_OF_AN_ITERATOR", "_MOST_STREAMED_FOR_EVALUATION"):
        monkeypatch.setattr(prompt_set, name, 10)


def numbered(length=None):
    for number in count() if length is None else range(length):
        assert number < 1000, "It is being read to its end."
        yield {"prompt": f"p{number}"}


class Numbered(torch.utils.data.IterableDataset):
    def __init__(self, length=None):
        self.length = length

    def __iter__(self):
        return numbered(self.length)


def from_generator(length=None):
    return datasets.IterableDataset.from_generator(numbered, gen_kwargs={"length": length})


def sets(source, eval_source=None, eval_size=3):
    return load_prompt_sets(source, eval_source, RowReader(), eval_size=eval_size, seed=0)


def drawn(prompts, start, size):
    return [prompt.content for prompt in prompts.draw(start, size, 0)]


@pytest.mark.parametrize("length", [None, 15])
@pytest.mark.parametrize("kind", [numbered, Numbered, from_generator])
def test_a_stream_skips_what_is_held_out_and_resumes_anywhere(kind, length):
    training, evaluation = sets(kind(length))
    held_out = {evaluation[index].content for index in range(len(evaluation))}
    rows = [f"p{n}" for n in range(length or 50) if f"p{n}" not in held_out] * 4
    assert len(held_out) == 3
    assert drawn(training, 0, 8) + drawn(training, 8, 32) == rows[:40]
    assert drawn(sets(kind(length))[0], 30, 10) == drawn(training, 30, 10) == rows[30:40]


def test_a_short_stream_is_a_list():
    assert drawn(sets(Numbered(9))[0], 0, 20) == drawn(sets(list(numbered(9)))[0], 0, 20)


def test_random_rows_do_not_depend_on_the_runs_seeds():
    def rows_of_rank(rank):
        random.seed(0)
        torch.manual_seed(0)
        training, _ = sets(f"{random.random()} {torch.rand(())}" for _ in count())
        random.seed(rank)
        torch.manual_seed(rank)
        rows = drawn(training, 0, 20) + drawn(training, 20, 20)
        assert random.random() == random.Random(rank).random()
        return rows

    assert rows_of_rank(1) == rows_of_rank(2)
    assert len(set(rows_of_rank(1))) == 40


def test_a_bad_row_is_named_when_it_comes():
    training, _ = sets("" if number == 20 else f"p{number}" for number in count())
    with pytest.raises(InputError, match=r"prompts\[20\]: the prompt is empty"):
        drawn(training, 0, 30)


def test_evaluation_refuses_an_endless_stream():
    with pytest.raises(InputError, match=r"eval_prompts.*take\(64\)"):
        sets(["p"], Numbered(), None)

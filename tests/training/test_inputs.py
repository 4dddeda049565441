"""Unusual input is accepted, and bad input is refused with its row and changes nothing."""

import datasets
import numpy as np
import pytest
import tiny
import torch

from ppotune import PPOConfig, PPOTrainer
from ppotune.errors import PPOWarning


def with_row(column, value, row=2):
    """The arguments of `step`, with one entry replaced."""
    arguments = [*tiny.batch(), None]
    if column == 3:
        arguments[3] = [[1] * len(response) for response in arguments[1]]
    arguments[column][row] = value
    return arguments


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (with_row(2, float("nan")), r"scores\[2\] is nan"),
        (with_row(2, torch.tensor(torch.inf)), r"scores\[2\] is inf"),
        (with_row(2, 1e30), r"scores\[2\] is 1e\+30"),
        (with_row(2, None), r"scores\[2\] is None"),
        (with_row(2, "0.5"), r"scores\[2\] is '0.5'"),
        (with_row(2, [1.0, 2.0]), r"scores\[2\] holds 2 numbers"),
        (with_row(0, []), r"queries\[2\] is empty"),
        (with_row(0, [1, 64]), r"queries\[2\] holds the id 64"),
        (with_row(0, "Hello"), r"queries\[2\] is 'Hello'"),
        (with_row(1, [1, -100]), r"responses\[2\] holds the id -100"),
        (with_row(1, torch.tensor([1.0])), r"responses\[2\] holds float"),
        (with_row(1, torch.ones(2, 2).long()), r"responses\[2\] has the shape"),
        (with_row(1, [1] * 128), "Row 2.*context of 128"),
        (with_row(3, [1]), r"response_masks\[2\] has 1 entries"),
        (with_row(3, [1, 0.5, 1, 1]), r"response_masks\[2\] holds other"),
        (([[1], [2]], [[3]], [1, 2]), "2 queries, but responses has 1"),
        (([[1], [2]], [[3], [4]], [1]), "2 queries, but scores has 1"),
        (([[1], [2]], [[], []], [1, 2]), "No row has a token"),
        (([], [], []), "queries is empty"),
        (({"input_ids": [[1]]}, [[2]], [1]), "queries is a dict"),
    ],
)
def test_a_refused_step_changes_nothing(arguments, message):
    refusing, untouched = (tiny.trainer(use_score_scaling=True, mini_batch_size=2) for _ in "ab")
    with pytest.raises(ValueError, match=message):
        refusing.step(*arguments)
    assert refusing.kl_ctl.value == untouched.kl_ctl.value
    assert tiny.update_of(refusing, *tiny.batch()).equal(tiny.update_of(untouched, *tiny.batch()))


@pytest.mark.parametrize(
    ("ids", "scores"),
    [
        (torch.Tensor.tolist, [1, 0, 3, 2]),
        (torch.Tensor.numpy, np.array([1.0, 0, 3, 2])),
        (lambda row: row[None], torch.tensor([1, 0, 3, 2])),
        (lambda row: row.int(), [torch.tensor([s], dtype=torch.bfloat16) for s in (1, 0, 3, 2)]),
        (list, torch.tensor([[1.0], [0], [3], [2]], requires_grad=True)),
    ],
)
def test_every_ordinary_form_gives_the_same_update(ids, scores):
    queries, responses, _ = tiny.batch()
    expected = tiny.update_of(tiny.trainer(), queries, responses, [1.0, 0.0, 3.0, 2.0])
    converted = [[ids(row) for row in column] for column in (queries, responses)]
    assert tiny.update_of(tiny.trainer(), *converted, scores).equal(expected)


@pytest.mark.parametrize("arguments", [with_row(1, [], row=3), with_row(3, [0] * 8, row=3)])
def test_a_row_with_nothing_to_train_is_left_out(arguments):
    with pytest.warns(PPOWarning, match=r"Rows \[3\]"):
        found = tiny.update_of(tiny.trainer(), *arguments)
    assert found.equal(tiny.update_of(tiny.trainer(), *(column[:3] for column in tiny.batch())))


def test_responses_that_repeat_their_queries_get_one_warning():
    ppo, (queries, _, scores) = tiny.trainer(learning_rate=1e-6), tiny.batch()
    responses = ppo.generate(queries, do_sample=True)
    with pytest.warns(PPOWarning, match="return_prompt=False"):
        ppo.step(queries, responses, scores)
    ppo.step(queries, responses, scores)


@pytest.mark.parametrize(
    ("pad", "query"), [("<eos>", [0, 0, 5]), ("<eos>", [5, 0, 0]), ("w9", [9, 5])]
)
def test_padded_queries_get_one_warning(pad, query):
    ppo = PPOTrainer(PPOConfig(), tiny.policy(), tokenizer=tiny.tokenizer(pad_token=pad))
    ppo.generate([tiny.EOS, 5])
    with pytest.warns(PPOWarning, match="padded"):
        ppo.generate(query, do_sample=True)
    ppo.step([query], [[3]], [1])


def test_a_model_with_nan_weights_is_refused():
    ppo = tiny.trainer()
    ppo.model.pretrained_model.transformer.ln_f.bias.data[0] = torch.nan
    with pytest.raises(ValueError, match="policy gives NaN"):
        ppo.step(*tiny.batch())
    with pytest.raises(ValueError, match="NaN logits"):
        ppo.generate([1], do_sample=True)


ROWS = [{"input_ids": [1] * (1 + i % 3), "note": f"row {i}"} for i in range(10)]


@pytest.mark.parametrize("dataset", [ROWS, datasets.Dataset.from_list(ROWS)])
def test_the_loader_shuffles_keeps_columns_and_drops_the_last_batch(dataset):
    loader = PPOTrainer(PPOConfig(batch_size=4), tiny.policy(), dataset=dataset).dataloader
    first, second = list(loader), list(loader)
    assert len(loader) == len(first) == 2
    assert first != second
    for batch in first:
        rows = [dict(zip(batch, row, strict=True)) for row in zip(*batch.values(), strict=True)]
        assert len(rows) == 4
        assert all(row in ROWS for row in rows)


def test_a_data_set_smaller_than_a_batch_gives_one_batch():
    with pytest.warns(PPOWarning, match="fewer than batch_size"):
        ppo = PPOTrainer(PPOConfig(), tiny.policy(), dataset=ROWS)
    assert [len(batch["note"]) for batch in ppo.dataloader] == [10]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"model": tiny.language_model()}, "no value head"),
        (lambda: {"ref_model": tiny.tokenizer()}, "fourth argument"),
        (lambda: {"ref_model": tiny.language_model(vocab_size=70)}, "predicts 70"),
        (lambda: {"dataset": []}, "dataset is empty"),
        (lambda: {"dataset": {"train": ROWS}}, "one split"),
        (lambda: {"num_shared_layers": 3}, "has 2 blocks"),
        (lambda: {"optimizer": torch.optim.SGD(tiny.policy().parameters())}, "no trainable weight"),
        (lambda: {"config": {}}, "Give a PPOConfig"),
    ],
)
def test_a_trainer_that_could_not_train_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        PPOTrainer(**{"config": PPOConfig(), "model": tiny.policy()} | arguments())

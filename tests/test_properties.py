"""Invariants, on batches, settings and files that hypothesis draws from a fixed seed."""

import math
import tempfile
import warnings
from pathlib import Path

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ppotune import AutoModelForCausalLMWithValueHead, InputError, PPOConfig, PPOTrainer
from ppotune.data.prompt_set import PromptSet
from ppotune.data.rows import RowReader

pytestmark = pytest.mark.filterwarnings("ignore::ppotune.errors.PPOWarning")


def examples(count):
    return settings(max_examples=count, derandomize=True, deadline=None, database=None)


# Few distinct tokens make common prefixes and equal rows likely.
TOKENS = st.lists(st.integers(0, 4), min_size=1, max_size=9)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "advantage_estimator": st.sampled_from(["gae", "reinforce++"]),
        "kl_penalty": st.sampled_from(["kl", "abs", "mse", "k3", "full"]),
        "loss_averaging": st.just("sequence"),
        "entropy_coef": st.just(0.1),
        "whiten_rewards": st.booleans(),
        "use_score_scaling": st.booleans(),
    },
)


@st.composite
def rows(draw, scores=None):
    """Query, response, score and mask."""
    response = draw(TOKENS)
    mask = draw(st.lists(st.booleans(), min_size=len(response), max_size=len(response)))
    mask[draw(st.integers(0, len(response) - 1))] = True
    return draw(TOKENS), response, draw(st.integers(-3, 3) if scores is None else scores), mask


def left_padded(features):
    pad = torch.nn.utils.rnn.pad_sequence
    return {
        name: pad([row[name] for row in features], batch_first=True, padding_side="left")
        for name in features[0]
    }


@examples(20)
@given(st.lists(rows(), min_size=4, max_size=4), st.permutations(range(4)), OPTIONS, st.data())
def test_the_update_ignores_order_split_and_padding_side(batch, order, options, data):
    def update(batch, collator=None, **split):
        model = tiny.policy()
        config = PPOConfig(batch_size=4, ppo_epochs=1, **options, **split)
        optimizer = torch.optim.SGD(model.parameters(), lr=1)
        ppo = PPOTrainer(config, model, optimizer=optimizer, training_data_collator=collator)
        tiny.jitter(model)
        return tiny.update_of(ppo, *zip(*batch, strict=True))

    size = data.draw(st.sampled_from([1, 2, 4]))
    split = {"mini_batch_size": size, "gradient_accumulation_steps": 4 // size}
    split["token_budget"] = data.draw(st.integers(1, 60))
    collator = data.draw(st.sampled_from([None, left_padded]))
    found = update([batch[row] for row in order], collator, **split)
    assert tiny.relative_error(found, update(batch, fast_paths=False)) < 1e-3


@examples(25)
@given(st.lists(rows(st.floats(-1e12, 1e12)), min_size=1, max_size=5), OPTIONS)
def test_statistics_and_weights_are_finite(batch, options):
    ppo = tiny.trainer(fast_paths=False, ppo_epochs=2, **options)
    stats = ppo.step(*zip(*batch, strict=True))
    assert [name for name, value in stats.items() if not np.isfinite(value).all()] == []
    assert tiny.weights(ppo.model).isfinite().all()


@pytest.fixture(scope="module")
def trained():
    ppo = tiny.trainer(use_score_scaling=True)
    ppo.step(*tiny.batch())
    return ppo


JUNK = st.sampled_from([None, "text", math.nan, math.inf, [[1, 2], [3]], {"a": 1}, [math.nan] * 20])


@examples(100)
@given(st.lists(rows(), min_size=2, max_size=4), st.integers(0, 3), st.integers(0, 1), JUNK)
def test_a_refused_call_changes_nothing(trained, batch, argument, row, junk):
    def state():
        optimizer = [
            value.flatten().cpu()
            for each in trained.optimizer.state.values()
            for value in each.values()
        ]
        tensors = torch.cat([tiny.weights(trained.model), *optimizer, torch.get_rng_state()])
        return tensors.tolist(), trained.kl_ctl.value, trained._engine.moments

    arguments, before = [list(column) for column in zip(*batch, strict=True)], state()
    arguments[argument][row] = junk
    with pytest.raises(InputError, match=rf"\[{row}\]"):
        trained.step(*arguments)
    assert state() == before


@examples(10)
@given(st.sampled_from(tiny.MAIN_ARCHITECTURES), st.booleans(), st.integers(0, 99))
def test_saving_and_loading_is_the_identity(architecture, is_sharded, seed):
    model = tiny.policy(architecture, seed=seed)
    tiny.jitter(model, seed=seed)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder, max_shard_size="20KB" if is_sharded else "1GB")
        loaded = AutoModelForCausalLMWithValueHead.from_pretrained(folder)
        assert tiny.weights(loaded).equal(tiny.weights(model))


PIECES = [b"prompt", b"messages", b"instruction", b"role", b"null", b"1e999", b"\\ud800", b"PAR1"]
PIECES += [b"conversations", b"history", b'[{"role":"user"', b"!!int "]
PIECES += [bytes([byte]) for byte in b'{}[]":,;&*-\t\r\n \\a0\0\xff\xfe'] + [
    b'"prompt":',
    b"[" * 2000,
]


@examples(600)
@given(
    st.binary(max_size=40) | st.lists(st.sampled_from(PIECES), max_size=20).map(b"".join),
    st.sampled_from(["txt", "csv", "tsv", "json", "jsonl", "parquet", "yaml", "xlsx", "csv.gz"]),
)
def test_any_bytes_give_prompts_or_our_own_error(content, suffix):
    with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings(action="ignore"):
        path = Path(folder, f"prompts.{suffix}")
        path.write_bytes(content)
        try:
            outcome = PromptSet.load(path, "prompts", RowReader())[0].content
        except InputError as refusal:
            outcome = str(refusal)
            assert path.name in outcome
        assert outcome.encode()

"""What the engine may expect of any `Sampler`. `docs/vllm.md` says how to include a real server."""

import os
import uuid
from contextlib import ExitStack, closing
from dataclasses import replace

import pytest
import tiny
import torch
import vllm_server
from naive_ppo import read

from ppotune.engine_config import FastPath
from ppotune.forward.choice import choose_runner
from ppotune.forward.runner import ModelRunner
from ppotune.sampling.client import Client
from ppotune.sampling.params import Request, SamplingParams, StopStrings
from ppotune.sampling.sampler import LocalSampler, choose_sampler_paths
from ppotune.sampling.vllm import VllmSampler

DEVICE = torch.accelerator.current_accelerator(check_available=True) or torch.device("cpu")
PROMPTS = [(9, 8, 7, 1), (5,), (9, 8, 7, 2, 3, 4), (9, 8, 7, 1), (9, 8)]
DRAW = SamplingParams(do_sample=True, temperature=1.3, stop_ids=tuple(range(6)))
OFF = {
    "our loop": set(),
    "our loop without graphs": {FastPath.CUDA_GRAPHS, FastPath.DECODE_KERNEL},
    "transformers": {FastPath.DECODE_LOOP},
    "transformers, one row at a time": set(FastPath),
}
REAL_URL = os.environ.get("PPOTUNE_TEST_VLLM_URL")
SERVERS = ["stand-in", *["vllm"] * bool(REAL_URL)]


@pytest.fixture(params=[*OFF, *SERVERS])
def kind(request):
    return request.param


@pytest.fixture
def model(kind):
    return tiny.policy("llama", **vllm_server.SERVABLE if kind in SERVERS else {}).to(DEVICE)


@pytest.fixture
def sampler(kind, model, tmp_path):
    if kind not in SERVERS:
        yield local_sampler(kind, model)
        return
    with ExitStack() as stack:
        url = REAL_URL
        if kind == "stand-in":
            served = tiny.language_model("llama", seed=5, **vllm_server.SERVABLE)
            url = stack.enter_context(vllm_server.serving(served, "processed_logprobs")).address
        client = stack.enter_context(closing(Client(url, timeout=120)))
        sampler = VllmSampler(client, model, tmp_path / uuid.uuid4().hex)
        sampler.sync_weights(0)
        yield sampler


def local_sampler(kind, model):
    wanted, plain = frozenset(FastPath) - OFF[kind], ModelRunner.of(model.pretrained_model)
    runner = choose_runner(plain, wanted, None, is_sharded=False, trains=False)
    runner = choose_sampler_paths(runner, wanted, is_sharded=False)
    assert (FastPath.DECODE_LOOP in runner.paths) == kind.startswith("our")
    return LocalSampler(runner, token_budget=7)


def requests(least=0, most=12, seed=0):
    return [Request(p, least, most, seed + 100 * row) for row, p in enumerate(PROMPTS)]


def assert_plain_logprobs(model, trajectories):
    for each in trajectories:
        prompt, response = torch.tensor(each.prompt), torch.tensor(each.response)
        plain = read(model, prompt, response, each.temperature)[0].cpu()
        expected = plain.gather(1, response[:, None]).flatten()
        assert each.logprobs.tolist() == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("batch_size", [None, 2])
def test_copies_of_each_request_come_back_in_order(sampler, batch_size):
    drawn = sampler.sample(requests(), replace(DRAW, n=3, batch_size=batch_size))
    assert [each.prompt for each in drawn] == [prompt for prompt in PROMPTS for _ in range(3)]
    assert len({each.response for each in drawn}) > 10


@pytest.mark.parametrize("narrowing", [{}, {"top_k": 3}, {"top_p": 0.5}, {"min_p": 0.3}], ids=str)
def test_log_probs_are_the_policys_own_at_the_temperature(sampler, model, kind, narrowing):
    drawn = sampler.sample(requests(least=3), replace(DRAW, **narrowing))
    assert {each.temperature for each in drawn} == {1.3}
    if kind in SERVERS:
        # It has only renormalised ones here, and must not pass those off.
        assert [each.logprobs for each in drawn] == [None] * len(PROMPTS)
    else:
        assert_plain_logprobs(model, drawn)


def test_the_narrowest_choice_is_the_likeliest_token(sampler, model):
    for narrowing in ({"do_sample": False}, {"top_k": 1}, {"top_p": 1e-3}, {"min_p": 1.0}):
        (drawn,) = sampler.sample(requests(most=4)[:1], replace(DRAW, stop_ids=(), **narrowing))
        plain = read(model, torch.tensor(drawn.prompt), torch.tensor(drawn.response), 1.0)[0]
        assert list(drawn.response) == plain.argmax(1).tolist()


def test_lengths_and_finish_reasons(sampler):
    drawn = sampler.sample(requests(least=2, most=6), replace(DRAW, n=4))
    assert {each.finish_reason for each in drawn} == {"stop", "length"}
    for each in drawn:
        assert 2 < len(each.response) <= 6
        assert min(each.response[:-1]) >= 6
        assert (each.finish_reason == "stop") == (each.response[-1] < 6)
        assert each.finish_reason == "stop" or len(each.response) == 6


def test_a_stop_string_ends_a_response_at_the_token_that_completes_it(sampler, model):
    strings = StopStrings(tuple(f"w{token}" for token in range(58, 64)), tiny.tokenizer())
    drawn = sampler.sample(requests(most=100), replace(DRAW, stop_ids=(), stop_strings=strings))
    for each in drawn:
        assert max(each.response[:-1], default=0) < 58 <= each.response[-1]
        assert each.finish_reason == "stop"
    assert_plain_logprobs(model, drawn)


def test_seeded_calls_repeat(sampler):
    def draw(seed):
        torch.manual_seed(seed)
        return [each.response for each in sampler.sample(requests(seed=seed), DRAW)]

    assert draw(1) == draw(1) != draw(2)


def test_new_weights_are_used_once_they_are_synced(sampler, model):
    assert {each.policy_version for each in sampler.sample(requests(), DRAW)} == {0}
    tiny.jitter(model, 0.2)
    sampler.sync_weights(7)
    drawn = sampler.sample(requests(), DRAW)
    assert {each.policy_version for each in drawn} == {7}
    assert_plain_logprobs(model, drawn)


def test_rows_can_be_continued(sampler, model):
    params, turn = replace(DRAW, will_continue=True, batch_size=3), requests(most=5)
    for _ in range(3):
        drawn = sampler.sample(turn, params)
        assert_plain_logprobs(model, drawn)
        turn = [Request(t.prompt + t.response + (7, 7), 0, 5, len(t.prompt)) for t in drawn]

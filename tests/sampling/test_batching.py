"""Our own sampler: its scheduler, its memory, and a decode step that a GPU can capture."""

import gc
from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import tiny
import torch

from ppotune import InputError, PPOWarning
from ppotune.engine_config import FastPath
from ppotune.sampling import batching, graphs
from ppotune.sampling.decoder import Decoder
from ppotune.sampling.kv_cache import KVCache
from ppotune.sampling.params import Request, SamplingParams
from ppotune.sampling.sampler import LocalSampler

SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 20, "eos_token_id": [2, 3]}
QUERIES = [[9] * 30 + [1 + row // 4] for row in range(12)]
BF16 = {"accelerator_kwargs": {"mixed_precision": "bf16"}}
on_a_cpu = pytest.mark.skipif(torch.accelerator.is_available(), reason="A GPU does the real thing.")


def responses(ppo, **options):
    torch.manual_seed(6)
    return [row.tolist() for row in ppo.generate(QUERIES, **SAMPLE | options)]


@pytest.fixture
def capacities(monkeypatch):
    seen, resize = [], KVCache.resize
    monkeypatch.setattr(KVCache, "resize", lambda c, n, kept: seen.append(n) or resize(c, n, kept))
    return seen


def test_what_a_row_draws_depends_neither_on_its_company_nor_on_the_memory(monkeypatch, capacities):
    ppo = tiny.trainer(tiny.policy("llama"))
    expected = responses(ppo)
    assert responses(ppo, batch_size=1) == responses(ppo, batch_size=5) == expected
    capacities.clear()
    # Room for about three rows, at 256 bytes a token.
    monkeypatch.setattr(batching, "free_bytes", lambda _: 256 * 140)
    assert responses(ppo) == expected
    assert max(capacities) < 100


def test_a_shared_prompt_is_stored_once_and_the_cache_is_given_back(capacities):
    ppo = tiny.trainer(tiny.policy("llama"), batch_size=12)
    capacities.clear()
    drawn = responses(ppo)
    assert max(capacities) <= 1 + 33 + 12 * 21
    assert capacities[-1] == 1 + 30
    ppo.step(QUERIES, drawn, range(12))
    assert capacities[-1] == 1


def test_a_later_turn_reads_only_its_new_tokens(monkeypatch):
    monkeypatch.setattr(batching, "_steps_between_syncs", lambda device: 1)
    engine, read = tiny.trainer(tiny.policy("llama"))._engine, []
    params = SamplingParams(do_sample=True, will_continue=True, batch_size=2)
    first = engine.sampler.sample([Request((5, 6, row), 0, 4, row) for row in range(5)], params)
    embeddings = engine.model.pretrained_model.get_input_embeddings()
    embeddings.register_forward_pre_hook(lambda _, args: read.append(args[0].numel()))
    engine.sampler.sample(
        [Request((*each.prompt, *each.response, 7, 8), 0, 1) for each in first], params
    )
    assert sum(read) == 5 * 3


def test_running_out_of_memory_shrinks_the_batch_and_keeps_the_responses(monkeypatch):
    ppo, select = tiny.trainer(tiny.policy("llama")), Decoder.select
    expected = responses(ppo)

    def failing_above(most):
        def failing(decoder, rows, size):
            if len(rows) > most:
                raise torch.OutOfMemoryError("CUDA out of memory.")
            select(decoder, rows, size)

        return failing

    monkeypatch.setattr(Decoder, "select", failing_above(3))
    with pytest.warns(PPOWarning, match="goes on with [63] rows"):
        assert responses(ppo) == expected
    monkeypatch.setattr(Decoder, "select", failing_above(0))
    with pytest.warns(PPOWarning), pytest.raises(InputError, match="31 tokens and up to 20 new"):
        responses(ppo)


def test_a_row_that_cannot_fit_is_refused_with_the_sizes(monkeypatch):
    ppo = tiny.trainer(tiny.policy("llama"))
    monkeypatch.setattr(batching, "free_bytes", lambda _: 10_000)
    with pytest.raises(InputError, match=r"31 tokens with 20 new ones needs 1.22e-05 GB"):
        responses(ppo)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_half_precision_copies_follow_the_weights_and_leave_the_model_as_it_was(architecture):
    ppo = tiny.trainer(tiny.policy(architecture), batch_size=12, learning_rate=0.02, **BF16)
    assert "half_weights" in ppo.fast_paths
    kinds = [(type(m), set(vars(m))) for m in ppo.model.modules()]
    for _ in range(3):
        stats = ppo.step(QUERIES, responses(ppo), range(12))
        assert stats["objective/sampler_gap"] < 0.03
    assert stats["objective/kl"] > 1
    assert {p.dtype for p in ppo.model.parameters()} == {torch.float32}
    assert [(type(m), set(vars(m))) for m in ppo.model.modules()] == kinds


@on_a_cpu
@pytest.mark.parametrize("failing", ["__enter__", "__exit__"])
def test_any_failure_to_capture_costs_only_speed(failing, monkeypatch):
    cuda = MagicMock(**{"get_sync_debug_mode.return_value": 0})
    getattr(cuda.graph(), failing).side_effect = RuntimeError("CUDA error: not permitted")
    monkeypatch.setattr(graphs, "torch", SimpleNamespace(cuda=cuda))
    runner = tiny.trainer(tiny.policy("llama"))._engine.sampler.runner
    sampler = LocalSampler(replace(runner, paths=runner.paths | {FastPath.CUDA_GRAPHS}), 99)
    call = [Request((1, 2), 0, 5)], SamplingParams(do_sample=True)
    with pytest.warns(PPOWarning, match="without CUDA graphs.*not permitted"):
        (drawn,) = sampler.sample(*call)
    assert drawn.response == LocalSampler(runner, 99).sample(*call)[0].response
    assert gc.isenabled()
    assert [each.args[0] for each in cuda.set_sync_debug_mode.mock_calls][-1:] in ([], [0])


def test_sampling_in_half_precision_keeps_the_nodes_that_ddp_hooks():
    ppo = tiny.trainer(tiny.policy("llama"), accelerator_kwargs={"mixed_precision": "bf16"})
    assert "half_weights" in ppo.fast_paths
    weights = list(ppo.model.parameters())
    nodes = [torch.autograd.graph.get_gradient_edge(weight).node for weight in weights]
    ppo.generate([[1, 2]], max_new_tokens=2)
    for weight, node in zip(weights, nodes, strict=True):
        assert torch.autograd.graph.get_gradient_edge(weight).node is node

"""A fast path that is wrong for a model is found out, and the numbers stay right."""

import pytest
import tiny
import torch
from transformers import LlamaForCausalLM

from ppotune import AutoModelForCausalLMWithValueHead, PPOWarning
from ppotune.forward import attention, head, patches, recompute
from ppotune.forward.packing import Placement
from ppotune.sampling.kv_cache import KVCache
from ppotune.sampling.scheduler import Scheduler

RESIZE, WRITE_GRADIENT = KVCache.resize, head._write_gradient


def assert_falls_back(path, make_policy=tiny.policy):
    fast, plain = (
        tiny.trainer(make_policy(), sgd=1, num_shared_layers=1, fast_paths=on)
        for on in (True, False)
    )
    assert path not in fast.fast_paths
    assert "batching" in fast.fast_paths
    queries, _, scores = tiny.batch()
    options = {"return_prompt": False, "do_sample": False, "max_new_tokens": 5, "eos_token_id": -1}
    responses = [torch.stack(ppo.generate(queries, **options)) for ppo in (fast, plain)]
    assert responses[0].equal(responses[1])
    updates = [tiny.update_of(ppo, queries, responses[0], scores) for ppo in (fast, plain)]
    assert tiny.relative_error(*updates) < 1e-4


def keeping_the_idle_kv_slot(cache, capacity, kept):
    RESIZE(cache, capacity, 0 * kept)


def with_a_doubled_gradient(outputs, *rest):
    WRITE_GRADIENT(outputs, *rest)
    outputs *= 2


def seeing_every_key(self, module, query, key, value, options):
    positions = torch.arange(len(query))[None]
    return attention.padded_attention(query[None], key[None], value[None], positions, options)[0]


def admitting_into_one_kv_slot(scheduler, admit=Scheduler.admit):
    rows = admit(scheduler)
    for row in rows:
        row.kv_slots[len(row.request.prompt) :] = 1
    return rows


@pytest.mark.parametrize(
    ("path", "owner", "name", "wrong"),
    [
        ("packing", attention.PaddedSegments, "__call__", seeing_every_key),
        ("chunked_head", head, "_write_gradient", with_a_doubled_gradient),
        ("fused_activations", patches, "_UNFUSED_GELUS", ("GPT2MLP",)),
        (
            "recomputed_activations",
            recompute,
            "_RECIPES",
            {"GeluBackward0": lambda n: n._saved_self},
        ),
        ("frozen_trunk", Placement, "spread", lambda self, rows: rows[0].new_ones(*self.shape, 32)),
        ("lean_last_block", patches, "feed_forward_of", lambda block: block.ln_1),
        ("kept_prefix", KVCache, "resize", keeping_the_idle_kv_slot),
        ("decode_loop", Scheduler, "admit", admitting_into_one_kv_slot),
    ],
)
def test_a_planted_fault(path, owner, name, wrong, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
    with pytest.warns(PPOWarning, match=f"The fast path {path} .* failed its probe: its .* differ"):
        assert_falls_back(path)


class SecretlyCapped(LlamaForCausalLM):
    def forward(self, input_ids=None, position_ids=None, cache=None, **inputs):
        output = super().forward(
            input_ids=input_ids, position_ids=position_ids, cache=cache, **inputs
        )
        output.logits = output.logits.clamp(-50, 50)
        return output


def test_a_cap_that_ordinary_logits_do_not_reach():
    def make_policy():
        return AutoModelForCausalLMWithValueHead(
            SecretlyCapped(tiny.language_model("llama").config)
        )

    assert_falls_back("chunked_head", make_policy)


def test_an_adapter_on_the_output_head():
    config = tiny.lora(target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    assert_falls_back("chunked_head", lambda: tiny.policy("llama", peft_config=config))


def test_the_lean_block_is_exact_in_bf16_for_many_rows_with_one_prompt():
    block = torch.nn.Module()
    block.mlp = torch.nn.Identity()
    states = torch.randn(1, 3, 8, dtype=torch.bfloat16, requires_grad=True)
    with patches.lean_block(block, (1, 3), torch.tensor([2] + [1] * 600)):
        output = block.mlp(states)
    assert output[0, 1:].equal(states[0, 1:])
    assert torch.autograd.grad(output.sum(), states)[0][0, :, 0].tolist() == [0, 1, 1]

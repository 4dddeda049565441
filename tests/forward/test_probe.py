"""A fast path that is wrong for a model is found out, and the numbers stay right."""

import pytest
import tiny
import torch
from transformers import LlamaForCausalLM

from ppotune import AutoModelForCausalLMWithValueHead
from ppotune.forward import attention, packing, patches
from ppotune.forward.packing import Placement
from ppotune.sampling.cache import PreallocatedLayer
from ppotune.sampling.kept import Kept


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


def leaky_mask(paths, size, device, dtype, tiled):
    return torch.full((1, 1, size, size), -1e9, dtype=dtype, device=device).triu(1)


@pytest.mark.parametrize(
    ("path", "owner", "name", "wrong"),
    [
        ("packing", packing, "_ancestor_mask", leaky_mask),
        ("fused_activations", patches, "_UNFUSED_GELUS", ("GPT2MLP",)),
        ("frozen_trunk", Placement, "spread", lambda self, rows: rows[0].new_ones(*self.shape, 32)),
        ("tiled_attention", attention, "_attend", lambda query, *_, **__: query),
        ("lean_last_block", patches, "feed_forward_of", lambda block: block.ln_1),
        ("kept_prefix", Kept, "shared_with", lambda kept, _: max(len(kept.tokens) - 1, 0)),
        (
            "packed_prefill",
            PreallocatedLayer,
            "keep",
            lambda s, rows: s._expose(len(rows), s._length),
        ),
    ],
)
def test_a_planted_fault(path, owner, name, wrong, monkeypatch):
    monkeypatch.setattr(owner, name, wrong)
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

"""What only a GPU can show."""

import warnings

import pytest
import tiny
import torch

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs an NVIDIA GPU."),
    pytest.mark.filterwarnings("ignore:KL is negative"),
]


needs_bf16 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0),
    reason="It needs bf16.",
)
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 20, "eos_token_id": [2, 3]}


def waits_for_the_device(work):
    with warnings.catch_warnings(record=True, action="always") as caught:
        torch.cuda.set_sync_debug_mode("warn")
        try:
            work()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    return sum("synchroniz" in str(warning.message) for warning in caught)


def test_decoding_does_not_wait_at_every_token():
    ppo, (queries, _, _) = tiny.trainer(tiny.policy("llama")), tiny.batch()

    def waits(tokens):
        options = {"do_sample": True, "max_new_tokens": tokens, "eos_token_id": -1}
        return waits_for_the_device(lambda: ppo.generate(queries, **options))

    waits(72)
    assert waits(72) - waits(8) <= 64 / 4


def test_an_update_does_not_wait_at_every_pass():
    batch = tiny.batch((5,) * 16)

    def waits(budget):
        ppo = tiny.trainer(tiny.policy("llama"), batch_size=16, ppo_epochs=4, token_budget=budget)
        ppo.step(*batch)
        return waits_for_the_device(lambda: ppo.step(*batch))

    # The smaller budget makes about 30 more passes.
    assert waits(30) - waits(1000) < 15


def test_bf16_autocast_with_fused_adam_trains_in_fp32():
    ppo = tiny.trainer(tiny.policy("llama"), accelerator_kwargs={"mixed_precision": "bf16"})
    assert {"fused_optimizer", "packing", "decode_loop"} <= set(ppo.fast_paths)
    update = tiny.update_of(ppo, *tiny.batch())
    assert update.isfinite().all()
    assert update.count_nonzero() > 0.5 * len(update)
    assert {p.dtype for p in ppo.model.parameters()} == {torch.float32}


@needs_bf16
def test_the_cache_gives_its_memory_back():
    ppo = tiny.trainer(tiny.policy("llama").bfloat16())
    many = [[1 + row % 60, 1 + row // 60] for row in range(500)]
    ppo.generate(many, **SAMPLE | {"max_new_tokens": 1})
    ppo.generate(many, **SAMPLE)
    before = torch.cuda.memory_allocated()
    ppo.generate(many, **SAMPLE | {"max_new_tokens": 120, "eos_token_id": None})
    assert torch.cuda.memory_allocated() - before < 2**16

"""What only a GPU can show. The other tests run on one too, where there is one."""

import copy
import warnings

import numpy as np
import pytest
import tiny
import torch
from naive_ppo import read

from ppotune import AutoModelForCausalLMWithValueHead
from ppotune.forward.attention import AttentionLayer, FlashSegments, Options, PaddedSegments
from ppotune.sampling.kv_cache import GatheringDecode, KernelDecode, KVCache

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="It needs an NVIDIA GPU."),
    pytest.mark.filterwarnings("ignore:KL is negative"),
]


needs_bf16 = pytest.mark.skipif(
    torch.cuda.is_available() and torch.cuda.get_device_capability() < (8, 0),
    reason="It needs bf16.",
)
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 20, "eos_token_id": [2, 3]}
ON_A_GPU = {"flash_attention", "half_weights", "decode_kernel", "cuda_graphs"}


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


@pytest.mark.parametrize(
    ("dtype", "heads", "size", "longest", "options"),
    [
        (torch.float32, (4, 2), 8, 300, Options(0.3, None, None)),
        (torch.float32, (3, 3), 80, 300, Options(0.2, 70, 2.0)),
        (torch.float16, (12, 2), 128, 5000, Options(0.1, None, None)),
        (torch.float32, (20, 1), 64, 3000, Options(0.2, 1500, None)),
    ],
)
def test_the_decode_kernel_equals_gathering(dtype, heads, size, longest, options):
    module, device = torch.nn.Module(), torch.device("cuda")
    cache = KVCache([AttentionLayer(module, heads[1], size, size, dtype, options)], device)
    cache.resize(4 * longest + 1, np.zeros(0, int))
    table = (1 + torch.randperm(4 * longest, device=device)).view(4, -1).int()
    slots, positions = torch.tensor(
        [[2, 0, 3, 1], [0, 1, longest // 3, longest - 1]], device=device
    )
    new = torch.randn(4, heads[0] + 2 * heads[1], size, device=device, dtype=dtype)
    tensors, results = new.split([heads[0], heads[1], heads[1]], 1), []
    with cache.attached():
        cells = module.ppotune_cache.cells
        before = cells.normal_().clone()
        for kind in (KernelDecode, GatheringDecode):
            cells.copy_(before)
            results.append(
                (kind.of(table, slots, positions)(module, *tensors, options), cells.clone())
            )
    assert (
        tiny.relative_error(results[0][0].float(), results[1][0].float())
        < 20 * torch.finfo(dtype).eps
    )
    assert results[0][1].equal(results[1][1])


@needs_bf16
@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_equals_padded_attention(window):
    paths = [np.arange(150), np.r_[:20, 150:160], np.r_[160:161], np.r_[:3, 161:300]]
    tensors = [
        torch.randn(300, n, 16, device="cuda").bfloat16().requires_grad_() for n in (4, 2, 2)
    ]
    results = []
    for kind in (FlashSegments, PaddedSegments):
        attend = kind.of(paths, [150, 10, 1, 139], torch.device("cuda"))
        output = attend(None, *tensors, Options(0.4, window, None))
        results.append([output, *torch.autograd.grad(output.float().sin().sum(), tensors)])
    for ours, plain in zip(*results, strict=True):
        assert tiny.relative_error(ours.float(), plain.float()) < 0.02


def half_precision_errors(model, **settings):
    """Of the log-probs in nats, and of the update relative to that in fp32 on the plain path."""
    wide = copy.deepcopy(model).float()
    ppo, (queries, _, scores) = tiny.trainer(model, sgd=0.1, **settings), tiny.batch()
    responses = ppo.generate(queries, **SAMPLE)
    plain = tiny.trainer(wide, sgd=0.1, fast_paths=False)
    expected = [
        read(wide, q, r, 1.0)[0].gather(1, r[:, None])[:, 0].cpu().detach()
        for q, r in zip(queries, responses, strict=True)
    ]
    before = tiny.weights(model)
    stats = ppo.step(queries, responses, scores)
    assert stats["objective/kl"] == 0
    assert stats["objective/sampler_gap"] < 0.05
    errors = [
        (torch.tensor(stats["objective/logprobs"][row, : len(each)]) - each).abs()
        for row, each in enumerate(expected)
    ]
    update = tiny.update_of(plain, queries, responses, scores)
    return ppo, torch.cat(errors).mean(), tiny.relative_error(tiny.weights(model) - before, update)


@needs_bf16
@pytest.mark.filterwarnings("ignore:.*waits for the GPU", "ignore:.*one row at a time")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_bf16_checkpoint_computes_in_bf16_and_trains_in_fp32(architecture):
    ppo, logprobs, update = half_precision_errors(tiny.policy(architecture).bfloat16())
    assert logprobs < 0.05
    assert update < 0.25
    assert {p.dtype for p in ppo.model.parameters()} == {torch.float32}
    assert {p.dtype for p in ppo.ref_model.parameters()} == {torch.bfloat16}
    if architecture in ("gpt2", "llama", "mistral", "qwen3", "gemma3_text"):
        assert set(ppo.fast_paths) >= ON_A_GPU


@needs_bf16
@pytest.mark.parametrize("lora", [False, True])
def test_compiled_blocks_give_the_plain_numbers(lora):
    inner = tiny.language_model("llama").bfloat16()
    adapter = tiny.lora(init_lora_weights=False) if lora else None
    model = AutoModelForCausalLMWithValueHead.from_pretrained(inner, peft_config=adapter)
    ppo, logprobs, update = half_precision_errors(model, torch_compile=True)
    assert ppo._engine.models.policy.compiler.is_on
    assert logprobs < 0.05
    assert update < 0.25


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_card_without_bf16_or_triton_computes_in_fp32(dtype, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    monkeypatch.setattr("ppotune.sampling.sampler.find_spec", lambda _: None)
    ppo, logprobs, update = half_precision_errors(tiny.policy("llama").to(dtype))
    assert logprobs < 1e-4
    assert update < 1e-3
    assert ON_A_GPU.isdisjoint(ppo.fast_paths)
    assert "decode_loop" in ppo.fast_paths


@needs_bf16
@pytest.mark.filterwarnings("ignore:Skipped an update")
@pytest.mark.parametrize(
    ("loading", "precision", "expected"),
    [
        ({}, None, torch.bfloat16),
        ({}, "no", torch.float32),
        ({}, "fp16", torch.float16),
        ({"dtype": torch.float32}, None, torch.float32),
        ({"dtype": torch.float16}, None, torch.float16),
    ],
)
def test_an_explicit_precision_wins(loading, precision, expected, tmp_path):
    folder = tiny.saved(tiny.language_model("llama").bfloat16(), tmp_path)
    model = AutoModelForCausalLMWithValueHead.from_pretrained(folder, **loading)
    ppo, seen = tiny.trainer(model, accelerator_kwargs={"mixed_precision": precision}), set()
    layer = model.pretrained_model.model.layers[0].mlp.down_proj
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    queries, _, scores = tiny.batch()
    updates = [
        tiny.update_of(ppo, queries, ppo.generate(queries, **SAMPLE), scores) for _ in range(8)
    ]
    assert seen == {expected}
    assert updates[-1].any()


@needs_bf16
def test_graphs_follow_the_weights_and_the_cache_gives_its_memory_back():
    ppo, (queries, _, scores) = (
        tiny.trainer(tiny.policy("llama").bfloat16(), learning_rate=0.02),
        tiny.batch(),
    )
    for _ in range(3):
        stats = ppo.step(queries, ppo.generate(queries, **SAMPLE), scores)
        assert stats["objective/sampler_gap"] < 0.05
    assert stats["objective/kl"] > 1
    many = [[1 + row % 60, 1 + row // 60] for row in range(500)]
    ppo.generate(many, **SAMPLE | {"max_new_tokens": 1})
    ppo.generate(many, **SAMPLE)
    before = torch.cuda.memory_allocated()
    ppo.generate(many, **SAMPLE | {"max_new_tokens": 120, "eos_token_id": None})
    assert torch.cuda.memory_allocated() - before < 2**16

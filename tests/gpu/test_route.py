"""From a half-precision checkpoint to an update: every part of the GPU route at once."""

import copy
from contextlib import contextmanager

import families
import numpy as np
import pytest
import tiny
import torch
from cuda_emulation import A100, T4
from naive_ppo import read

from ppotune import AutoModelForCausalLMWithValueHead, GRPOConfig, GRPOTrainer, PPOWarning
from ppotune.devices import to_device
from ppotune.forward import compiler
from ppotune.forward.attention import FlashSegments, Options, PaddedSegments
from ppotune.sampling import decoder
from ppotune.sampling.weights import HalfWeights

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 20, "eos_token_id": [2, 3]}
DECODING = {"half_weights", "decode_kernel", "cuda_graphs"}
ON_THE_WHOLE_ROUTE = ["gpt2", "llama", "mistral", "qwen3", "gemma3_text", "qwen3_5_text", "lfm2"]


def checkpoint(architecture="llama", lora=None, **options):
    """In bf16. `lora` has options for an adapter, which is not zero."""
    adapter = None if lora is None else tiny.lora(init_lora_weights=False, **lora)
    model = tiny.language_model(architecture, **options).bfloat16()
    return AutoModelForCausalLMWithValueHead.from_pretrained(model, peft_config=adapter)


def check_against_fp32(model, tolerance, sample=SAMPLE, **settings):
    """The log-probs are within `tolerance` nats, and the update within five times that share."""
    exact = tiny.trainer(copy.deepcopy(model).float(), sgd=0.1, fast_paths=False)
    ppo, (queries, _, scores) = tiny.trainer(model, sgd=0.1, **settings), tiny.batch()
    responses = ppo.generate(queries, **sample)
    expected = [
        read(exact.model, q, r, 1.0)[0].gather(1, r[:, None])[:, 0].cpu().detach()
        for q, r in zip(queries, responses, strict=True)
    ]
    before = tiny.weights(model)
    stats = ppo.step(queries, responses, scores)
    errors = [
        (torch.tensor(stats["objective/logprobs"][row, : len(each)]) - each).abs()
        for row, each in enumerate(expected)
    ]
    assert stats["objective/sampler_gap"] < tolerance
    assert torch.cat(errors).mean() < tolerance
    update = tiny.update_of(exact, queries, responses, scores)
    assert tiny.relative_error(tiny.weights(model) - before, update) < 5 * tolerance
    return ppo


@pytest.mark.filterwarnings("ignore:.*waits for the GPU", "ignore:.*one row at a time")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_a_bf16_checkpoint_computes_in_bf16_and_trains_in_fp32(architecture, card):
    card(A100)
    ppo = check_against_fp32(checkpoint(architecture), 0.05)
    assert {p.dtype for p in ppo.model.parameters()} == {torch.float32}
    assert {p.dtype for p in ppo.ref_model.pretrained_model.parameters()} == {torch.bfloat16}
    for path, is_on in families.documented_paths(architecture).items():
        assert (path in ppo.fast_paths) == is_on, path
    if architecture in ON_THE_WHOLE_ROUTE:
        assert set(ppo.fast_paths) >= DECODING


@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
def test_a_t4_computes_in_fp16_with_the_real_kernel(lora, card):
    card(T4, real_kernel=True)
    ppo = check_against_fp32(checkpoint("mistral", lora), 0.01, SAMPLE | {"max_new_tokens": 4})
    assert set(ppo.fast_paths) >= DECODING
    assert "flash_attention" not in ppo.fast_paths


@pytest.mark.parametrize(
    "lora",
    [
        {},
        {"target_modules": ["q_proj", "v_proj"]},
        {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"up_proj": 3}},
        {"use_rslora": True, "lora_dropout": 0.5},
        {"use_dora": True},
        {"modules_to_save": ["lm_head"]},
    ],
    ids=str,
)
def test_fused_adapters_give_pefts_numbers(lora, card):
    card(T4)
    ppo = check_against_fp32(checkpoint("llama", lora, attention_bias=True), 0.01)
    assert ("fused_adapters" in ppo.fast_paths) != ("use_dora" in lora)
    assert set(ppo.fast_paths) >= DECODING


def check_flash_attention(window, has_sinks=False):
    paths = [np.arange(150), np.r_[:20, 150:160], np.r_[160:161], np.r_[:3, 161:300]]
    tensors = [
        torch.randn(300, n, 16, device=DEVICE).bfloat16().requires_grad_() for n in (4, 2, 2)
    ]
    sinks = [torch.linspace(-1, 5, 4, device=DEVICE).requires_grad_()] if has_sinks else []
    results = []
    for kind in (FlashSegments, PaddedSegments):
        output = kind.of(paths, [150, 10, 1, 139], DEVICE)(
            None, *tensors, Options(0.4, window, None, *sinks)
        )
        results.append([output, *torch.autograd.grad(output.float().sin().sum(), tensors + sinks)])
    for ours, plain in zip(*results, strict=True):
        assert tiny.relative_error(ours.float(), plain.float()) < 0.02


@pytest.mark.parametrize("has_sinks", [False, True])
@pytest.mark.parametrize("window", [None, 5])
def test_flash_attention_equals_padded_attention(window, has_sinks, card):
    card(A100)
    check_flash_attention(window, has_sinks)


def check_that_sampling_follows_the_weights(lora=None, architecture="llama"):
    ppo = tiny.trainer(checkpoint(architecture, lora), learning_rate=0.02)
    queries, _, scores = tiny.batch()
    for _ in range(3):
        stats = ppo.step(queries, ppo.generate(queries, **SAMPLE), scores)
        assert stats["objective/sampler_gap"] < 0.05
    assert stats["objective/kl"] > 1
    assert "cuda_graphs" in ppo.fast_paths
    return ppo


@pytest.mark.parametrize(
    ("lora", "architecture"), [(None, "llama"), ({}, "llama"), ({}, "qwen3_5_text")], ids=str
)
def test_graphs_and_half_weights_follow_the_weights(lora, architecture, card):
    card(A100)
    check_that_sampling_follows_the_weights(lora, architecture)


@pytest.mark.parametrize("architecture", ["llama", "qwen3_5_text"])
def test_replays_draw_what_plain_steps_draw(architecture, stand_in):
    cuda, drawn = stand_in(A100), []
    queries = [[9] * 5 + [1 + row // 2] for row in range(12)]
    options = SAMPLE | {"top_p": 0.9, "min_p": 0.01, "min_new_tokens": 2, "batch_size": 10}
    for disabled in ([], ["cuda_graphs"]):
        ppo = tiny.trainer(checkpoint(architecture), disabled_fast_paths=disabled)
        drawn.append([row.tolist() for row in ppo.generate(queries, **options)])
    assert drawn[0] == drawn[1]
    assert sum(graph.replays for graph in cuda.graphs) > 20


def test_lora_adds_few_kernels_to_a_decode_step(stand_in):
    cuda, counts = stand_in(A100), []
    for lora in (None, {}):
        ppo = tiny.trainer(checkpoint("qwen3", lora, layers=8))
        ppo.generate([[1, 2]], **SAMPLE)
        counts.append(len(cuda.graphs[-1].kernels))
    assert counts[0] < counts[1] <= 1.3 * counts[0]


def test_a_model_whose_layers_were_fused_saves_and_merges_as_it_trained(card, tmp_path):
    card(A100)
    base = tiny.saved(tiny.language_model("llama").bfloat16(), tmp_path / "base")
    load = AutoModelForCausalLMWithValueHead.from_pretrained
    ppo = tiny.trainer(load(base, peft_config=tiny.lora(), dtype=torch.bfloat16))
    queries, _, scores = tiny.batch()
    ppo.step(queries, ppo.generate(queries, **SAMPLE), scores)
    ppo.save_pretrained(tmp_path / "adapter")
    assert tiny.weights(load(tmp_path / "adapter")).equal(tiny.weights(ppo.model))
    merged = ppo.model.pretrained_model.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    assert tiny.weights(load(tmp_path / "merged").pretrained_model).equal(tiny.weights(merged))


def test_a_model_that_cannot_be_captured_costs_only_speed(card, monkeypatch):
    card(A100)
    ppo, append = tiny.trainer(checkpoint()), decoder._append
    monkeypatch.setattr(decoder, "_append", lambda *args: (args[1].sum().item(), append(*args)))
    with pytest.warns(PPOWarning, match="without CUDA graphs.*waits for the GPU"):
        (drawn,) = ppo.generate([[1, 2]], **SAMPLE)
    assert len(drawn) > 1
    assert "cuda_graphs" not in ppo.fast_paths


def check_compiling(monkeypatch, lora):
    """On a CPU the graphs are traced, both ways, but no code is generated from them."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(compiler, "_BACKEND", "aot_eager")
    torch._dynamo.reset()
    counters = torch._dynamo.utils.counters
    counters.clear()
    ppo = check_against_fp32(checkpoint("llama", lora, layers=3), 0.05, torch_compile=True)
    assert ppo._engine.models.policy.compiler.is_on
    assert not counters["graph_break"]
    graphs = counters["stats"]["unique_graphs"]
    assert 5 <= graphs <= 10
    queries, _, scores = tiny.batch(seed=1)
    ppo.step(queries, ppo.generate(queries, **SAMPLE), scores)
    assert counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
@pytest.mark.parametrize("lora", [None, {}], ids=["all weights", "lora"])
def test_blocks_compile_without_a_break_and_once_for_all_sizes(lora, card, monkeypatch):
    card(A100)
    check_compiling(monkeypatch, lora)


@contextmanager
def found():
    """By the test's own comparison, or before that by ppotune's probes."""
    with pytest.raises((AssertionError, PPOWarning)):
        yield


def test_a_planted_fault_in_flash_attention_is_found(stand_in, monkeypatch):
    stand_in(A100)
    attend = FlashSegments.__call__
    monkeypatch.setattr(
        FlashSegments, "__call__", lambda *args: attend(*args[:-1], args[-1]._replace(window=6))
    )
    with found():
        check_flash_attention(5)


def test_planted_stale_half_weights_are_found(stand_in, monkeypatch):
    stand_in(A100)
    refresh, seen = HalfWeights.refresh, []
    monkeypatch.setattr(
        HalfWeights, "refresh", lambda own: own in seen or (seen.append(own), refresh(own))
    )
    with found():
        check_that_sampling_follows_the_weights()


def test_a_planted_tensor_that_moves_under_a_graph_is_found(stand_in, monkeypatch):
    stand_in(A100)

    def select(own, rows, size):
        own._batch = to_device([row.batch_slot for row in rows] + [own.batch_slots] * size, DEVICE)

    # Rows that a stale graph leaves out would never end.
    steps = iter(range(500))
    monkeypatch.setattr(decoder.Decoder, "select", lambda *args: (next(steps), select(*args)))
    with pytest.raises((AssertionError, PPOWarning, StopIteration)):
        check_that_sampling_follows_the_weights()


@pytest.mark.slow
def test_a_planted_graph_break_is_found(stand_in, monkeypatch):
    stand_in(A100)
    monkeypatch.setattr(FlashSegments, "__call__", torch.compiler.disable(FlashSegments.__call__))
    with pytest.raises(AssertionError, match="disable"):
        check_compiling(monkeypatch, None)


def test_a_script_evaluates_the_weights_that_it_has_put_in(card, tmp_path):
    card(A100)
    args, seen = GRPOConfig(tmp_path, max_completion_length=8, num_generations=2), []

    def notes(completion_ids):
        seen.append(completion_ids)
        return [0.0] * len(completion_ids)

    model, rows = tiny.language_model("llama").bfloat16(), [{"prompt": "w4 w5"}]
    trainer = GRPOTrainer(model, notes, args, rows * 4, rows, tiny.tokenizer())
    trainer.evaluate()
    trainer.evaluate()
    assert "half_weights" in trainer._flow.run.engine.fast_paths
    trainer.model.lm_head.weight.data.neg_()
    trainer.evaluate()
    assert seen[0] == seen[1] != seen[2]

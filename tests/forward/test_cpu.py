"""oneDNN's layers, recomputed activations and sparse decoding give torch's own results."""

import weakref

import numpy as np
import pytest
import tiny
import torch
from peft.tuners.lora import LoraLayer
from transformers.pytorch_utils import Conv1D

from ppotune.forward import cpu
from ppotune.forward.attention import AttentionLayer, Options
from ppotune.forward.recompute import recomputing_activations
from ppotune.sampling.kv_cache import GatheringDecode, KVCache, SparseDecode

on_x86 = pytest.mark.skipif(not cpu.is_available(torch.nn.Linear(1, 1)), reason="It needs x86.")


@on_x86
@pytest.mark.parametrize("widest", [100, 1000])
@pytest.mark.parametrize("kind", [torch.nn.Linear, lambda inputs, outputs: Conv1D(outputs, inputs)])
def test_a_large_layer_and_its_gradients(kind, widest, monkeypatch):
    monkeypatch.setattr(cpu, "_WIDEST_TRANSPOSED", widest)
    layer, wide = kind(300, 260), torch.randn(2, 9, 600, requires_grad=True)

    def results():
        # The inputs are strided, and a sum's gradient has strides of zero.
        outputs = layer(wide[..., ::2])
        losses = outputs.sum(), outputs.sin().sum()
        leaves = wide, layer.weight, layer.bias
        gradients = [torch.autograd.grad(loss, leaves, retain_graph=True) for loss in losses]
        return outputs, *gradients[0], *gradients[1]

    expected, own = results(), type(layer)
    with cpu.onednn_layers(layer):
        assert type(layer) is not own
        found = results()
    assert type(layer) is own
    for ours, plain in zip(found, expected, strict=True):
        assert tiny.relative_error(ours, plain) < 1e-5


@on_x86
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("use_dora", [False, True])
@torch.no_grad()
def test_packed_weights_follow_the_adapter(architecture, use_dora, monkeypatch):
    monkeypatch.setattr(cpu, "_SMALLEST_WEIGHT", 1)
    adapter = tiny.lora(init_lora_weights=False, use_dora=use_dora)
    model = tiny.policy(architecture, peft_config=adapter).pretrained_model.eval()
    ids, packed, calls = torch.arange(8).view(2, 4), cpu.PackedWeights(), []
    layer = next(each for each in model.modules() if isinstance(each, LoraLayer))
    layer.lora_dropout["default"].register_forward_hook(lambda *_: calls.append(1))
    edits = (lambda: None, layer.lora_B["default"].weight.data.neg_, lambda: layer.scale_layer(3))
    for edit in (*edits, model.base_model.disable_adapter_layers):
        edit()
        expected = model(ids).logits
        calls.clear()
        with packed.in_use(model, passes=100, rows=8):
            assert tiny.relative_error(model(ids).logits, expected) < 1e-5
        assert use_dora or not calls


@pytest.mark.parametrize("options", [Options(0.3, None, None), Options(0.2, 5, 2.0)], ids=str)
def test_sparse_decoding_reads_no_unwritten_kv_slot(options):
    module, device = torch.nn.Module(), torch.device("cpu")
    cache = KVCache([AttentionLayer(module, 2, 8, 8, torch.float32, options)], device)
    cache.resize(61, np.zeros(0, int))
    block_table, positions = (1 + torch.randperm(60)).view(3, 20), torch.tensor([0, 19, 7])
    tensors = torch.randn(3, 10, 8).split([6, 2, 2], 1)
    with cache.attached():
        pool = module.ppotune_cache.kv_slots.normal_()
        pool[block_table[torch.arange(20) >= positions[:, None]]] = torch.nan
        outputs = [
            kind.of(block_table, torch.arange(3), positions)(module, *tensors, options)
            for kind in (SparseDecode, GatheringDecode)
        ]
    assert tiny.relative_error(*outputs) < 1e-6


@pytest.mark.parametrize("activation", [torch.nn.SiLU(), torch.nn.GELU(approximate="tanh")])
def test_recomputed_activations_are_freed_and_give_the_same_gradients(activation):
    leaves = [torch.randn(6, 6, requires_grad=True) for _ in range(3)]

    def run():
        gate, up, down = leaves
        # Products by a constant, in place and in a long chain cannot or should not be repeated.
        chain = (gate * 0.5).sin() + (gate * up).mul_(down).sin()
        for _ in range(2000):
            chain = chain * (1 + up / 1e4)
        product = activation(gate.T) * up
        loss = (product[2:, 1:].T @ down[:4]).sin().sum() + chain.sum()
        storage = weakref.ref(product.untyped_storage())
        del product
        return storage() is not None, torch.autograd.grad(loss, leaves)

    was_kept, expected = run()
    with recomputing_activations():
        is_kept, found = run()
    assert (was_kept, is_kept) == (True, False)
    assert all(map(torch.equal, found, expected))

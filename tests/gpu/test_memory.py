"""Long rows on small cards, and what happens when memory runs out."""

import gc
import random

import pytest
import tiny
import torch
from cuda_emulation import A100, GB, T4
from fake_memory import FakeMemory
from gpu_parts import train_on_long_rows
from gpu_workloads import LONG_ROWS

from ppotune import AutoModelForCausalLMWithValueHead, InputError, PPOWarning
from ppotune.devices import free_bytes


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*sampl", "ignore:KL is negative")
@pytest.mark.parametrize(("name", "capability"), [("lora-1.5b", A100), ("qlora-7b", T4)], ids=str)
def test_long_rows_fit_a_small_card_with_no_setting(
    name, capability, stand_in, monkeypatch, caplog
):
    """With `-s`, it prints the estimates that the docs give."""
    work = LONG_ROWS[name]
    memory = FakeMemory(stand_in(capability, work.usable_bytes))
    # Fake numbers would fail every probe, and the stand-in for a graph never frees a tensor.
    monkeypatch.setattr("ppotune.forward.probe.Probe._fault_in", lambda *_: None)
    monkeypatch.setattr("ppotune.sampling.graphs.Graphs.run", lambda _, __, step: step())
    with memory:
        model = work.model()
        gc.collect()
        weights = memory.peak = memory.cuda.allocated
        print(f"\n{name}: the weights take {weights / GB:.1f} GB")
        for stage in train_on_long_rows(work, model, random.Random(0)):
            print(f"The peak in {stage} is {memory.peak / GB:.1f} GB")
            assert weights + GB < memory.peak < 0.95 * work.usable_bytes
            memory.peak = 0
    assert weights > 2.8 * GB
    assert "gradient checkpointing is now on" in caplog.text


LONG = tiny.batch((100, 100, 3, 5))


def update_within(spare_bytes, stand_in):
    """Of a deep model on a card that has this much room beside the weights and their gradients."""
    memory = FakeMemory(stand_in(A100), computes=True)
    with memory:
        model = tiny.policy("llama", layers=16)
        ppo = tiny.trainer(model, sgd=1)
        gc.collect()
        memory.cuda.memory = (
            memory.cuda.allocated + 4 * model.pretrained_model.num_parameters() + spare_bytes
        )
        before = tiny.weights(model).numpy().copy()
        ppo.step(*LONG)
    return tiny.weights(model) - torch.from_numpy(before)


def test_a_row_that_does_not_fit_turns_checkpointing_on_and_keeps_the_update(stand_in):
    with pytest.warns(PPOWarning, match="Memory ran out") as caught:
        ours = update_within(2_000_000, stand_in)
    assert "gradient checkpointing is now on" in str(caught[-1].message)
    plain = tiny.trainer(tiny.policy("llama", layers=16), sgd=1, fast_paths=False)
    assert tiny.relative_error(ours, tiny.update_of(plain, *LONG)) < 1e-3


def test_if_that_is_not_enough_the_error_names_what_would_fit(stand_in):
    advice = (
        r"single row of 10\d tokens. Rows of about \d+ tokens should fit: lower max_new.*lora=True"
    )
    with pytest.warns(PPOWarning), pytest.raises(InputError, match=advice):
        update_within(200_000, stand_in)


@pytest.mark.filterwarnings("ignore:MatMul8bitLt")
@pytest.mark.parametrize("bits", ["load_in_8bit", "load_in_4bit"])
def test_memory_does_not_grow_with_each_micro_batch(bits, stand_in, model_folder):
    pytest.importorskip("bitsandbytes")
    load = AutoModelForCausalLMWithValueHead.from_pretrained
    ppo = tiny.trainer(
        load(model_folder, peft_config=tiny.lora(), **{bits: True}), batch_size=8, token_budget=1
    )
    memory, held = FakeMemory(stand_in(A100), computes=True), []
    embeddings = ppo.model.pretrained_model.get_input_embeddings()

    def note(*_):
        if torch.is_grad_enabled():
            held.append(memory.cuda.allocated)

    with embeddings.register_forward_pre_hook(note), memory:
        ppo.step([[1 + row] for row in range(8)], [[9] * 100] * 8, range(8))
    assert len(held) == 8
    # The record of a pass is a few numbers a token.
    assert held[-1] - held[1] < 6 * 100 * 64


def test_the_private_pools_of_graphs_are_not_free(stand_in):
    cuda = stand_in(A100, 16 * GB)
    segment = {"device": 0, "total_size": 3 * GB, "allocated_size": GB}
    cuda.segments += [segment | {"segment_pool_id": pool} for pool in [(0, 0), (0, 1), (2, 0)]]
    assert free_bytes(torch.device("cpu")) == (16 - 1 - 3 - 3) * GB

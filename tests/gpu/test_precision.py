"""What each kind of checkpoint computes in on each card, and that fp16 loses no gradient."""

import copy
from pathlib import Path

import pytest
import tiny
import torch
from cuda_emulation import A100, T4
from formats import write_adapters

from ppotune import AutoModelForCausalLMWithValueHead
from ppotune.distributed.runtime import Runtime
from ppotune.models.options import four_bit_options

pytestmark = pytest.mark.filterwarnings("ignore:KL is negative")
load = AutoModelForCausalLMWithValueHead.from_pretrained
BF16, FP16, FP32 = torch.bfloat16, torch.float16, torch.float32
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 4}


@pytest.fixture(scope="module")
def bf16_folder(tmp_path_factory):
    return tiny.saved(tiny.language_model("llama").bfloat16(), tmp_path_factory.mktemp("bf16"))


def computed_in(ppo, layer):
    """The dtypes of a layer's outputs, in sampling and in a step that changes the weights."""
    seen = set()
    layer.register_forward_hook(lambda _, __, output: seen.add(output.dtype))
    queries, _, scores = tiny.batch()
    assert tiny.update_of(ppo, queries, ppo.generate(queries, **SAMPLE), scores).any()
    return seen


def down_proj(model):
    return model.pretrained_model.get_decoder().layers[0].mlp.down_proj


@pytest.mark.parametrize(
    ("capability", "dtype", "precision", "expected"),
    [
        (A100, "auto", None, BF16),
        (A100, "auto", "no", FP32),
        (A100, "auto", "fp16", FP16),
        (A100, FP32, None, FP32),
        (A100, FP16, None, FP16),
        (T4, "auto", None, FP16),
        (T4, "auto", "no", FP32),
        (T4, FP32, None, FP32),
    ],
    ids=str,
)
def test_the_card_decides_unless_the_user_has(
    capability, dtype, precision, expected, card, bf16_folder
):
    card(capability)
    model = load(bf16_folder, dtype=dtype)
    ppo = tiny.trainer(model, accelerator_kwargs={"mixed_precision": precision})
    assert computed_in(ppo, down_proj(model)) == {expected}
    assert (ppo.accelerator.scaler is not None) == (expected == FP16)


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_that_overflows_in_fp16_computes_in_fp32_on_a_t4(lora, card, caplog):
    card(T4)
    inner = tiny.language_model("llama").bfloat16()
    inner.model.layers[0].mlp.up_proj.weight.data *= 1e5
    model = load(inner, peft_config=tiny.lora() if lora else None)
    assert computed_in(tiny.trainer(model), down_proj(model)) == {FP32}
    assert "overflows in fp16" in caplog.text


def error_of_a_faint_gradient(dtype, **settings):
    """Against fp32. Each token's share of the loss is what it is among 50,000 tokens."""
    model = load(
        tiny.language_model("llama", initializer_range=0.02).to(dtype), peft_config=tiny.lora()
    )
    settings |= {"sgd": 1e3, "advantage_estimator": "rloo", "init_kl_coef": 0}
    exact = tiny.trainer(copy.deepcopy(model).float(), fast_paths=False, **settings)
    queries, responses, scores = tiny.batch()
    batch = [queries[0]] * 4, responses, [score * 26 / 50_000 for score in scores]
    ours = tiny.trainer(model, **settings)
    return tiny.relative_error(tiny.update_of(ours, *batch), tiny.update_of(exact, *batch))


@pytest.mark.parametrize(
    ("capability", "dtype", "precision"),
    [(T4, FP16, None), (T4, BF16, None), (T4, FP16, "no"), (A100, FP16, "no"), (None, FP16, None)],
    ids=str,
)
def test_every_backward_pass_in_fp16_is_scaled(capability, dtype, precision, card):
    if capability:
        card(capability)
    settings = {"accelerator_kwargs": {"mixed_precision": precision, "cpu": not capability}}
    assert error_of_a_faint_gradient(dtype, **settings) < 0.01


def test_a_planted_lack_of_scaling_is_found(card, monkeypatch):
    card(T4)
    monkeypatch.setattr(Runtime, "scale_losses", lambda _: None)
    assert error_of_a_faint_gradient(FP16) > 0.1


def test_an_update_that_overflows_is_repeated_at_a_lower_scale(card):
    card(T4)
    model = tiny.policy("llama").bfloat16()
    exact = tiny.trainer(copy.deepcopy(model).float(), sgd=0.01, fast_paths=False)
    ppo, batch = tiny.trainer(model, sgd=0.01), tiny.batch()
    ppo.accelerator.scaler.load_state_dict(ppo.accelerator.scaler.state_dict() | {"scale": 2.0**30})
    assert tiny.relative_error(tiny.update_of(ppo, *batch), tiny.update_of(exact, *batch)) < 0.02
    assert 1 < ppo.accelerator.scaler.get_scale() < 2**24


@pytest.mark.parametrize(("capability", "expected"), [(A100, BF16), (T4, FP16)], ids=str)
def test_four_bits_are_nf4_and_compute_in_half_precision(
    capability, expected, card, bf16_folder, monkeypatch
):
    bitsandbytes = pytest.importorskip("bitsandbytes")
    card(capability)
    model = load(bf16_folder, peft_config=tiny.lora(), load_in_4bit=True, dtype="auto")
    assert list(four_bit_options(model).values()) == ["nf4", True]
    ppo, seen, matmul = tiny.trainer(model), set(), bitsandbytes.matmul_4bit
    monkeypatch.setattr(
        bitsandbytes, "matmul_4bit", lambda x, *a, **k: seen.add(x.dtype) or matmul(x, *a, **k)
    )
    assert expected in computed_in(ppo, down_proj(model))
    assert seen == {expected}


STORED = Path(write_adapters.__file__).parent / "69893de" / "adapters"
FP4 = {"bnb_4bit_quant_type": "fp4", "bnb_4bit_use_double_quant": False}


@pytest.mark.parametrize("capability", [A100, T4], ids=str)
@pytest.mark.parametrize("name", ["lora", "qlora"])
def test_an_older_checkpoint_resumes_on_any_card(name, capability, card, tmp_path):
    pytest.importorskip("bitsandbytes")
    card(capability)
    loading = write_adapters.LOADING[name] | (FP4 if name == "qlora" else {})
    trainer = write_adapters.build(STORED, **loading)
    trainer.load_checkpoint(STORED / name)
    trainer.step(*tiny.batch())
    trainer.save_checkpoint(tmp_path / "new")
    again = write_adapters.build(STORED, **loading)
    again.load_checkpoint(tmp_path / "new")
    assert tiny.weights(again.model).equal(tiny.weights(trainer.model))

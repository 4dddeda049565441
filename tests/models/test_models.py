"""Loading options, quantisation, encoder-decoder models and reward adapters."""

import pytest
import tiny
import torch
from naive_ppo import NaivePPO
from peft import PromptTuningConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, BitsAndBytesConfig, GenerationConfig

from ppotune import AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
from ppotune.errors import PPOWarning
from ppotune.models.model_utils import checksum

Causal, Seq2Seq = AutoModelForCausalLMWithValueHead, AutoModelForSeq2SeqLMWithValueHead
SAMPLE = {"return_prompt": False, "do_sample": True, "max_new_tokens": 5}
QUANTISED = {
    "8bit": {"load_in_8bit": True},
    "4bit": {"load_in_4bit": True},
    "config": {
        "quantization_config": BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    },
}
pytestmark = pytest.mark.filterwarnings("ignore:KL is negative", "ignore:MatMul8bitLt")


@pytest.fixture(scope="module")
def wide_folder(tmp_path_factory):
    """bitsandbytes quantises in blocks of 64."""
    model = tiny.language_model(
        "llama", hidden_size=64, intermediate_size=128, initializer_range=0.05
    )
    return tiny.saved(model, tmp_path_factory.mktemp("wide"))


def iterate(ppo, steps=1):
    queries, _, scores = tiny.batch()
    return [ppo.step(queries, ppo.generate(queries, **SAMPLE), scores) for _ in range(steps)]


def test_calling_the_wrapper():
    ids = torch.tensor([[1, 2, 3]])
    logits, loss, values = tiny.policy().to(torch.bfloat16)(ids, labels=ids)
    assert (logits.shape, logits.dtype, values.shape) == ((1, 3, 64), torch.float32, (1, 3))
    assert loss > 0
    config = GenerationConfig(max_new_tokens=2, min_new_tokens=2)
    assert tiny.policy().generate(ids, **config.to_dict()).shape == (1, 5)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_cpu_loads_fp32_unless_told_otherwise(dtype, tmp_path):
    tiny.language_model().to(dtype).save_pretrained(tmp_path)
    assert (
        Causal.from_pretrained(tmp_path, device_map="cpu").pretrained_model.dtype == torch.float32
    )
    old_options = {"load_in_8bit": False, "use_auth_token": None, "resume_download": True}
    model = Causal.from_pretrained(tmp_path, torch_dtype=dtype, **old_options)
    assert (model.pretrained_model.dtype, model.v_head.summary.weight.dtype) == (
        dtype,
        torch.float32,
    )


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_lora_on_a_half_precision_base_follows_fp32(dtype):
    def update(upcast):
        base = tiny.language_model("llama").to(dtype)
        model = Causal.from_pretrained(base.float() if upcast else base, peft_config=tiny.lora())
        return tiny.update_of(tiny.trainer(model, sgd=0.1), *tiny.batch())

    assert tiny.relative_error(update(upcast=False), update(upcast=True)) < 0.1


def test_bf16_autocast_follows_fp32():
    plain = tiny.update_of(tiny.trainer(sgd=0.1, num_shared_layers=1), *tiny.batch())
    from accelerate.state import AcceleratorState

    AcceleratorState._reset_state(reset_partial_state=True)
    mixed = tiny.trainer(
        sgd=0.1, num_shared_layers=1, accelerator_kwargs={"mixed_precision": "bf16"}
    )
    assert 1e-4 < tiny.relative_error(tiny.update_of(mixed, *tiny.batch()), plain) < 0.1
    assert iterate(mixed)[0]["ppo/updates"] == 1


@pytest.mark.parametrize("options", QUANTISED.values(), ids=QUANTISED)
def test_a_quantised_reference(options, wide_folder):
    reference = Causal.from_pretrained(wide_folder, **options)
    assert any(not p.is_floating_point() for p in reference.parameters())
    (stats,) = iterate(tiny.trainer(Causal.from_pretrained(wide_folder), reference))
    assert 0 < abs(stats["objective/kl"]) < 0.3


@pytest.mark.parametrize("options", QUANTISED.values(), ids=QUANTISED)
def test_qlora_trains_saves_and_goes_on(options, wide_folder, tmp_path):
    model = Causal.from_pretrained(wide_folder, peft_config=tiny.lora(), **options)
    ppo = tiny.trainer(model, learning_rate=1e-2, gradient_checkpointing=True)
    first, *_, last = iterate(ppo, 3)
    assert first["objective/kl"] == pytest.approx(0, abs=1e-4)
    assert abs(last["objective/kl"]) > 1e-3
    ppo.save_pretrained(tmp_path)
    reloaded = Causal.from_pretrained(tmp_path, **options)
    assert tiny.outputs(reloaded).allclose(tiny.outputs(model), atol=1e-4)
    assert iterate(tiny.trainer(reloaded))[0]["ppo/updates"] == 1


def test_quantised_weights_without_an_adapter_are_refused(wide_folder):
    with pytest.raises(ValueError, match="peft_config"):
        tiny.trainer(Causal.from_pretrained(wide_folder, load_in_8bit=True))


@pytest.mark.parametrize("device_map", ["auto", "cpu", {"": "cpu"}])
def test_a_device_map(device_map, model_folder):
    def update(**options):
        model = Causal.from_pretrained(model_folder, dtype=torch.float32, **options)
        return tiny.update_of(tiny.trainer(model, sgd=1), *tiny.batch())

    assert tiny.relative_error(update(device_map=device_map), update()) < 1e-4


def test_a_reference_that_is_partly_on_disk(model_folder, tmp_path):
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    reference = Causal.from_pretrained(model_folder, device_map=device_map, offload_folder=tmp_path)
    (stats,) = iterate(tiny.trainer(Causal.from_pretrained(model_folder), reference))
    assert stats["objective/kl"] == pytest.approx(0, abs=1e-4)


def test_prompt_tuning_gets_the_plain_paths_numbers():
    def update(**settings):
        config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)
        ppo = tiny.trainer(tiny.policy(peft_config=config), sgd=1, **settings)
        return tiny.update_of(ppo, *tiny.batch())

    assert tiny.relative_error(update(), update(fast_paths=False)) < 1e-4


def test_options_that_cannot_take_effect_are_named():
    with pytest.warns(PPOWarning, match="dtype had no effect"):
        Causal.from_pretrained(tiny.language_model(), dtype=torch.float16)
    with pytest.raises(ValueError, match="Use AutoModelForSeq2SeqLMWithValueHead"):
        Causal(tiny.seq2seq_model())


@pytest.mark.parametrize(
    "settings",
    [{}, {"num_shared_layers": 2}, {"gradient_checkpointing": True, "kl_penalty": "full"}],
    ids=str,
)
@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_encoder_decoder_models_against_the_naive_ppo(architecture, lora, settings):
    model = Seq2Seq.from_pretrained(
        tiny.seq2seq_model(architecture),
        peft_config=tiny.lora(task_type="SEQ_2_SEQ_LM") if lora else None,
        v_head_init_strategy="normal",
    )
    ppo = tiny.trainer(model, sgd=0.02, ppo_epochs=2, **settings)
    assert {"batching", "response_head"} <= set(ppo.fast_paths)
    assert ("frozen_trunk" in ppo.fast_paths) == ("num_shared_layers" in settings)
    tiny.jitter(model)
    queries, _, scores = tiny.batch()
    responses = ppo.generate(queries, temperature=1.5, **SAMPLE)
    responses[0] = responses[0][:2]
    assert {row[0].item() for row in responses} == {model.config.decoder_start_token_id}

    naive, start = NaivePPO(ppo.config, model, ppo.ref_model, 0.02), tiny.weights(model)
    naive.step(queries, [row[1:].cpu() for row in responses], scores, temperature=1.5)
    found = tiny.update_of(ppo, queries, responses, scores)
    assert tiny.relative_error(found, tiny.weights(naive.model) - start) < 1e-3


@pytest.mark.parametrize("architecture", ["t5", "bart"])
def test_encoder_decoder_text_does_not_depend_on_neighbours(architecture):
    ppo, (queries, _, _) = tiny.trainer(Seq2Seq(tiny.seq2seq_model(architecture))), tiny.batch()
    alone = [
        ppo.model.generate(q[None].to(ppo.current_device), max_new_tokens=6)[0].tolist()
        for q in queries
    ]
    assert [row.tolist() for row in ppo.generate(queries, max_new_tokens=6)] == alone


@pytest.mark.parametrize("naming", [{}, {"reward_adapter_name": "rm"}])
def test_a_reward_adapter_scores_as_its_classifier_does(naming, model_folder, tmp_path):
    classifier = AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=2)
    judge = get_peft_model(classifier, tiny.lora(task_type="SEQ_CLS", init_lora_weights=False))
    judge.save_pretrained(tmp_path / "judge")
    ids = torch.tensor([[4, 5, 6]])
    model = Causal.from_pretrained(
        model_folder, peft_config=tiny.lora(), reward_adapter=tmp_path / "judge", **naming
    )
    name = naming.get("reward_adapter_name", "reward_adapter")
    assert list(model.pretrained_model.peft_config) == ["default", name]
    ppo = tiny.trainer(model, learning_rate=1e-2)
    for _ in range(2):
        before = tiny.outputs(model)
        scores = model.compute_reward_score(ids.to(ppo.current_device))
        assert scores[:, -1].cpu().allclose(judge.eval()(ids).logits, atol=1e-5)
        assert tiny.outputs(model).equal(before)
        iterate(ppo)
        assert not tiny.outputs(model)[:-3].allclose(before[:-3], atol=1e-3)
    ppo.save_pretrained(tmp_path / "policy")
    assert not (tmp_path / "policy" / name).exists()
    assert tiny.outputs(Causal.from_pretrained(tmp_path / "policy")).allclose(
        tiny.outputs(model), atol=1e-5
    )


def test_a_weight_at_an_odd_place_in_its_file_is_summed_in_words_too():
    weight = torch.randn(8)
    mapped = torch.frombuffer(bytearray(3) + weight.numpy().tobytes(), dtype=weight.dtype, offset=3)
    assert checksum([mapped]) == checksum([weight])

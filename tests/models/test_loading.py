"""Models and adapters as other libraries save them, and where loading puts them."""

import logging
from pathlib import Path

import peft
import pytest
import runs
import tiny
import torch
import transformers as hf

from ppotune import AutoModelForCausalLMWithValueHead as Causal
from ppotune import InputError, RewardModel, create_reference_model

pytestmark = [
    pytest.mark.filterwarnings("ignore:KL is negative", "ignore:Position ids", "ignore:MatMul8bit"),
    pytest.mark.filterwarnings("ignore:Setting `save_embedding", "ignore:Model has `tie_word"),
    pytest.mark.filterwarnings("ignore:Found unexpected adapter keys", "ignore:.*from a non-meta"),
    pytest.mark.usefixtures("in_tmp_path", "without_charts"),
]
WIDE = {"hidden_size": 64, "intermediate_size": 128, "initializer_range": 0.05}


def saved(model, name="base"):
    return tiny.saved(model, Path(name).resolve())


def trains_and_reloads(model, **options):
    """Give the model as it comes back from its folder, after a step that moved it."""
    ppo = tiny.trainer(model, learning_rate=1e-2)
    before = tiny.outputs(model)
    assert ppo.step(*tiny.batch())["objective/kl"] == pytest.approx(0, abs=1e-4)
    assert not tiny.outputs(model)[:-8].allclose(before[:-8], atol=1e-4)
    ppo.save_pretrained("tuned")
    again = Causal.from_pretrained("tuned", **options)
    assert tiny.outputs(again).allclose(tiny.outputs(model), atol=1e-4)
    return again


@pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
def test_a_model_that_transformers_lists_only_as_multimodal(peft_config):
    vision = {
        "hidden_size": 16,
        "intermediate_size": 16,
        "num_attention_heads": 2,
        "image_size": 32,
    }
    config = hf.Mistral3Config(
        text_config=tiny.language_model("mistral").config.to_dict(),
        vision_config=vision | {"model_type": "pixtral", "num_hidden_layers": 1},
    )
    folder = saved(hf.Mistral3ForConditionalGeneration(config))
    trains_and_reloads(Causal.from_pretrained(folder, peft_config=peft_config))


@pytest.mark.parametrize(
    "config",
    [
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=3),
        peft.PrefixTuningConfig(
            task_type="CAUSAL_LM", num_virtual_tokens=3, prefix_projection=True
        ),
    ],
    ids=["prompt", "p-tuning", "prefix"],
)
def test_a_saved_prompt_trains_on(config, model_folder):
    first = Causal.from_pretrained(model_folder, peft_config=config)
    first.save_pretrained("prompt")
    again = Causal.from_pretrained("prompt")
    assert tiny.outputs(again).allclose(tiny.outputs(first), atol=1e-5)
    trains_and_reloads(again)
    frozen = Causal.from_pretrained("prompt", is_trainable=False)
    assert not any(p.requires_grad for p in frozen.pretrained_model.parameters())


def test_an_adapter_without_a_tokenizer_has_its_base_models(model_folder):
    base = hf.AutoModelForCausalLM.from_pretrained(model_folder)
    peft.get_peft_model(base, tiny.lora()).save_pretrained("policy")
    base = hf.AutoModelForSequenceClassification.from_pretrained(model_folder, num_labels=1)
    peft.get_peft_model(base, tiny.lora(task_type="SEQ_CLS")).save_pretrained("judge")
    result = runs.train("policy", "run", "judge", iterations=1, eval_size=0)
    assert result.tokenizer.get_vocab() == tiny.tokenizer().get_vocab()


@pytest.mark.parametrize(
    ("options", "is_safetensors"),
    [
        ({}, False),
        ({"modules_to_save": ["embed_tokens", "lm_head"]}, True),
        ({"trainable_token_indices": [64, 65]}, True),
    ],
    ids=["pickle", "modules_to_save", "trainable_tokens"],
)
def test_an_adapter_that_was_trained_with_added_tokens(options, is_safetensors, model_folder):
    base = hf.AutoModelForCausalLM.from_pretrained(model_folder)
    base.resize_token_embeddings(70, mean_resizing=False)
    model = peft.get_peft_model(base, tiny.lora(**options))
    tiny.jitter(model)
    model.save_pretrained("grown", safe_serialization=is_safetensors)
    assert tiny.outputs(Causal.from_pretrained("grown")).allclose(tiny.outputs(Causal(model)))


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_qlora_widens_no_frozen_weight(bits):
    folder = saved(tiny.language_model("mixtral", **WIDE).bfloat16())
    options = {bits: True, "dtype": torch.bfloat16}
    adapter = tiny.lora(target_modules=["q_proj", "v_proj"])
    model = Causal.from_pretrained(folder, peft_config=adapter, **options)
    for each in (model, trains_and_reloads(model, **options)):
        assert {p.dtype for n, p in each.named_parameters() if "experts" in n} == {torch.bfloat16}
        assert all((p.dtype == torch.float32) == p.requires_grad for p in each.parameters())


@pytest.mark.parametrize("is_by_name", [True, False])
def test_8bit_training_is_quiet(is_by_name, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("bitsandbytes.autograd._functions"), "filters", [])
    source = saved(tiny.language_model("llama", **WIDE))
    options = {"quantization_config": hf.BitsAndBytesConfig(load_in_8bit=True)}
    if not is_by_name:
        source, options = hf.AutoModelForCausalLM.from_pretrained(source, **options), {}
    model = Causal.from_pretrained(source, peft_config=tiny.lora(), **options)
    tiny.trainer(model).step(*tiny.batch())
    assert "MatMul8bitLt" not in caplog.text


@pytest.mark.parametrize("way", ["option", "checkpoint", "adapter", "reward"])
def test_a_quantised_model_is_loaded_onto_the_ranks_own_gpu(way, monkeypatch):
    folder, options = saved(tiny.language_model("llama", **WIDE)), {"load_in_4bit": True}
    if way == "checkpoint":
        Causal.from_pretrained(folder, **options).save_pretrained("4bit")
        folder, options = "4bit", {}
    elif way == "adapter":
        Causal.from_pretrained(folder, peft_config=tiny.lora()).save_pretrained("adapter")
        folder = "adapter"

    def report(*_, device_map=None, **__):
        raise LookupError(device_map)

    monkeypatch.setattr(hf.PreTrainedModel, "from_pretrained", report)
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("cuda"))
    monkeypatch.setattr(torch.accelerator, "current_device_index", lambda: 0)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: 4)
    load = RewardModel if way == "reward" else Causal.from_pretrained
    for given, used in [(None, {"": torch.device("cuda:3")}), ({"": 1}, {"": 1})]:
        with pytest.raises(LookupError) as asked:
            load(folder, device_map=given, **options)
        assert asked.value.args == (used,)


@pytest.mark.parametrize("device_map", [None, "cpu", {"": "cpu"}, "auto"])
@pytest.mark.parametrize("peft_config", [None, tiny.lora()], ids=["full", "lora"])
def test_any_device_map_marks_a_model_as_placed(peft_config, device_map, model_folder):
    from ppotune.models.placement import is_placed

    Causal.from_pretrained(model_folder, peft_config=peft_config).save_pretrained("model")
    model = Causal.from_pretrained("model", device_map=device_map)
    for each in (model, model.pretrained_model, create_reference_model(model)):
        assert is_placed(each) == (device_map is not None)


def test_an_adapter_keeps_the_device_map_of_its_base(model_folder):
    model = Causal.from_pretrained(model_folder, peft_config=tiny.lora(init_lora_weights=False))
    model.save_pretrained("adapter")
    parts = ("model.embed_tokens", "model.layers.0", "model.norm", "model.rotary_emb", "lm_head")
    device_map = dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"}
    again = Causal.from_pretrained("adapter", device_map=device_map, offload_folder="offload")
    on_disk = {name for name, p in again.named_parameters() if p.is_meta}
    assert on_disk == {name for name, _ in again.named_parameters() if ".layers.1." in name}
    assert tiny.outputs(again).allclose(tiny.outputs(model), atol=1e-4)
    with pytest.raises(InputError, match="offloads weights that should train"):
        tiny.trainer(again)


@pytest.mark.parametrize("modules", [["embed_tokens"], ["embed_tokens", "lm_head"]])
def test_tied_embeddings_that_train_beside_an_adapter(modules):
    folder = saved(tiny.language_model("llama", tie_word_embeddings=True))
    adapter = tiny.lora(modules_to_save=modules, ensure_weight_tying=True)
    model = Causal.from_pretrained(folder, peft_config=adapter)
    tiny.trainer(model, Causal.from_pretrained(folder))
    again = trains_and_reloads(model).pretrained_model
    assert again.get_output_embeddings().weight is again.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("is_tied", "adapter", "bits"),
    [(True, {}, False), (False, {"modules_to_save": ["lm_head"]}, False), (False, {}, True)],
    ids=["tied", "modules_to_save", "4bit"],
)
def test_an_adapter_with_added_tokens_opens_in_transformers(is_tied, adapter, bits):
    folder = saved(tiny.language_model("llama", tie_word_embeddings=is_tied, **WIDE))
    options = {"quantization_config": hf.BitsAndBytesConfig(load_in_4bit=True)} if bits else {}
    base = hf.AutoModelForCausalLM.from_pretrained(folder, **options)
    base.resize_token_embeddings(70, mean_resizing=False)
    model = Causal.from_pretrained(base, peft_config=tiny.lora(**adapter))
    trains_and_reloads(model, **options)
    opened = hf.AutoModelForCausalLM.from_pretrained("tuned")
    ids = torch.tensor([[1, 69, 3]], device=base.device)
    assert opened.to(base.device)(ids).logits.allclose(model(ids)[0], atol=1e-4)


@pytest.mark.parametrize("bits", ["load_in_4bit", "load_in_8bit"])
def test_a_checkpoint_of_a_quantised_model_that_was_widened_still_loads(bits):
    folder = saved(tiny.language_model("llama", attention_bias=True, **WIDE).bfloat16())
    options = {bits: True, "dtype": torch.bfloat16, "bnb_4bit_compute_dtype": torch.bfloat16}
    base = Causal.from_pretrained(folder, **options).pretrained_model
    upcast = peft.prepare_model_for_kbit_training(base, use_gradient_checkpointing=False)
    tiny.trainer(Causal.from_pretrained(upcast, peft_config=tiny.lora())).save_checkpoint("old", 7)
    ppo = tiny.trainer(Causal.from_pretrained(folder, peft_config=tiny.lora(), **options))
    assert ppo.load_checkpoint("old") == 7

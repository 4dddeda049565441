"""The arithmetic of `ppotune check`, against what the engine really holds."""

from dataclasses import replace

import pytest
import tiny
import torch
import transformers as hf
import vision

from ppotune.devices import Hardware
from ppotune.forward.packing import MicroBatch
from ppotune.launch import build_engine, start_runtime
from ppotune.run.check import memory
from ppotune.run.check.memory import Estimator, Lengths
from ppotune.run.check.shapes import Shape
from ppotune.run.optimizers import run_optimizer
from ppotune.run.policy import load_policy, load_reference, load_value_model
from ppotune.run.settings import RunSettings
from ppotune.types import Trajectory

CPU = torch.device("cpu")
GB = 2**30
TRUST = {"trust_remote_code": False}


def size_of(tensors):
    return sum(tensor.nbytes for tensor in set(tensors))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora": True, "num_layers_unfrozen": 1, "init_kl_coef": 0},
        {"num_layers_unfrozen": 1, "num_value_layers": 1},
        {"lora": True, "lora_targets": ["q_proj"], "value_model": "FOLDER"},
        {"peft_config": {"r": 3, "modules_to_save": ["lm_head"]}, "ref_model": "FOLDER"},
    ],
    ids=str,
)
def test_the_parts_are_those_of_a_real_engine(options, model_folder):
    options = {name: model_folder if x == "FOLDER" else x for name, x in options.items()}
    settings = RunSettings(model=model_folder, learning_rate=1e-3, fast_paths=False, **options)
    parts = Estimator(settings, CPU).peak(settings, Lengths(60, 60, 4))
    policy = load_policy(model_folder, settings, settings.peft_config)
    reference = load_reference(settings.ref_model, settings, tiny.tokenizer())
    critic = load_value_model(settings.value_model, settings)
    optimizer = run_optimizer(settings, policy, critic)
    engine = build_engine(
        settings,
        start_runtime(settings),
        policy,
        ref_model=reference,
        optimizer=optimizer,
        value_model=critic,
    )
    held = parts["weights"] + parts["reference"] + parts["critic"]
    trained = size_of(p for group in optimizer.param_groups for p in group["params"])
    assert held == pytest.approx(size_of(engine.backend.learner.parameters()), rel=0.02)
    assert parts["gradients"] == pytest.approx(trained, rel=0.03)
    assert parts["optimizer"] == 2 * parts["gradients"]


@pytest.mark.parametrize(
    "config",
    [
        {"r": 2, "use_dora": True},
        {"init_lora_weights": "pissa"},
        {"peft_type": "IA3"},
        {"peft_type": "PROMPT_TUNING", "num_virtual_tokens": 3},
    ],
    ids=str,
)
def test_an_adapter_is_counted_as_peft_builds_it(config, model_folder, tmp_path):
    new = RunSettings(model=model_folder, peft_config=config)
    model = load_policy(model_folder, new, config).pretrained_model
    model.peft_config["default"].save_pretrained(tmp_path)
    for settings in (new, RunSettings(model=str(tmp_path))):
        parts = Estimator(settings, CPU).peak(settings, Lengths(60, 60, 4))
        assert parts["gradients"] == size_of(p for p in model.parameters() if p.requires_grad)


@pytest.mark.parametrize("architecture", ["gpt2", "llama", "mixtral"])
def test_activations_are_what_autograd_keeps(architecture, tmp_path):
    settings = {
        "accelerator_kwargs": {"cpu": True},
        "disabled_fast_paths": ["recomputed_activations"],
    }
    ppo = tiny.trainer(tiny.policy(architecture), **settings)
    ppo.model.config.save_pretrained(tmp_path)
    runner, kept = ppo._engine.models.policy, {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    row = Trajectory((1,), tuple(range(1, 41)))
    with runner.active(), torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        runner.forward(MicroBatch([0], [row], is_packed=True))
    for weight in ppo.model.parameters():
        kept.pop(weight.untyped_storage().data_ptr(), None)
    expected = 40 * Shape.of(str(tmp_path), TRUST).block.bytes_per_token(
        2, 4, is_checkpointed=False
    )
    assert expected == pytest.approx(sum(each.nbytes() for each in kept.values()), rel=0.25)


def test_every_architecture_has_a_shape(tmp_path):
    models = [tiny.language_model(name) for name in tiny.ARCHITECTURES]
    for model in [*models, tiny.seq2seq_model("t5"), tiny.seq2seq_model("bart")]:
        model.config.save_pretrained(tmp_path)
        shape = Shape.of(str(tmp_path), TRUST)
        assert shape.parameters == model.num_parameters(), type(model)
        assert min(shape.blocks, shape.block.width, shape.cached + shape.state_bytes) > 0


@pytest.fixture
def on_a_gpu(tmp_path, monkeypatch):
    """An estimator for Qwen2.5-7B's shape in bf16, on a card with this many GB."""

    def build(free, **config):
        sizes = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28}
        heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "vocab_size": 152064}
        hf.Qwen2Config(dtype="bfloat16", **sizes, **heads, **config).save_pretrained(tmp_path)
        monkeypatch.setattr(memory, "free_bytes", lambda _: free * GB)
        monkeypatch.setattr(Hardware, "of", lambda _: Hardware("cuda", (8, 0), free * GB))
        settings = RunSettings(model=str(tmp_path))
        return Estimator(settings, torch.device("cuda")), settings

    return build


def test_the_precision_of_each_part_on_a_gpu(on_a_gpu):
    estimator, settings = on_a_gpu(180)
    count, lengths = 7_615_616_512, Lengths(100, 200, 512)
    parts = estimator.peak(settings, lengths)
    names = "weights", "reference", "copy for sampling", "gradients", "optimizer"
    assert [parts[name] / count for name in names] == [4, 2, 2, 4, 8]
    assert estimator.models(replace(settings, lora=True))["weights"] == 2 * count + 4 * 40_370_176
    stored = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert not on_a_gpu(140)[0].models(settings)["copy for sampling"]
    estimator, _ = on_a_gpu(80, quantization_config=stored)
    assert 5 * GB < estimator.models(replace(settings, lora=True))["weights"] < 6 * GB


def test_the_cache_gives_way_and_each_saving_fits_with_nothing_to_spare(on_a_gpu):
    estimator, settings = on_a_gpu(24)
    lengths = Lengths(1000, 2000, 2000)
    many = replace(settings, lora=True, gradient_checkpointing=True, batch_size=512)
    parts = estimator.peak(many, lengths)
    assert GB < parts["KV cache"] < 512 * 3000 * 28 * 1024 * 2 / 10
    assert estimator.fits(parts)
    changes = [change for change, _ in estimator.savings(settings, lengths)]
    # Checkpointing comes on by itself.
    assert {"lora": True} in changes
    assert not any(a.keys() < b.keys() for a in changes for b in changes)


def test_no_saving_is_one_that_train_would_refuse(on_a_gpu):
    _, settings = on_a_gpu(24)
    settings = replace(settings, peft_config={"r": 8}, ref_model=settings.model)
    estimator = Estimator(settings, torch.device("cuda"))
    assert estimator.models(settings)["reference"] == 2 * 7_615_616_512
    changes = [change for change, _ in estimator.savings(settings, Lengths(10, 10, 10))]
    assert changes == [{"load_in_4bit": True}]


@pytest.mark.parametrize("architecture", ["llama", *tiny.HYBRIDS])
def test_sampling_holds_what_the_models_own_cache_does(architecture, tmp_path):
    model = tiny.language_model(architecture)
    model.config.save_pretrained(tmp_path)
    cache = model(torch.ones(4, 10, dtype=torch.long), use_cache=True).past_key_values
    keys = [layer.keys for layer in cache.layers if hasattr(layer, "keys")]
    kinds = "conv_states", "recurrent_states"
    held = [x for each in cache.layers for kind in kinds for x in getattr(each, kind, {}).values()]
    states = size_of(x for x in held if x is not None)
    # With nothing to train, sampling is the phase that takes more.
    settings = RunSettings(model=str(tmp_path), batch_size=4, num_layers_unfrozen=0)
    parts = Estimator(settings, CPU).peak(settings, Lengths(9, 9, 1))
    assert (parts["KV cache"], parts["recurrent states"]) == (2 * size_of(keys), states)


@pytest.mark.parametrize("train_vision", [False, True])
def test_an_adapter_on_the_vision_tower_is_counted(train_vision, tmp_path):
    vision.saved("idefics3", tmp_path)
    settings = RunSettings(model=str(tmp_path), lora=True, train_vision=train_vision)
    model = load_policy(settings.model, settings, None).pretrained_model
    parts = Estimator(settings, CPU).peak(settings, Lengths(60, 60, 4))
    assert parts["gradients"] == size_of(p for p in model.parameters() if p.requires_grad)
